"""Decides who gets each message about a reload. It has no I/O, and the time is passed in."""

from ..protocol.reloading import Directive, Relayed
from ..protocol.routing import SILENCE_S
from ..protocol.sockets.listener import Peer


class Relay:
    """Passes one coordinator's directives to everyone, itself included, and the others' messages to it.

    Frontends never dial the supervisor, which can move between machines. Once a supervisor has spoken, nobody else
    may coordinate: a reload without it would leave the workers behind.
    """

    def __init__(self) -> None:
        self._coordinator: Peer | None = None
        self._coordinator_heard_s = 0.0
        self._supervised = False
        self._followers: dict[Peer, float] = {}  # and when each was last heard

    def recipients(self, sender: Peer, message: Relayed, now_s: float) -> list[Peer]:
        if now_s - self._coordinator_heard_s >= SILENCE_S:
            self._coordinator = None
        if not isinstance(message, Directive):
            self._followers[sender] = now_s
            return [] if self._coordinator is None else [self._coordinator]
        self._followers = {peer: heard_s for peer, heard_s in self._followers.items() if now_s - heard_s < SILENCE_S}
        if message.from_supervisor:
            self._supervised = True
        elif self._supervised or self._coordinator not in (None, sender):
            return []
        self._coordinator, self._coordinator_heard_s = sender, now_s
        return [sender, *self._followers]
