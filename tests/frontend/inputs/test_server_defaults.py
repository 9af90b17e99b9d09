"""What a request gets from the server's flags: its sampling settings, its template and the template's variables."""

import json
from pathlib import Path

import pytest

from tests.frontend.families import planned
from tests.frontend.inputs.test_prompts import ours
from tests.frontend.scripted import EOS
from tests.frontend.site import MODEL
from tokenyard.deploy.flags.options import ServeOptions
from tokenyard.deploy.planning.plan import model_settings
from tokenyard.frontend.inputs.model import load_any_model
from tokenyard.protocol.errors import SetupError

USER = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def served(folder):
    own = {"do_sample": False, "top_k": 20, "max_new_tokens": 30, "eos_token_id": 5}
    (folder / "generation_config.json").write_text(json.dumps(own))
    return lambda **flags: load_any_model(model_settings(ServeOptions(model=MODEL, **flags), folder))


def sent(model, **fields):
    ((request,),) = planned(model, **fields).worker_requests
    return request


def test_generation_config_vllm_drops_the_models_defaults_and_keeps_its_end_tokens(served):
    request = sent(served(generation_config="vllm"))
    assert (request.sampling.temperature, request.sampling.top_k, request.stopping.eos_tokens) == (1, None, {EOS, 5})
    assert request.stopping.max_tokens > 30


def test_another_folders_generation_config_replaces_the_models(served, tmp_path):
    (other := tmp_path / "other").mkdir()
    with pytest.raises(SetupError, match=r"Cannot read .*other/generation_config\.json"):
        served(generation_config=str(other))
    (other / "generation_config.json").write_text('{"top_p": 0.5}')
    sampling = sent(served(generation_config=str(other))).sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p) == (1, None, 0.5)


def test_overrides_come_between_the_models_defaults_and_the_request(served):
    model = served(override_generation_config={"temperature": 0.5, "top_p": 0.25})
    sampling = sent(model, top_p=0.75).sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p) == (0.5, 20, 0.75)


def test_an_overridden_max_new_tokens_is_a_limit_and_the_models_own_is_not(served):
    limited = served(override_generation_config={"max_new_tokens": 10})
    assert [sent(limited, max_tokens=asked).stopping.max_tokens for asked in (None, 4, 99)] == [10, 4, 10]
    assert sent(served(), max_tokens=99).stopping.max_tokens == 99


def test_an_override_that_is_bad_stops_the_start_and_one_that_is_unknown_is_named(served, caplog):
    with pytest.raises(SetupError, match=r"^--override-generation-config is malformed.*top_p"):
        served(override_generation_config={"top_p": 2})
    served(override_generation_config={"temprature": 0.5, "num_beams": 2})
    assert caplog.messages[-1].endswith("--override-generation-config: num_beams, temprature")


def test_an_inline_template_gets_the_default_variables_unless_the_request_sets_them(served):
    template = "//{{ enable_thinking }} {{ tone }} {{ messages[0].content }}"
    model = served(chat_template=template, default_chat_template_kwargs={"enable_thinking": False, "tone": "dry"})
    assert ours(model, USER) == "//False dry Hi"
    assert ours(model, USER, chat_template_kwargs={"tone": "warm"}, reasoning_effort="high") == "//True warm Hi"


def test_a_template_without_markup_is_a_files_name(served, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(SetupError, match=r"Cannot read .*/own\.jinja"):
        served(chat_template="~/own.jinja")
    Path(tmp_path, "own.jinja").write_text("{{ messages[0].content }}!")
    assert ours(served(chat_template="~/own.jinja"), USER) == "Hi!"
