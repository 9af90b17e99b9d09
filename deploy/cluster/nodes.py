"""The nodes of the Ray cluster that this process has joined."""

import socket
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


def live_nodes() -> list[Node]:
    """The nodes that Ray considers alive, with their resources."""
    import ray

    draining = ray._private.state.state.get_draining_nodes()
    return [
        Node(
            node["NodeID"],
            node["NodeManagerAddress"],
            node["Resources"].get("CPU", 0),
            node["Resources"].get("GPU", 0),
            node["NodeID"] in draining,
            node["NodeManagerPort"],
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
