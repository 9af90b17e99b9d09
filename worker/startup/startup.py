"""Makes the engine that the settings ask for, and warms it up. torch is imported only if that engine needs it."""

import socket
from pathlib import Path
from typing import Any

from msgspec import Struct

from ...protocol.blocks import BLOCK_SIZE
from ...protocol.checkpoint import convert_json
from ...protocol.generation import Generate, Sampling, Stopping
from ...protocol.model import ModelCard
from ...protocol.prompt import Prompt
from ...protocol.tasks import Task, read_task
from ..engine.engine import Engine
from ..engine.loop import AnyEngine
from ..engine.perf_stats import PerfStats
from ..engine.step import Limits
from ..hf_overrides import config_origin, read_fields, warn_of_new_keys
from ..runner.simulated import SIMULATED_BLOCK_BYTES, SimulatedRunner, Timing
from ..settings import EngineSettings
from .sizing import fitted_context, wanted_context


class _Dimensions(Struct):
    """All that a simulated engine reads of `config.json`."""

    vocab_size: int
    max_position_embeddings: int


# Gemma 3's published configs leave these to transformers' defaults, and importing that would import torch.
_TEXT_DEFAULTS = {"gemma3": {"vocab_size": 262_208, "max_position_embeddings": 131_072}}


def start_engine(settings: EngineSettings, rendezvous: socket.socket) -> AnyEngine:
    """Makes a worker's engine, warmed up. `rendezvous` is where the other ranks connect, if there are any."""
    task = read_task(Path(settings.folder))
    warn_of_new_keys(Path(settings.folder), settings.hf_overrides)
    if task == "generate" and settings.kind == "simulated":
        warm_up(simulated := _simulate(settings))
        return simulated
    from ..memory import freeze_gc

    engine = _start_generator(settings, rendezvous) if task == "generate" else _start_pooling(settings, task)
    freeze_gc()
    return engine


def _start_generator(settings: EngineSettings, rendezvous: socket.socket) -> Engine:
    from .loading import load
    from .ranks import lead

    engine = lead(settings, rendezvous) if settings.tensor_parallel > 1 else load(settings).engine()
    warm_up(engine)
    return engine


def _start_pooling(settings: EngineSettings, task: Task) -> AnyEngine:
    from .config_check import check_pooler
    from .pooling_loading import load_pooling_engine

    check_pooler(settings, task)
    return load_pooling_engine(settings, task)


def _simulate(settings: EngineSettings) -> Engine:
    timing = Timing.fixed(settings.simulated_step_s)
    model = _read_dimensions(Path(settings.folder), settings.hf_overrides)
    token_bytes = timing.kv_bytes_per_token
    blocks = (settings.kv_cache_memory_bytes or timing.kv_tokens * token_bytes) // (token_bytes * BLOCK_SIZE)
    wanted = wanted_context(settings, model.max_position_embeddings)
    context = fitted_context(settings, wanted, blocks * BLOCK_SIZE, token_bytes)
    sequences, step_tokens = settings.max_num_seqs or 256, settings.max_num_batched_tokens or 8192
    limits = Limits(blocks, context, sequences, step_tokens, settings.speculate or 0)
    card = ModelCard(
        "simulated", BLOCK_SIZE, model.vocab_size, context, settings.prefix_caching, max_num_seqs=limits.sequences
    )
    return Engine(
        card, limits, SimulatedRunner(timing, model.vocab_size, BLOCK_SIZE, limits.drafts), SIMULATED_BLOCK_BYTES
    )


def _read_dimensions(folder: Path, overrides: dict[str, Any]) -> _Dimensions:
    """Those of the text model, which a multimodal config has in its `text_config`."""
    fields = read_fields(folder, overrides)
    if isinstance(text := fields.get("text_config"), dict):
        fields = fields | _TEXT_DEFAULTS.get(str(fields.get("model_type")), {}) | text
    return convert_json(fields, _Dimensions, config_origin(folder, overrides))


def warm_up(engine: Engine) -> None:
    """Runs two requests, which between them have every kernel compiled. The second gives the first rates."""
    outputs = min(4, engine.limits.model_len - 1)
    prompt = [0] * min(max(engine.limits.step_tokens // 4, 1), engine.limits.model_len - outputs)
    for attempt, (penalty, logprobs) in enumerate([(1.1, 1), (1, None)]):
        engine.stats = PerfStats()
        salted, sampling = (
            Prompt(prompt, f"warm-up {attempt}"),
            Sampling(top_k=8, top_p=0.9, repetition_penalty=penalty),
        )
        engine.run([Generate(attempt, salted, sampling, Stopping(outputs), logprobs=logprobs)])
