"""Execute a sweep, printing what each run will do and what it scored."""

import logging
import traceback
from collections.abc import Sequence

import torch

from din_cocoa.config import Run, RuntimeConfig
from din_cocoa.experiments import preflight, sweep
from din_cocoa.inputs.splits import Split
from din_cocoa.reporting import results, tables
from din_cocoa.utils import devices, distributed
from din_cocoa.utils.errors import EXPECTED_ERRORS, InputError

logger = logging.getLogger(__name__)
PART_TITLES = {
    "train": "train",
    "validation": "validation",
    "test": "held out",
    "seen_test": "held out, of seen classes",
}


def format_examples(names: Sequence[str], count: int = 6) -> str:
    return ", ".join(names[:count]) + (f" and {len(names) - count} more" * (len(names) > count))


def describe_plan(
    recipe: str | None, estimate: preflight.DiskEstimate, device: torch.device
) -> str:
    other_recipe = "fast" if recipe == "paper" else "paper"
    line = f"On {devices.describe_device(device)}, with recipe {recipe}"
    line += f" (the other is --recipe {other_recipe})."
    if (size := estimate.download_bytes) != 0:
        amount = f"{size / 1e9:.1f} GB" if size else "an unpublished amount"
        disk_gb = sum(required for _, required in estimate.required_bytes) / 1e9
        line += f" It downloads {amount} into {estimate.data_directory},"
        line += f" and needs about {disk_gb:.0f} GB of disk."
    return line


def describe_split(split: Split, run: Run) -> str:
    lines = [f"{len(split.classes)} classes: {format_examples(split.classes, 4)}"]
    if run.setting == "continual":
        lines[0] += f"; in {run.tasks} tasks"
        smallest = len(split.classes) // (run.tasks or 1)
        if min(map(len, split.tasks or ()), default=smallest) == 1:
            lines.append("a task of one class always scores 100 under task_known: use fewer tasks")
    elif run.setting != "dg":
        unseen = [split.classes[label] for label in split.unseen or ()]
        lines.append(f"{len(unseen)} unseen: {format_examples(unseen, 4)}")
    for name, title in PART_TITLES.items():
        if records := getattr(split, name):
            domains = format_examples(sorted({record.domain for record in records}))
            example = f", such as {records[0].path}" if split.source_rows else ""
            lines.append(f"{title}: {len(records)} images from {domains}{example}")
    return "\n".join(f"  {line}" for line in lines)


def run_and_print(run: Run, runtime_config: RuntimeConfig, device: torch.device) -> None:
    prepared = sweep.prepare_run(run, runtime_config, device)
    if distributed.is_main_process():
        title = results.format_title(prepared.config)
        print(title, describe_split(prepared.split, prepared.run), sep="\n", flush=True)
    sweep.execute_run(prepared, runtime_config, device)
    if distributed.is_main_process():
        summary = tables.format_run_summary(results.load_result(prepared.result_file))
        print(f"{summary}\n{prepared.result_file}\n", flush=True)


def run_sweep(runs: Sequence[Run], runtime_config: RuntimeConfig) -> None:
    """Of several runs, one that fails is reported and the others continue."""
    preflight.check_gpu(runs, runtime_config)
    device = devices.select_device(runtime_config.device)
    runs = [sweep.resolve_defaults(run, device) for run in runs]
    whole_network_runs = [run for run in runs if sweep.trains_whole_networks(run, device)]
    estimate = preflight.estimate_disk(runs, whole_network_runs, runtime_config)
    print(describe_plan(runs[0].recipe, estimate, device), flush=True)
    preflight.check_disk(estimate)
    preflight.fetch_backbones(runs)

    failure_count = 0
    for run in sweep.assign_runs(runs, runtime_config, device):
        try:
            run_and_print(run, runtime_config, device)
        except Exception as error:
            if len(runs) == 1 or isinstance(error, BrokenPipeError):
                raise
            if not isinstance(error, EXPECTED_ERRORS):
                traceback.print_exc()
            logger.error("%s on %s, seed %d, failed: %s\n", run.method, run.target, run.seed, error)
            distributed.synchronize_after_failure()
            failure_count += 1
    if failure_count:
        raise InputError(
            f"{failure_count} of {len(runs)} runs failed; the same command retries only those"
        )
