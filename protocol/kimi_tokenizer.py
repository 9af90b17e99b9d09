"""Builds the tokenizer of Moonshot's models, which come with a `tiktoken.model` and no `tokenizer.json`.

That file has only the tokens. How text is split before merging is in code that comes with the model, and is never run.
"""

import base64
from collections.abc import Mapping
from pathlib import Path

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from .byte_level import CHAR_OF_BYTE
from .checkpoint import read_text
from .errors import SetupError

VOCABULARY_FILE = "tiktoken.model"
CLASSES = ("tokenization_kimi.TikTokenTokenizer", "tokenization_moonshot.TikTokenTokenizer")
"""A `tokenizer_config.json` names one of these in its `auto_map`, if this is its tokenizer."""

_RESERVED_TOKENS = 256  # follow the file's. `tokenizer_config.json` names some of them
_UPPER, _LOWER = (rf"[{cases}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cases in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
_WORD = rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+", rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
_PIECES = (
    r"\p{Han}+",
    *(word + r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?" for word in _WORD),
    *(r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*"),
    *(r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"),
)


def read_kimi_tokenizer(folder: Path, names: Mapping[str, str]) -> tokenizers.Tokenizer:
    """`names` has the text of some reserved tokens, by id. Raises `SetupError` for a missing or malformed file."""
    ranks = _read_ranks(folder / VOCABULARY_FILE)
    reserved = {str(token): f"<|reserved_token_{token}|>" for token in range(len(ranks), len(ranks) + _RESERVED_TOKENS)}
    if strays := names.keys() - reserved.keys():
        raise SetupError(
            f"{folder / VOCABULARY_FILE} has {len(ranks)} tokens, so the id {min(strays)} in tokenizer_config.json is "
            f"not among the {_RESERVED_TOKENS} that follow them. Download both files again."
        )
    # tiktoken joins any two neighbours that make a token, the lowest rank first.
    splits = ((token[:at], token[at:]) for token in ranks for at in range(1, len(token)))
    merges = [(left, right) for left, right in splits if left in ranks and right in ranks]
    backend = tokenizers.Tokenizer(models.BPE(ranks, merges, ignore_merges=True))
    split = pre_tokenizers.Split(tokenizers.Regex("|".join(_PIECES)), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([split, to_bytes]), decoders.ByteLevel()
    backend.add_tokens(
        [
            tokenizers.AddedToken(names.get(token, unnamed), normalized=False, special=token not in names)
            for token, unnamed in reserved.items()
        ]
    )
    return backend


def _read_ranks(path: Path) -> dict[str, int]:
    """Each token's rank, which is its id, in their order. A line has a token in base64, and then its rank."""
    ranks: dict[str, int] = {}
    for number, line in enumerate(read_text(path).rstrip().splitlines()):
        try:
            encoded, rank = line.split()
            token = base64.b64decode(encoded, validate=True).decode("latin-1").translate(CHAR_OF_BYTE)
        except ValueError as error:
            raise SetupError(f"Line {number + 1} of {path} is not a token in base64 and its rank.") from error
        if rank != str(number) or ranks.setdefault(token, number) != number:
            raise SetupError(f"Line {number + 1} of {path} should have a new token, with the rank {number}.")
    if not ranks.keys() >= set(pre_tokenizers.ByteLevel.alphabet()):
        raise SetupError(f"{path} lacks a token for some byte, so some text could not be encoded.")
    return ranks
