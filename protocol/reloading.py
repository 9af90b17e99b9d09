"""The messages of a reload. The router relays them, and each is sent repeatedly, since any may be lost.

A `ReloadRequest` reaches the coordinator, which sends a `Directive` with a `Proposal`. Each frontend rereads its config
and answers in its `FrontendStatus`. If none objects, a later `Directive` commits the revision.

The coordinator is the supervisor or, in a fleet that has none, whichever process asked for the reload.
"""

from typing import Literal, TypeAlias

from msgspec import Struct

from .adapter import AdapterId

RequestId: TypeAlias = str
RevisionId: TypeAlias = str
"""Names a revision: the config as the whole fleet read it in one reload."""

Version: TypeAlias = tuple[str, str]
"""A model's name and a tokenizer digest. A request is tokenized for one version, and only its workers can serve it."""


class LoadAdapter(Struct, frozen=True, tag=True):
    """Has the supervisor read an adapter, and the whole fleet serve it."""

    name: str
    root: str  # a folder on the supervisor's machine, or a name on the Hub
    model: str | None = None  # its base model; None means the only model that takes adapters
    may_replace: bool = False


class UnloadAdapter(Struct, frozen=True, tag=True):
    name: str


AdapterChange: TypeAlias = LoadAdapter | UnloadAdapter


class ReloadRequest(Struct, frozen=True, tag=True):
    """Asks the coordinator for a reload. It names no file and no setting: each process rereads its own."""

    id: RequestId
    adapter: AdapterChange | None = None  # asks for this change alone, and no config is read


class Outcome(Struct, frozen=True):
    """How a reload ended, in words for the operator."""

    succeeded: bool
    message: str
    cause: Literal["unknown_adapter", "no_answer"] | None = None  # of a failure, where that changes the HTTP status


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
    needed: list[Version] = []  # versions that the revision drops, but whose workers this frontend still needs
    adapter_revision: str = ""  # of the `AdapterList` that it serves
    adapters_in_use: list[AdapterId] = []  # by its open requests


Relayed: TypeAlias = ReloadRequest | Directive | FrontendStatus
