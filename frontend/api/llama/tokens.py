"""`/tokenize`, `/detokenize` and `/apply-template`. The first two also take vLLM's shapes."""

from typing import Any, Self

from msgspec import UNSET, Struct, UnsetType

from ...asgi.bodies import decode_body
from ...core.errors import InvalidRequest
from ...core.events import DecodedToken
from ...core.prompts import check_chars, check_ids
from ...inputs.chat_prompt import chat_prompt
from ...inputs.conversation import Conversation
from ...inputs.model import AnyModel, Model
from ...text.tokenizer import Tokenizer
from .request import Mixed, check_texts, tokenize


class SpelledToken(Struct):
    id: int
    piece: str | list[int]  # the token's text, or its bytes if they are not whole characters

    @classmethod
    def of(cls, decoded: DecodedToken) -> "SpelledToken":
        return cls(decoded.token, decoded.text if decoded.text.encode() == decoded.utf8 else list(decoded.utf8))


class Tokenized(Struct):
    """llama.cpp's answer has only `tokens`. The rest are for a request in vLLM's shape."""

    tokens: list[int | SpelledToken]
    count: int | UnsetType = UNSET
    max_model_len: int | UnsetType | None = UNSET  # None until a worker has loaded the model
    token_strs: list[str] | UnsetType | None = UNSET


class TokenizeRequest(Struct, frozen=True):
    """llama.cpp's `content`, or vLLM's `prompt` or `messages`."""

    model: str | None = None
    content: str | Mixed | None = None
    prompt: str | None = None
    messages: list[Any] | None = None
    """With any other fields of a chat completion."""
    add_special: bool | None = None
    add_special_tokens: bool | None = None
    parse_special: bool = True
    with_pieces: bool = False
    return_token_strs: bool = False

    @classmethod
    def decode(cls, raw: bytes) -> Self:
        body = decode_body(raw, cls, {})
        if len(given := [name for name in ("content", "prompt", "messages") if getattr(body, name) is not None]) > 1:
            raise InvalidRequest(f"Give only one of `{'` and `'.join(given)}`.", given[0])
        return body

    def text_tokens(self, tokenizer: Tokenizer) -> list[int]:
        """The tokens of `content` or `prompt`. vLLM adds special tokens by default, and llama.cpp does not."""
        field, content = ("content", self.content or "") if self.prompt is None else ("prompt", self.prompt)
        special = self._adds_special(default=self.prompt is not None)
        parts: Mixed = [content] if isinstance(content, str) else content
        check_texts(parts, field)
        tokens = tokenize(parts, tokenizer, special, self.parse_special)
        tokens += tokenizer.closing if special else []
        check_ids(tokens, tokenizer.size, field)
        return tokens

    def chat_tokens(self, conversation: Conversation, parse_special: bool, model: Model) -> list[int]:
        """The tokens of `messages`. `conversation` comes from reading the same body as a chat completion."""
        prompt, tokenizer = chat_prompt(conversation, model, "messages", parse_special), model.tokenizer
        check_chars(len(prompt.text), "messages")
        tokens = prompt.tokens()
        return tokenizer.missing_bos(tokens) + tokens + tokenizer.closing if self._adds_special(False) else tokens

    def answer(self, tokens: list[int], tokenizer: Tokenizer, max_model_len: int | None) -> Tokenized:
        written = [SpelledToken.of(tokenizer.decode_token(token)) if self.with_pieces else token for token in tokens]
        if self.prompt is None and self.messages is None and not self.return_token_strs:
            return Tokenized(written)
        names = [tokenizer.backend.id_to_token(token) or "" for token in tokens] if self.return_token_strs else None
        return Tokenized(written, len(tokens), max_model_len, names)

    def _adds_special(self, default: bool) -> bool:
        switches = [each for each in (self.add_special, self.add_special_tokens) if each is not None]
        return any(switches) if switches else default


class Detokenized(Struct):
    content: str
    prompt: str  # `content` again, under vLLM's name


class DetokenizeRequest(Struct, frozen=True):
    model: str | None = None
    tokens: list[int] = []

    def answer(self, model: AnyModel) -> Detokenized:
        check_ids(self.tokens, model.tokenizer.size, "tokens")
        text = model.tokenizer.decode(self.tokens)
        return Detokenized(text, text)


class Templated(Struct):
    prompt: str


def apply_template(conversation: Conversation, parse_special: bool, model: Model) -> Templated:
    return Templated(chat_prompt(conversation, model, "messages", parse_special).text)
