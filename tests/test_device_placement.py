"""No tensor is left on the CPU: a simulated device computes there, and rejects mixed operands."""

import sys
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from synthetic_data import CLASSES, QUICK_COCOA, QUICK_DIN, get_short_schedule_flags
from torch.utils._pytree import tree_leaves, tree_map

from din_cocoa import clip_model, din, methods
from din_cocoa.encoders import cpu_kernels
from din_cocoa.runtime import Runtime
from din_cocoa.utils import devices

SIMULATED, aten = torch.device("meta"), torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter")
INDEXING = (
    aten.index.Tensor,
    aten.index_put_.default,
    aten.index_put.default,
    aten._index_put_impl_.default,
)


class DeviceTensor(torch.Tensor):
    @staticmethod
    def __new__(cls, values):
        layout = {
            "strides": values.stride(),
            "storage_offset": values.storage_offset(),
            "dtype": values.dtype,
        }
        self = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=SIMULATED, **layout)
        self.cpu_values = values
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments, keywords=None):
        return run_operation(operation, arguments, keywords or {})

    def tolist(self):
        return self.cpu_values.tolist()


def run_operation(operation, arguments, keywords):
    tensors = [x for x in tree_leaves((arguments, keywords)) if isinstance(x, torch.Tensor)]
    is_on_device = any(isinstance(x, DeviceTensor) for x in tensors)
    checked = (
        [arguments[0], *arguments[2:3]] if operation in INDEXING else tensors
    )  # indices may be on the CPU
    if is_on_device and operation is not aten.copy_.default:
        assert all(isinstance(x, DeviceTensor) or x.dim() == 0 for x in checked), (
            f"{operation} mixes devices"
        )
    if keywords.get("device") is not None:
        is_on_device, keywords = (
            keywords["device"] == SIMULATED,
            keywords | {"device": torch.device("cpu")},
        )
    inputs = {id(x.cpu_values): x for x in tensors if isinstance(x, DeviceTensor)} | {
        id(x): x for x in tensors
    }
    arguments, keywords = tree_map(
        lambda x: x.cpu_values if isinstance(x, DeviceTensor) else x, (arguments, keywords)
    )
    output = operation(*arguments, **keywords)
    return tree_map(
        lambda x: (
            inputs.get(id(x), DeviceTensor(x))
            if is_on_device and isinstance(x, torch.Tensor)
            else x
        ),
        output,
    )


class SimulatedDeviceMode(torch.utils._python_dispatch.TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        return run_operation(operation, arguments, keywords or {})


class ListIndexMode(torch.overrides.TorchFunctionMode):
    """Lists that become tensors inside torch, and so bypass the dispatcher."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and isinstance(
            arguments[0], DeviceTensor
        ):
            index = arguments[1] if isinstance(arguments[1], tuple) else (arguments[1],)
            index = tuple(
                torch.tensor(i, dtype=torch.long) if isinstance(i, list) else i for i in index
            )
            values = [
                torch.tensor(x).to(arguments[0]) if isinstance(x, int | float) else x
                for x in arguments[2:]
            ]
            arguments = (arguments[0], index, *values)
        return function(*arguments, **(keywords or {}))


@pytest.fixture
def simulated_device(monkeypatch):
    monkeypatch.setattr(devices, "select_device", lambda name: SIMULATED)
    monkeypatch.setattr(torch, "autocast", lambda *args, **kwargs: nullcontext())
    for name in ("adam", "sgd"):
        module = sys.modules[f"torch.optim.{name}"]
        monkeypatch.setattr(module, "_device_dtype_check_for_fused", lambda *args, **kwargs: None)
    in_this_thread = nullcontext(SimpleNamespace(map=map))  # dispatch modes are thread-local
    monkeypatch.setattr(cpu_kernels, "create_worker_pool", lambda count: in_this_thread)
    with SimulatedDeviceMode(), ListIndexMode():
        yield


def test_simulated_device_rejects_a_cpu_tensor(simulated_device):
    with pytest.raises(AssertionError, match="mixes devices"):
        torch.ones(2).to(SIMULATED) + torch.ones(2)


@pytest.mark.parametrize("flags", [("--adapt",), ("--whole-nets", "yes", "--prompts", "shared")])
def test_din(create_tiny_clip, photo_directory, run_experiment, flags, request):
    create_tiny_clip(), request.getfixturevalue("simulated_device")
    assert run_experiment(photo_directory, "a", *QUICK_DIN, *flags)["device"].startswith("meta")


@pytest.mark.parametrize("method", list(methods.CONTINUAL)[1:])
def test_baselines(create_tiny_clip, photo_directory, run_experiment, method, request):
    create_tiny_clip(), request.getfixturevalue("simulated_device")
    assert run_experiment(
        photo_directory, "a", "--method", method, "--tasks", 2, *get_short_schedule_flags(method)
    )["device"].startswith("meta")


@pytest.mark.parametrize(
    "flags", [("cocoa,cumix", "--whole-nets", "yes"), ("cocoa,fclswgan,anchors",)]
)
def test_stages(create_tiny_clip, photo_directory, run_experiment, flags, request):
    create_tiny_clip(), request.getfixturevalue("simulated_device")
    assert run_experiment(
        photo_directory, "a", "--setting", "zsldg", *QUICK_COCOA, "--method", *flags
    )["device"].startswith("meta")


def test_learn_and_predict(create_tiny_clip, photo_directory, run_command, tmp_path, request):
    create_tiny_clip(), request.getfixturevalue("simulated_device")
    assert run_command("learn", tmp_path / "model", photo_directory)[0] == 0
    code, out, _ = run_command(
        "predict", tmp_path / "model", photo_directory / "a", "--adapt", "--top", 1
    )
    assert (code, out.count(".png  owl")) == (0, 2)


class SynchronizationCounter(torch.utils._python_dispatch.TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        tensors = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)]
        if any(isinstance(x, DeviceTensor) for x in tensors):
            has_mask = operation in INDEXING and any(x.dtype == torch.bool for x in tensors[1:])
            is_to_host = (keywords or {}).get("device") == torch.device("cpu")
            is_read = operation in (aten._local_scalar_dense.default, aten.nonzero.default)
            self.count += has_mask or is_to_host or is_read
        return run_operation(operation, arguments, keywords or {})


def test_paper_step_does_not_synchronize(create_tiny_clip, request):
    create_tiny_clip(), request.getfixturevalue("simulated_device")
    clip = clip_model.load(create_tiny_clip()[1], SIMULATED)[0]
    task = din.Task(torch.randn(2, 3, 64, 64), torch.arange(2), torch.arange(2))
    counts = []
    for step_count in (2, 4):
        settings = replace(din.PAPER, epochs=0, min_steps=step_count)
        model = din.DIN(clip, CLASSES, [range(6)], 2, settings, runtime=Runtime(SIMULATED))
        model.seen[:] = True
        with SynchronizationCounter() as counter:
            model.train_networks([task])
        counts.append(counter.count)
    assert counts[0] == counts[1] > 0
