"""The router's count of each key's open requests and tokens, over all frontends. It decides each `Claim`."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from ..protocol.quotas import Claim, ClaimId, Quota, QuotaUse, TokenBucket, Verdict, judge

FORGET_S = 3.0
"""The open requests of a frontend that has been silent for this long no longer count."""


@dataclass(slots=True)
class _Holding:
    """One frontend's open requests of one tenant."""

    heard_s: float
    reported: int = 0
    granted: set[ClaimId] = field(default_factory=set)  # claims that `reported` does not count yet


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
        account.bucket.spent = max(account.bucket.spent, use.spent)  # in case this ledger has missed a report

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
