"""Chooses the operations that a worker runs on: a CPU's or a GPU's, with their kernels or in plain torch."""

import logging

import torch

from ...protocol.errors import SetupError
from ..models.checkpoint import Checkpoint
from ..models.float16 import overflows_float16
from ..models.hf_config import read_hf_config
from ..models.tensor_parallel import TPGroup
from ..ops import Ops
from ..ops.cuda import choose_dtype
from ..ops.cuda.device import Device, DeviceProperties, Gpu, read_properties
from ..ops.cuda.plain_ops import PlainCudaOps
from ..ops.cuda.requirements import check_requirements
from ..ops.dtypes import type_name
from ..ops.plain.attention import FP8
from ..settings import EngineSettings
from .draft_source import read_draft_source
from .model_source import ModelSource
from .self_check.subject import LIBRARY_KERNELS, Subject

log = logging.getLogger(__name__)


def choose_ops(
    settings: EngineSettings,
    checkpoint: Checkpoint,
    matrix_endings: tuple[str, ...],
    vocab_size: int | None = None,
    source: ModelSource | None = None,
    tp: TPGroup = TPGroup(),  # noqa: B008
) -> Ops:
    """The operations that the settings ask for. A GPU's kernels are checked at the sizes given, if the model samples.

    Unless the settings name a type, a CPU takes one that rounds none of the matrices whose names have these endings.
    """
    if settings.reproducible and settings.kernels == "torch":
        raise SetupError("--reproducible cannot go with --kernels torch, whose rounding depends on the batch.")
    asked = None if settings.dtype == "auto" else getattr(torch, settings.dtype)
    if settings.device == "cpu":
        return _cpu_ops(settings, asked, checkpoint, matrix_endings)
    check_requirements("torch" if vocab_size is None else settings.kernels)
    overflows = overflows_float16(read_hf_config(checkpoint.folder, settings.hf_overrides))
    dtype = choose_dtype(read_properties(), asked, checkpoint.dtype, overflows)
    if settings.kernels == "torch" or vocab_size is None:
        return PlainCudaOps(Gpu(), dtype, settings.gpu_memory_fraction, _kv_dtype(settings))
    return checked_ops(settings, subject_of(settings, dtype, vocab_size, source, read_properties(), tp.tp_size), tp)


def subject_of(
    settings: EngineSettings,
    dtype: torch.dtype,
    vocab_size: int,
    source: ModelSource | None,
    properties: DeviceProperties,
    tp_size: int = 1,
) -> Subject:
    """What to check on a card, for a native model or, with no `source`, for one on the transformers path."""
    from .self_check.recording import record_uses  # it imports Triton

    uses = record_uses(source, dtype, properties, tp_size) if source else ()
    if settings.draft_folder:
        uses = tuple(dict.fromkeys(uses + record_uses(read_draft_source(settings), dtype, properties, tp_size=1)))
    fp8_kv = settings.kv_cache_dtype == "fp8"
    return Subject(vocab_size, uses, type_name(dtype), fp8_kv, settings.reproducible, tp_size, settings)


def checked_ops(settings: EngineSettings, subject: Subject, tp: TPGroup) -> Ops:
    """A GPU's kernels, tuned, with plain torch in place of any that has failed the self-check on any rank."""
    from ..ops.cuda.ops import CudaOps  # these import Triton, which has only now been found
    from ..ops.cuda.tiling import Launcher
    from .self_check.verdict import get_verdict

    verdict = get_verdict(subject, read_properties())  # before the card is opened, which may allow only one process
    device: Device = Gpu()
    failed = torch.tensor([[name in verdict.failures for name in subject.checks]], device=device.place)
    failed = tp.all_gather(failed.int(), dim=0).any(0)  # or the ranks might pad differently, and sample differently
    failures = {
        name: verdict.failures.get(name, "it failed on another rank")
        for name, has_failed in zip(subject.checks, failed.tolist(), strict=True)
        if has_failed
    }
    if failures and settings.reproducible:
        causes = "; ".join(f"{name}: {failure}" for name, failure in failures.items())
        raise SetupError(
            f"--reproducible cannot be kept on the {device.properties.name}. Its self-check failed. {causes}."
        )
    for name, failure in failures.items():
        other = "our own kernel" if name in LIBRARY_KERNELS else "plain torch"
        log.warning("%s has failed the self-check, so it falls back to %s, which is slower: %s.", name, other, failure)
    options = subject.kv_dtype, subject.reproducible, failures, Launcher(verdict.tilings)
    return CudaOps(device, subject.dtype, settings.gpu_memory_fraction, *options)


def _cpu_ops(
    settings: EngineSettings, asked: torch.dtype | None, checkpoint: Checkpoint, matrix_endings: tuple[str, ...]
) -> Ops:
    from ..ops.cpu import CpuOps  # here, so that a GPU's worker does without Numba
    from ..ops.cpu.device import PlainCpuOps

    share = settings.colocated_workers, settings.memory_share_bytes
    if settings.kernels == "torch":
        return PlainCpuOps(asked or torch.float32, _kv_dtype(settings), *share)
    if _kv_dtype(settings):
        raise SetupError("--kv-cache-dtype fp8 is for GPUs. The CPU's kernels keep their KV in float32.")
    return CpuOps(asked or checkpoint.exact_dtype(matrix_endings), *share)


def _kv_dtype(settings: EngineSettings) -> torch.dtype | None:
    return FP8 if settings.kv_cache_dtype == "fp8" else None
