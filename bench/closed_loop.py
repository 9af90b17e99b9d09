"""Runs a fixed workload once against one server. Each client sends its next request as its last one ends."""

import asyncio
import itertools
from collections.abc import Iterator

from .client import Client
from .figures import Figures, Timeline, summarize
from .stream import RequestError
from .workloads import Request, request_queues


async def measure(client: Client, workload: str, seed: int) -> Figures:
    """Runs a workload once, and returns its figures.

    On the first `RequestError` it drops the other requests and raises, since part of a workload compares with nothing.
    """
    measured: list[asyncio.Task[list[Timeline]]] = []
    background: list[asyncio.Task[list[Timeline]]] = []

    async def send_in_turn(requests: Iterator[Request]) -> list[Timeline]:
        return [await client.complete(request) for request in requests]

    def still_measuring(_: Request) -> bool:
        return not all(task.done() for task in measured)

    try:
        async with asyncio.TaskGroup() as tasks:
            for group, queue in request_queues(workload, seed):
                for _ in range(group.clients):
                    if group.is_background:
                        background.append(tasks.create_task(send_in_turn(itertools.takewhile(still_measuring, queue))))
                    else:
                        measured.append(tasks.create_task(send_in_turn(queue)))
    except* RequestError as failures:
        raise failures.exceptions[0] from None
    return summarize(
        [timeline for task in measured for timeline in task.result()],
        background_requests=sum(len(task.result()) for task in background) if background else None,
    )
