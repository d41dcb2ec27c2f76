import hashlib
import io
import multiprocessing
import os

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from synthetic_data import encode_image, write_files, write_fixed_weights

from din_cocoa import cache, clip_model, data
from din_cocoa.cache import Cache
from din_cocoa.encoders import (
    backbones,
    batching,
    cpu_kernels,
    decoding_workers,
    feature_extraction,
)
from din_cocoa.encoders.feature_extraction import FeatureExtractor
from din_cocoa.inputs import image_decoding
from din_cocoa.inputs.records import Record

CPU = torch.device("cpu")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
requires_onednn = pytest.mark.skipif(not cpu_kernels.has_onednn(CPU), reason="no oneDNN kernels")
# Never edit an entry: increment FEATURE_VERSION, and replace the entry with one for that version.
REFERENCE_PROJECTIONS = {2: [
    -1.045, -1.038, -1.321, -1.074, -1.118, -1.301, -1.359, -1.044, -1.043, -1.085, -1.051, -1.315,
    0.578, -0.031, 0.38, -0.091, 0.694, 1.475, 0.685, 0.481, 0.083, 0.08, 0.063, -1.315,
    -0.918, -1.137, -1.186, 1.097, 0.924, 0.719,
]}  # fmt: skip


@pytest.fixture
def create_extractor(create_tiny_clip, tmp_path):
    def create(precision="fp32", device=CPU, gigabytes=1):
        backbone = backbones.Backbone(create_tiny_clip("vit")[1], device, precision=precision)
        return FeatureExtractor(backbone, Cache(tmp_path / "cache", gigabytes))

    return create


def encode_contents(extractor, *contents):
    encoder = extractor.backbone.first
    arrays = [encoder.resize_to_array(Image.open(io.BytesIO(x)), True) for x in contents]
    return encoder.encode_batch(torch.tensor(np.stack(arrays)))


def assert_rows_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=4e-3, rtol=2e-3)


def create_varied_records(directory):
    """Records for each form of preprocessing."""
    values = np.random.RandomState(0).randint(0, 256, (6, 8, 4), np.uint8)
    image = Image.fromarray(values)
    image.resize((80, 60), Image.Resampling.BICUBIC).save(directory / "transparent.png")
    image.convert("RGB").resize((160, 90), Image.Resampling.BICUBIC).save(directory / "wide.png")
    image.convert("RGB").resize((900, 700), Image.Resampling.BICUBIC).save(directory / "large.jpg")
    wide = Record(directory / "wide.png")
    return [
        Record(directory / "transparent.png"),
        Record(directory / "large.jpg"),
        wide,
        wide._replace(whole=False),
        wide._replace(turns=1),
        wide._replace(box=(0.1, 0.2, 0.3, 0.4)),
        *(wide._replace(domain=name, severity=3) for name in data.CORRUPTIONS),
    ]


@pytest.mark.pretrained
def test_features_do_not_change_without_a_new_version(tmp_path):
    (directory := tmp_path / "class").mkdir()
    records = create_varied_records(directory)
    resnet = write_fixed_weights(tmp_path / "a.safetensors", {"layers": (1, 1, 1, 1), "width": 4})
    vit = write_fixed_weights(
        tmp_path / "b.safetensors", {"layers": 3, "width": 64, "patch_size": 8}
    )
    projections = []
    for name, count in [(resnet, None), (vit, None), ("dinov2-small", 3), ("resnet18", 3)]:
        backbone = backbones.Backbone(str(name), CPU, clip_model.Config())
        (rows,) = FeatureExtractor(backbone, Cache(tmp_path, 0)).extract(records[:count]).rows
        tables = (
            [rows, backbone.encode_classes(["red_fox"])] if backbone.has_text_encoder else [rows]
        )
        for table in tables:
            direction = np.random.RandomState(0).normal(size=table.shape[1])
            projections += (F.normalize(table.double()).numpy() @ direction).round(3).tolist()
    expected = REFERENCE_PROJECTIONS[feature_extraction.FEATURE_VERSION]
    assert projections == pytest.approx(expected, abs=4e-3), "increment FEATURE_VERSION"


