"""Algorithm 1, on a small CLIP."""

from copy import deepcopy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from synthetic_data import CLASSES

from din_cocoa import clip_model, din
from din_cocoa.runtime import Runtime

QUICK = din.Settings(prompt_epochs=2, min_steps=3, lr=1e-3)
WHOLE = replace(din.PAPER, prompt_epochs=2, prompt_tokens=4, epochs=3, lr=1e-3)
TASKS = [[0, 3], [1, 4], [2, 5]]


def create_model(file, settings, runtime=None, model_class=din.DIN):
    """An untrained model, and its three tasks."""
    torch.manual_seed(0)
    clip = clip_model.load(file)[0]
    model = model_class(clip, CLASSES, TASKS, 2, settings, runtime=runtime)
    tasks = []
    for classes in TASKS:
        pixels = torch.randn(8, 3, 64, 64)
        images = pixels if settings.whole_nets else clip.visual.trunk(pixels)[0]
        tasks.append(din.Task(images, torch.tensor(classes * 4), torch.arange(8) // 4))
    return model, tasks


def find_changed_modules(model, train_stage):
    before = deepcopy(dict(model.named_parameters()))
    train_stage()
    names = [name for name, now in model.named_parameters() if not torch.equal(now, before[name])]
    return {".".join(name.split(".")[: 2 if "local" in name else 1]) for name in names}


@pytest.mark.parametrize("architecture", ["resnet", "vit"])
def test_untrained_din_equals_clip(create_tiny_clip, architecture):
    (oracle, file), pixels = create_tiny_clip(architecture), torch.randn(4, 3, 64, 64)
    model, tasks = create_model(file, replace(WHOLE, prompts="none", lr=0, epochs=1))
    prompts = [template.format(name) for name in CLASSES for template in clip_model.TEMPLATES]
    text = oracle.encode_text(clip_model.tokenize(prompts), True).view(6, -1, 32).mean(1)
    expected = oracle.logit_scale.exp() * oracle.encode_image(pixels, True) @ F.normalize(text).T
    torch.testing.assert_close(model.logits(pixels), expected, atol=1e-3, rtol=0)
    list(din.train(model, tasks))  # the logits now come from the unchanged local nets
    torch.testing.assert_close(model.logits(pixels), expected, atol=1e-3, rtol=0)


def test_paper_settings_disable_every_addition(create_tiny_clip):
    logits = []
    for model_class in (din.PublishedDIN, din.DIN):
        model, tasks = create_model(
            create_tiny_clip()[1], replace(WHOLE, epochs=2), model_class=model_class
        )
        list(din.train(model, tasks[:2]))
        logits.append(model.logits(tasks[2].images))
    assert torch.equal(*logits)


@pytest.mark.parametrize(
    "position, text", [("end", "a photo of a {}."), ("middle", "a photo {} of a.")]
)
def test_prompts_start_as_words_around_the_name(create_tiny_clip, position, text):
    model, _ = create_model(create_tiny_clip()[1], replace(QUICK, name_position=position))
    tokens = clip_model.tokenize([text.format(name) for name in CLASSES])
    actual = model.prompts(model.tower, torch.arange(6))
    torch.testing.assert_close(
        actual, create_tiny_clip()[0].encode_text(tokens, True), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("settings", [QUICK, WHOLE])
def test_each_stage_changes_only_its_own_parameters(create_tiny_clip, settings):
    model, tasks = create_model(create_tiny_clip()[1], settings)
    next(din.train(model, tasks))
    model.seen[tasks[1].labels] = True
    before = model.prompts.context.clone()
    assert find_changed_modules(model, lambda: model.train_prompts(tasks[1])) == {"prompts"}
    assert (model.prompts.context != before).flatten(1).any(1).nonzero()[:, 0].tolist() == TASKS[1]
    expected = {"global_net", "local_nets.1", "discriminators"}
    expected |= {"tower"} if settings.whole_nets else set()
    assert find_changed_modules(model, lambda: model.train_networks(tasks[:2])) == expected


def compute_gradients(model, tasks):
    gradients = {}
    model.seen[:] = True

    def record_gradients(losses, *_):
        sum(losses.values()).backward()
        gradients.update({name: weight.grad for name, weight in model.named_parameters()})

    model.runtime.step = record_gradients
    model.train_networks(tasks)
    return gradients


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
def test_micro_batched_step_has_the_gradients_of_a_plain_loop(create_tiny_clip):
    model, tasks = create_model(create_tiny_clip()[1], replace(WHOLE, epochs=1, micro_batch=3))
    plain, local_net = deepcopy(create_tiny_clip()[0]), deepcopy(create_tiny_clip()[0].visual)
    discriminators = deepcopy(model.discriminators)
    pixels, labels, domains = (torch.cat(parts) for parts in zip(*tasks[:2], strict=True))
    shared, local = plain.encode_image(pixels), local_net(pixels)
    text = plain.encode_text(clip_model.tokenize([f"a photo of a {c}." for c in CLASSES]), True)
    cosines = F.normalize(torch.cat([local, shared], 1)) @ text.repeat(1, 2).T / 2**0.5
    loss = F.cross_entropy(plain.logit_scale.exp() * cosines, labels)
    loss = loss + 0.1 * (F.normalize(shared) * F.normalize(local)).sum(1).square().mean()
    for name, targets in {"domain": domains, "task": torch.arange(16) // 8}.items():
        logits = discriminators[name](F.normalize(shared) * 32**0.5)
        loss = loss - 0.05 * F.cross_entropy(logits, targets)
    loss.backward()
    gradients = compute_gradients(model, tasks[:2])
    for name, weight in {
        "global_net.body.stem.0.conv.weight": plain.visual.conv1.weight,
        "global_net.body.stages.1.0.unit2.norm.weight": plain.visual.layer2[0].bn2.weight,
        "local_nets.1.pool.k_proj.weight": local_net.attnpool.k_proj.weight,
        "tower.blocks.0.up.weight": plain.transformer.resblocks[0].mlp.c_fc.weight,
    }.items():
        assert (gradients[name] - weight.grad).norm() < 1e-3 * weight.grad.norm(), name


def test_micro_batch_bounds_the_stored_activations_of_the_fast_recipe(create_tiny_clip):
    def measure_saved_elements(micro_batch):
        settings = replace(QUICK, whole_nets=True, min_steps=1, micro_batch=micro_batch)
        model, tasks = create_model(create_tiny_clip()[1], settings)
        model.seen[:] = True
        sizes = []

        def record_size(tensor):
            sizes.append(tensor.numel() * (tensor.dim() == 4 and tensor.shape[1] != 3))
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
            model.train_networks(tasks[:1])
        return sum(sizes)

    assert measure_saved_elements(32) < measure_saved_elements(QUICK.batch_size) / 4


def test_replay_keeps_one_image_per_class_and_domain(create_tiny_clip):
    model, tasks = create_model(create_tiny_clip()[1], replace(QUICK, replay=1))
    calls = []
    model.train_networks = calls.append
    list(din.train(model, tasks))
    assert [len(task.labels) for task in calls[-1]] == [4, 4, 8]
    pairs = zip(calls[-1][0].labels.tolist(), calls[-1][0].domains.tolist(), strict=True)
    assert sorted(pairs) == [(0, 0), (0, 1), (3, 0), (3, 1)]


def test_routed_logits_use_the_task_s_local_net_for_all_classes(create_tiny_clip):
    model, tasks = create_model(create_tiny_clip()[1], QUICK)
    list(din.train(model, tasks[:2]))
    x = tasks[0].images[:3]
    shared = model.global_net(x)
    features = [torch.cat([model.local_nets[t](x)[t], shared[t]]) for t in (0, 1)] + [shared[2]]
    cosines = [F.cosine_similarity(z, model.text.repeat(1, len(z) // 32)) for z in features]
    actual = model.compute_routed_logits(x, torch.arange(3))
    torch.testing.assert_close(actual, torch.stack(cosines) / model.temperature, atol=1e-4, rtol=0)


def test_gate_keeps_frozen_clip_s_margin_between_seen_and_unseen(create_tiny_clip):
    model, tasks = create_model(create_tiny_clip()[1], QUICK)

    def compute_margins():
        logits = model.logits(tasks[2].images)
        return logits[:, TASKS[0]].amax(1) - logits[:, TASKS[1] + TASKS[2]].amax(1)

    expected = compute_margins()
    next(din.train(model, tasks))
    torch.testing.assert_close(compute_margins(), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("change", [{"local_nets.0.weight": None}, {"head.weight": torch.ones(1)}])
def test_state_with_missing_or_unexpected_keys_raises(create_tiny_clip, change):
    model, tasks = create_model(create_tiny_clip()[1], QUICK)
    next(din.train(model, tasks))
    state = {k: v for k, v in (model.get_learned_state() | change).items() if v is not None}
    with pytest.raises(RuntimeError, match=next(iter(change))):
        create_model(create_tiny_clip()[1], QUICK)[0].load_learned_state(state)


@given(st.integers(1, 40), st.integers(1, 50), st.integers(0, 3), st.integers(0, 5))
def test_batches_have_one_size_and_cover_each_epoch(count, size, epochs, min_steps):
    batches = din.shuffle_batches(count, size, epochs, min_steps)
    assert len(batches) >= min_steps and all(len(batch) == min(size, count) for batch in batches)
    uses = torch.cat([torch.zeros(0).long(), *batches]).bincount(minlength=count)
    assert uses.min() >= epochs and uses.max() - uses.min() <= 1


def train_as_rank(rank, file, directory):
    torch.distributed.init_process_group(
        "gloo", f"file://{directory}/store", rank=rank, world_size=2
    )
    runtime = Runtime(torch.device("cpu"), micro_batch=3, is_data_parallel=True)
    model, tasks = create_model(file, replace(WHOLE, batch_size=7, lr=1e-4), runtime)
    list(din.train(model, tasks[:2]))
    torch.save(model.logits(tasks[2].images), directory / f"{rank}.pt")
    torch.distributed.destroy_process_group()


def test_two_processes_match_one(create_tiny_clip, tmp_path):
    torch.multiprocessing.spawn(train_as_rank, (create_tiny_clip()[1], tmp_path), nprocs=2)
    model, tasks = create_model(
        create_tiny_clip()[1], replace(WHOLE, batch_size=7, lr=1e-4), Runtime(torch.device("cpu"))
    )
    before = model.logits(tasks[2].images)
    list(din.train(model, tasks[:2]))
    after = model.logits(tasks[2].images)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    assert torch.equal(first, second)
    assert (first - after).norm() < 0.01 * (before - after).norm()
