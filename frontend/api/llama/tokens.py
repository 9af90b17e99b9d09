"""`/tokenize`, `/detokenize` and `/apply-template`. The first two also take vLLM's names for their fields."""

from msgspec import Struct

from ...core.events import DecodedToken
from ...core.prompts import check_ids
from ...inputs.chat_prompt import chat_prompt
from ...inputs.model import AnyModel, Model
from ..openai.chat import ChatRequest
from .request import Mixed, check_texts, tokenize


class SpelledToken(Struct):
    id: int
    piece: str | list[int]  # the token's text, or its bytes if they are not whole characters

    @classmethod
    def of(cls, decoded: DecodedToken) -> "SpelledToken":
        return cls(decoded.token, decoded.text if decoded.text.encode() == decoded.utf8 else list(decoded.utf8))


class Tokenized(Struct):
    tokens: list[int | SpelledToken]


class TokenizeRequest(Struct, frozen=True):
    model: str | None = None
    content: str | Mixed = ""
    prompt: str | None = None
    add_special: bool | None = None
    add_special_tokens: bool | None = None
    parse_special: bool = True
    with_pieces: bool = False

    def answer(self, model: AnyModel) -> Tokenized:
        content, tokenizer = self.prompt or self.content, model.tokenizer
        switches = [each for each in (self.add_special, self.add_special_tokens) if each is not None]
        special = any(switches) if switches else bool(self.prompt)  # vLLM adds them by default, and llama.cpp does not
        parts: Mixed = [content] if isinstance(content, str) else content
        check_texts(parts, "content")
        tokens = tokenize(parts, tokenizer, special, self.parse_special)
        tokens += tokenizer.closing if special else []
        check_ids(tokens, tokenizer.size, "content")
        return Tokenized(
            [SpelledToken.of(tokenizer.decode_token(token)) if self.with_pieces else token for token in tokens]
        )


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


def apply_template(body: ChatRequest, model: Model) -> Templated:
    return Templated(chat_prompt(body.conversation(), model, "messages", body.parse_special).text)
