"""Measures what a draft model gains on chat with one client, and what it costs when its drafts are useless.

python -m tokenyard.bench.drafting [MODEL] [DRAFT_MODEL]
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Annotated, Any

import typer
from msgspec import structs
from transformers import AutoTokenizer

from ..deploy.planning.download import find_model
from ..protocol.errors import SetupError
from ..protocol.generation import Generate, Sampling, Stopping
from ..protocol.prompt import Prompt
from ..worker.engine.step import Bitmasks, ModelRunnerOutput, SchedulerOutput
from ..worker.kv_cache.allocation import BlockIds
from ..worker.runner.model_runner import ModelRunner
from ..worker.settings import EngineSettings
from ..worker.startup.loading import LoadedModel, load
from ..worker.startup.startup import warm_up
from .script import run_script

QUESTIONS = (
    "Why is the sky blue?",
    "I have a job interview tomorrow and I'm nervous. How should I prepare?",
    "Write a short story about a lighthouse keeper.",
    "What is the difference between a list and a tuple in Python?",
    "What can I cook tonight with rice, eggs and spinach?",
    "What caused the fall of the Roman Empire?",
    "Write an email to my landlord about a broken heater.",
    "How does compound interest work?",
)

GREEDY = Sampling(temperature=0)
USELESS = Sampling(temperature=100)
"""Sampling under which drafts are useless: all tokens are about equally likely, so two models seldom agree."""


@dataclass
class RunStats:
    """The time that one engine took on some requests, and the tokens, steps and drafts that it made."""

    total_s: float = 0
    drafting_s: float = 0
    tokens: int = 0
    steps: int = 0
    drafts: int = 0  # that were given a row


class _InstrumentedEngine:
    """An engine on the CPU. This object is also that engine's `Runner`: it counts each call, and passes it on."""

    lookahead = 0

    def __init__(self, loaded: LoadedModel) -> None:
        self._runner, self._engine, self._stats = loaded.runner, loaded.engine(self), RunStats()
        warm_up(self._engine)

    def answer(self, request: Generate, stats: RunStats) -> list[int]:
        self._stats, started_s = stats, time.perf_counter()
        tokens = [token for delta in self._engine.run([request])[request.attempt] for token in delta.tokens]
        stats.total_s += time.perf_counter() - started_s
        stats.tokens += len(tokens)
        return tokens

    def forward(self, step: SchedulerOutput) -> None:
        self._stats.steps += 1
        self._stats.drafts += sum(max(chunk.num_samples - 1, 0) for chunk in step.chunks)
        self._runner.forward(step)

    def sample(self, bitmasks: Bitmasks) -> Callable[[], ModelRunnerOutput]:
        wait = self._runner.sample(bitmasks)
        started_s = time.perf_counter()
        output = wait()  # on a CPU the step has ended, so all that is left is to draft
        self._stats.drafting_s += time.perf_counter() - started_s
        return lambda: output

    def read_blocks(self, block_ids: BlockIds, out: memoryview) -> None:
        self._runner.read_blocks(block_ids, out)

    def write_blocks(self, block_ids: BlockIds, contents: memoryview) -> None:
        self._runner.write_blocks(block_ids, contents)


def compare(plain: _InstrumentedEngine, drafting: _InstrumentedEngine, requests: list[Generate]) -> str:
    """Has the engines take turns at the requests, and describes the outcome. Their tokens have to be equal."""
    slow, fast = RunStats(), RunStats()
    for request in requests:
        if plain.answer(request, slow) != drafting.answer(request, fast):
            raise SetupError("The two engines gave different tokens, so their times mean nothing.")
    return (
        f"{fast.tokens} tokens: {slow.tokens / slow.total_s:.1f} a second plainly and {fast.tokens / fast.total_s:.1f} "
        f"with drafts, {slow.total_s / fast.total_s:.2f}x. {fast.tokens - fast.steps} of {fast.drafts} drafts were "
        f"accepted. Proposing took {fast.drafting_s / fast.total_s:.1%} of the time."
    )


def _without_drafts(loaded: LoadedModel) -> LoadedModel:
    """The model with drafts off. It shares the weights and the cache, so only one engine may run at a time."""
    limits = structs.replace(loaded.limits, drafts=0)
    return structs.replace(loaded, limits=limits, runner=ModelRunner(loaded.runner.backend, limits))


def _requests(folder: Path, sampling: Sampling, max_tokens: int, attempts: Iterator[int]) -> list[Generate]:
    """A request for each question. Each has its own salt, so that neither engine finds a prefix in its cache."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    stopping = Stopping(max_tokens, eos_tokens=frozenset([tokenizer.eos_token_id]))
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts: Any = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    return [
        Generate(attempt, Prompt(prompt, str(attempt)), structs.replace(sampling, seed=attempt), stopping)
        for prompt, attempt in zip(prompts, attempts, strict=False)
    ]


def main(
    model: Annotated[str, typer.Argument()] = "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    draft_model: Annotated[str, typer.Argument(help="It is rounded to int8.")] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    questions: Annotated[int, typer.Option(min=1, max=len(QUESTIONS), help="Of chat, at first.")] = len(QUESTIONS),
    later_questions: Annotated[int, typer.Option(min=0, max=len(QUESTIONS), help="In each later part.")] = 3,
    max_tokens: Annotated[int, typer.Option(min=1)] = 80,
) -> None:
    """Runs greedy chat, then requests whose drafts are useless, and then chat again, all on the same two engines."""
    folder, draft_folder = (find_model(each, None, weights=True) for each in (model, draft_model))
    settings = EngineSettings(str(folder), max_model_len=1024 + max_tokens, kv_cache_memory_bytes=1 << 30)
    loaded = load(structs.replace(settings, draft_folder=str(draft_folder), draft_quantize="int8"))
    plain, drafting = _InstrumentedEngine(_without_drafts(loaded)), _InstrumentedEngine(loaded)
    parts = ("Chat", GREEDY, questions), ("Useless", USELESS, later_questions), ("Chat again", GREEDY, later_questions)
    attempts = count(100)
    for name, sampling, number in parts:
        if number:
            requests = _requests(folder, sampling, max_tokens, attempts)[:number]
            print(f"{name}, {compare(plain, drafting, requests)}", flush=True)


if __name__ == "__main__":
    run_script(main)
