"""The matrices with a row for each token of the vocabulary: the embedding and the output layer."""

from torch import Tensor

from ..batch import ForwardBatch
from ..loader import Loader
from ..partition import Partition, Projection
from ..tensor_parallel import Split


class VocabParallelEmbedding:
    """A matrix [vocab_size, width], of which each rank holds an equal run of rows, padded with zeros."""

    def __init__(self, loader: Loader, name: str, width: int) -> None:
        self._tp, self._vocab_size = loader.tp, loader.config.vocab_size
        share = -(-self._vocab_size // self._tp.tp_size)
        self._first_token = self._tp.rank * share
        tokens = Split(self._vocab_size, slice(self._first_token, self._first_token + share))
        self._linear = loader.linear("", Partition([Projection(name, tokens)], Split.whole(width)))

    def __call__(self, batch: ForwardBatch) -> Tensor:
        """The batch's tokens as [rows, width]. A rank adds zeros for the tokens that it does not hold."""
        return self._tp.all_reduce(self._linear.embedding(batch.tokens - self._first_token))

    def logits(self, hidden: Tensor) -> Tensor:
        """Uses the matrix as the output layer: [rows, hidden_size] -> [rows, vocab_size], in the activations' type."""
        return self._tp.all_gather(self._linear(hidden), dim=1)[:, : self._vocab_size].contiguous()
