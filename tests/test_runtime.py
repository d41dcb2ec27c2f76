"""Precision, compilation and the log."""

import json
from dataclasses import replace

import pytest
import torch
from synthetic_data import CLASSES, QUICK_COCOA, QUICK_DIN

from din_cocoa import clip_model, cocoa, din, runtime
from din_cocoa.runtime import Runtime

CPU = torch.device("cpu")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def test_log_has_each_interval_s_mean_losses(tmp_path):
    steps = Runtime(CPU, log_file=tmp_path / "log.jsonl")
    steps.stage = "task 1"
    for step in steps.track("networks", 23):
        steps.log({"a": torch.tensor(float(step)), "b": torch.tensor(2.0)}, 8, lr=0.5)
    records = [json.loads(line) for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    assert [(r["step"], r["losses"]["a"]) for r in records] == [(1, 0), (20, 10), (23, 21)]
    assert all((r["stage"], r["lr"], r["losses"]["b"]) == ("task 1", 0.5, 2) for r in records)
    assert all(r["images_per_second"] > 0 for r in records) and "b=2" in steps.progress.postfix


def test_non_finite_loss_raises_at_the_end_of_its_interval():
    steps = Runtime(CPU)
    with pytest.raises(FloatingPointError, match=r"step 5 of networks.*now 0\.1"):
        for step in steps.track("networks", 5):
            steps.log({"a": torch.tensor(1.0) / (step - 2)}, 8, lr=0.1)


@pytest.mark.parametrize("precision, expected", [("fp32", 1 + 2**-10), ("bf16", 1)])
def test_forward_rounds_to_the_precision_and_returns_float32(precision, expected):
    layer = torch.nn.Linear(1, 1, bias=False)
    layer.weight.data.fill_(1)
    output = Runtime(CPU, precision=precision).forward(layer, torch.tensor([[1 + 2**-10]]))
    assert (output.dtype, output.item()) == (torch.float32, expected)


@pytest.fixture
def compiled_graphs(monkeypatch):
    """torch.compile traces as usual, and its backend only counts the graphs."""
    graphs, compile_function = [], torch.compile

    def count_graph(graph, inputs):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(
        torch, "compile", lambda f, **kw: compile_function(f, backend=count_graph, **kw)
    )
    torch.compiler.reset()
    runtime.compile_network_call.cache_clear()
    yield graphs
    runtime.compile_network_call.cache_clear()
    torch.compiler.reset()


def train_din(file, steps, device=CPU):
    torch.manual_seed(0)
    settings = replace(din.PAPER, prompts="none", epochs=1, batch_size=4, lr=1e-4)
    clip = clip_model.load(file, device)[0]
    model = din.DIN(clip, CLASSES[:4], [[0, 1], [2, 3]], 1, settings, runtime=steps)
    labels = torch.arange(6) % 2
    pixels = torch.randn(6, 3, 64, 64)
    list(din.train(model, [din.Task(pixels, labels + first, 0 * labels) for first in (0, 2)]))
    return model.logits(pixels)


def test_all_image_towers_share_one_compiled_graph(create_tiny_clip, compiled_graphs):
    logits = train_din(create_tiny_clip()[1], Runtime(CPU, micro_batch=2, use_compile=True))
    assert len(compiled_graphs) == 2  # the probe's, and the towers'
    torch.testing.assert_close(
        logits, train_din(create_tiny_clip()[1], Runtime(CPU)), atol=1e-3, rtol=0
    )


def test_failed_compilation_warns_and_trains_eagerly(
    create_tiny_clip, compiled_graphs, monkeypatch
):
    def fail(function, **options):
        raise RuntimeError("no C compiler")

    warnings = []
    monkeypatch.setattr(torch, "compile", fail)
    monkeypatch.setattr(runtime.logger, "warning", lambda text, *args: warnings.append(text % args))
    logits = train_din(create_tiny_clip()[1], Runtime(CPU, use_compile=True))
    assert torch.equal(logits, train_din(create_tiny_clip()[1], Runtime(CPU)))
    assert len(warnings) == 1 and "no C compiler" in warnings[0]


def test_float16_training_with_a_gradient_scaler_matches_float32(create_tiny_clip):
    file = create_tiny_clip("vit")[1]
    expected = train_din(file, Runtime(CPU))
    steps = Runtime(CPU, micro_batch=3, precision="fp16")
    torch.testing.assert_close(train_din(file, steps), expected, atol=0.05, rtol=0)
    assert steps.scaler.get_scale() == 2**10


def test_step_with_an_overflow_is_skipped_and_leaves_no_momentum():
    weight = torch.ones(1, requires_grad=True)
    optimizer, steps = din.create_sgd([weight], lr=0.1), Runtime(CPU, precision="fp16")
    for _, factor in zip(steps.track("networks", 2), (1000, 2), strict=True):
        steps.step({"a": (weight.half() * factor).float().sum()}, 1, optimizer)
    assert weight.item() == pytest.approx(1 - 0.1 * 2)


@pytest.mark.parametrize("method", ["din", "cumix", "cocoa"])
@pytest.mark.parametrize("whole_nets", ["yes", "no"])
def test_bfloat16_run_records_its_precision(photo_directory, run_experiment, method, whole_nets):
    schedule = {"din": QUICK_DIN, "cumix": ("--min-steps", 2, "--tasks", 2), "cocoa": QUICK_COCOA}
    batch = ("--encoder-batch" if method == "cocoa" else "--batch-size", 4)
    flags = ("--method", method, "--whole-nets", whole_nets, "--precision", "bf16", *batch)
    result = run_experiment(photo_directory, "c", *flags, *schedule[method], "--device", "cpu")
    assert result["config"]["precision"] == "bf16" and method in result["scores"]


@needs_cuda
def test_copied_modules_train_in_float16_on_cuda(create_tiny_clip):
    dtypes = set()

    def record_dtype(module, inputs, output):
        if isinstance(module, torch.nn.Linear) and output.requires_grad:
            dtypes.add(output.dtype)

    with torch.nn.modules.module.register_module_forward_hook(record_dtype):
        assert train_din(create_tiny_clip()[1], None, torch.device("cuda")).isfinite().all()
        assert torch.float16 in dtypes
        dtypes.clear()
        features, labels = torch.randn(16, 8), torch.arange(16) % 2
        settings = cocoa.Settings(encoder="agg", min_steps=2, gan_min_steps=4)
        model = cocoa.COCOA(
            cocoa.Head(features), 8, torch.eye(2), [0, 1], [0, 1], 2, "dg", settings
        )
        list(cocoa.train(model.cuda(), cocoa.Source(features, labels, labels)))
        assert torch.float16 in dtypes


@needs_cuda
def test_captured_function_runs_once_per_call():
    counter = torch.zeros((), device="cuda")
    function = Runtime(torch.device("cuda")).capture(lambda: {"count": counter.add_(1) * 1})
    assert [function()["count"].item() for _ in range(6)] == [1, 2, 3, 4, 5, 6]
