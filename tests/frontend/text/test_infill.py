"""Fill-in-the-middle prompts for each family of models, and the routes that take them."""

import dataclasses
import json

import pytest
import tokenizers
from transformers import PreTrainedTokenizerFast

from tests.frontend.site import CARD, MODEL, running_site
from tokenyard.frontend.api.llama.request import tokenize
from tokenyard.frontend.core.prompts import MAX_TEXT_CHARS
from tokenyard.frontend.inputs.model import load_tokenizer
from tokenyard.frontend.text.infill import FimPrompt, Infiller, Snippet
from tokenyard.frontend.text.tokenizer import Tokenizer

QWEN = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>", "<|fim_pad|>"]
STARCODER = ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"]
SANTACODER = ["<fim-prefix>", "<fim-suffix>", "<fim-middle>"]
DEEPSEEK = [f"<\uff5c{name}\uff5c>" for name in ("fim▁begin", "fim▁hole", "fim▁end", "end▁of▁sentence")]
CODELLAMA = ["▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>"]
SNIPPET = "\n\n--- snippet ---\n\n"
FIM = FimPrompt("ab", "cd", [Snippet("xy", "f.py")], trim=True)


def char_tokenizer(markers, bos=False, sentencepiece=False):
    """A tokenizer with a token for each character. As in Qwen's, the markers are not flagged special."""
    pieces = ["<s>", "▁", "\n", *map(chr, range(32, 127))]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: n for n, piece in enumerate(pieces)}, []))
    backend.decoder = tokenizers.decoders.Metaspace() if sentencepiece else tokenizers.decoders.Fuse()
    if sentencepiece:
        backend.normalizer = tokenizers.normalizers.Prepend("▁")
    if bos:
        backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    (backend.add_special_tokens if sentencepiece else backend.add_tokens)(markers)
    return Tokenizer(backend)


def assembled(tokenizer, fim=FIM, room=1000):
    return list(map(tokenizer.backend.id_to_token, Infiller.find(tokenizer).assemble(fim, room)))


def in_a_repository(repository, separator):
    return [repository, *"myproject\n", separator, *"f.py\nxy", separator, *"filename\n"]


@pytest.mark.parametrize(
    ("markers", "bos", "before"),
    [
        (QWEN, False, in_a_repository("<|repo_name|>", "<|file_sep|>")),
        ([*STARCODER, "<reponame>"], False, ["<reponame>", *"myproject\n", *SNIPPET, *"xy"]),
        ([*STARCODER, "<repo_name>", "<file_sep>"], False, in_a_repository("<repo_name>", "<file_sep>")),
        (SANTACODER, False, [*SNIPPET, *"xy"]),
        (DEEPSEEK, True, ["<s>", *SNIPPET, *"xy"]),
    ],
    ids=["qwen", "starcoder", "starcoder2", "santacoder", "deepseek"],
)
def test_each_familys_prompt_is_right_token_by_token(markers, bos, before):
    assert assembled(char_tokenizer(markers, bos)) == [*before, markers[0], *"ab", markers[1], *"cd", markers[2]]


@pytest.mark.parametrize(
    ("in_tokenizer", "config", "opening"),
    [
        (False, {"add_bos_token": True, "bos_token": {"__type": "AddedToken", "content": "<s>"}}, ["<s>"]),
        (False, {"add_bos_token": True, "bos_token": "<s>"}, ["<s>"]),
        (True, {"add_bos_token": True, "bos_token": "<s>"}, ["<s>"]),
        (True, {"add_bos_token": False, "bos_token": "<s>"}, ["<s>"]),
        (False, {"add_bos_token": False, "bos_token": "<s>"}, []),
        (False, {"add_bos_token": True, "bos_token": None}, []),
        (False, {"bos_token": "<s>"}, []),
    ],
)
def test_native_prompts_have_one_bos_if_either_file_asks_and_the_frame_is_as_in_transformers(
    tmp_path, in_tokenizer, config, opening
):
    char_tokenizer(DEEPSEEK, in_tokenizer).backend.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    tokenizer, _ = load_tokenizer(tmp_path)
    assert assembled(tokenizer, FimPrompt("a", "b")) == [*opening, DEEPSEEK[0], "a", DEEPSEEK[1], "b", DEEPSEEK[2]]
    assert list(map(tokenizer.backend.id_to_token, tokenize(["a"], tokenizer, add_special=True))) == [*opening, "a"]
    framed = [*tokenizer.opening, *tokenizer.encode("a"), *tokenizer.closing]
    assert framed == PreTrainedTokenizerFast.from_pretrained(tmp_path).encode("a")
    assert (
        Infiller.find(tokenizer).assemble(FimPrompt("a", "b"), 1000, add_bos=False)[0]
        == Infiller.find(tokenizer).prefix
    )


def test_codellama_opens_the_prefix_with_a_space_but_not_the_suffix():
    tokenizer = char_tokenizer(CODELLAMA, bos=True, sentencepiece=True)
    assert assembled(tokenizer, FimPrompt("ab", "cd")) == ["<s>", "▁<PRE>", *"▁ab", "▁<SUF>", *"cd", "▁<MID>"]


