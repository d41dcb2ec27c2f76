"""Device and precision selection."""

from types import SimpleNamespace

import pytest
import torch

from din_cocoa.cli import main as cli
from din_cocoa.utils import devices


@pytest.mark.parametrize("flags", [(), ("--device", "cuda")])
def test_unusable_gpu_stops_the_run_before_any_download(
    server, capsys, tmp_path, monkeypatch, flags
):
    def raise_driver_error(*args):
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040).")

    monkeypatch.setattr(devices, "has_nvidia_driver", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", raise_driver_error)
    monkeypatch.setattr(torch.cuda, "set_device", raise_driver_error)
    arguments = ["domainnet", "sketch", "--mirror", server.url, "--cache", str(tmp_path), *flags]
    assert (cli.main(arguments), server.requests) == (1, [])
    err = capsys.readouterr().err
    assert "too old (found version 11040)" in err and "--device cpu" in err and err.count("\n") == 1


@pytest.mark.parametrize("gigabytes, expected", [(6, 4), (16, 32), (24, 64), (85, 256)])
def test_micro_batch_follows_the_gpu_memory(monkeypatch, gigabytes, expected):
    properties = SimpleNamespace(total_memory=gigabytes * 1e9)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    assert devices.estimate_micro_batch(torch.device("cuda")) == expected


@pytest.mark.parametrize("requested, device, major, expected", [
    ("auto", "cuda", 9, "fp16"),
    ("auto", "cuda", 6, "fp32"),
    ("bf16", "cuda", 7, "fp32"),
    ("bf16", "cuda", 8, "bf16"),
    ("auto", "cpu", 0, "fp32"),
    ("fp16", "cpu", 0, "fp32"),
])  # fmt: skip
def test_precision_follows_the_hardware(monkeypatch, requested, device, major, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (major, 0))
    assert devices.resolve_precision(requested, torch.device(device)) == expected
