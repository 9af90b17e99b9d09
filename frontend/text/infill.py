"""Fill-in-the-middle: finds a model's tokens for it, and puts them around the caller's text."""

from typing import NamedTuple

from msgspec import Struct

from .tokenizer import Tokenizer


class Family(NamedTuple):
    prefix: str
    suffix: str
    middle: str
    endings: tuple[str, ...]


FAMILIES = {
    "Qwen": Family(
        "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", ("<|endoftext|>", "<|im_end|>", "<|fim_pad|>")
    ),
    "StarCoder": Family("<fim_prefix>", "<fim_suffix>", "<fim_middle>", ("<|endoftext|>", "<fim_pad>")),
    "SantaCoder": Family("<fim-prefix>", "<fim-suffix>", "<fim-middle>", ("<|endoftext|>", "<fim-pad>")),
    "DeepSeek": Family("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>", ("<｜end▁of▁sentence｜>",)),  # noqa: RUF001
    "CodeLlama": Family("▁<PRE>", "▁<SUF>", "▁<MID>", ("▁<EOT>",)),
}
_REPOSITORY = ("<|repo_name|>", "<repo_name>", "<reponame>")
_SEPARATOR = ("<|file_sep|>", "<file_sep>")
_SNIPPET = "\n\n--- snippet ---\n\n"


class Snippet(Struct, frozen=True):
    text: str
    filename: str | None = None


class FimPrompt(Struct, frozen=True):
    """A prompt that asks for the text between two others."""

    prefix: str
    suffix: str
    snippets: list[Snippet] | None = None  # from other files; None for a gap that is not set in a repository
    trim: bool = False  # whether to cut what the context has no room for


class Infiller(Struct, frozen=True):
    tokenizer: Tokenizer
    prefix: int
    suffix: int
    middle: int
    repository: int | None
    separator: int | None
    endings: frozenset[int]

    @classmethod
    def find(cls, tokenizer: Tokenizer) -> "Infiller | None":
        def ids(*spellings: str) -> list[int]:
            return [token for each in spellings if (token := tokenizer.backend.token_to_id(each)) is not None]

        for family in FAMILIES.values():
            if len(marks := ids(family.prefix, family.suffix, family.middle)) == 3:
                repository, separator = (next(iter(ids(*each)), None) for each in (_REPOSITORY, _SEPARATOR))
                endings = frozenset([*marks, *ids(*family.endings, *_REPOSITORY, *_SEPARATOR)])
                return cls(tokenizer, marks[0], marks[1], marks[2], repository, separator, endings)
        return None

    def assemble(self, fim: FimPrompt, room: int, add_bos: bool = True) -> list[int]:
        """If the gap may be trimmed to `room` tokens, the text that is farthest from it goes first."""
        encode, opening = self.tokenizer.encode_plain, self.tokenizer.bos if add_bos else []
        if fim.trim:
            room, chars = max(room - len(opening) - 3, 1), room * self.tokenizer.longest_token_chars
            prefix, suffix = encode(fim.prefix[-chars:]), encode(fim.suffix[:chars], continuing=True)
            suffix = suffix[: max(room // 4, room - len(prefix))]
            prefix = _last(prefix, room - len(suffix))
            extra = _last(self._extra(fim.snippets, chars), room - len(prefix) - len(suffix))
        else:
            prefix, suffix, extra = encode(fim.prefix), encode(fim.suffix, continuing=True), []
        return [*opening, *extra, self.prefix, *prefix, self.suffix, *suffix, self.middle]

    def _extra(self, snippets: list[Snippet] | None, chars: int) -> list[int]:
        """In llama.cpp's layout, down to its names for the project and for the file that is being edited."""
        if snippets is None:
            return []
        encode = self.tokenizer.encode_plain
        tokens = [] if self.repository is None else [self.repository, *encode("myproject\n")]
        for snippet in snippets:
            if self.separator is None:
                tokens += encode(_SNIPPET)
            else:
                tokens += [self.separator, *encode(f"{snippet.filename or 'tmp'}\n")]
            tokens += encode(snippet.text[-chars:])
        return tokens if self.separator is None else [*tokens, self.separator, *encode("filename\n")]


def _last(tokens: list[int], count: int) -> list[int]:
    return tokens[max(len(tokens) - count, 0) :]
