"""What the dispatcher needs of the world. Any message may be delayed or lost, and no call leads back into it."""

from typing import Protocol

from ...protocol.generation import ToWorker
from ...protocol.routing import Route, Subscribe, WorkerId, WorkerInfo


class Network(Protocol):
    def connect(self, worker: WorkerInfo) -> None: ...

    def disconnect(self, worker: WorkerId) -> None: ...

    def to_worker(self, worker: WorkerId, message: ToWorker) -> None: ...

    def to_router(self, message: Route | Subscribe) -> None: ...
