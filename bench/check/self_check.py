"""Runs a GPU worker's self-check afresh, at a model's shapes."""

from pathlib import Path

import torch

from ...worker.models.config import read_config
from ...worker.models.hf_config import HFConfig
from ...worker.models.registry import unsupported_reason
from ...worker.models.tensor_parallel import TPGroup
from ...worker.ops.cuda.device import read_properties
from ...worker.settings import EngineSettings
from ...worker.startup.devices import subject_of
from ...worker.startup.self_check.subject import LayerShape
from .screen import show


def run_self_check(settings: EngineSettings, hf_config: HFConfig, dtype: torch.dtype) -> bool:
    """Shows each check's result, and returns whether all passed."""
    from ...worker.startup.self_check.verdict import TUNING_LIMIT_S, get_verdict  # it imports Triton

    layer = None
    if not unsupported_reason(hf_config):
        layer = LayerShape.of(read_config(Path(settings.folder), settings.hf_overrides), TPGroup())
    subject = subject_of(settings, dtype, hf_config.get_text_config(decoder=True).vocab_size, layer)
    properties = read_properties()
    show("Self-check", f"on the {properties.name}; a first run also tunes, for up to {TUNING_LIMIT_S:.0f} s")
    verdict = get_verdict(subject, properties, recheck=True)
    if passed := [name for name in verdict.results if name not in verdict.failures]:
        show("", f"passed: {', '.join(passed)}")
    show("", *(f"FAILED: {name}, since {failure}" for name, failure in verdict.failures.items()))
    return not verdict.failures
