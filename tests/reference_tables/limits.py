"""The tables of the limits on a request and on a connection. The words are here, and the numbers are the code's."""

import re

import msgspec

from tests.reference_tables.markdown import table
from tokenyard.frontend.api.llama.request import MAX_STRINGS, InfillRequest
from tokenyard.frontend.api.openai.chat import ChatRequest
from tokenyard.frontend.api.pooling.embeddings import EmbeddingRequest
from tokenyard.frontend.asgi import bodies, connections
from tokenyard.frontend.core import prompts, ranges, tools
from tokenyard.frontend.images import fetching, loading
from tokenyard.frontend.inputs.pooling import MAX_INPUTS
from tokenyard.frontend.inputs.restrictions import MAX_RESTRICTED_IDS
from tokenyard.frontend.structured.grammar import checker
from tokenyard.frontend.text.repetition import MAX_PATTERN_TOKENS
from tokenyard.protocol.generation import MAX_TOP_LOGPROBS


def most(field, of="Items", body=ChatRequest):
    """The limit that a field's type puts on its "Items", or on the "Length" of its strings."""
    (schema,) = (msgspec.json.schema(each.type) for each in msgspec.structs.fields(body) if each.name == field)
    return f"{int(re.search(rf'max{of}.: ([0-9]+)', str(schema))[1]):,}"


REQUEST = {
    "Nesting of the body": f"{bodies.MAX_DEPTH} levels",
    "A prompt, an input to embed or rerank, or text to tokenize": f"{prompts.MAX_TEXT_CHARS:,} characters",
    "`n`, and prompts times `n`": f"{ranges.MAX_N}, and {prompts.MAX_CHOICES:,}",
    "Inputs to embed, or documents to rerank": f"{MAX_INPUTS:,}",
    "Stop strings": f"{ranges.MAX_STOPS}, of {ranges.MAX_STOP_CHARS:,} characters each",
    "`stop_token_ids`": most("stop_token_ids"),
    "`bad_words`": f"{most('bad_words')}, of {most('bad_words', 'Length')} characters each",
    "`allowed_token_ids`, or the tokens of `bad_words`, times the choices": f"{MAX_RESTRICTED_IDS:,}",
    "Alternatives in any logprobs": f"{MAX_TOP_LOGPROBS}, or {most('logprob_token_ids')} in `logprob_token_ids`",
    "`logit_bias`": f"{ranges.MAX_BIASES:,} entries",
    "`repetition_detection.max_pattern_size`": f"{MAX_PATTERN_TOKENS}",
    "`request_id`": (
        f"{most('request_id', 'Length')} characters, or {most('request_id', 'Length', EmbeddingRequest)} to embed or "
        "rerank"
    ),
    "`cache_salt`": f"{most('cache_salt', 'Length')} characters",
    "Tools": f"{tools.MAX_TOOLS:,}, with names of {tools.MAX_NAME_CHARS} characters",
    "A grammar with its strict schemas": (
        f"{checker.MAX_GRAMMAR_BYTES >> 10} KiB, and {checker.COMPILE_LIMIT_S:g} s to compile"
    ),
    "Images": (f"`--max-images`, with {loading.MAX_PIXELS:,} pixels in one and {loading.MAX_TOTAL_PIXELS:,} in all"),
    "Fetching its images": (
        f"{fetching.MAX_BYTES >> 20} MiB and {fetching.TIMEOUT_S} s, with {fetching.MAX_REDIRECTS} redirects each"
    ),
    "Strings in a prompt of llama.cpp's API": f"{MAX_STRINGS:,}",
    "`input_extra`, `response_fields`, `samplers`": ", ".join(
        f"{most(field, body=InfillRequest)} items" for field in ("input_extra", "response_fields", "samplers")
    ),
}

CONNECTION = [
    ("Connections to one frontend", f"Three quarters of `ulimit -Hn`, less {connections.SPARE_CONNECTIONS}", "503"),
    ("Headers", f"{connections.MAX_HEAD_BYTES >> 10} KiB, and {connections.HEAD_S} s to arrive", "431 or 408"),
    ("Body", f"{bodies.MAX_BODY_BYTES >> 20} MiB, and {connections.BODY_S} s to arrive", "413 or 408"),
    ("`[` and `{` in the body, even in strings", f"{bodies.MAX_BRACKETS:,}", "413"),
    ("An idle connection", "`--timeout-keep-alive`", "It is closed"),
    ("A client that reads nothing", f"{connections.UNREAD_S} s", "It is closed, and its request is cancelled"),
]

TABLES = {
    "request limits": table(["What", "Limit"], REQUEST.items()),
    "connection limits": table(["What", "Limit", "Past it"], CONNECTION),
}
