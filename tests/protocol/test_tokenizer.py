"""The files beside `tokenizer.json` amend it as they do in transformers."""

import json
import shutil

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer

from tokenyard.protocol.errors import SetupError
from tokenyard.protocol.tokenizer import read_tokenizer

TEXT = "Ab é<|im_start|>user\nHi <|im_end|> <tool> a<extra>b <s>a b <img>中"
BOTH_KINDS = {"extra_special_tokens": {"image_token": "<img>"}, "additional_special_tokens": ["<extra>"]}


def edit(path, change):
    fields = json.loads(path.read_text()) if path.exists() else {}
    change(fields)
    path.write_text(json.dumps(fields))


def assert_as_in_transformers(folder):
    ours, theirs = read_tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    tokens = theirs.encode(TEXT, add_special_tokens=False)
    assert ours.backend.encode(TEXT, add_special_tokens=False).ids == tokens
    assert ours.backend.decode(tokens, skip_special_tokens=True) == theirs.decode(tokens, skip_special_tokens=True)
    assert ours.special_tokens.items() <= theirs.special_tokens_map.items()
    return ours


@pytest.fixture
def folder(smollm2, tmp_path):
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        shutil.copyfile(smollm2 / name, tmp_path / name)
    return tmp_path


def test_tokens_that_only_the_config_declares_are_added(folder):
    edit(folder / "tokenizer.json", lambda file: file.update(added_tokens=file["added_tokens"][3:]))
    backend = assert_as_in_transformers(folder).backend
    assert backend.encode("<|im_start|>user\nHi<|im_end|>").ids == [1, 4093, 198, 26843, 2]


def without_declarations(config):
    del config["added_tokens_decoder"]


@pytest.mark.parametrize(
    "changes",
    [
        {"tokenizer_config.json": lambda c: c["added_tokens_decoder"].update({"49152": {"content": "<tool>"}})},
        {"tokenizer_config.json": lambda c: c["added_tokens_decoder"]["2"].update(lstrip=True, rstrip=True)},
        {"tokenizer_config.json": lambda c: c.update(additional_special_tokens=["<extra>"], pad_token="<tool>")},
        {"tokenizer_config.json": lambda c: c.update(extra_special_tokens={"image_token": "<img>"})},
        {"tokenizer_config.json": lambda c: c.update(BOTH_KINDS)},
        {"tokenizer_config.json": lambda c: c.update(add_prefix_space=True)},
        {"tokenizer_config.json": lambda c: c.update(add_prefix_space=True, tokenizer_class="PreTrainedTokenizerFast")},
        {"tokenizer_config.json": without_declarations, "added_tokens.json": lambda c: c.update({"<tool>": 49152})},
        {"tokenizer_config.json": without_declarations, "special_tokens_map.json": lambda c: c.update(eos_token="<s>")},
        {"special_tokens_map.json": lambda c: c.update(eos_token="<s>")},
    ],
)
def test_each_amendment_is_made(folder, changes):
    for name, change in changes.items():
        edit(folder / name, change)
    assert_as_in_transformers(folder)


def test_digits_are_split_as_the_file_says(folder):
    assert read_tokenizer(folder).backend.encode("a  1").tokens == ["a", "ĠĠ", "1"]


def test_a_family_with_no_config_has_its_own_bos_and_eos(folder):
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        (folder / name).unlink()
    (folder / "config.json").write_text(json.dumps({"model_type": "gpt2", "bos_token_id": 0, "eos_token_id": 0}))
    assert assert_as_in_transformers(folder).special_tokens == dict.fromkeys(
        ["bos_token", "eos_token"], "<|endoftext|>"
    )


def save(folder, backend, model_type, **config):
    backend.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("model_type", ["llama", "phi3"])
@pytest.mark.parametrize("config", [{"legacy": False}, {"legacy": True}, {"add_prefix_space": False}])
def test_sentencepieces_leading_space_goes_where_the_config_says(tmp_path, model_type, config):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a"]
    bpe = models.BPE({piece: n for n, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True)
    backend = tokenizers.Tokenizer(bpe)
    backend.add_special_tokens(pieces[:3])
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    backend.decoder = decoders.Sequence(steps)
    assert_as_in_transformers(save(tmp_path, backend, model_type, tokenizer_class="LlamaTokenizer", **config))


@pytest.mark.parametrize(
    "config",
    [{"do_lower_case": False}, {"do_lower_case": True, "strip_accents": False}, {"tokenize_chinese_chars": False}],
)
def test_berts_normalizer_follows_the_config(tmp_path, config):
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "Ab", "ab", "é", "e", "中", "img", "<", ">"]
    backend = tokenizers.Tokenizer(models.WordPiece({piece: n for n, piece in enumerate(pieces)}))
    backend.add_special_tokens(pieces[:5])
    backend.normalizer, backend.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    assert_as_in_transformers(save(tmp_path, backend, "bert", tokenizer_class="BertTokenizer", **config))


@pytest.mark.parametrize(
    ("config", "cause"),
    [({"split_special_tokens": True}, "split_special_tokens"), ({"eos_token": {"a": 1}}, "content")],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(folder, config, cause):
    edit(folder / "tokenizer_config.json", lambda fields: fields.update(config))
    with pytest.raises(SetupError, match=f"tokenizer_config.json.*{cause}"):
        read_tokenizer(folder)
