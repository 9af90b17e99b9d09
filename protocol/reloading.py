"""The messages by which a fleet changes what it runs. The router relays them, and each is repeated, as any may be lost.

The coordinator is the supervisor or, in a fleet that has none, whichever process asked for the reload.
"""

from typing import TypeAlias

from msgspec import Struct

RequestId: TypeAlias = str
RevisionId: TypeAlias = str
"""Names one reading of the config by the whole fleet."""

Version: TypeAlias = tuple[str, str]
"""A model's name and a tokenizer digest. A request is tokenized for one version, and only its workers can serve it."""


class ReloadRequest(Struct, frozen=True, tag=True):
    """Asks the coordinator for a reload. It names no file and no setting: each process rereads its own."""

    id: RequestId


class Outcome(Struct, frozen=True):
    """How a reload ended, in words for the operator."""

    succeeded: bool
    message: str


class Proposal(Struct, frozen=True):
    """A revision that is not in force yet. Each frontend is to reread its config, and say whether it could follow."""

    id: RevisionId
    tokenizers: dict[str, str] = {}  # the digest of each model that the supervisor would run
    removed: list[str] = []  # the models that it would stop


class Directive(Struct, frozen=True, tag=True):
    """The coordinator's whole state, for every frontend and for those who wait for a reload."""

    from_supervisor: bool
    proposal: Proposal | None = None
    committed: RevisionId | None = None  # the latest revision in force
    withheld: list[str] = []  # the workers that were started for a proposal, and must get no request
    outcomes: dict[RequestId, Outcome] = {}  # of the latest requests


class FrontendStatus(Struct, frozen=True, tag=True):
    """One frontend process's answer to the `Directive`."""

    name: str  # its host and process id
    checked: RevisionId | None = None  # the latest proposal that it has finished checking
    objection: str | None = None  # why it cannot follow that one
    applied: RevisionId | None = None
    models: list[str] = []  # of that revision
    switching: list[str] = []  # those that take no requests yet, for lack of workers
    needed: list[Version] = []  # versions that the revision lacks, and that its requests may still need workers for


Relayed: TypeAlias = ReloadRequest | Directive | FrontendStatus
