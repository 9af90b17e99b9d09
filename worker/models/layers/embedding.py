"""The matrices with a row for each token of the vocabulary: the embedding and the output layer."""

from torch import Tensor

from ...ops.lora import LoraBatch
from ..batch import ForwardBatch
from ..loader import Loader
from ..lora_sites import LoraSite
from ..partition import Partition, Projection
from ..tensor_parallel import Split


class VocabParallelEmbedding:
    """A matrix [vocab_size, width], of which each rank holds an equal run of rows, padded with zeros."""

    def __init__(self, loader: Loader, name: str, width: int, *, is_lookup: bool = True, is_head: bool = False) -> None:
        """The matrix is the input embedding if `is_lookup`, and the output layer if `is_head`. A tied one is both."""
        self._tp, self._vocab_size = loader.tp, loader.config.vocab_size
        share = -(-self._vocab_size // self._tp.tp_size)
        self._first_token = self._tp.rank * share
        tokens = Split(self._vocab_size, slice(self._first_token, self._first_token + share))
        self._linear = loader.linear("", Partition([Projection(name, tokens)], Split.whole(width)))
        self._lookup_lora: LoraSite | None = None
        self._head_lora: LoraSite | None = None
        if is_lookup:
            transposed = Partition([Projection(name, Split.whole(width))], tokens)
            self._lookup_lora = loader.lora_sites.add("", transposed, is_lookup=True)
        if is_head:  # an adapter changes the two uses of a tied matrix separately
            head = Partition([Projection(loader.config.head_name, tokens)], Split.whole(width))
            self._head_lora = loader.lora_sites.add("", head)

    def __call__(self, batch: ForwardBatch) -> Tensor:
        """The batch's tokens as [rows, width]. A rank adds zeros for the tokens that it does not hold."""
        assert self._lookup_lora
        indices = batch.tokens - self._first_token
        return self._tp.all_reduce(self._lookup_lora(self._linear.embedding(indices), indices, batch.lora))

    def logits(self, hidden: Tensor, lora: LoraBatch | None) -> Tensor:
        """Uses the matrix as the output layer: [rows, hidden_size] -> [rows, vocab_size], in the activations' type."""
        assert self._head_lora
        own = self._head_lora(self._linear(hidden), hidden, lora)
        return self._tp.all_gather(own, dim=1)[:, : self._vocab_size].contiguous()
