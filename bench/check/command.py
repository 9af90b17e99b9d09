"""Runs the check's stages in order, and shows each one's findings."""

import contextlib
import gc
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from msgspec import structs

from ...deploy.flags.options import EngineOptions
from ...deploy.planning.checks import check_engine
from ...deploy.planning.download import find_local_model
from ...deploy.planning.gpus import count_gpus
from ...deploy.planning.layout import device_for, may_use_gpus
from ...deploy.planning.plan import engine_settings
from ...protocol.errors import SetupError
from ...protocol.tasks import read_task
from ...worker.hf_overrides import warn_of_new_keys
from ...worker.models.checkpoint import Checkpoint
from ...worker.models.decoder import MATRIX_ENDINGS
from ...worker.models.float16 import overflows_float16
from ...worker.models.formats.registry import read_format
from ...worker.models.formats.rounding import ROUNDINGS
from ...worker.models.hf_config import read_hf_config
from ...worker.models.registry import unsupported_reason
from ...worker.ops.cuda import choose_dtype
from ...worker.ops.cuda.device import read_properties
from ...worker.ops.cuda.plain_ops import has_fp8_arithmetic
from ...worker.ops.cuda.requirements import check_requirements
from ...worker.ops.plain.attention import FP8
from ...worker.settings import Device, EngineSettings
from ...worker.startup.config_check import check_generator
from ...worker.startup.loading import load
from ...worker.startup.startup import warm_up
from ..random_models import QWEN3_0_6B, SMOLLM2_135M, save_random_model
from .logprobs import Scored, compare, prose_prompts, random_prompts, score
from .machine import describe_machine
from .reference import Reference, Rounding
from .screen import show
from .self_check import run_self_check
from .speed import measure_speed

RANDOM_MODELS = {"cpu": ("SmolLM2-135M", SMOLLM2_135M), "cuda": ("Qwen3-0.6B", QWEN3_0_6B)}
"""For each device, the name and the config of the model to imitate if none is given."""


def run(options: EngineOptions) -> bool:
    """Returns whether everything passed. Raises `SetupError` for whatever would stop a worker's start."""
    check_engine(options, disaggregated=False)
    for label, line in describe_machine():
        show(label, line)
    device = device_for(options, count_gpus() if may_use_gpus(options) else 0)
    if device == "cuda":
        check_requirements(options.kernels)
    with _model(options, device) as (name, folder):
        settings = structs.replace(engine_settings(options, folder, device), speculate=0)
        check_generator(settings, ranks=1)
        hf_config, stored = read_hf_config(folder, settings.hf_overrides), read_format(folder, settings.hf_overrides)
        warn_of_new_keys(folder, settings.hf_overrides)
        is_native = not unsupported_reason(hf_config)
        rounding = _rounding(settings, is_native)
        types = f"{stored.quant_method} and {rounding}" if stored else str(rounding)
        show("Model", name, f"{'native' if is_native else 'transformers'} path on {device}: {types}")
        if device == "cuda" and settings.kernels != "torch":
            kernels_pass = run_self_check(settings, hf_config, rounding.activations)
        else:
            kernels_pass = True
            show("Self-check", "not needed: it is for a GPU's kernels")
        scored = _time_and_score(settings, has_tokenizer=options.model is not None)
        gc.collect()  # frees the engine's memory for the reference
        gaps = {} if stored else compare(Reference(folder, hf_config), rounding, scored)
    if stored:
        show("Logprobs", "NOT COMPARED: the reference reads no quantised checkpoint")
    else:
        show("Logprobs", "against transformers' in float32", *(f"{phase}: {gap}" for phase, gap in gaps.items()))
    faults = {
        "a kernel failed the self-check": not kernels_pass,
        "the logprobs differ by more than rounding": not all(gap.is_rounding for gap in gaps.values()),
    }
    found = " and ".join(filter(faults.get, faults))
    show("Result", f"FAILED: {found}" if found else "passed")
    return not found


@contextlib.contextmanager
def _model(options: EngineOptions, device: Device) -> Iterator[tuple[str, Path]]:
    """The name and the folder of the model that was given, or else of a temporary one with random weights."""
    if options.model is not None:
        folder = find_local_model(options.model, options.revision, options.download_dir)
        if (task := read_task(folder)) != "generate":
            raise SetupError(f"The check compares logprobs, and {options.model} is a model to {task}, which has none.")
        yield options.model, folder
        return
    if options.revision is not None:
        raise SetupError("--revision picks a version of MODEL. Give one, or leave it out.")
    name, fields = RANDOM_MODELS[device]
    with tempfile.TemporaryDirectory() as temporary:
        save_random_model(Path(temporary), fields, torch.device("cpu"))  # the card stays free for the self-check
        yield f"random weights in the shape of {name}", Path(temporary)


def _rounding(settings: EngineSettings, is_native: bool) -> Rounding:
    """The types that a worker with these settings computes in."""
    asked, checkpoint = getattr(torch, settings.dtype, None), Checkpoint(Path(settings.folder))
    if settings.device == "cuda":
        overflows = overflows_float16(read_hf_config(checkpoint.folder, settings.hf_overrides))
        weights = activations = choose_dtype(read_properties(), asked, checkpoint.dtype, overflows)
    elif is_native and settings.kernels != "torch":  # the CPU's kernels widen the weights as they multiply
        weights, activations = asked or checkpoint.exact_dtype(MATRIX_ENDINGS), torch.float32
    else:
        weights = activations = asked or torch.float32
    return Rounding(
        ROUNDINGS[settings.quantize].dtype if settings.quantize in ROUNDINGS else weights,
        activations,
        FP8 if settings.kv_cache_dtype == "fp8" else activations,
        settings.quantize == "fp8" and settings.device == "cuda" and has_fp8_arithmetic(read_properties(), activations),
    )


def _time_and_score(settings: EngineSettings, has_tokenizer: bool) -> list[Scored]:
    """Starts an engine as a worker would, shows its room and its speed, and returns its logprobs."""
    engine = load(settings).engine()
    context, cached_tokens = engine.limits.model_len, engine.limits.blocks * engine.card.block_size
    if has_tokenizer:
        prompts = prose_prompts(Path(settings.folder), context)
    else:
        prompts = random_prompts(engine.card.vocab_size, context)
    show("Room", f"a context of {context:,} tokens, and KV for {cached_tokens:,}")
    warm_up(engine)
    show("Speed", *measure_speed(engine, settings.device))
    return score(engine, prompts)