def test_a_marker_in_the_callers_text_is_only_text():
    marker = "<|fim_middle|>"
    assert assembled(char_tokenizer(QWEN), FimPrompt(marker, "")) == [QWEN[0], *marker, QWEN[1], QWEN[2]]


@pytest.mark.parametrize(
    ("prefix", "suffix", "kept"),
    [
        ("0123456789", "abcdefghij", ("", "456789", "ab")),
        ("01", "abcdefghij", ("", "01", "abcdef")),
        ("012", "abc", ("xy", "012", "abc")),
    ],
)
def test_what_is_farthest_from_the_gap_is_trimmed_first(prefix, suffix, kept):
    tokens = assembled(char_tokenizer(SANTACODER), FimPrompt(prefix, suffix, FIM.snippets, trim=True), room=11)
    assert tokens == [token for text, marker in zip(kept, SANTACODER, strict=True) for token in (*text, marker)]


@pytest.fixture
def coder(model):
    """A site with a coder, and the usual model beside it."""
    tokenizer = char_tokenizer(QWEN)
    fields = {"name": "coder", "tokenizer": tokenizer, "infiller": Infiller.find(tokenizer), "chat_template": None}
    with running_site(dataclasses.replace(model, **fields), model) as site:
        site.add_worker(model="coder")
        site.add_worker()
        site.say("42<|file_sep|>more")
        yield site


EDITOR = {"input_prefix": "a\n", "prompt": "b = ", "input_suffix": "\nc", "id_slot": 0, "cache_prompt": True}
EDITOR |= {"top_k": 40, "samplers": ["top_k", "top_p", "infill"], "n_indent": 0}
EDITOR |= {"t_max_prompt_ms": 500, "t_max_predict_ms": 1000}
EXTRA = {"filename": "f.py", "text": "xy"}
REPOSITORY = "<|repo_name|>myproject\n<|file_sep|>f.py\nxy<|file_sep|>filename\n"


def test_llama_vim_warms_the_cache_and_then_asks(coder):
    extra = {"input_extra": [EXTRA | {"time": [1, 2]}], "model": ""}
    warming = {"input_prefix": "", "input_suffix": "", "prompt": "", "n_predict": 0, "samplers": []}
    assert coder.post("/infill", EDITOR | extra | warming | {"response_fields": [""]}).json == {}
    assert coder.prompt == f"{REPOSITORY}<|fim_prefix|><|fim_suffix|><|fim_middle|>"

    asking = {"n_predict": 128, "top_p": 0.9, "stop": [], "response_fields": ["content", "timings/predicted_n"]}
    assert coder.post("/infill", EDITOR | extra | asking).json == {"content": "42", "timings/predicted_n": 3}
    assert coder.prompt == f"{REPOSITORY}<|fim_prefix|>a\nb = <|fim_suffix|>\nc<|fim_middle|>"


def test_llama_vscode_gets_three_completions(coder):
    answers = coder.post("/infill", EDITOR | {"input_extra": [EXTRA | {"time": 1.5}], "n_cmpl": 3}).json
    assert [(each["content"], each["stop_type"]) for each in answers] == [("42", "eos")] * 3
    assert answers[0]["generation_settings"]["n_ctx"] == CARD.max_model_len


def test_infill_trims_a_long_file_and_suffix_refuses_it(coder):
    assert coder.post("/infill", {"input_prefix": "a" * 100_000}).json["tokens_evaluated"] == CARD.max_model_len // 2
    error = coder.post("/v1/completions", {"prompt": "a" * 600, "suffix": "b"}).json["error"]
    assert error["code"] == "context_length_exceeded"


@pytest.mark.parametrize("field", ["text", "filename"])
def test_the_chunks_of_other_files_count_towards_the_limit_on_a_prompts_text(coder, field):
    reply = coder.post("/infill", {"input_extra": [EXTRA | {field: "a" * (MAX_TEXT_CHARS // 1024)}] * 1024})
    assert reply.status == 400
    assert f"limit is {MAX_TEXT_CHARS}" in reply.json["error"]["message"]


def test_suffix_fills_in_the_middle_with_the_model_that_can(coder):
    answer = coder.post("/v1/completions", {"prompt": "a", "suffix": "b"}).json
    assert (answer["model"], answer["choices"][0]["text"]) == ("coder", "42")
    assert coder.prompt == "<|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>"
    refusal = coder.post("/v1/completions", {"model": MODEL, "prompt": "a", "suffix": "b"})
    assert (refusal.status, refusal.json["error"]["param"]) == (400, "suffix")


def test_the_model_may_be_left_out_only_where_one_can_do_the_job(coder):
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    assert coder.post("/v1/chat/completions", chat).json["model"] == MODEL
    error = coder.post("/v1/completions", {"prompt": "a"}).json["error"]
    assert error["message"] == f"Set `model` to one of: coder, {MODEL}."
