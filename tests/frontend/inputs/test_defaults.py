"""What a request gets from the checkpoint's files: its sampling settings, its BOS and the end of its turn."""

import json
import logging

import pytest
import tokenizers
from tokenizers.processors import TemplateProcessing

from tests.frontend.families import TEMPLATES, planned
from tests.frontend.inputs.test_prompts import edit_json
from tests.frontend.inputs.test_requests import request_for
from tests.frontend.scripted import EOS
from tests.frontend.site import MODEL, running_site
from tokenyard.frontend.core.ranges import BAN
from tokenyard.frontend.inputs.model import load_model
from tokenyard.frontend.text.chat_template import ChatTemplate
from tokenyard.frontend.text.tokenizer import Tokenizer
from tokenyard.frontend.text.turn_end import missing_turn_end
from tokenyard.protocol.generation import Sampling

BOS, HI, PARIS = 1, 26843, 7042
USER = [{"role": "user", "content": "Hi"}]
BODIES = {
    "/v1/chat/completions": {"messages": USER},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": USER},
    "/completion": {"prompt": "Hi"},
}


def with_generation_config(folder, **config):
    (folder / "generation_config.json").write_text(json.dumps(config))
    return load_model(MODEL, folder)


def test_unset_values_come_from_the_generation_config(folder):
    config = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": None, "eos_token_id": [5, 6]}
    with running_site(with_generation_config(folder, **config)) as site:
        site.add_worker()
        request = request_for(site, site.chat, seed=0, top_k=3, temperature=None)
    assert request.sampling == Sampling(temperature=0.6, top_k=3)
    assert request.stopping.eos_tokens == {EOS, 5, 6}


