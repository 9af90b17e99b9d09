"""The requests that the benchmark sends. Each is within the stated limits."""

import random
from typing import Any, Literal, NamedTuple, TypeAlias

from ..paragraphs import PARAGRAPHS
from ..workloads import TOKEN_IDS

GENERATOR = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"

Fault: TypeAlias = Literal["unread log", "full folder", "cleaned folder"]

_WORDS = sorted({word for paragraph in PARAGRAPHS for word in paragraph.split() if word.isalpha() and len(word) <= 4})
_HELLO = [{"role": "user", "content": "Hello"}]


class Case(NamedTuple):
    """A request, and the conditions under which it is sent."""

    path: str
    body: dict[str, Any]
    tokens: int | None = None  # that its full answer has, if that is known
    may_overflow: bool = False  # a 400 for a prompt that does not fit the context is a fair answer
    unread_s: float = 0.0  # how long its client waits before it reads
    repeats: int = 1
    fault: Fault | None = None


def _words(count: int) -> str:
    return " ".join(random.choices(_WORDS, k=count))


def _ids(count: int) -> list[int]:
    return random.choices(TOKEN_IDS, k=count)


def _distinct_ids(count: int) -> list[int]:
    return random.sample(range(1000, 40_000), count)


def _schema(properties: int) -> dict[str, Any]:
    names = [f"field_{number}" for number in range(properties)]
    kinds = {name: {"type": "string", "enum": [f"{name}_{each}" for each in range(4)]} for name in names}
    return {"type": "object", "properties": kinds, "required": names, "additionalProperties": False}


def _chat(turns: int) -> list[dict[str, str]]:
    return [{"role": ("user", "assistant")[turn % 2], "content": _words(8)} for turn in range(turns)]


def _exact(choices: int, tokens: int, **fields: Any) -> Case:
    """A completion or a chat, whose `choices` each run to exactly so many `tokens`."""
    path = "/v1/chat/completions" if "messages" in fields else "/v1/completions"
    usage = {"stream_options": {"include_usage": True}} if fields.get("stream") else {}
    return Case(path, {"max_tokens": tokens, "ignore_eos": True, **usage, **fields}, choices * tokens)


def _asking(**fields: Any) -> Case:
    return Case("/v1/chat/completions", {"messages": _HELLO, "max_tokens": 16, **fields})


def worst_cases(long_prompt: int, long_answer: int) -> dict[str, Case]:
    """Inputs in which the fields multiply, and faults of the machine. The two lengths are in tokens."""
    echo = {"echo": True, "logprobs": 20, "n": 128}
    unread = _exact(128, long_answer, messages=_HELLO, n=128, logprobs=True, top_logprobs=20, stream=True)
    short = _exact(1, 1, prompt="x")
    flood = [{"role": "developer", "content": _words(4)} for _ in range(110_000)]
    return {
        "echo": _exact(128, 1, prompt=_ids(long_prompt), **echo),
        "echo-streamed": _exact(128, 1, prompt=_ids(long_prompt), stream=True, **echo),
        "unread": unread._replace(unread_s=15),
        "developer": _asking(messages=[*flood, *_HELLO])._replace(may_overflow=True),
        "schema": _asking(guided_json=_schema(2000), n=128, max_tokens=4),
        "choices": _exact(4 * 128, 1, prompt=[_ids(long_prompt) for _ in range(4)], n=128),
        "labels": _asking(guided_choice=[f"label {number} {_words(2)}" for number in range(2500)]),
        "unread-log": short._replace(repeats=1000, fault="unread log"),
        "full-folder": short._replace(repeats=100, fault="full folder"),
        "cleaned-folder": short._replace(repeats=100, fault="cleaned folder"),
    }


def large_fields() -> dict[str, Case]:
    """Requests that each have one field at ten times its usual size."""
    parameters = {"type": "object", "properties": {"query": {"type": "string"}}}
    tools = [
        {"type": "function", "function": {"name": f"f{number}", "parameters": parameters}} for number in range(120)
    ]
    return {
        "prompt": _exact(1, 16, prompt=_words(7000)),
        "messages": _exact(1, 16, messages=_chat(501)),
        "tools": _asking(tools=tools, tool_choice="required"),
        "prompts": _exact(320, 16, prompt=[_words(100) for _ in range(320)]),
        "n": _exact(120, 16, prompt="x", n=120),
        "logprobs": _exact(1, 2000, messages=_HELLO, logprobs=True, top_logprobs=20),
        "prompt_logprobs": _exact(1, 1, prompt=_ids(7000), prompt_logprobs=20),
        "stop": _exact(1, 200, prompt="x", stop=[f"<stop {number}>" for number in range(200)]),
        "stop_token_ids": _asking(stop_token_ids=_distinct_ids(40)),
        "logit_bias": _exact(1, 16, prompt="x", logit_bias=dict.fromkeys(_distinct_ids(3000), 1)),
        "bad_words": _exact(1, 16, prompt="x", bad_words=[_words(2) for _ in range(1000)]),
        "allowed_token_ids": _exact(1, 16, prompt="x", allowed_token_ids=_distinct_ids(10_000)),
        "guided_json": _asking(guided_json=_schema(200)),
        "guided_regex": _asking(guided_regex="|".join(f"{_words(2)} [0-9]+" for _ in range(200))),
        "anthropic": Case("/v1/messages", {"messages": _chat(501), "max_tokens": 16}),
        "responses": Case("/v1/responses", {"input": _chat(501), "max_output_tokens": 16}),
        "llama": Case("/completion", {"prompt": _words(7000), "n_predict": 200, "n_probs": 20, "n_cmpl": 10}),
        "tokenize": Case("/tokenize", {"model": GENERATOR, "content": _words(70_000)}),
        "embeddings": Case("/v1/embeddings", {"model": EMBEDDER, "input": [_words(20) for _ in range(320)]}),
        "rerank": Case("/v1/rerank", {"model": RERANKER, "query": "x", "documents": [_words(20) for _ in range(320)]}),
    }
