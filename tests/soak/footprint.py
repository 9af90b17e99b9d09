"""The memory and the descriptors of a server's processes, and which of them have leaked."""

from typing import NamedTuple

SLACK_MIB = 24  # an allocator keeps some of what a burst needed
FIRST_USE_MIB = {"frontend": 24, "worker": 48, "spared worker": 48}  # more, for the first reload and the first batches


class Footprint(NamedTuple):
    """Of one kind of process. The MiB and the descriptors are the largest among them."""

    processes: int
    mib: int
    descriptors: int


def footprints(server, spared_pid):
    processes = server.processes()
    kinds = {kind: server.children(kind) for kind in ("frontend", "router", "supervisor")}
    kinds["launcher"] = [each for each in processes if each.pid == server.process.pid]
    kinds["worker"] = [each for each in processes if each.info["name"].startswith("ray::Rank")]
    kinds["spared worker"] = [each for each in processes if each.pid == spared_pid]
    return {kind: footprint(group) for kind, group in kinds.items()}


def footprint(processes):
    mib = max((each.memory_info().rss >> 20 for each in processes), default=0)
    return Footprint(len(processes), mib, max((each.num_fds() for each in processes), default=0))


def has_leaked(before, after, first_use_mib=0):
    grown = after.mib > before.mib + SLACK_MIB + first_use_mib or after.descriptors > before.descriptors
    return grown or after.processes != before.processes
