"""The table of methods. To add one, write its class here and enter it."""

from collections.abc import Iterable
from typing import Any

from din_cocoa import interface
from din_cocoa.algorithms import baselines, cocoa_adapter, din_adapter, finetuning
from din_cocoa.config import Run
from din_cocoa.encoders import backbones
from din_cocoa.interface import Method

CONTINUAL: dict[str, type[Method]] = {
    "din": din_adapter.DIN,
    "frozen": baselines.Frozen,
    "prototypes": din_adapter.Prototypes,
    "finetune": finetuning.Finetune,
    "ewc": finetuning.EWC,
    "mas": finetuning.MAS,
    "cumix": finetuning.CuMix,
    "cnzsl": baselines.CNZSL,
    "bdczsl": baselines.BDCZSL,
    "igczsl": baselines.IGCZSL,
    "gda": baselines.GDA,
    "rail": baselines.RAIL,
    "logistic": baselines.Logistic,
}
STAGED: dict[str, type[Method]] = {  # for the zsldg, zsl and dg settings
    "cocoa": cocoa_adapter.COCOA,
    "agg": cocoa_adapter.AGG,
    "mixup": cocoa_adapter.Mixup,
    "cumix": cocoa_adapter.CuMix,
    "fclswgan": cocoa_adapter.FCLSWGAN,
    "anchors": cocoa_adapter.Anchors,
    "frozen": baselines.Frozen,
}


def get_registry(setting: str) -> dict[str, type[Method]]:
    return CONTINUAL if setting == "continual" else STAGED


def get_method_class(run: Run) -> type[Method]:
    return get_registry(run.setting)[run.method]


def list_encoders(run: Run, settings: Any, rows: Iterable[str]) -> dict[str, str | None]:
    """Which encoders each row of scores uses. A network that trains has only the first."""
    first = run.backbone and backbones.split_backbone_name(run.backbone)[0]
    alone = {"frozen"}
    if get_method_class(run).first_encoder_only:
        alone.add(run.method)
    elif interface.trains_whole_nets(settings):
        alone.update(rows)
    return {row: first if row in alone else run.backbone for row in rows}
