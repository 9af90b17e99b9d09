"""The examples that the API reference offers."""

import dataclasses

from huggingface_hub import snapshot_download
from msgspec.structs import replace

from tests.frontend.api.test_pooling import CARD
from tests.frontend.site import running_site
from tests.frontend.text.test_infill import QWEN, char_tokenizer
from tokenyard.frontend.api.reference import EXAMPLES
from tokenyard.frontend.inputs.model import load_any_model
from tokenyard.frontend.settings import ModelSettings
from tokenyard.frontend.text.infill import Infiller


def pooling_model(name, repository):
    return load_any_model(ModelSettings(name, snapshot_download(repository, allow_patterns=["*.json"])))


def test_each_route_with_a_body_has_an_example_that_works_as_it_is(model):
    embedder = pooling_model("embedder", "sentence-transformers/all-MiniLM-L6-v2")
    reranker = pooling_model("reranker", "cross-encoder/ms-marco-MiniLM-L6-v2")
    coder = dataclasses.replace(model, infiller=Infiller.find(char_tokenizer(QWEN)))
    with running_site(coder, embedder, reranker) as site:
        site.add_worker()
        site.add_worker(replace(CARD, max_model_len=64), model="embedder")
        site.add_worker(replace(CARD, max_model_len=64, dimensions=1), model="reranker").encode = lambda _: [0]
        statuses = {path: site.post(path, example).status for path, example in EXAMPLES.items()}
        paths = site.get("/openapi.json").json["paths"]
    with_body = {path for path in paths if "requestBody" in paths[path].get("post", {})}
    need_an_adapter = {"/v1/load_lora_adapter", "/v1/unload_lora_adapter"}  # so no body can work on every server
    assert statuses == dict.fromkeys(with_body - need_an_adapter, 200)
