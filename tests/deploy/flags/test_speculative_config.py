"""Every key of vLLM's `--speculative-config` is translated, noticed or refused."""

import json
import shlex

import pytest

from tokenyard.deploy.flags.options import ServeOptions
from tokenyard.deploy.flags.speculative_config import notices
from tokenyard.deploy.planning.checks import check_engine
from tokenyard.protocol.errors import SetupError

FULL = {"model": "a/b", "num_speculative_tokens": 4, "quantization": "int8", "revision": "v2", "method": "draft_model"}
OPTIONS = ServeOptions(model="m", draft_model="a/b", speculate=4, draft_quantize="int8", draft_revision="v2")


def test_json_dots_and_a_config_file_say_the_same(parse):
    dotted = " ".join(f"--speculative-config.{key} {value}" for key, value in FULL.items())
    table = "[speculative-config]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in FULL.items())
    assert parse("m", "-sc", json.dumps(FULL)) == parse("m", *shlex.split(dotted)) == OPTIONS
    assert parse("m", config=table) == OPTIONS
    assert notices(FULL) == []


@pytest.mark.parametrize(
    ("config", "options", "notice"),
    [
        ({"model": "eagles/b", "quantization": "awq"}, {"draft_model": "eagles/b"}, ".quantization. A checkpoint's"),
        ({"model": "a/b", "max_model_len": 9, "method": None}, {"draft_model": "a/b"}, ".max_model_len. The draft"),
        ({"method": "ngram", "num_speculative_tokens": 2, "model": "a/b"}, {"speculate": 2}, ".model. N-grams"),
        ({"method": "mtp", "num_speculative_tokens": 1}, {"draft_ngrams": True}, "'mtp' is not implemented"),
        ({"model": "a/EAGLE3-b", "own_key": 1}, {"draft_ngrams": True}, "'eagle' is not implemented"),
    ],
)
def test_what_has_no_effect_gets_a_notice(parse, config, options, notice):
    assert parse("m", "-sc", json.dumps(config)) == ServeOptions(model="m", **options)
    [line] = notices(config)
    assert notice in line


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"num_speculative_tokens": 3}, "needs a model to draft with"),
        ({"method": "draft_model"}, "and no model"),
        ({"model": ["a"]}, r"has \['a'\] as its model"),
        ({"model": "a/b", "num_speculative_tokens": -1}, "needs a whole number"),
        ({"model": "a/b", "quantization": "gguf"}, "quantization gguf is not supported"),
        ({"model": "a/b", "rejection_sample_method": "synthetic"}, "rejection_sample_method is not supported"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(parse, config, message):
    with pytest.raises(SetupError, match=message):
        parse("m", "-sc", json.dumps(config))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"draft_model": "a/b", "speculate": 0}, "--speculate 0 turns drafts off"),
        ({"draft_quantize": "int8"}, "Add --draft-model"),
        ({"draft_model": "a/b", "engine": "simulated"}, "Leave out --draft-model"),
    ],
)
def test_draft_flags_that_would_do_nothing_are_refused(options, message):
    with pytest.raises(SetupError, match=message):
        check_engine(ServeOptions(model="m", **options), disaggregated=False)
