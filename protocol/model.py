"""What a worker tells the rest of the fleet about the model that it has loaded."""

from collections.abc import Iterable

from msgspec import Struct

from .adapter import LoraSupport
from .blocks import ONE_FULL_GROUP, Windows


class ModelCard(Struct, frozen=True):
    """What a frontend must know of a loaded model, beyond its tokenizer."""

    identity: str  # covers the weights, the config, the tokenizer and the weights' format; fixed for a request
    block_size: int
    vocab_size: int  # rows in the embedding, which may be more or fewer than the tokenizer's tokens
    max_model_len: int  # prompt and output together
    shares_blocks: bool = True  # if False, its workers have no prefix caching, and no KV for peers to fetch
    dimensions: int | None = None  # of an embedder's or a reranker's output for one input
    max_num_seqs: int = 1  # sequences that a worker runs at once
    numerics: str = ""  # what else two workers must share to exchange KV: the kind of device, and the KV's type
    tokenizer: str | None = None  # the `tokenizer_digest` of its folder; a simulated engine suits any tokenizer
    fallbacks: tuple[str, ...] = ()  # the operations that failed the self-check, and so run as plain torch
    windows: Windows = ONE_FULL_GROUP  # they decide at which prefixes a worker can resume
    takes_images: bool = False
    has_state: bool = False  # it has recurrent layers too, so it can resume only at a snapshot of their state
    wire_bytes: tuple[
        int, ...
    ] = ()  # with several cache groups: the size in transfer of a block of each, then of a state
    lora: LoraSupport | None = None  # None if it runs no adapters

    @property
    def kv_key(self) -> str:
        """The root of the chain of block hashes. Workers with different keys have no block in common."""
        return f"{self.identity} {self.numerics} {self.block_size}"

    def unknown_token(self, tokens: Iterable[int]) -> str | None:
        """An error message for the first token id that is outside the vocabulary, or None if all are inside."""
        for token in tokens:
            if not 0 <= token < self.vocab_size:
                return f"The token id {token} is not in the vocabulary of {self.vocab_size}."
        return None
