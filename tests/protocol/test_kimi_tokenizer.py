"""A tokenizer that is published as Moonshot's are, against tiktoken's rule written out."""

import base64
import json
from itertools import pairwise

import pytest

from tokenyard.protocol.errors import SetupError
from tokenyard.protocol.identity import tokenizer_digest
from tokenyard.protocol.tokenizer import read_tokenizer

PIECES = ["月亮", "pulls", " the", " Sea's", " HTTPServer", "Name", " ", "168", "7", " ...\n\n", "  ", " thé", "\xad"]
TEXT = "".join(PIECES)
OCTETS = TEXT.encode()
RUNS = [OCTETS[at : at + size] for size in (2, 3, 5) for at in range(len(OCTETS) - size + 1)]
TOKENS = list(dict.fromkeys([*(bytes([byte]) for byte in range(256)), *RUNS]))
"""Many of these cross the ends of pieces, so any other split gives other tokens."""

BOS, TOOLS = len(TOKENS), len(TOKENS) + 11


def merged(piece):
    if piece in TOKENS:
        return [TOKENS.index(piece)]
    parts = [bytes([byte]) for byte in piece]
    while pairs := [(TOKENS.index(a + b), at) for at, (a, b) in enumerate(pairwise(parts)) if a + b in TOKENS]:
        rank, at = min(pairs)
        parts[at : at + 2] = [TOKENS[rank]]
    return list(map(TOKENS.index, parts))


@pytest.fixture
def folder(tmp_path):
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(TOKENS)]
    (tmp_path / "tiktoken.model").write_text("".join(lines))
    added = {BOS: {"content": "[BOS]", "special": True}, TOOLS: {"content": "<|tool_call_begin|>", "special": False}}
    settings = {"tokenizer_class": "TikTokenTokenizer", "bos_token": "[BOS]", "added_tokens_decoder": added}
    settings["auto_map"] = {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    return tmp_path


def test_text_is_split_and_merged_as_by_tiktoken(folder):
    backend = read_tokenizer(folder).backend
    assert (tokens := backend.encode(TEXT).ids) == [token for piece in PIECES for token in merged(piece.encode())]
    assert backend.decode(tokens) == TEXT


def test_named_tokens_keep_their_ids_and_flags_across_the_reserved_ones(folder):
    backend, roles, _ = read_tokenizer(folder)
    assert backend.encode("[BOS]a<|tool_call_begin|>").ids == [BOS, ord("a"), TOOLS]
    assert backend.decode([BOS, BOS + 1, TOOLS], skip_special_tokens=True) == "<|tool_call_begin|>"
    assert (roles, backend.get_vocab_size()) == ({"bos_token": "[BOS]"}, len(TOKENS) + 256)


def test_the_digest_follows_the_tokens_and_not_the_line_ends(folder):
    path, digest, expected = folder / "tiktoken.model", tokenizer_digest(folder), read_tokenizer(folder).backend
    path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    assert (tokenizer_digest(folder), read_tokenizer(folder).backend.to_str()) == (digest, expected.to_str())
    path.write_text(path.read_text().replace(base64.b64encode(TOKENS[-1]).decode(), "AAAA"))
    assert tokenizer_digest(folder) != digest


@pytest.mark.parametrize(
    ("file", "change", "complaint"),
    [
        (
            "tiktoken.model",
            lambda _: "version https://git-lfs.github.com/spec/v1",
            "Line 1 of .* not a token in base64",
        ),
        ("tiktoken.model", lambda text: text.replace("AQ== 1\n", ""), "Line 2 of .* with the rank 1"),
        ("tiktoken.model", lambda text: text.replace("AQ== 1\n", "AA== 1\n"), "Line 2 of .* a new token"),
        ("tiktoken.model", lambda _: "", "lacks a token for some byte"),
        ("tokenizer_config.json", lambda text: text.replace(str(TOOLS), "9999"), "the id 9999 in tokenizer_config"),
        ("tokenizer_config.json", lambda text: text.replace("_kimi", "_other"), "has no tokenizer.json"),
    ],
)
def test_a_damaged_file_or_another_makers_code_is_refused(folder, file, change, complaint):
    (folder / file).write_text(change((folder / file).read_text()))
    with pytest.raises(SetupError, match=complaint):
        read_tokenizer(folder)
