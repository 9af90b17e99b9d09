"""The nodes of the Ray cluster that this process has joined."""

import math
import socket
import time
from typing import TypeAlias

from msgspec import Struct

NodeId: TypeAlias = str


class Node(Struct, frozen=True):
    id: NodeId
    address: str
    cpus: float
    gpus: float
    draining: bool = False  # it is about to stop, and takes no more work
    port: int = 0  # of its raylet
    stops_in_s: float = math.inf  # if it is draining, and has a deadline


def live_nodes() -> list[Node]:
    """The nodes that Ray considers alive, with their resources."""
    import ray

    draining = ray._private.state.state.get_draining_nodes()  # each with its deadline, or 0 for none
    stops_in_s = {node: at_ms / 1000 - time.time() for node, at_ms in draining.items() if at_ms}
    return [
        Node(
            node["NodeID"],
            node["NodeManagerAddress"],
            node["Resources"].get("CPU", 0),
            node["Resources"].get("GPU", 0),
            node["NodeID"] in draining,
            node["NodeManagerPort"],
            stops_in_s.get(node["NodeID"], math.inf),
        )
        for node in ray.nodes()  # type: ignore[no-untyped-call]
        if node["Alive"]
    ]


def own_node() -> Node:
    import ray

    own_id = ray.get_runtime_context().get_node_id()
    return next(node for node in live_nodes() if node.id == own_id)


def cluster_gpus() -> int:
    """The GPUs of the nodes that answer. Ray lists a node for a while after its end, perhaps beside its successor."""
    return int(sum(node.gpus for node in live_nodes() if node.gpus and _answers(node)))


def _answers(node: Node) -> bool:
    try:
        socket.create_connection((node.address, node.port), timeout=5).close()
    except OSError:
        return False
    return True
