"""Each tenant's share of a full queue. A worker refuses requests by this rule, and the router predicts that with it."""

from typing import Any, TypeVar

Amount = TypeVar("Amount", bound=Any)  # a number, or a column with one for each worker


def queue_share(room: Amount, weight: float, others_weight: Amount) -> Amount:
    """How many requests a tenant may have on a worker whose queue is full.

    `room` is how many that worker holds when its queue is just full, and `others_weight` is the sum of the weights of
    the other tenants that have requests there.
    """
    share: Amount = room * (weight / (weight + others_weight))
    return share
