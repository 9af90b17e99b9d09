"""The messages to and from the router. Its state is soft: workers and frontends keep repeating all that it knows."""

from typing import Literal, TypeAlias, get_args

from msgspec import Struct

from .adapter import AdapterId
from .blocks import BlockHash
from .generation import AttemptId, Tenant
from .model import ModelCard

WorkerId: TypeAlias = str
Role: TypeAlias = Literal["both", "prefill", "decode"]
Disaggregate: TypeAlias = Literal["auto", "always", "never"]  # when a prefill worker makes the first token
State: TypeAlias = Literal["starting", "ready", "draining"]
Tier: TypeAlias = Literal["host", "disk"]  # where a worker keeps blocks beyond its pool, the quickest first
Transport: TypeAlias = Literal["zeromq-encrypted", "zeromq-plain", "nixl-shared-memory", "nixl-rdma"]

TIERS: tuple[Tier, ...] = get_args(Tier)

HEARTBEAT_S = 1.0
"""The longest that a live process goes without a `Load`, a `Subscribe` or a `Ping`."""

SILENCE_S = 5.0
"""A process that sends nothing for this long is treated as dead."""


class WorkerInfo(Struct, frozen=True):
    """The facts about a worker that change only with a new `Hello`."""

    id: WorkerId
    model: str  # the name that clients ask for
    address: str  # where frontends connect
    host: str
    pid: int
    role: Role = "both"
    state: State = "starting"
    card: ModelCard | None = None  # None while starting
    blocks_address: str | None = None  # where other workers fetch its KV
    simulated: bool = False  # its tokens and timings are made up
    max_waiting: int | None = None  # the queue at which it refuses new requests
    kv_transport: Transport | None = None  # the quickest by which peers can fetch its KV
    kv_token_bytes: int = 0  # of one token's KV, as it travels
    max_step_tokens: int | None = None  # the most that it computes in a step


class TierUse(Struct, frozen=True, array_like=True):
    """How full one of a worker's tiers is, and how much it has given back."""

    tier: Tier
    capacity_bytes: int = 0
    used_bytes: int = 0
    blocks_loaded: int = 0  # into the pool, since the worker started


class Occupancy(Struct, frozen=True):
    """A worker's current load: its sequences, its queued prompt tokens and its KV blocks."""

    running: int = 0
    waiting: int = 0
    queued_tokens: int = 0  # prompt tokens that are neither computed nor cached, over all its sequences
    blocks_total: int = 0
    blocks_in_use: int = 0  # held by sequences; a block that is merely cached is not in use
    blocks_fetched: int = 0
    blocks_cached: int = 0  # hold KV that can be reused, and are not in use
    blocks_pinned: int = 0  # are being copied to or from a peer or a tier
    loading_tokens: int = 0  # the `queued_tokens` of the sequences that wait for a tier or a peer
    preemptions: int = 0  # since it started
    tiers: tuple[TierUse, ...] = ()  # as of its last heartbeat
    adapters: tuple[AdapterId, ...] = ()  # those in its slots, which includes any that are still being loaded
    adapter_slots_in_use: int = 0  # held by its sequences; a new adapter must wait if this is all of them
    draft_tokens: int = 0  # that have had a row in a step, since it started
    accepted_draft_tokens: int = 0


class TenantLoad(Struct, frozen=True, array_like=True):
    """One tenant's part of a worker's `Occupancy`."""

    tenant: Tenant
    requests: int  # running or waiting
    queued_tokens: int


class Rates(Struct, frozen=True):
    """A worker's recent speeds, as it has measured them. Each is None until the worker has done that kind of work."""

    prefill_tokens_per_s: float | None = None  # beyond `prefill_fixed_s`
    decode_step_s: float | None = None  # of a step that only decodes
    fetch_tokens_per_s: float | None = None  # of KV arriving from peers
    tier_tokens_per_s: dict[Tier, float] = {}  # of KV loaded into the pool, for each tier that has been measured
    prefill_fixed_s: float = 0.0  # what a prompt takes however short it is
    unreachable: list[str] = []  # the `blocks_address` of each peer that has lately failed to answer a fetch
    fetch_transport: Transport | None = None  # of its latest fetch, if it has more than one transport


