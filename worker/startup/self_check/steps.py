"""Checks whole steps, on the real engine and the real model, with random matrices that all its layers share."""

import copy
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from ....protocol.generation import Generate, Sampling, Stopping
from ....protocol.prompt import Prompt
from ...models.checkpoint import Checkpoint
from ...models.decoder import Decoder
from ...ops import Linear, Ops
from ...ops.cuda.matrix_spec import MatrixSpec
from ...ops.dtypes import type_name
from ...ops.experts import Activation, Experts, ExpertWeights, Router, Routing
from ...ops.lazy_matrix import LazyMatrix
from ...ops.quantization import QuantizedWeight
from ..model_source import ModelSource
from .latent_step import random_latent_attention
from .operations import Mismatch
from .outline import build_outline, small_engine
from .subject import Subject
from .workloads import random_experts, random_linear, random_router

_GRAPH_SIZES = 1, 4, 16


def _graphs(ops: Ops, subject: Subject) -> None:
    """Compares replayed steps with the same steps launched kernel by kernel, padding and all."""
    if not ops.graph_sizes:  # the fallbacks of attention and of experts have none
        return
    model, requests = _random_model(ops, subject), _requests(subject)
    replayed = _run(model, requests)
    eager = copy.copy(model)
    eager.ops = copy.copy(model.ops)
    vars(eager.ops)["capture"] = lambda function: function
    if _run(eager, requests) != replayed:
        raise Mismatch("a replayed step samples other tokens than one that is launched kernel by kernel")


def _batch_invariance(ops: Ops, subject: Subject) -> None:
    """Compares a request's tokens and logprobs alone with those in a crowd, which also cuts its prompt elsewhere."""
    model, crowd = _random_model(ops, subject), _requests(subject, logprobs=5)
    last = crowd[-1]
    alone, together = (_run(model, requests)[last.attempt] for requests in ([last], crowd))
    if alone != together:
        raise Mismatch("a request has other logprobs alone than in a crowd")


def _requests(subject: Subject, logprobs: int | None = None) -> list[Generate]:
    """Seeded requests that end at different steps. Their temperature is low, so that wrong logits change tokens."""
    adapters = ("a", None, "b") if "lora" in subject.checks else (None, None, None)
    return [
        Generate(
            length,
            Prompt([(length + place**2) % subject.vocab_size for place in range(length)], adapter=adapter),
            Sampling(seed=length, temperature=0.1, top_p=0.9),
            Stopping(outputs),
            logprobs=logprobs,
        )
        for length, outputs, adapter in zip((3, 7, 15), (4, 3, 5), adapters, strict=True)
    ]


def _run(model: Decoder, requests: list[Generate]) -> dict[int, list[Any]]:
    """Each request's tokens and logprobs. Its adapter is loaded first, so that every run has the same steps."""
    adapted = [each for each in requests if each.prompt.adapter]
    engine = small_engine(model, has_adapters=bool(adapted))
    for each in adapted:
        engine.run([Generate(0, Prompt([0], adapter=each.prompt.adapter), Sampling(), Stopping(1))])
    streams = engine.run(requests)
    if any(deltas[-1].fault for deltas in streams.values()):
        raise Mismatch("an adapter cannot be loaded")
    return {attempt: [(delta.tokens, delta.logprobs) for delta in deltas] for attempt, deltas in streams.items()}


def _random_model(ops: Ops, subject: Subject) -> Decoder:
    assert subject.settings
    linears = functools.cache(functools.partial(random_linear, ops))
    mixtures = functools.cache(functools.partial(random_experts, ops))
    latents = functools.cache(functools.partial(random_latent_attention, ops))

    def linear(weight: Tensor | LazyMatrix | QuantizedWeight, bias: Tensor | None = None) -> Linear:
        return linears(MatrixSpec.of(weight[:] if isinstance(weight, LazyMatrix) else weight, bias))

    def router(weight: Tensor, bias: Tensor | None, routing: Routing) -> Router:
        return random_router(ops, MatrixSpec.of(weight, bias), type_name(weight.dtype), routing)

    def experts(held: range, read: Callable[[int], ExpertWeights], activation: Activation) -> Experts:
        gate_up, down, gate_up_bias, down_bias = read(held[0])
        return mixtures(held, MatrixSpec.of(gate_up, gate_up_bias), MatrixSpec.of(down, down_bias), activation)

    random_ops = copy.copy(ops)
    vars(random_ops).update(linear=linear, quantized_linear=linear, router=router, experts=experts)
    vars(random_ops)["latent_attention"] = lambda shape, expansion: latents(shape)
    random_ops.graph_sizes = _GRAPH_SIZES if ops.graph_sizes else ()
    source = ModelSource.read(subject.settings, Checkpoint(Path(subject.settings.folder)))
    return build_outline(source, random_ops, subject.tp_size)


STEP_CHECKS: dict[str, Callable[[Ops, Subject], None]] = {"graphs": _graphs, "batch_invariance": _batch_invariance}
