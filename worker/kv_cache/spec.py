"""What each layer of a model keeps in the KV cache, and the groups of layers that keep the same."""

from collections.abc import Iterable

from msgspec import Struct


class KVCacheSpec(Struct, frozen=True):
    """One layer's share of the cache on one rank: the keys and values of its tokens, in blocks."""

    block_size: int
    kv_heads: int
    head_size: int
    element_bytes: int
    window: int | None = None  # a token attends to only this many positions, its own included

    @property
    def page_bytes(self) -> int:
        """The memory that one block takes in this layer."""
        return 2 * self.block_size * self.kv_heads * self.head_size * self.element_bytes


def window_span(window: int, step_tokens: int, block_size: int) -> int:
    """The most blocks that a sequence holds in a group with this window.

    That is the window, one step's tokens, and a block for each end, which may lie anywhere in one.
    """
    return -(-(window + step_tokens) // block_size) + 2


class KVCacheGroup(Struct, frozen=True):
    """Layers with equal specs. A sequence has one block table for each group, and a block has a page in each layer."""

    spec: KVCacheSpec
    layers: list[int]

    @property
    def block_bytes(self) -> int:
        return len(self.layers) * self.spec.page_bytes


def group_layers(specs: Iterable[KVCacheSpec | None]) -> list[KVCacheGroup]:
    """Takes each layer's spec, and returns the groups in the order of their first layers.

    A layer with no spec reads another layer's KV, and is in no group.
    """
    layers: dict[KVCacheSpec, list[int]] = {}
    for layer, spec in enumerate(specs):
        if spec:
            layers.setdefault(spec, []).append(layer)
    return [KVCacheGroup(spec, members) for spec, members in layers.items()]
