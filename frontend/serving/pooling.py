"""Runs one pooling request, for embeddings or reranking, on the fleet."""

import asyncio
from collections.abc import Awaitable

import numpy as np
from msgspec.structs import replace

from ...protocol.generation import FinishReason, PoolingInput, Tenant
from ...protocol.model import ModelCard
from ..core.errors import ClientLeft, RequestError
from ..core.events import Usage
from ..fleet.dispatcher import Dispatcher
from ..fleet.jobs import Job, Progress, Resumed, Update
from ..inputs.pooling import split_into_requests
from .metrics import RequestMetrics
from .pooling_dialect import Outputs


async def pool(
    pooling_inputs: list[PoolingInput],
    model: str,
    card: ModelCard,
    tenant: Tenant,
    priority: int,
    dispatcher: Dispatcher,
    request_metrics: RequestMetrics,
    disconnect: Awaitable[None],
) -> Outputs:
    """Sends the inputs to workers, and returns their outputs in the inputs' order.

    If `disconnect` completes first, it cancels the work and raises `ClientLeft`.
    """
    updates: asyncio.Queue[Update] = asyncio.Queue()
    rows, worker_requests = zip(*split_into_requests(pooling_inputs), strict=True)
    job = Job(
        model,
        card,
        [[replace(worker_request, tenant=tenant, priority=priority)] for worker_request in worker_requests],
        updates.put_nowait,
        request_metrics.request_id,
    )
    job.answers_whole = True
    outputs, unfinished = np.empty((len(pooling_inputs), card.dimensions or 0), "<f4"), len(worker_requests)
    watcher = asyncio.ensure_future(disconnect)
    watcher.add_done_callback(lambda _: updates.put_nowait(ClientLeft("The client closed the connection.")))
    reason = FinishReason.STOP
    try:
        dispatcher.submit(job)
        while unfinished:
            request_metrics.set_open(unfinished)
            match await updates.get():
                case Progress(choice, delta):
                    outputs[rows[choice]] = np.frombuffer(delta.outputs or b"", "<f4").reshape(-1, outputs.shape[1])
                    unfinished -= 1
                case Resumed(cause):
                    request_metrics.resumed(cause)
                case RequestError() as error:
                    reason = FinishReason.CANCELLED if isinstance(error, ClientLeft) else FinishReason.ERROR
                    raise error
    finally:
        watcher.cancel()
        request_metrics.set_open(0)
        dispatcher.cancel(*job.choices)
        if job.admitted:
            request_metrics.ended(Usage(sum(len(pooling_input.tokens) for pooling_input in pooling_inputs)), [reason])
        job.close()
    return outputs
