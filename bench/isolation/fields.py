"""Requests that each have one field at ten times its usual size, for every field that has a size, in every API.

The usual sizes are a prompt of 700 tokens, an answer of 200, a chat of 50 messages, 12 tools, 12 choices, 32 prompts or
inputs, a schema of 20 properties, 20 stop strings, and one image of 3 megapixels.
"""

from collections.abc import Iterator

from .cases import (
    CODER,
    EMBEDDER,
    HELLO,
    RERANKER,
    VISION_MODEL,
    Case,
    Fields,
    distinct_ids,
    ids,
    image_url,
    labels,
    schema,
    turns,
    words,
)

_PROMPT_TOKENS, _ANSWER_TOKENS, _MESSAGES, _TOOLS = 7000, 2000, 501, 120
_CHOICES, _INPUTS, _PROPERTIES, _STOPS = 120, 320, 200, 200

_Variants = dict[str, Fields]
"""By the name of a case, the fields that it adds to its API's smallest request."""


def large_fields() -> dict[str, Case]:
    """The cases, each named `API.FIELD`."""
    embed, rerank = {"model": EMBEDDER}, {"model": RERANKER}
    apis: list[tuple[str, str, Fields, _Variants]] = [
        ("chat", "/v1/chat/completions", {"messages": HELLO, "max_tokens": 16}, _sampling() | _openai() | _chat()),
        ("completions", "/v1/completions", {"prompt": "x"}, _sampling() | _openai() | _completions()),
        ("responses", "/v1/responses", {"input": "x", "max_output_tokens": 16}, _sampling() | _responses()),
        ("messages", "/v1/messages", {"messages": HELLO, "max_tokens": 16}, _messages()),
        ("llama", "/completion", {"prompt": "x", "n_predict": 16}, _llama()),
        ("infill", "/infill", {"model": CODER, "n_predict": 16}, _infill()),
        ("images", "/v1/chat/completions", {"model": VISION_MODEL, "max_tokens": 16}, _images()),
        ("tokenize", "/tokenize", {}, _tokenize()),
        ("detokenize", "/detokenize", {}, _each(tokens=ids(10 * _PROMPT_TOKENS))),
        ("count_tokens", "/v1/messages/count_tokens", {}, _each(messages=turns(10 * _MESSAGES))),
        ("template", "/apply-template", {}, _each(messages=turns(10 * _MESSAGES))),
        ("embeddings", "/v1/embeddings", embed | {"truncate": True}, _embeddings()),
        ("rerank", "/v1/rerank", rerank | {"query": "x", "truncate": True}, _rerank()),
        ("score", "/v1/score", rerank, {"pairs": {"queries": _texts(), "documents": _texts()}}),
    ]
    return {
        f"{api}.{name}": _case(path, smallest | fields)
        for api, path, smallest, variants in apis
        for name, fields in variants.items()
    }


def _case(path: str, body: Fields) -> Case:
    """A case for a request. One with `min_tokens` gets exactly that many for each choice, so its length is checked."""
    if "min_tokens" not in body:
        return Case(path, body)
    prompts = len(prompt) if isinstance(prompt := body.get("prompt"), list) else 1
    return Case(path, body, body["min_tokens"] * body.get("n", 1) * prompts)


def _each(**fields: object) -> _Variants:
    return {name: {name: value} for name, value in fields.items()}


def _exactly(tokens: int, limit: str = "max_tokens") -> Fields:
    return {limit: tokens, "min_tokens": tokens}


def _texts() -> list[str]:
    return [words(20) for _ in range(_INPUTS)]


def _stops() -> list[str]:
    return [f"<stop {number}>" for number in range(_STOPS)]


def _grammar() -> str:
    return "root ::= " + " | ".join(f'"{label}" [0-9]+' for label in labels(_PROPERTIES))


def _variables() -> Fields:
    return {f"variable_{number}": words(10) for number in range(50)}


def _tools(schema_key: str) -> Iterator[Fields]:
    parameters = {"type": "object", "properties": {"query": {"type": "string"}}}
    return ({"name": f"f{number}", schema_key: parameters} for number in range(_TOOLS))


def _sampling() -> _Variants:
    """The fields that OpenAI's three APIs share."""
    return _each(
        logit_bias=dict.fromkeys(distinct_ids(3000), 1),
        allowed_token_ids=distinct_ids(10_000),
        bad_words=[words(2) for _ in range(1000)],
        stop=_stops(),
        stop_token_ids=distinct_ids(40),
        repetition_detection={"max_pattern_size": 200, "min_count": 3},
        request_id="r" * 250,
        cache_salt="s" * 430,
    )


def _openai() -> _Variants:
    """The fields that chats and completions share."""
    return {
        "n": {"n": _CHOICES} | _exactly(16),
        "logprob_token_ids": {"logprob_token_ids": distinct_ids(100), "logprobs": True} | _exactly(200),
    } | _each(
        response_format={"type": "json_schema", "json_schema": {"name": "form", "schema": schema(_PROPERTIES)}},
        structured_outputs={"json": schema(_PROPERTIES + 1)},  # a frontend remembers a schema that it has seen
        guided_json=schema(_PROPERTIES + 2),
        guided_regex="|".join(f"{label} [0-9]+" for label in labels(_PROPERTIES)),
        guided_choice=labels(_PROPERTIES),
        guided_grammar=_grammar(),
    )


