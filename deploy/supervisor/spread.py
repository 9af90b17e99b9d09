"""Picks a node for a worker. Ray alone would fill one node first, and losing that node would lose a whole model."""

from collections.abc import Container, Iterable

from ..cluster.nodes import Node, NodeId
from ..planning.plan import Pool


def pick_node(
    pool: Pool, nodes: Iterable[Node], placed: list[tuple[NodeId | None, Pool]], avoided: Container[NodeId] = ()
) -> NodeId | None:
    """Of the nodes with room, the one with the fewest workers of this pool, then of this model, then of any.

    An `avoided` node comes last, because a node that has just been cut off is also the emptiest.
    """

    def pools_on(node: Node) -> list[Pool]:
        return [each for node_id, each in placed if node_id == node.id]

    def has_room(node: Node) -> bool:
        pools = [pool, *pools_on(node)]
        cpus = sum(each.cpu_claim * each.engine.tensor_parallel for each in pools)
        gpus = sum(each.gpu_claim * each.engine.tensor_parallel for each in pools)
        cards = sum(each.engine.tensor_parallel for each in pools if each.gpu_claim > 0.5)  # no two of these share one
        return not node.draining and cpus <= node.cpus and max(round(gpus, 6), cards) <= node.gpus

    def crowding(node: Node) -> tuple[int, int, int]:
        pools = pools_on(node)
        return pools.count(pool), sum(each.model_name == pool.model_name for each in pools), len(pools)

    node = min(filter(has_room, nodes), key=lambda each: (each.id in avoided, crowding(each)), default=None)
    return node.id if node else None
