"""A feed-forward that is a mixture of experts."""

from torch import Tensor

from ....protocol.errors import SetupError
from ...ops.experts import Activation, Routing
from ..batch import ForwardBatch
from ..expert_layouts import Layouts
from ..loader import Loader
from .feed_forward import DenseFeedForward


class MixtureOfExperts:
    """The weighted sum of the few gated feed-forwards that a router chooses for each token.

    Each rank holds a run of whole experts. Every rank routes every token, and one all-reduce adds up their terms.
    """

    def __init__(
        self,
        loader: Loader,
        prefix: str,
        layouts: Layouts,
        routing: Routing,
        *,
        experts: int,
        width: int,  # of one expert
        router: str = "gate",  # its name after `prefix`
        router_bias: bool = False,
        activation: Activation = "silu",
        shared: DenseFeedForward | None = None,  # an expert that every token passes through, with a weight of 1
    ) -> None:
        _check(routing, experts, loader.tp.tp_size)
        weight = loader.matrix(prefix + router, (experts, loader.config.hidden_size))
        bias = loader.checkpoint.read(f"{prefix}{router}.bias", (experts,)) if router_bias else None
        self._router = loader.ops.router(weight, bias, routing)
        self._experts = loader.experts(prefix, layouts, loader.tp.split(experts), width, activation)
        self._tp, self._shared = loader.tp, shared

    def __call__(self, x: Tensor, batch: ForwardBatch, router_input: Tensor | None = None) -> Tensor:
        """[rows, hidden_size] -> [rows, hidden_size]. The router sees `x`, unless it has an input of its own."""
        total = self._experts(x, *self._router(x if router_input is None else router_input))
        if self._shared:
            total.add_(self._shared.partial(x, batch))
        return self._tp.all_reduce(total)


def _check(routing: Routing, experts: int, ranks: int) -> None:
    """Refuses a routing that cannot be carried out. The kernels take it on trust."""
    groups, top_groups = routing.groups, routing.top_groups
    if not 0 < top_groups <= groups or experts % groups or (top_groups < groups and experts < 2 * groups):
        raise SetupError(
            f"config.json is malformed: it chooses {top_groups} of {groups} equal groups of its {experts} experts."
        )
    candidates = experts // groups * top_groups
    if not 0 < routing.top_k <= candidates:
        raise SetupError(f"config.json is malformed: it sends a token to {routing.top_k} of {candidates} experts.")
    if experts < ranks:
        raise SetupError(
            f"The model's {experts} experts cannot be divided among {ranks} ranks. Choose a smaller --tensor-parallel."
        )
