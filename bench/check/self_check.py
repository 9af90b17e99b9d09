"""Runs a GPU worker's self-check afresh, at a model's shapes."""

from pathlib import Path

import torch

from ...worker.models.checkpoint import Checkpoint
from ...worker.models.hf_config import HFConfig
from ...worker.models.registry import unsupported_reason
from ...worker.ops.cuda.device import read_properties
from ...worker.settings import EngineSettings
from ...worker.startup.devices import subject_of
from ...worker.startup.model_source import ModelSource
from .screen import show


def run_self_check(settings: EngineSettings, hf_config: HFConfig, dtype: torch.dtype) -> bool:
    """Shows each check's result, and returns whether all passed."""
    from ...worker.startup.self_check.verdict import TUNING_LIMIT_S, get_verdict  # it imports Triton

    source = None if unsupported_reason(hf_config) else ModelSource.read(settings, Checkpoint(Path(settings.folder)))
    properties = read_properties()
    subject = subject_of(settings, dtype, hf_config.get_text_config(decoder=True).vocab_size, source, properties)
    show("Self-check", f"on the {properties.name}; a first run also tunes, for up to {TUNING_LIMIT_S:.0f} s")
    verdict = get_verdict(subject, properties, recheck=True)
    if passed := [name for name in verdict.results if name not in verdict.failures]:
        show("", f"passed: {', '.join(passed)}")
    show("", *(f"FAILED: {name}, since {failure}" for name, failure in verdict.failures.items()))
    return not verdict.failures