def test_picture_digest_has_the_definition_that_stored_models_use(create_extractor, tmp_path):
    pixels = np.random.RandomState(0).randint(0, 256, (65, 70, 3), np.uint8)
    Image.fromarray(pixels.repeat(2, 0).repeat(2, 1)).save(tmp_path / "a.png")
    (digests,) = create_extractor().extract([Record(tmp_path / "a.png")], encode=False).digests
    assert digests.picture == hashlib.sha256(pixels.tobytes()).digest()[:16]
    assert digests.file == hashlib.sha256((tmp_path / "a.png").read_bytes()).digest()[:16]


def test_cached_rows_need_no_decoding_even_in_a_copy(create_extractor, tmp_path, monkeypatch):
    write_files(
        tmp_path, {f"{root}/{i}.png": encode_image(str(i)) for root in "ab" for i in range(12)}
    )
    expected = create_extractor().extract([Record(tmp_path / f"a/{i}.png") for i in range(12)])
    monkeypatch.setattr(image_decoding, "read_file", None)
    extractor = create_extractor()
    actual = extractor.extract([Record(tmp_path / f"b/{i}.png") for i in range(12)])
    assert torch.equal(actual.rows[0], expected.rows[0]) and actual.digests == expected.digests
    assert "network" not in vars(extractor.backbone.first)


@requires_onednn
def test_each_precision_has_its_own_entries(create_extractor, tmp_path):
    records = [Record(write_files(tmp_path, {"a.png": encode_image("owl")}) / "a.png")]
    reduced = create_extractor("int8").extract(records).rows[0]
    exact = create_extractor().extract(records).rows[0]
    assert torch.equal(exact, create_extractor(gigabytes=0).extract(records).rows[0])
    assert not torch.equal(exact, reduced)


@requires_onednn
def test_fallback_is_cached_under_the_precision_that_ran(create_extractor, tmp_path, monkeypatch):
    records = [Record(write_files(tmp_path, {"a.png": encode_image("owl")}) / "a.png")]
    with monkeypatch.context() as patch:
        patch.setattr(cpu_kernels, "MIN_PROBE_COSINE", 2)
        fallback = create_extractor("int8").extract(records).rows[0]
    assert not torch.equal(create_extractor("int8").extract(records).rows[0], fallback)
    monkeypatch.setattr(image_decoding, "read_file", None)
    assert torch.equal(create_extractor().extract(records).rows[0], fallback)


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="no /dev/fd")
def test_piped_images_and_dangling_links_share_no_entry(create_extractor, tmp_path):
    extractor = create_extractor()
    link = tmp_path / "stdin"
    for content in (encode_image("owl"), encode_image("fox")):
        read_end, write_end = os.pipe()
        os.write(write_end, content)
        os.close(write_end)
        link.symlink_to(f"/dev/fd/{read_end}")
        encoded = extractor.extract([Record(link)])
        os.close(read_end)
        link.unlink()
        assert encoded.digests[0].file == cache.hash_bytes(content)
        assert_rows_close(encoded.rows[0], encode_contents(extractor, content))
    link.symlink_to(tmp_path / "missing")
    assert extractor.extract([Record(link)]).records == []
    assert "No such file" in extractor.skipped[link]


def test_file_replaced_after_hashing_is_keyed_by_the_decoded_bytes(
    create_extractor, tmp_path, monkeypatch
):
    old, new = encode_image("owl"), encode_image("fox")
    write_files(tmp_path, {"a.png": old, "b.png": old})
    extractor = create_extractor()
    with monkeypatch.context() as patch:
        patch.setattr(image_decoding, "read_file", lambda path: new)
        replaced = extractor.extract([Record(tmp_path / "a.png")])
    assert replaced.digests[0].file == cache.hash_bytes(new)
    rows = torch.cat([*replaced.rows, *extractor.extract([Record(tmp_path / "b.png")]).rows])
    assert_rows_close(rows, encode_contents(extractor, new, old))


def test_partial_file_is_logged_once_and_read_when_complete(create_extractor, tmp_path, caplog):
    content = encode_image("owl", kind="JPEG")
    records = [Record(write_files(tmp_path, {"a.jpg": content[:-60]}) / "a.jpg")]
    extractor = create_extractor()
    assert extractor.extract(records).records == extractor.extract(records).records == []
    (message,) = caplog.messages
    assert "a.jpg" in message and "truncated" in message
    write_files(tmp_path, {"a.jpg": content})
    assert_rows_close(extractor.extract(records).rows[0], encode_contents(extractor, content))


