"""Makes the engine that the settings ask for, and warms it up. torch is imported only if that engine needs it."""

import socket
from pathlib import Path

from ...protocol.generation import Generate, Sampling, Stopping
from ...protocol.prompt import Prompt
from ...protocol.tasks import Task, read_task
from ..engine.engine import Engine
from ..engine.loop import AnyEngine
from ..engine.perf_stats import PerfStats
from ..hf_overrides import warn_of_new_keys
from ..settings import EngineSettings
from .simulation import simulated_engine


def start_engine(settings: EngineSettings, rendezvous: socket.socket) -> AnyEngine:
    """Makes a worker's engine, warmed up. `rendezvous` is where the other ranks connect, if there are any."""
    task = read_task(Path(settings.folder))
    warn_of_new_keys(Path(settings.folder), settings.hf_overrides)
    if task == "generate" and settings.kind == "simulated":
        warm_up(simulated := simulated_engine(settings))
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
