"""The workers that this frontend can reach. The router introduces them, but only their own silence removes them.

So a restarted router, which knows of no worker at first, takes nothing away.
"""

import logging
from collections.abc import Mapping

from ...protocol.model import ModelCard
from ...protocol.routing import Fleet, WorkerId, WorkerInfo
from ..core.errors import TokenizerMismatch
from .jobs import Job, WorkerHandle
from .network import Network

log = logging.getLogger(__name__)


class Membership:
    def __init__(self, network: Network, tokenizers: Mapping[str, str]) -> None:
        """`tokenizers` has the `tokenizer_digest` of each model that this frontend has loaded."""
        self.links: dict[WorkerId, WorkerHandle] = {}
        self.cards: dict[str, ModelCard] = {}  # by model; a card outlasts the workers that brought it
        self._network = network
        self._tokenizers = tokenizers

    def update(self, fleet: Fleet, now_s: float) -> list[WorkerHandle]:
        """Returns the workers that must be dead, because another has their address."""
        for link in self.links.values():
            link.listed = False
        for info in (member.worker for member in fleet.members):
            if info.card is not None and info.state != "starting":
                self._list(info, info.card, now_s)
        usable = [link for link in self.links.values() if link.same_tokenizer]
        for link in sorted(usable, key=lambda link: link.ready):  # new requests are planned for a worker that is ready
            self.cards[link.info.model] = link.card
        taken = {member.worker.address for member in fleet.members}
        return [link for link in self.links.values() if not link.listed and link.info.address in taken]

    def prune(self) -> None:
        """Forgets the workers that both this frontend and the router have given up."""
        for link in [link for link in self.links.values() if not link.alive and not link.listed]:
            del self.links[link.id]
            self._network.disconnect(link.id)

    def ready(self, model: str) -> list[WorkerHandle]:
        return [link for link in self.links.values() if link.ready and link.info.model == model]

    def ready_for(self, job: Job) -> list[WorkerHandle]:
        return [link for link in self.ready(job.model) if job.fits(link.card)]

    def cards_for(self, job: Job) -> list[ModelCard]:
        """The distinct cards of the workers that are `ready_for` it. Even a large fleet has only a few."""
        return list(filter(job.fits, dict.fromkeys(link.card for link in self.ready(job.model))))

    def alive(self, model: str) -> list[WorkerHandle]:
        return [link for link in self.links.values() if link.alive and link.info.model == model]

    def mismatched(self, model: str) -> bool:
        """Whether the model cannot be served only because its workers have another tokenizer than this frontend."""
        return not self.can_serve(model) and not all(link.same_tokenizer for link in self.alive(model))

    def can_serve(self, model: str) -> bool:
        return any(link.ready and link.info.model == model for link in self.links.values())

    def dead(self) -> list[WorkerId]:
        return [link.id for link in self.links.values() if not link.alive]

    def simulated(self, model: str) -> bool:
        return any(link.info.simulated and link.info.model == model for link in self.links.values())

    def blocks_address(self, worker: WorkerId | None) -> str | None:
        """Where to fetch from `worker`, if that is worth trying."""
        link = None if worker is None else self.links.get(worker)
        return link.info.blocks_address if link is not None and link.alive else None

    def _list(self, info: WorkerInfo, card: ModelCard, now_s: float) -> None:
        if info.id not in self.links:
            self.links[info.id] = WorkerHandle(info, card, heard_s=now_s)
            self._network.connect(info)
        link = self.links[info.id]
        same_tokenizer = card.tokenizer in (None, self._tokenizers.get(info.model, card.tokenizer))
        if link.same_tokenizer and not same_tokenizer:
            log.warning("Worker %s cannot be used. %s", info.id, TokenizerMismatch(info.model))
        link.info, link.card, link.same_tokenizer, link.listed = info, card, same_tokenizer, True
