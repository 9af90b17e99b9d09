"""The workers that this frontend can reach. The router introduces them, but only their own silence removes them.

So a restarted router, which knows of no worker at first, takes nothing away.
"""

from ...protocol.routing import Fleet, ModelCard, WorkerId
from .jobs import Link
from .network import Network


class Membership:
    def __init__(self, network: Network) -> None:
        self.links: dict[WorkerId, Link] = {}
        self.cards: dict[str, ModelCard] = {}  # by model; a card outlasts the workers that brought it
        self._network = network

    def update(self, fleet: Fleet, now_s: float) -> list[Link]:
        """Returns the workers that must be dead, because another has their address."""
        for link in self.links.values():
            link.listed = False
        for info in (member.worker for member in fleet.members):
            if info.card is None or info.state == "starting":
                continue
            if info.id not in self.links:
                self.links[info.id] = Link(info, heard_s=now_s)
                self._network.connect(info)
            link = self.links[info.id]
            link.info, link.listed = info, True
            self.cards[info.model] = info.card
        taken = {member.worker.address for member in fleet.members}
        return [link for link in self.links.values() if not link.listed and link.info.address in taken]

    def prune(self) -> None:
        """Forgets the workers that both this frontend and the router have given up."""
        for link in [link for link in self.links.values() if not link.alive and not link.listed]:
            del self.links[link.id]
            self._network.disconnect(link.id)

    def ready(self, model: str) -> list[Link]:
        return [link for link in self.links.values() if link.ready and link.info.model == model]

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
