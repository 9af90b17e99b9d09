"""The nodes of the Ray cluster that this process has joined."""

from typing import TypeAlias

from msgspec import Struct

NodeId: TypeAlias = str


class Node(Struct, frozen=True):
    id: NodeId
    address: str
    cpus: float
    gpus: float
    draining: bool = False  # it is about to stop, and takes no more work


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
        )
        for node in ray.nodes()  # type: ignore[no-untyped-call]
        if node["Alive"]
    ]


def own_node() -> Node:
    import ray

    own_id = ray.get_runtime_context().get_node_id()
    return next(node for node in live_nodes() if node.id == own_id)


def cluster_gpus() -> int:
    return int(sum(node.gpus for node in live_nodes()))
