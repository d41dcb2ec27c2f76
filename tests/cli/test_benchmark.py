import open_clip
import pytest
import torch
from synthetic_data import encode_image, write_files

from din_cocoa.cli import benchmark
from din_cocoa.config import RuntimeConfig
from din_cocoa.utils.errors import InputError


@pytest.mark.parametrize("has_shared_memory", [True, False])
def test_data_loader_peer_keeps_the_file_order(tmp_path, monkeypatch, has_shared_memory):
    write_files(tmp_path, {f"{i}.png": encode_image(str(i)) for i in range(5)})
    monkeypatch.setattr(benchmark, "has_shared_memory_for", lambda count: has_shared_memory)
    monkeypatch.setitem(benchmark.PEER_BATCH_SIZE, "cuda", 2)
    arguments = (
        torch.nn.Flatten(),
        open_clip.image_transform(8, False),
        sorted(tmp_path.iterdir()),
        1,
    )
    actual = benchmark.encode_with_data_loader(*arguments)
    assert torch.equal(actual, benchmark.encode_with_threads(*arguments))


@pytest.mark.pretrained
def test_images_job_reports_each_precision_with_its_cosine(tmp_path, monkeypatch, capsys):
    write_files(tmp_path, {"a.png": encode_image("owl")})
    monkeypatch.setattr(benchmark, "find_spec", lambda name: None)  # an ONNX export is slow
    benchmark.compare_with_peers(tmp_path, ["images"], RuntimeConfig(device="cpu"), ["ViT-B/32"])
    output = capsys.readouterr().out
    assert "ViT-B/32 features in fp32; cosine 1.0000, least 1.0000 | open_clip, fp32" in output


def test_backbone_without_a_peer_is_refused():
    with pytest.raises(InputError, match="resnet18"):
        benchmark.compare_with_peers(None, ["images"], RuntimeConfig(), ["resnet18"])
