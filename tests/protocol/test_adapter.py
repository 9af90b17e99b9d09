import numpy as np
import pytest

from tokenyard.protocol.adapter import Adapter, LoraSupport
from tokenyard.protocol.errors import SetupError
from tokenyard.protocol.model import ModelCard
from tokenyard.protocol.peft import CONFIG_FILE, WEIGHTS_FILE, read_adapter
from tokenyard.protocol.prompt import Prompt, block_hashes

from ..adapters import store_adapter, write_adapter

QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


def test_an_adapter_is_named_by_what_decides_its_arithmetic(tmp_path):
    def identity(**options):
        return read_adapter(write_adapter(tmp_path, **options)).id

    assert identity() == identity(base_model_name_or_path="/elsewhere", lora_dropout=0.1, a_newer_option=None)
    assert identity() == identity(auto_mapping={"unsloth_fixed": True}, unsloth_training_method="qlora")
    assert identity() == identity(shapes={"model.language_model.layers.0.self_attn.q_proj": (8, 8)})
    assert len({identity(), identity(seed=1), identity(lora_alpha=9), identity(use_rslora=True)}) == 4


def test_adapters_and_the_base_share_no_block():
    card = ModelCard("model", 4, 100, 100)
    assert len({block_hashes(Prompt([1] * 4, adapter=each), card)[0] for each in (None, "a", "b")}) == 3


@pytest.mark.parametrize(
    "option",
    [
        {"use_dora": True},
        {"modules_to_save": ["lm_head"]},
        {"target_parameters": ["experts.down_proj"]},
        {"bias": "all"},
        {"lora_bias": True},
        {"alora_invocation_tokens": [5]},
        {"init_lora_weights": "pissa"},
        {"peft_type": "IA3"},
        {"task_type": "SEQ_CLS"},
        {"a_newer_option": {"size": 2}},
    ],
    ids=lambda option: next(iter(option)),
)
def test_an_option_that_is_not_implemented_is_refused_by_name(tmp_path, option):
    with pytest.raises(SetupError, match=f"sets {next(iter(option))} to"):
        read_adapter(write_adapter(tmp_path, **option))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"tensors": {f"{QUERY}.lora_magnitude_vector": np.ones(8)}}, "lora_magnitude_vector, which is not"),
        ({"tensors": {f"{QUERY}.lora_A.weight": np.full((4, 8), np.nan, np.float32)}}, "not finite"),
        ({"tensors": {f"{QUERY}.lora_A.weight": np.ones((4, 8), np.int8)}}, "matrix of floats"),
        ({"tensors": {f"{QUERY}2.lora_A.weight": np.ones((4, 8), np.float32)}}, "only one of A and B"),
        ({"tensors": {f"{QUERY}.base_layer.weight": np.ones((8, 8), np.float32)}}, "whole weight"),
        ({"rank_pattern": {"q_proj": 2}}, "of the rank 2"),
        ({"rank_pattern": {"(": 2}}, "bad pattern"),
        ({"lora_alpha": "big"}, "malformed"),
        ({"shapes": {}}, "no LoRA weights"),
    ],
)
def test_weights_that_are_not_a_plain_lora_are_refused(tmp_path, options, error):
    with pytest.raises(SetupError, match=error):
        read_adapter(write_adapter(tmp_path, **options))


def test_a_missing_or_damaged_file_is_named(tmp_path):
    weights = write_adapter(tmp_path) / WEIGHTS_FILE
    weights.write_bytes(weights.read_bytes()[:-1])
    with pytest.raises(SetupError, match=f"{WEIGHTS_FILE} is damaged"):
        read_adapter(tmp_path)
    for name in WEIGHTS_FILE, CONFIG_FILE:
        (tmp_path / name).unlink()
        with pytest.raises(SetupError, match=f"has no {name}"):
            read_adapter(tmp_path)


def test_a_store_gives_back_the_adapter_or_says_why_not(tmp_path):
    store, folder = tmp_path / "store", write_adapter(tmp_path / "adapter")
    stored = store_adapter(store, folder)
    assert Adapter.from_store(store, stored) == read_adapter(folder)
    (store / stored).write_bytes(read_adapter(folder).packed[:-1])
    with pytest.raises(SetupError, match="damaged"):
        Adapter.from_store(store, stored)
    with pytest.raises(SetupError, match="No such file"):
        Adapter.from_store(store, "0" * 32)


def test_a_card_says_why_an_adapter_does_not_suit_its_model(tmp_path):
    support = LoraSupport.of(
        2, 4, {"layers.0.mlp.up_proj": (16, 8), "layers.2.mlp.up_proj": (16, 8), "lm_head": (9, 8)}
    )

    def problem(name, shape, **config):
        return support.problem_with(read_adapter(write_adapter(tmp_path, shapes={name: shape}, **config)).modules)

    assert problem("model.layers.2.mlp.up_proj", (16, 8)) is problem("lm_head", (9, 8)) is None
    assert "--max-lora-rank" in problem("lm_head", (9, 8), r=5)
    assert "layers.1.mlp.up_proj, which cannot be adapted" in problem("model.layers.1.mlp.up_proj", (16, 8))
    assert "another model" in problem("model.layers.0.mlp.up_proj", (16, 4))
