"""Which model answers to a name."""

from dataclasses import replace

import pytest

from tests.frontend.site import MODEL, running_site
from tokenyard.frontend.core.errors import UnknownModel
from tokenyard.frontend.inputs.model import PoolingModel, load_any_model
from tokenyard.frontend.inputs.registry import ModelRegistry
from tokenyard.frontend.settings import ModelSettings


def test_a_model_may_answer_to_any_name_and_replies_with_its_own(smollm2):
    body = {"model": "claude-haiku-4-5", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    with running_site(load_any_model(ModelSettings(MODEL, str(smollm2), aliases=("*", "other")))) as site:
        site.add_worker()
        assert [site.post(path, body).json["model"] for path in ("/v1/messages", "/v1/chat/completions")] == [MODEL] * 2
        assert site.get("/v1/models/any/name").json["id"] == MODEL
        own, other = site.get("/v1/models").json["data"]
        assert (own["id"], own["alias_of"]) == (MODEL, None)
        assert other == own | {"id": "other", "alias_of": MODEL}


@pytest.mark.parametrize(
    ("asked", "chosen"),
    [
        ("claude-opus", "large"),
        ("claude-3-haiku-1", "small"),
        ("claude-haiku", "large"),
        ("claude-own", "claude-own"),
        ("opus[1m]", "small"),
        ("opus1", "claude-own"),
    ],
)
def test_the_most_specific_name_wins_among_the_models_that_can_do_the_job(model, asked, chosen):
    embedder = PoolingModel("embedder", model.tokenizer, {}, {"embed"}, None, aliases=("*",))
    aliases = {"claude-own": ("*",), "large": ("claude-*", "claude-haiku"), "small": ("claude-*haiku*", "opus[1m]")}
    registry = ModelRegistry([embedder, *(replace(model, name=name, aliases=aliases[name]) for name in aliases)])
    assert registry.generator(asked, "chat").name == chosen
    assert registry.pooler("text-embedding-3-small", "embed") is embedder


def test_a_name_that_matches_no_alias_is_unknown(model):
    with pytest.raises(UnknownModel, match="'gpt-5' is not served"):
        ModelRegistry([replace(model, aliases=("claude-*",))]).generator("gpt-5", "chat")
