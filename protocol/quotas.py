"""The limits of keys: the messages about them, and the ledger that the router keeps of every frontend's use.

A frontend asks the router before it runs a request of a key that has limits, so they hold across all frontends. It also
repeats its own use, so a new router soon knows it, and no lost message or dead frontend blocks a key for long.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from msgspec import Struct

ClaimId: TypeAlias = int
Limit: TypeAlias = Literal["concurrent_requests", "tokens_per_minute"]

FORGET_S = 3.0
"""The open requests of a frontend that has been silent for this long no longer count."""


class Quota(Struct, frozen=True, array_like=True):
    """A tenant's limits. Each message has them, so the router needs no settings."""

    tenant: str  # a `Tenant`'s id
    concurrent_requests: int | None = None
    tokens_per_minute: int | None = None


class Claim(Struct, frozen=True, tag=True):
    """Asks the router whether one more request fits a quota, and to count it if so."""

    id: ClaimId
    quota: Quota
    tokens: int  # of its prompts


class Verdict(Struct, frozen=True, tag=True):
    """The reply to a `Claim`."""

    claim: ClaimId
    reached: Limit | None = None  # None grants it
    retry_after_s: float = 0.0


class QuotaUse(Struct, frozen=True, tag=True):
    """One frontend's use of a quota. Sent when a request ends, and at each tick while there is any."""

    quota: Quota
    requests: int  # that are open
    undecided: list[ClaimId]  # its claims whose verdicts it has yet to act on, which are not among those
    tokens: int  # used since its last `QuotaUse`, apart from those in claims; negative to give some back
    spent: float  # of the bucket, by this frontend's own count


@dataclass(slots=True)
class TokenBucket:
    """A minute's worth of tokens, which refills steadily.

    An answer's length is not known beforehand. So a request may start while any token is left, and what it overdraws
    is made up before the next may.
    """

    updated_s: float
    spent: float = 0.0

    def update(self, quota: Quota, now_s: float, tokens: int = 0) -> None:
        """Refills it for the time that has passed, and takes out `tokens`."""
        if quota.tokens_per_minute is None:
            self.spent = 0.0
        else:
            refill = (now_s - self.updated_s) * quota.tokens_per_minute / 60
            self.spent = max(0.0, max(0.0, self.spent - refill) + tokens)
        self.updated_s = now_s


def judge(claim: Claim, open_requests: int, bucket: TokenBucket, now_s: float) -> Verdict:
    """Decides on a claim, and takes its tokens out of the bucket if it is granted."""
    quota = claim.quota
    bucket.update(quota, now_s)
    if (per_minute := quota.tokens_per_minute) is not None and bucket.spent > per_minute - 1:
        return Verdict(claim.id, "tokens_per_minute", 60 * (bucket.spent + 1 - per_minute) / per_minute)
    if quota.concurrent_requests is not None and open_requests >= quota.concurrent_requests:
        return Verdict(claim.id, "concurrent_requests", 1.0)
    bucket.update(quota, now_s, claim.tokens)
    return Verdict(claim.id)


@dataclass(slots=True)
class _Holding:
    """One frontend's open requests of one tenant."""

    heard_s: float
    reported: int = 0
    granted: set[ClaimId] = field(default_factory=set)  # and not among the `reported` yet


@dataclass(slots=True)
class _Account:
    quota: Quota
    bucket: TokenBucket
    holdings: dict[Hashable, _Holding] = field(default_factory=dict)  # by frontend


class Ledger:
    """The use of each quota, summed over the frontends. Messages and the time go in, and it does no I/O."""

    def __init__(self) -> None:
        self._accounts: dict[str, _Account] = {}  # by tenant

    def __len__(self) -> int:
        return len(self._accounts)

    def decide(self, frontend: Hashable, claim: Claim, now_s: float) -> Verdict:
        account, holding = self._find(frontend, claim.quota, now_s)
        open_requests = sum(each.reported + len(each.granted) for each in account.holdings.values())
        if (verdict := judge(claim, open_requests, account.bucket, now_s)).reached is None:
            holding.granted.add(claim.id)
        return verdict

    def record(self, frontend: Hashable, use: QuotaUse, now_s: float) -> None:
        account, holding = self._find(frontend, use.quota, now_s)
        holding.reported = use.requests
        holding.granted.intersection_update(use.undecided)
        account.bucket.update(use.quota, now_s, use.tokens)
        account.bucket.spent = max(account.bucket.spent, use.spent)  # which is more only if this ledger missed some

    def expire(self, now_s: float) -> None:
        """Forgets the requests of silent frontends, and the tenants that have nothing left to count."""
        for tenant, account in list(self._accounts.items()):
            account.holdings = {key: each for key, each in account.holdings.items() if now_s - each.heard_s < FORGET_S}
            account.bucket.update(account.quota, now_s)
            if not (account.holdings or account.bucket.spent):
                del self._accounts[tenant]

    def _find(self, frontend: Hashable, quota: Quota, now_s: float) -> tuple[_Account, _Holding]:
        account = self._accounts.setdefault(quota.tenant, _Account(quota, TokenBucket(now_s)))
        holding = account.holdings.setdefault(frontend, _Holding(now_s))
        account.quota, holding.heard_s = quota, now_s
        return account, holding
