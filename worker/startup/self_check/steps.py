"""Checks whole steps, on the real engine over one random layer of a model's shapes."""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ....protocol.blocks import BLOCK_SIZE
from ....protocol.generation import Generate, Sampling, Stopping
from ....protocol.model import ModelCard
from ....protocol.prompt import Prompt
from ...engine.engine import Engine
from ...engine.step import Limits
from ...models.config import ModelConfig
from ...models.decoder import Decoder
from ...models.layers.attention import Attention
from ...models.layers.decoder_layer import DecoderLayer
from ...models.layers.feed_forward import DenseFeedForward
from ...models.layers.norm import RMSNorm
from ...models.loader import Loader
from ...models.partition import Partition
from ...models.tensor_parallel import TPGroup
from ...ops import Linear, Ops
from ...runner.model_runner import ModelRunner
from ...runner.native_backend import NativeBackend
from .operations import Mismatch
from .subject import Subject
from .workloads import randn, random_linear

_LIMITS = Limits(blocks=16, model_len=64, sequences=4, step_tokens=16)
_GRAPH_SIZES = 1, 4, 16


def _graphs(ops: Ops, subject: Subject) -> None:
    """Compares replayed steps with the same steps launched kernel by kernel, padding and all."""
    if not ops.graph_sizes:  # the fallback of attention has none
        return
    model, requests = _random_model(ops, subject), _requests(subject)
    replayed = _engine(model).run(requests)
    eager = copy.copy(model)
    eager.ops = copy.copy(ops)
    vars(eager.ops)["capture"] = lambda function: function
    if _outputs(_engine(eager).run(requests)) != _outputs(replayed):
        raise Mismatch("a replayed step samples other tokens than one that is launched kernel by kernel")


def _batch_invariance(ops: Ops, subject: Subject) -> None:
    """Compares a request's tokens and logprobs alone with those in a crowd, which also cuts its prompt elsewhere."""
    model, crowd = _random_model(ops, subject), _requests(subject, logprobs=5)
    last = crowd[-1]
    alone, together = (_outputs(_engine(model).run(requests))[last.attempt] for requests in ([last], crowd))
    if alone != together:
        raise Mismatch("a request has other logprobs alone than in a crowd")


def _requests(subject: Subject, logprobs: int | None = None) -> list[Generate]:
    """They end at different steps. At so low a temperature, their tokens depend on the model more than on the noise."""
    return [
        Generate(
            length,
            Prompt([(length + place**2) % subject.vocab_size for place in range(length)]),
            Sampling(seed=length, temperature=0.1, top_p=0.9),
            Stopping(outputs),
            logprobs=logprobs,
        )
        for length, outputs in [(3, 4), (7, 3), (15, 5)]
    ]


def _outputs(streams: dict[int, list[Any]]) -> dict[int, list[Any]]:
    return {attempt: [(delta.tokens, delta.logprobs) for delta in deltas] for attempt, deltas in streams.items()}


def _engine(model: Decoder) -> Engine:
    runner = ModelRunner(NativeBackend(model, _LIMITS), _LIMITS)
    card = ModelCard("self-check", BLOCK_SIZE, model.config.vocab_size, _LIMITS.model_len)
    return Engine(card, _LIMITS, runner, runner.block_bytes)


def _random_model(ops: Ops, subject: Subject) -> Decoder:
    assert subject.layer
    shape, size = subject.layer, subject.layer.attention.head_size
    config = ModelConfig(
        *(subject.vocab_size, shape.hidden_size, shape.intermediate_size, 1, *shape.attention),
        norm_eps=1e-6,
        max_positions=_LIMITS.model_len,
        tied=True,
        inv_freq=[1e4 ** (-lane / size) for lane in range(0, size, 2)],
        rope_scale=1,
    )

    class RandomLoader(Loader):
        def linear(self, prefix: str, partition: Partition) -> Linear:
            outputs = sum(rows.size for _, rows in partition.outputs)
            return random_linear(ops, subject, outputs, partition.inputs.size)

        def vector(self, name: str, size: int) -> Tensor:
            return 1 + randn(ops, size) / 4

    ops.graph_sizes = _GRAPH_SIZES if ops.graph_sizes else ()
    unused: Any = None
    loader = RandomLoader(config, unused, unused, ops, TPGroup())
    norm = RMSNorm(loader, "")
    layer = DecoderLayer(norm, Attention(loader, "", 0, qk_norm=True), norm, DenseFeedForward(loader, ""))
    return Decoder(loader, lambda *_: layer)


STEP_CHECKS: dict[str, Callable[[Ops, Subject], None]] = {"graphs": _graphs, "batch_invariance": _batch_invariance}
