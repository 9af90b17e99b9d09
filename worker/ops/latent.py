"""The sizes of latent attention, in which a token's keys and values are all linear functions of one cached vector."""

from typing import NamedTuple

from torch import Tensor

LATENT_NORM_EPS = 1e-6
"""The epsilon of the norms inside latent attention, whatever the config says of the other norms."""


class LatentShape(NamedTuple):
    """One latent attention layer on one rank. A token's cache entry is its latent, followed by its rotary key."""

    heads: int
    latent_size: int
    plain_size: int  # the part of a query or a key that does not turn, which comes first
    rotary_size: int  # the part that does. All heads share this part of a key
    value_size: int
    interleaved: bool  # the pairs that turn are (2j, 2j + 1), and not (j, j + rotary_size / 2)

    @property
    def query_size(self) -> int:
        return self.plain_size + self.rotary_size

    @property
    def cached_size(self) -> int:
        return self.latent_size + self.rotary_size

    def split_expansion(self, expansion: Tensor) -> tuple[Tensor, Tensor]:
        """Views of the matrix that makes plain keys and values of a latent: each [heads, its size, latent_size]."""
        by_head = expansion.view(self.heads, -1, self.latent_size)
        return by_head[:, : self.plain_size], by_head[:, self.plain_size :]
