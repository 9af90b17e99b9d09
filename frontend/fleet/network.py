"""The interface through which the dispatcher sends its messages."""

from typing import Protocol

from ...protocol.generation import ToWorker
from ...protocol.routing import Route, Subscribe, WorkerId, WorkerInfo


class Network(Protocol):
    """Connections to the router and the workers.

    Any message may be delayed or lost. No method may call back into the dispatcher before it returns.
    """

    def connect(self, worker: WorkerInfo) -> None: ...

    def disconnect(self, worker: WorkerId) -> None: ...

    def to_worker(self, worker: WorkerId, message: ToWorker) -> None: ...

    def to_router(self, message: Route | Subscribe) -> None: ...