def test_every_route_takes_the_generation_configs_values_and_props_gives_them(folder):
    sampling = {"top_k": 1, "repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.25}
    limits = {"max_new_tokens": 24, "min_new_tokens": 2, "stop_strings": "Q:", "do_sample": False}
    bans = {"suppress_tokens": [PARIS, 10**6], "bad_words_ids": [[9]], "sequence_bias": [[[8], 1.5]]}
    with running_site(with_generation_config(folder, **sampling, **limits, **bans)) as site:
        worker = site.add_worker()
        site.say("One, two, three\nQ: more")
        for path, body in BODIES.items():
            reply, request = site.post(path, body), worker.requests[-1]
            assert ("three" in reply.text, "more" in reply.text) == (True, False), path
            assert {name: getattr(request.sampling, name) for name in sampling} == sampling, path
            assert request.sampling.temperature == 0, path
            assert request.sampling.logit_bias == {PARIS: -BAN, 9: -BAN, 8: 1.5}, path
            assert (request.stopping.max_tokens, request.stopping.min_tokens) == (24, 2), path
        params = site.get("/props").json["default_generation_settings"]["params"]
        own = request_for(site, site.chat, max_tokens=90, min_tokens=0, logit_bias={PARIS: 1})
    shown = [params[name] for name in ("top_k", "repeat_penalty", "temperature", "n_predict", "stop", "top_p")]
    assert shown == [1, 1.3, 0, 24, ["Q:"], 0.95]
    assert (own.stopping.max_tokens, own.stopping.min_tokens, own.sampling.logit_bias[PARIS]) == (90, 0, 1)


def test_the_models_stop_strings_yield_to_an_empty_list_and_to_a_grammar(folder):
    with running_site(with_generation_config(folder, stop_strings=["three"])) as site:
        site.add_worker()
        site.say("two three")
        answers = [site.chat(**fields) for fields in ({}, {"stop": []}, {"guided_choice": ["two three"]})]
        assert [answer.choices[0].message.content for answer in answers] == ["two ", "two three", "two three"]
        assert site.post("/completion", {"prompt": "Hi", "stop": []}).json["content"] == "two three"


def test_the_start_gives_the_defaults_and_names_the_keys_that_are_not_applied(folder, caplog):
    caplog.set_level(logging.INFO)
    idle = {"num_beams": 1, "use_cache": True, "transformers_version": "5", "bad_words_ids": [[9]], "min_length": None}
    with_generation_config(folder, top_k=1, max_new_tokens=24, no_repeat_ngram_size=3, typical_p=0.5, **idle)
    defaults, unsupported = (record for record in caplog.records if "generation_config.json" in record.message)
    assert defaults.message.endswith('top_k 1, logit_bias {"9": -1000000000.0}, max_tokens 24')
    assert (unsupported.levelname, unsupported.message.split(": ")[1]) == ("WARNING", "no_repeat_ngram_size, typical_p")


def test_with_no_generation_config_the_models_config_gives_the_values(folder):
    (folder / "generation_config.json").unlink()
    edit_json(folder / "config.json", temperature=0.5, text_config={"eos_token_id": 9})
    ((request,),) = planned(load_model(MODEL, folder)).worker_requests
    assert (request.sampling.temperature, request.stopping.eos_tokens) == (0.5, {EOS, 9})


def frame_with(folder, template):
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.post_processor = TemplateProcessing(template, special_tokens=[("BOS", BOS), ("EOS", EOS)])
    backend.save(str(folder / "tokenizer.json"))


@pytest.mark.parametrize(
    "ask_for_bos",
    [
        lambda folder: frame_with(folder, "BOS $A"),
        lambda folder: edit_json(folder / "tokenizer_config.json", add_bos_token=True),
        lambda folder: edit_json(folder / "config.json", model_type="gemma4_text"),
    ],
)
def test_a_text_gets_the_bos_that_its_model_needs_and_never_a_second(folder, ask_for_bos):
    ask_for_bos(folder)
    (folder / "chat_template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}")
    with running_site(load_model(MODEL, folder)) as site:
        worker = site.add_worker()

        def prompt(path, **body):
            assert site.post(path, body | {"max_tokens": 1}).status == 200
            return worker.requests[-1].prompt.tokens

        for path in ("/v1/completions", "/completion"):
            assert prompt(path, prompt="Hi") == prompt(path, prompt="<|im_start|>Hi") == [BOS, HI]
            assert prompt(path, prompt="<|im_start|>Hi", add_special_tokens=True) == [BOS, HI]
            assert prompt(path, prompt="Hi", add_special_tokens=False) == [HI]
            assert prompt(path, prompt=[HI]) == prompt(path, prompt=[HI], add_special_tokens=True) == [HI]
        assert prompt("/v1/chat/completions", messages=USER) == [BOS, HI]
        assert prompt("/v1/chat/completions", messages=USER, add_special_tokens=True) == [BOS, HI]
        assert site.post("/tokenize", {"prompt": "Hi"}).json["tokens"] == [BOS, HI]
        assert site.post("/tokenize", {"prompt": "Hi", "add_special_tokens": False}).json["tokens"] == [HI]
        assert site.post("/tokenize", {"content": "Hi"}).json["tokens"] == [HI]
        (echoed,) = site.complete("Hi", echo=True, max_tokens=0, logprobs=0).choices
    assert (echoed.text, echoed.logprobs.tokens, echoed.logprobs.text_offset) == ("Hi", ["<|im_start|>", "Hi"], [0, 0])


def test_a_text_gets_an_eos_only_on_request(folder):
    frame_with(folder, "BOS $A EOS")
    with running_site(load_model(MODEL, folder)) as site:
        site.add_worker()
        assert request_for(site, site.complete, "Hi").prompt.tokens == [BOS, HI]
        assert request_for(site, site.complete, "Hi", add_special_tokens=True).prompt.tokens == [BOS, HI, EOS]


def test_a_model_that_needs_no_bos_gets_none(shared_site):
    assert request_for(shared_site, shared_site.complete, "Hi").prompt.tokens == [HI]


def test_a_chat_ends_where_its_template_closes_the_turn_whatever_the_configs_say(folder, caplog):
    caplog.set_level(logging.INFO)
    for name in ("config.json", "generation_config.json"):
        edit_json(folder / name, eos_token_id=0)
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        edit_json(folder / name, eos_token="<|endoftext|>")
    with running_site(load_model(MODEL, folder)) as site:
        site.add_worker()
        site.say("Paris.<|im_end|>\n<|im_start|>user\nI am writing")
        (choice,) = site.chat().choices
        assert (choice.message.content, choice.finish_reason) == ("Paris.", "stop")
        assert request_for(site, site.complete).stopping.eos_tokens == {0}
    assert "closes an answer with <|im_end|>" in caplog.text


@pytest.mark.parametrize(
    ("name", "eos", "markers", "end"),
    [
        ("gemma3", "<eos>", ["<start_of_turn>", "<end_of_turn>"], "<end_of_turn>"),
        ("llama3", "<|end_of_text|>", ["<|eot_id|>", "<|start_header_id|>"], "<|eot_id|>"),
        ("phi3", "<|endoftext|>", ["<|end|>", "<|user|>", "<|assistant|>"], "<|end|>"),
        ("glm4_7", "<|endoftext|>", ["<|user|>", "<|assistant|>"], "<|user|>"),
        ("gptoss", "<|return|>", ["<|end|>", "<|start|>", "<|message|>"], None),  # <|end|> closes its reasoning too
        ("qwen3", "<|im_end|>", [], None),
    ],
)
def test_each_familys_end_of_turn_is_found(model, name, eos, markers, end):
    backend = tokenizers.Tokenizer.from_str(model.tokenizer.backend.to_str())
    backend.add_special_tokens([eos, *markers])
    template = ChatTemplate(TEMPLATES[name], name, {"bos_token": "", "eos_token": eos})
    found = missing_turn_end(template, Tokenizer(backend), {backend.token_to_id(eos)})
    assert found == (end and backend.token_to_id(end))
