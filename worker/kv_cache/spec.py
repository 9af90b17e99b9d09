"""What each layer of a model keeps in the KV cache, and the groups of layers that keep the same."""

from collections.abc import Iterable
from typing import TypeAlias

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


class LatentSpec(Struct, frozen=True):
    """The share of a layer with latent attention: one vector for each token, which every rank holds whole."""

    block_size: int
    width: int
    element_bytes: int

    @property
    def window(self) -> None:
        """Such a layer attends to every position."""

    @property
    def page_bytes(self) -> int:
        """The memory that one block takes in this layer."""
        return self.block_size * self.width * self.element_bytes


class StateSection(Struct, frozen=True):
    """Some columns of a `StateTensor`, which the ranks divide by head as `TPGroup.split` does."""

    total_heads: int  # of all ranks together
    own_heads: int
    width: int  # of one head


class StateTensor(Struct, frozen=True):
    """A matrix in a layer's recurrent state. Its sections lie side by side."""

    dtype: str  # "float32", "bfloat16" or "float16"
    rows: int
    sections: tuple[StateSection, ...]

    @property
    def element_bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def own_columns(self) -> int:
        return sum(section.own_heads * section.width for section in self.sections)

    @property
    def total_columns(self) -> int:
        return sum(section.total_heads * section.width for section in self.sections)


class StateSpec(Struct, frozen=True):
    """The share of a recurrent layer on one rank: a state of a fixed size, whatever the sequence's length."""

    tensors: tuple[StateTensor, ...]

    @property
    def page_bytes(self) -> int:
        """The memory that one slot takes in this layer."""
        return sum(tensor.rows * tensor.own_columns * tensor.element_bytes for tensor in self.tensors)


PagedSpec: TypeAlias = KVCacheSpec | LatentSpec
"""The spec of a layer that keeps something for each token, and so has a block table."""

LayerSpec: TypeAlias = PagedSpec | StateSpec


def window_span(window: int, step_tokens: int, block_size: int) -> int:
    """The most blocks that a sequence holds in a group with this window.

    That is the window, one step's tokens, and a block for each end, which may lie anywhere in one.
    """
    return -(-(window + step_tokens) // block_size) + 2


class KVCacheGroup(Struct, frozen=True):
    """Layers with equal specs. A sequence has one block table for each group, and a block has a page in each layer."""

    spec: PagedSpec
    layers: list[int]

    @property
    def block_bytes(self) -> int:
        return len(self.layers) * self.spec.page_bytes


class StateGroup(Struct, frozen=True):
    """A model's recurrent layers. A slot holds the state of them all, after some prefix of a sequence."""

    spec: StateSpec
    layers: list[int]

    @property
    def slot_bytes(self) -> int:
        return len(self.layers) * self.spec.page_bytes


def group_layers(specs: Iterable[LayerSpec | None]) -> list[KVCacheGroup]:
    """Takes each layer's spec, and returns the groups that have block tables, in the order of their first layers.

    A layer with no spec reads another layer's KV, and is in no group.
    """
    layers: dict[PagedSpec, list[int]] = {}
    for layer, spec in enumerate(specs):
        if isinstance(spec, PagedSpec):
            layers.setdefault(spec, []).append(layer)
    return [KVCacheGroup(spec, members) for spec, members in layers.items()]


def group_states(specs: Iterable[LayerSpec | None]) -> StateGroup | None:
    """Takes each layer's spec, and returns the group of the recurrent layers, if there are any."""
    by_layer = {layer: spec for layer, spec in enumerate(specs) if isinstance(spec, StateSpec)}
    if not by_layer:
        return None
    spec, *others = set(by_layer.values())
    assert not others, "A model's recurrent layers must all have states of one shape."
    return StateGroup(spec, list(by_layer))
