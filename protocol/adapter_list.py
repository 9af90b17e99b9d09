"""The names under which a fleet serves adapters. The supervisor owns the list, and the router passes it on."""

from msgspec import Struct

from .adapter import AdapterId


class ServedAdapter(Struct, frozen=True):
    """An adapter that a request can name as its `model`."""

    name: str
    model: str  # the served name of its base model
    root: str  # the folder or the Hub name, as it was given
    id: AdapterId
    rank: int  # the largest of its modules'


class AdapterList(Struct, frozen=True, tag=True):
    """Every adapter of the fleet. The supervisor keeps sending it to the router, which remembers the latest."""

    revision: str = ""  # differs after every change
    adapters: list[ServedAdapter] = []
    unchecked: frozenset[str] = frozenset()  # the names of those that no worker's model has been checked against yet


class AskAdapters(Struct, frozen=True, tag=True):
    """From a frontend to the router, which answers with the `AdapterList` unless that is the `known` revision."""

    known: str
