"""`--hf-overrides` gives the model that the same edit of config.json gives."""

import json
import shutil

import pytest

from tests.worker.checkpoints import edit_config, make_checkpoint, make_encoder
from tests.worker.models.test_models import assert_like_transformers
from tests.worker.requests import random_prompt
from tokenyard.protocol.errors import SetupError
from tokenyard.worker.hf_overrides import read_fields, warn_of_new_keys
from tokenyard.worker.models.hf_config import read_hf_config
from tokenyard.worker.settings import EngineSettings
from tokenyard.worker.startup.config_check import check_generator
from tokenyard.worker.startup.startup import start_engine

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
LINEAR = {"rope_type": "linear", "factor": 2.0}


def with_config(folder, **fields):
    (folder / "config.json").write_text(json.dumps(fields))
    return folder


def test_yarn_stretches_the_context_and_gives_transformers_logits(tiny, tmp_path, make_engine):
    edited = shutil.copytree(tiny, tmp_path / "edited")
    edit_config(edited, rope_parameters=read_fields(tiny)["rope_parameters"] | YARN)
    engine = make_engine(hf_overrides={"rope_scaling": YARN}, max_model_len=4096)
    assert engine.card.max_model_len == 4096 > read_fields(tiny)["max_position_embeddings"]
    assert_like_transformers(edited, engine, random_prompt(40))


def test_overrides_enter_the_identity_in_any_order(make_engine):
    first, second = {"rms_norm_eps": 1e-3}, {"rope_theta": 500.0}
    plain, one, both, swapped = (
        make_engine(hf_overrides=each).card.identity for each in ({}, first, first | second, second | first)
    )
    assert len({plain, one, both}) == 3 and both == swapped


@pytest.mark.parametrize(
    "make", [make_encoder, lambda folder: make_checkpoint(folder, "phi")], ids=["embedder", "transformers"]
)
def test_overrides_reach_the_other_kinds_of_engine(tmp_path, make):
    folder = make(tmp_path)
    with pytest.raises(SetupError, match=r"config\.json implies"):
        start_engine(EngineSettings(str(folder), hf_overrides={"vocab_size": 999}), None)


def test_a_simulated_engine_takes_the_overridden_context(tiny):
    settings = EngineSettings(str(tiny), "simulated", hf_overrides={"max_position_embeddings": 77})
    assert start_engine(settings, None).card.max_model_len == 77


@pytest.mark.parametrize(
    "layout",
    [{"rope_theta": 5.0, "rope_scaling": LINEAR}, {"rope_parameters": LINEAR | {"rope_theta": 5.0}}],
    ids=["transformers 4", "transformers 5"],
)
@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"rope_scaling": YARN}, YARN | {"rope_theta": 5.0}),
        ({"rope_parameters": YARN}, YARN | {"rope_theta": 5.0}),
        ({"rope_parameters": YARN | {"rope_theta": 7.0}}, YARN | {"rope_theta": 7.0}),
        ({"rope_theta": 7.0}, LINEAR | {"rope_theta": 7.0}),
        ({"rope_scaling": None}, {"rope_type": "default", "rope_theta": 5.0}),
    ],
)
def test_rotary_overrides_hold_in_either_layout_and_keep_the_checkpoints_theta(tmp_path, layout, overrides, expected):
    folder = with_config(tmp_path, model_type="llama", max_position_embeddings=4096, **layout)
    assert read_hf_config(folder, overrides).rope_parameters == expected


def test_one_rotary_table_is_refused_for_a_model_that_has_several(tmp_path):
    tables = {"full_attention": {"rope_theta": 5.0}, "sliding_attention": {"rope_theta": 6.0}}
    folder = with_config(tmp_path, rope_parameters=tables)
    with pytest.raises(SetupError, match="each of full_attention and sliding_attention"):
        read_fields(folder, {"rope_scaling": YARN})
    changed = {"rope_parameters": tables | {"full_attention": YARN}}
    assert read_fields(folder, changed) == changed


def test_a_nested_config_is_updated_and_keys_that_are_new_are_named(tmp_path, caplog):
    folder = with_config(tmp_path, text_config={"a": 1, "b": 2, "rope_theta": 5})
    assert read_fields(folder, {"text_config": {"b": 3}}) == {"text_config": {"a": 1, "b": 3, "rope_theta": 5}}
    warn_of_new_keys(folder, {"rope_scaling": YARN, "text_config": {"b": 3, "c": 4, "rope_scaling": YARN}})
    assert caplog.messages[0].endswith("no effect: rope_scaling, text_config.c")


def test_a_bad_rotary_override_is_not_blamed_on_the_config_alone(tiny):
    with pytest.raises(SetupError, match=r"config\.json, with --hf-overrides, has malformed rope_parameters"):
        check_generator(EngineSettings(str(tiny), hf_overrides={"rope_theta": "1e6"}), ranks=1)