def _chat() -> _Variants:
    tools = [{"type": "function", "function": each} for each in _tools("parameters")]
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools}}
    calls = [{"id": f"c{number}", "function": {"name": "f0", "arguments": "{}"}} for number in range(100)]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": words(8)} for call in calls]
    parts = [{"type": "text", "text": words(10)} for _ in range(_MESSAGES)]
    thought = {"role": "assistant", "content": "Hi", "reasoning_content": words(_PROMPT_TOKENS)}
    variants: _Variants = {
        "content": {"messages": [{"role": "user", "content": parts}]},
        "tool_calls": {"messages": [*HELLO, {"role": "assistant", "tool_calls": calls}, *results]},
        "reasoning_content": {"messages": [*HELLO, thought, *HELLO]},
        "tool_choice": {"tools": tools, "tool_choice": allowed},
        "max_tokens": {"logprobs": True, "top_logprobs": 20} | _exactly(_ANSWER_TOKENS),
    }
    return variants | _each(messages=turns(_MESSAGES), tools=tools, chat_template_kwargs=_variables())


def _completions() -> _Variants:
    return {
        "prompt": {"prompt": words(_PROMPT_TOKENS)} | _exactly(16),
        "prompts": {"prompt": [words(100) for _ in range(_INPUTS)]} | _exactly(16),
        "prompt_logprobs": {"prompt": ids(_PROMPT_TOKENS), "prompt_logprobs": 20},
        "suffix": {"model": CODER, "suffix": words(_PROMPT_TOKENS)},
        "max_tokens": {"logprobs": 20} | _exactly(_ANSWER_TOKENS),
    }


def _responses() -> _Variants:
    tools = [{"type": "function", **each} for each in _tools("parameters")]
    allowed = {"type": "allowed_tools", "mode": "required", "tools": tools}
    return {
        "tool_choice": {"tools": tools, "tool_choice": allowed},
        "max_output_tokens": _exactly(_ANSWER_TOKENS, "max_output_tokens"),
    } | _each(
        input=turns(_MESSAGES),
        instructions=words(_PROMPT_TOKENS),
        tools=tools,
        text={"format": {"type": "json_schema", "name": "form", "schema": schema(_PROPERTIES + 3)}},
        include=["reasoning.encrypted_content"] * 10,
        metadata=_variables(),
        chat_template_kwargs=_variables(),
    )


def _messages() -> _Variants:
    return {"max_tokens": _exactly(_ANSWER_TOKENS)} | _each(
        messages=turns(_MESSAGES),
        system=[{"type": "text", "text": words(_PROMPT_TOKENS // 20)} for _ in range(20)],
        stop_sequences=_stops(),
        tools=list(_tools("input_schema")),
        output_config={"format": {"type": "json_schema", "schema": schema(_PROPERTIES + 4)}},
        output_format={"type": "json_schema", "schema": schema(_PROPERTIES + 5)},
        context_management={"edits": [{"type": "clear_thinking_20251015"}] * 10},
        chat_template_kwargs=_variables(),
        cache_salt="s" * 430,
    )


def _llama() -> _Variants:
    return {"n_predict": {"n_predict": _ANSWER_TOKENS, "n_probs": 20, "ignore_eos": True}} | _each(
        prompt=words(_PROMPT_TOKENS),
        n_cmpl=_CHOICES,
        logit_bias=[[words(1), 1] for _ in range(3000)],
        stop=_stops(),
        grammar=_grammar(),
        json_schema=schema(_PROPERTIES + 6),
        samplers=["top_k"] * 30,
        response_fields=["timings/prompt_n"] * 50,
        cache_salt="s" * 430,
    )


def _infill() -> _Variants:
    return _each(
        input_prefix=words(_PROMPT_TOKENS),
        input_suffix=words(_PROMPT_TOKENS),
        input_extra=[{"filename": f"f{number}.py", "text": words(40)} for number in range(160)],
        prompt=words(100),
    )


def _images() -> _Variants:
    def showing(*urls: str) -> Fields:
        parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
        return {"messages": [{"role": "user", "content": parts}]}

    return {"pixels": showing(image_url(6400, 4800)), "count": showing(*(image_url(4000, 750) for _ in range(10)))}


def _tokenize() -> _Variants:
    """The cases of /tokenize. Their texts are ten times as long as a prompt, since they need not fit the context."""
    text = words(10 * _PROMPT_TOKENS)
    return {
        "content": {"content": text, "with_pieces": True},
        "prompt": {"prompt": text, "return_token_strs": True},
        "messages": {"messages": turns(10 * _MESSAGES)},
    }


def _embeddings() -> _Variants:
    return {"input": {"input": _texts()}, "text": {"input": words(_PROMPT_TOKENS)}}


def _rerank() -> _Variants:
    return _each(documents=_texts(), texts=_texts()) | {"query": {"query": words(200), "documents": [words(20)] * 4}}
