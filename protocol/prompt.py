"""A prompt, and the hashes that name the blocks of its KV. Equal hashes mean equal prefixes."""

import functools
import hashlib
import struct
from collections.abc import Sequence

from msgspec import Struct

from .adapter import AdapterId
from .blocks import HASH_BYTES, BlockHash
from .model import ModelCard


class PromptImage(Struct, frozen=True, array_like=True):
    """An image, and the prompt's tokens whose embeddings come from it."""

    digest: bytes  # of `data`
    data: bytes  # the file, which `pixels.rgb_pixels` decodes
    runs: tuple[tuple[int, int], ...]  # (start, stop) of each run of its tokens, in order; tiles have text between them
    columns: int | None = None  # the width of its grid of tokens, for a model that keeps the image's shape

    @property
    def start(self) -> int:
        return self.runs[0][0]

    @property
    def stop(self) -> int:
        return self.runs[-1][1]


class Prompt(Struct, frozen=True, array_like=True, dict=True):
    """Everything from the client that decides which cached KV a request may use. Its choices share one."""

    tokens: list[int]
    salt: str = ""  # prompts with different salts share no block
    images: tuple[PromptImage, ...] = ()  # in the order of their places
    adapter: AdapterId | None = None


def block_hashes(
    prompt: Prompt, card: ModelCard, generated: Sequence[int] = (), known: Sequence[BlockHash] = ()
) -> list[BlockHash]:
    """The hashes of the full blocks of a prompt and the tokens `generated` after it, on the model of this `card`.

    Each hash covers every token up to the end of its block, and every image that begins before that. Given the first
    few as `known`, it returns only the rest.

    The hashes of the prompt's own blocks are cached on it, so they are computed once for all its choices and attempts.
    """
    if known:
        return _hashes_after(known, prompt, card, generated)
    by_kv_key: dict[str, list[BlockHash]] = prompt.__dict__
    if (own := by_kv_key.get(kv_key := card.kv_key)) is None:
        own = by_kv_key[kv_key] = _hashes_after((), prompt, card, ())
    return own + _hashes_after(own, prompt, card, generated) if generated else own.copy()


def _hashes_after(
    known: Sequence[BlockHash], prompt: Prompt, card: ModelCard, generated: Sequence[int]
) -> list[BlockHash]:
    start = len(known) * card.block_size
    tokens = [*prompt.tokens[start:], *generated[max(start - len(prompt.tokens), 0) :]]
    packed, width = struct.pack(f"<{len(tokens)}I", *tokens), 4 * card.block_size
    hashes, parent = [], known[-1] if known else _root_hash(card.kv_key, prompt.salt, prompt.adapter)
    images: dict[int, bytes] = {}  # by the block in which they begin
    for image in prompt.images:
        block, offset = divmod(image.start, card.block_size)
        images[block] = images.get(block, b"") + bytes([offset]) + image.digest
    for block, end in enumerate(range(width, len(packed) + 1, width), len(known)):
        parent = _digest(parent + packed[end - width : end] + images.get(block, b""))
        hashes.append(parent)
    return hashes


@functools.lru_cache(maxsize=1024)
def _root_hash(kv_key: str, salt: str, adapter: AdapterId | None) -> BlockHash:
    """The parent of a prompt's first block."""
    return _digest(_digest(kv_key.encode()) + _digest(salt.encode()) + (adapter or "").encode())


def _digest(data: bytes) -> BlockHash:
    # With a weak hash, one user could craft a prompt that plants KV in another's prefix.
    return hashlib.blake2b(data, digest_size=HASH_BYTES).digest()
