"""Tracks the workers that this frontend can reach."""

import logging
from collections.abc import Container, Mapping

from ...protocol.model import ModelCard
from ...protocol.reloading import Version
from ...protocol.routing import Fleet, WorkerId, WorkerInfo
from ..core.errors import TokenizerMismatch
from .jobs import Choice, WorkerHandle
from .network import Network

log = logging.getLogger(__name__)


class Membership:
    """The known workers and their model cards.

    The router introduces workers, but a worker is forgotten only once the frontend itself has found it dead. So a
    restarted router, which knows no workers at first, removes none.
    """

    def __init__(self, network: Network, tokenizers: Mapping[str, str]) -> None:
        """`tokenizers` has the `tokenizer_digest` of each model that this frontend has loaded."""
        self.handles: dict[WorkerId, WorkerHandle] = {}
        self.cards: dict[str, ModelCard] = {}  # by model; a card outlasts the workers that brought it
        self._network = network
        self.use(tokenizers)

    def use(
        self, tokenizers: Mapping[str, str], others: Container[Version] = (), withheld: Container[WorkerId] = ()
    ) -> None:
        """Says which workers may be used, from the next `update` on.

        New requests are tokenized with `tokenizers`. During a reload, workers of the `others` versions still serve the
        requests that were tokenized for those. The `withheld` workers get no requests.
        """
        self._tokenizers, self._others, self._withheld = tokenizers, others, withheld

    def update(self, fleet: Fleet, now_s: float) -> list[WorkerHandle]:
        """Applies the router's list of workers. Returns those that must be dead, because another has their address."""
        for handle in self.handles.values():
            handle.listed = False
        for info in (member.worker for member in fleet.members):
            if info.card is not None and info.state != "starting" and info.id not in self._withheld:
                self._list(info, info.card, now_s)
        usable = [handle for handle in self.handles.values() if self._is_current(handle.info.model, handle.card)]
        # The last card is kept, so new requests are planned for the longest context of any worker that is ready.
        for handle in sorted(usable, key=lambda handle: (handle.ready, handle.card.max_model_len)):
            self.cards[handle.info.model] = handle.card
        taken = {member.worker.address for member in fleet.members}
        return [handle for handle in self.handles.values() if not handle.listed and handle.info.address in taken]

    def prune(self) -> None:
        """Forgets the dead workers that the router no longer lists, and disconnects from them."""
        for handle in [handle for handle in self.handles.values() if not handle.alive and not handle.listed]:
            del self.handles[handle.id]
            self._network.disconnect(handle.id)

    def ready(self, model: str) -> list[WorkerHandle]:
        return [handle for handle in self.handles.values() if handle.ready and handle.info.model == model]

    def ready_count(self, version: Version) -> int:
        """How many ready workers could serve the requests of a version. A simulated one suits any."""
        model, tokenizer = version
        return sum(handle.card.tokenizer in (None, tokenizer) for handle in self.ready(model))

    def ready_for(self, choice: Choice) -> list[WorkerHandle]:
        """The ready workers that may take the choice."""
        return [handle for handle in self.ready(choice.job.model) if choice.fits(handle.card)]

    def cards_for(self, choice: Choice) -> list[ModelCard]:
        """The distinct cards of the workers that are ready for the choice. Even a large fleet has only a few."""
        return list(filter(choice.fits, dict.fromkeys(handle.card for handle in self.ready(choice.job.model))))

    def alive(self, model: str) -> list[WorkerHandle]:
        return [handle for handle in self.handles.values() if handle.alive and handle.info.model == model]

    def mismatched(self, model: str) -> bool:
        """Whether the model cannot be served only because its workers have another tokenizer than this frontend."""
        return not self.can_serve(model) and not all(handle.same_tokenizer for handle in self.alive(model))

    def can_serve(self, model: str) -> bool:
        return any(handle.ready and handle.info.model == model for handle in self.handles.values())

    def dead(self) -> list[WorkerId]:
        return [handle.id for handle in self.handles.values() if not handle.alive]

    def simulated(self, model: str) -> bool:
        """Whether any worker of the model is simulated."""
        return any(handle.info.simulated and handle.info.model == model for handle in self.handles.values())

    def blocks_address(self, worker: WorkerId | None) -> str | None:
        """The address to fetch KV blocks from `worker`, or None if it is unknown or dead."""
        handle = None if worker is None else self.handles.get(worker)
        return handle.info.blocks_address if handle is not None and handle.alive else None

    def _is_current(self, model: str, card: ModelCard) -> bool:
        """Whether a worker with this card suits the tokenizer that the model's new requests get."""
        return card.tokenizer in (None, self._tokenizers.get(model, card.tokenizer))

    def _list(self, info: WorkerInfo, card: ModelCard, now_s: float) -> None:
        """Records a worker that the router lists, and connects to it if it is new."""
        if info.id not in self.handles:
            self.handles[info.id] = WorkerHandle(info, card, heard_s=now_s)
            self._network.connect(info)
        handle = self.handles[info.id]
        same_tokenizer = self._is_current(info.model, card) or (info.model, card.tokenizer) in self._others
        if handle.same_tokenizer and not same_tokenizer:
            log.warning("Worker %s cannot be used. %s", info.id, TokenizerMismatch(info.model))
        handle.info, handle.card, handle.same_tokenizer, handle.listed = info, card, same_tokenizer, True
