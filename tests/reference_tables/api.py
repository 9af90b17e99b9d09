"""The tables of the routes, and of the fields that they refuse."""

import inspect
import re
from collections import defaultdict
from unittest import mock

from fastapi.routing import APIRoute

from tests.reference_tables.markdown import code, table
from tokenyard.frontend.api.anthropic import request as anthropic
from tokenyard.frontend.api.openai.chat import ChatRequest
from tokenyard.frontend.api.openai.completions import CompletionRequest
from tokenyard.frontend.api.openai.request import SamplingRequest
from tokenyard.frontend.api.openai.responses import ResponsesRequest
from tokenyard.frontend.api.pooling.embeddings import EmbeddingRequest
from tokenyard.frontend.api.pooling.pairs import PairsBody
from tokenyard.frontend.api.pooling.request import PoolingBody
from tokenyard.frontend.api.pooling.rerank import RerankRequest
from tokenyard.frontend.app import create_app


def routes():
    """A row for each route's function that has a docstring, with its paths and that docstring's first sentence."""
    paths = defaultdict(list)
    for route in create_app(mock.Mock())._api.routes:
        if isinstance(route, APIRoute) and route.endpoint.__doc__:
            paths[*route.methods, route.endpoint].insert(0, route.path_format)  # the last decorator is applied first
    rows = [
        (method, code(names), re.split(r"(?<=\.)\s", inspect.getdoc(function))[0])
        for (method, function), names in paths.items()
    ]
    return table(["Method", "Path", "Answer"], rows)


def own_refusals(body, base):
    return [field for field in body.unsupported if field not in base.unsupported]


def refused_fields():
    fields = {
        "Chat, completions and Responses": SamplingRequest.unsupported,
        "Chat": own_refusals(ChatRequest, SamplingRequest),
        "Completions": own_refusals(CompletionRequest, SamplingRequest),
        "Responses": own_refusals(ResponsesRequest, SamplingRequest),
        "Messages": anthropic._UNSUPPORTED,
        "Embeddings, reranking and scores": PoolingBody.unsupported,
        "Embeddings": own_refusals(EmbeddingRequest, PoolingBody),
        "Reranking and scores": own_refusals(PairsBody, PoolingBody),
        "Reranking": own_refusals(RerankRequest, PairsBody),
    }
    return table(["Routes", "Fields"], [(routes, code(sorted(names))) for routes, names in fields.items()])


TABLES = {"routes": routes(), "refused fields": refused_fields()}