# From workers.


class Hello(Struct, frozen=True, tag=True):
    """Registers a worker, with a snapshot of its cache. Sent at the start, on a change of state, and after `Resync`."""

    worker: WorkerInfo
    occupancy: Occupancy
    blocks: list[BlockHash]  # in its pool
    event_number: int  # of the last `CacheEvents` that the snapshot includes
    tier_blocks: dict[Tier, list[BlockHash]] = {}  # what each tier holds, whether or not the pool does too


class CacheEvents(Struct, frozen=True, tag=True):
    """The net change to a worker's pool, or to one of its tiers: no hash is in both lists."""

    worker: WorkerId
    number: int  # one more than the last, of the pool or of any tier
    stored: list[BlockHash]
    removed: list[BlockHash]
    tier: Tier | None = None  # None for the pool


class Load(Struct, frozen=True, tag=True):
    """A worker's report of its load. Sent when requests come, go or finish their prompts, and as a heartbeat."""

    worker: WorkerId
    occupancy: Occupancy
    event_number: int  # of the last `CacheEvents` sent
    arrived: list[AttemptId]  # received since the last `Load`, so `occupancy` accounts for them from now on
    prefilling: list[AttemptId]  # held, with prompt blocks that no `CacheEvents` has announced yet
    rates: Rates = Rates()
    tenants: list[TenantLoad] = []  # those that have requests here; empty in a fleet with no keys


# To workers.


class Resync(Struct, frozen=True, tag=True):
    """Asks a worker for a `Hello`, because the router does not know it or has missed some of its events."""


# From frontends.


class Subscribe(Struct, frozen=True, tag=True):
    """Asks for the `Fleet` now, and whenever its membership changes in the next `SILENCE_S`."""


class Route(Struct, frozen=True, tag=True):
    """Asks the router to pick one worker for some choices of one prompt."""

    attempt: AttemptId  # of the first choice; it names the `Placement` and the router's reservation
    model: str
    tokens: int  # the prompt and whatever is generated so far
    blocks: dict[str, list[BlockHash]]  # of those tokens, for the `kv_key` of each kind of worker that may take it
    choices: int = 1
    avoid: list[WorkerId] = []  # workers that this frontend has found dead
    source: WorkerId | None = None  # the live worker that has computed all this so far, and is handing it on
    resuming: bool = False  # some tokens are generated, so there is no first token left for a prefill worker to make
    may_stay: bool = False  # it is still streaming from `source`, which is the answer if no other can run it at once
    request_id: str = ""  # for logs
    context_tokens: int = 0  # the least `max_model_len` of a worker that may take it
    tenant: Tenant = Tenant()
    adapter: AdapterId | None = None
    adapter_rank: int = 0  # the least `max_rank` of a worker that may take it


# To frontends.


class Placement(Struct, frozen=True, tag=True):
    """The router's reply to a `Route`: the worker to use, and the peer from which that worker should fetch KV."""

    attempt: AttemptId
    worker: WorkerId | None  # None if no worker is ready
    fetch_from: WorkerId | None = None
    prefill_only: bool = False  # ask it for one token, then route the rest with it as the `source`
    likely_decoder: WorkerId | None = None  # with `prefill_only`: where the rest would go if it were routed now


class Member(Struct, frozen=True):
    """One worker in the `Fleet`, with its latest reported load and speeds."""

    worker: WorkerInfo
    occupancy: Occupancy
    rates: Rates = Rates()


class Fleet(Struct, frozen=True, tag=True):
    """Every worker that the router knows. Sent in reply to `Subscribe`, and to subscribers on each change."""

    router_pid: int
    members: list[Member]
    deaths: dict[str, int] = {}  # by model: the workers that this router has seen fall silent without draining


ToRouter: TypeAlias = Hello | CacheEvents | Load | Subscribe | Route
RouterToFrontend: TypeAlias = Placement | Fleet
