"""Refuses flags that cannot work together or on this machine, before anything is downloaded or started for them."""

import logging
import re
from collections.abc import Sequence

import msgspec

from ...protocol.errors import SetupError
from ...worker.hf_overrides import check_overrides
from ...worker.machine import format_bytes
from ...worker.settings import EngineSettings
from ..flags.options import EngineOptions, FleetOptions, ModelOptions, ServeOptions
from .child_check import check_in_child
from .layout import most_prefill_workers, on_gpus
from .plan import Plan

log = logging.getLogger(__name__)

_LIBRARY_BYTES = {"torch": 400 * 2**20, "simulated": 80 * 2**20}  # the least that one rank's process takes


def check_names(models: Sequence[ModelOptions]) -> None:
    names = [each.name for each in models]
    if twice := [name for name in names if names.count(name) > 1]:
        raise SetupError(
            f"Two models are named {twice[0]!r}. Give each its own name, in a [[models]] table of --config."
        )


def check_engine(options: EngineOptions, disaggregated: bool) -> None:
    check_overrides(options.hf_overrides or {})
    if disaggregated and not options.enable_prefix_caching:
        raise SetupError(
            "Prefill workers hand KV over through the prefix cache. Leave out --no-enable-prefix-caching, or them."
        )
    if (fraction := options.gpu_memory_fraction) is not None and not 0 < fraction <= 1:
        raise SetupError(f"--gpu-memory-fraction is {fraction:g}. Give a share above 0, up to 1.")
    _check_tiers(options)
    _check_drafts(options)
    if not options.enable_lora and (options.max_loras or options.max_cpu_loras or options.max_lora_rank):
        log.info("%s has no --enable-lora, so the limits on adapters do not apply to it.", options.name)


def _check_drafts(options: EngineOptions) -> None:
    if options.speculate == 0 and (options.draft_model is not None or options.draft_ngrams):
        raise SetupError("--speculate 0 turns drafts off. Leave out --draft-model and --draft-ngrams, or it.")
    if options.draft_model is None:
        if options.draft_revision is not None or options.draft_quantize != "none":
            raise SetupError("--draft-revision and --draft-quantize are for a draft model. Add --draft-model.")
    elif options.engine == "simulated":
        raise SetupError("--engine simulated runs no model. Leave out --draft-model.")


def _check_tiers(options: EngineOptions) -> None:
    for flag, gib in ("--kv-offloading-size", options.kv_offloading_size), ("--kv-disk-size", options.kv_disk_size):
        if gib is not None and not 0 <= gib < 2**30:
            raise SetupError(f"{flag} is {gib:g}. Give a size in GiB, such as 16 or 0.5.")
        if gib and not options.enable_prefix_caching:
            raise SetupError(f"{flag} extends the prefix cache. Leave out --no-enable-prefix-caching, or it.")
    if bool(options.kv_disk_path) != bool(options.kv_disk_size):
        raise SetupError("A disk tier needs both --kv-disk-path and a --kv-disk-size above 0. Give both, or neither.")


def check_disaggregation(models: Sequence[ServeOptions]) -> None:
    if models[0].disaggregate == "always" and not any(map(most_prefill_workers, models)):
        raise SetupError("--disaggregate always needs a prefill worker. Add --prefill-workers 1.")


def check_fleet(models: Sequence[FleetOptions], gpus: int) -> None:
    """Refuses worker counts and engine flags that conflict.

    `gpus` is checked only without `--ray-address`, since a cluster may yet gain more.
    """
    check_names(models)
    if not re.fullmatch(r"[\w.-]+", models[0].fleet_name):
        raise SetupError(f"--fleet-name is {models[0].fleet_name!r}. Use only letters, digits, dots and dashes.")
    for options in models:
        ranks, prefill = options.tensor_parallel, most_prefill_workers(options)
        check_engine(options, disaggregated=prefill > 0)
        workers = options.max_workers or options.workers or 1
        if options.engine == "simulated" and ranks > 1:
            raise SetupError("--engine simulated has no weights to divide. Leave out --tensor-parallel.")
        for kind, least, most in ("", options.workers or 1, workers), ("prefill-", options.prefill_workers, prefill):
            if least > most:
                raise SetupError(f"--max-{kind}workers is {most}, which is below --min-{kind}workers, {least}.")
        if options.ray_address is None and on_gpus(options, gpus) and (needed := (workers + prefill) * ranks) > gpus:
            raise SetupError(
                f"Too few GPUs: {needed} needed, {gpus} visible ({workers} workers, {prefill} prefill workers, "
                f"--tensor-parallel {ranks}). Ask for fewer, check CUDA_VISIBLE_DEVICES, or pass --device cpu."
            )


def check_configs(engines: Sequence[EngineSettings]) -> None:
    """Refuses a family or a format that cannot be served with these settings. Their folders need have no weights.

    It takes some seconds, so call it only to spare a download. Every worker checks the same as it starts.
    """
    if loading := [each for each in engines if each.kind != "simulated"]:
        check_in_child("tokenyard.worker.startup.config_check", "check_encoded", msgspec.json.encode(loading).decode())


def least_bytes(plan: Plan) -> int:
    """The memory that a plan's workers take at their most, besides their weights and their KV on the device."""
    return _library_bytes(plan) + _offloaded_bytes(plan)


def check_memory(plan: Plan, free_bytes: int) -> None:
    """Refuses more worker processes than the machine's memory holds.

    A worker checks that its own weights fit, but too many would exhaust the machine before any got that far.
    """
    ranks = sum(pool.max_ranks for pool in plan.pools)
    needed, offloaded = _library_bytes(plan), _offloaded_bytes(plan)
    if needed > free_bytes:
        raise SetupError(
            f"{ranks} worker processes need {format_bytes(needed)} of memory besides their weights, and "
            f"{format_bytes(free_bytes)} is free. Ask for fewer workers."
        )
    if needed + offloaded > free_bytes:
        raise SetupError(
            f"--kv-offloading-size comes to {format_bytes(offloaded)} over all the workers, and "
            f"{format_bytes(free_bytes - needed)} of memory is free for it."
        )


def _library_bytes(plan: Plan) -> int:
    return sum(pool.max_ranks * _LIBRARY_BYTES[pool.engine.kind] for pool in plan.pools)


def _offloaded_bytes(plan: Plan) -> int:
    return sum(
        pool.max_size * pool.engine.kv_offloading_bytes for pool in plan.pools if pool.engine.kind != "simulated"
    )
