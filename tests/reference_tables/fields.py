"""The tables of the fields that requests and keys may have."""

import inspect

import msgspec

from tests.reference_tables.markdown import code, table
from tokenyard.deploy.flags.named_keys import FIELDS
from tokenyard.frontend.api.anthropic.request import MessagesRequest
from tokenyard.frontend.api.llama.request import NativeCompletionRequest, NativeRequest
from tokenyard.frontend.api.llama.settings import Settings
from tokenyard.frontend.api.openai.chat import ChatRequest
from tokenyard.frontend.api.openai.completions import CompletionRequest
from tokenyard.frontend.api.openai.request import OpenAIRequest, SamplingRequest
from tokenyard.frontend.api.openai.responses import ResponsesRequest
from tokenyard.frontend.api.pooling.embeddings import EmbeddingRequest
from tokenyard.frontend.api.pooling.pairs import PairsBody
from tokenyard.frontend.api.pooling.request import PoolingBody
from tokenyard.frontend.api.pooling.rerank import RerankRequest
from tokenyard.frontend.api.pooling.score import ScoreRequest
from tokenyard.frontend.asgi.schemas import field_docstrings
from tokenyard.frontend.inputs.pooling import TextOptions
from tokenyard.frontend.keys import NamedKey


def request_fields(*structs):
    """The fields that these structs declare: a row for each that has a docstring, and then a list of the others."""
    names = [name for each in structs for name in inspect.get_annotations(each) if name in each.__struct_fields__]
    docstrings = {name: text for each in structs for name, text in field_docstrings(each).items()}
    rows = [(f"`{name}`", docstrings[name]) for name in names if name in docstrings]
    others = [name for name in names if name not in docstrings]
    return table(["Field", "Meaning"], rows + [("Also", code(others))] * bool(others))


def key_fields():
    defaults = msgspec.to_builtins(NamedKey("", ()).rights)

    def default(name):
        value = defaults.get(name.replace("-", "_"), "required")
        return "not set" if value is None else str(value).lower()

    return table(["Field", "Default", "Meaning"], [(f"`{k}`", default(k), v.meaning) for k, v in FIELDS.items()])


TABLES = {
    "sampling fields": request_fields(SamplingRequest),
    "shared fields": request_fields(OpenAIRequest),
    "chat fields": request_fields(ChatRequest),
    "completion fields": request_fields(CompletionRequest),
    "responses fields": request_fields(ResponsesRequest),
    "messages fields": request_fields(MessagesRequest),
    "llama.cpp fields": request_fields(NativeCompletionRequest, NativeRequest, Settings),
    "pooling fields": request_fields(TextOptions, PoolingBody),
    "embedding fields": request_fields(EmbeddingRequest),
    "rerank fields": request_fields(RerankRequest, PairsBody),
    "score fields": request_fields(ScoreRequest),
    "key fields": key_fields(),
}