def test_digests_alone_decode_each_file_once_and_corrupt_nothing(
    create_extractor, tmp_path, monkeypatch
):
    write_files(tmp_path, {f"{i}.png": encode_image(str(i)) for i in range(3)})
    variants = [("real", 0), ("fog", 1), ("fog", 2), ("snow", 1)]
    records = [Record(tmp_path / f"{i}.png", i, *variant) for variant in variants for i in range(3)]
    extractor = create_extractor(gigabytes=0)
    expected = extractor.extract(records).digests
    paths = []
    monkeypatch.setattr(image_decoding, "read_file", lambda x: paths.append(x) or x.read_bytes())
    monkeypatch.setattr(data, "corrupt", None)
    monkeypatch.setitem(feature_extraction.CHUNK_RECORDS_PER_WORKER, "cpu", 2)
    assert extractor.extract(records, encode=False).digests == expected
    assert len(paths) == 3 and len({digests.picture for digests in expected}) == len(records)


def test_images_of_mixed_shapes_keep_their_own_rows(create_extractor, tmp_path):
    records = create_varied_records(tmp_path)
    extractor = create_extractor(gigabytes=0)
    expected = torch.cat([extractor.extract([record]).rows[0] for record in records])
    assert_rows_close(extractor.extract(records).rows[0], expected)


@pytest.fixture
def force_worker_processes(monkeypatch):
    """The CUDA pipeline on any device, with so few slots that each is reused."""
    monkeypatch.setattr(feature_extraction, "should_fork_workers", lambda *_: True)
    monkeypatch.setattr(feature_extraction, "count_workers", lambda device: 2)
    monkeypatch.setattr(feature_extraction, "ENTRIES_PER_WRITE", 5)
    monkeypatch.setattr(decoding_workers, "RECORDS_PER_TASK", 2)
    monkeypatch.setattr(decoding_workers, "TASKS_PER_WORKER", 1)
    monkeypatch.setattr(batching, "GPU_BATCH_SIZE", 4)


def test_worker_processes_give_the_rows_of_threads(create_extractor, tmp_path, request):
    write_files(
        tmp_path, {f"{i}.png": encode_image(str(i)) for i in range(30)} | {"bad.png": "text"}
    )
    Image.new("RGB", (900, 30), "teal").save(tmp_path / "panorama.png")
    records = [Record(path) for path in sorted(tmp_path.glob("*.png"))]
    records += create_varied_records(tmp_path)
    expected = create_extractor(gigabytes=0).extract(records)
    request.getfixturevalue("force_worker_processes")
    extractor = create_extractor("fp16" if DEVICE.type == "cuda" else "fp32", DEVICE)
    actual = extractor.extract(records)
    assert actual[:2] == expected[:2] and list(extractor.skipped) == [tmp_path / "bad.png"]
    tolerance = 0.1 if DEVICE.type == "cuda" else 4e-3  # CUDA has float16 and its own resize
    torch.testing.assert_close(actual.rows, expected.rows, atol=tolerance, rtol=0)
    assert torch.equal(extractor.extract(records).rows[0], actual.rows[0])
    assert create_extractor(gigabytes=0).extract(records, encode=False).digests == actual.digests
    assert not multiprocessing.active_children()


def test_dead_worker_is_an_oserror(create_extractor, tmp_path, force_worker_processes, monkeypatch):
    monkeypatch.setattr(decoding_workers, "decode_record", lambda *_: os._exit(1))
    with pytest.raises(OSError, match="decoding process died"):
        create_extractor().extract(
            [Record(write_files(tmp_path, {"a.png": encode_image("owl")}) / "a.png")]
        )


def test_non_finite_features_raise_an_error(create_extractor, tmp_path):
    extractor = create_extractor()
    extractor.backbone.clip.model.visual.pool.ln_post.bias.fill_(1e6)  # beyond float16
    with pytest.raises(FloatingPointError, match="--precision fp32"):
        extractor.extract([Record(write_files(tmp_path, {"a.png": encode_image("owl")}) / "a.png")])
