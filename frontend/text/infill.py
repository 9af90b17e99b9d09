"""Fill-in-the-middle (FIM): finds a model's FIM tokens, and builds a prompt with them around the client's text."""

from typing import NamedTuple

from msgspec import Struct

from .tokenizer import Tokenizer


class Family(NamedTuple):
    """The texts of one model family's FIM tokens, and of the tokens that end its completion."""

    prefix: str
    suffix: str
    middle: str
    end_tokens: tuple[str, ...]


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
    """Context from another file of the repository."""

    text: str
    filename: str | None = None


class FimPrompt(Struct, frozen=True):
    """A prompt that asks for the text between `prefix` and `suffix`."""

    prefix: str
    suffix: str
    snippets: list[Snippet] | None = None  # None leaves out the repository's layout altogether
    trim: bool = False  # whether to cut what the context has no room for


class Infiller(Struct, frozen=True):
    """Builds FIM prompts with the token ids of one model."""

    tokenizer: Tokenizer
    prefix: int
    suffix: int
    middle: int
    repository: int | None
    separator: int | None
    end_tokens: frozenset[int]

    @classmethod
    def find(cls, tokenizer: Tokenizer) -> "Infiller | None":
        """Returns the infiller for the first family whose tokens the tokenizer has, or None if there is none."""

        def ids(*texts: str) -> list[int]:
            return [token for each in texts if (token := tokenizer.backend.token_to_id(each)) is not None]

        for family in FAMILIES.values():
            if len(markers := ids(family.prefix, family.suffix, family.middle)) == 3:
                repository, separator = (next(iter(ids(*each)), None) for each in (_REPOSITORY, _SEPARATOR))
                end_tokens = frozenset([*markers, *ids(*family.end_tokens, *_REPOSITORY, *_SEPARATOR)])
                return cls(tokenizer, markers[0], markers[1], markers[2], repository, separator, end_tokens)
        return None

    def assemble(self, fim: FimPrompt, room: int, add_bos: bool = True) -> list[int]:
        """Returns the prompt's tokens. With `fim.trim` it is cut to `room`, the text farthest from the gap first."""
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
        """The tokens for the snippets, in llama.cpp's layout and with its names for the project and current file."""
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
