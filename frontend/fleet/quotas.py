"""Enforces each key's rate limits. The router decides or, while it is down, this frontend does by its own counts.

Without the router, each frontend applies the whole limits, so N frontends allow up to N times as much.
"""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from ...protocol.quotas import Claim, ClaimId, Limit, Quota, QuotaUse, TokenBucket, Verdict, judge
from ..core.errors import Overloaded
from .placer import ROUTER_TIMEOUT_S

SECOND_TRY_S = 0.05
"""How long a request that is over its key's concurrency limit waits before it asks the router again.

A client's next request can reach one frontend before the router hears from another that its last has ended.
"""


class OverLimit(Overloaded):
    """The request's key has reached one of its own limits."""

    def __init__(self, quota: Quota, limit: Limit, retry_after_s: float) -> None:
        if limit == "concurrent_requests":
            message = f"{quota.concurrent_requests:,} request(s) at a time. Try again when one has ended."
        else:
            message = f"{quota.tokens_per_minute:,} tokens a minute. Try again in {retry_after_s:.1f}s."
        super().__init__(f"Rate limit reached: this key may have {message}", retry_after_s)
        self.limit = limit


@dataclass(eq=False, slots=True)
class _Account:
    """This frontend's use of one quota."""

    quota: Quota
    bucket: TokenBucket
    leases: set["Lease"] = field(default_factory=set)
    undecided: set[ClaimId] = field(default_factory=set)


@dataclass(eq=False, slots=True)
class Lease:
    """An open request that counts against a quota."""

    quotas: "Quotas"
    quota: Quota
    prompt_tokens: int
    generated: Callable[[], int]  # returns how many tokens the request has generated so far
    counted: int = 0  # how many of those have been taken out of the bucket

    def release(self, served: bool) -> None:
        """Stops counting the request as open. If it was not `served` by any worker, its tokens are given back."""
        self.quotas.release(self, served)


class Quotas:
    """One frontend's side of the limits. `send` takes a message to the router."""

    def __init__(self, send: Callable[[Claim | QuotaUse], object]) -> None:
        self._send = send
        self._router_answers = True
        self._accounts: dict[str, _Account] = {}  # by tenant
        self._verdicts: dict[ClaimId, asyncio.Future[Verdict | None]] = {}
        self._ids = itertools.count()

    async def acquire(self, quota: Quota, prompt_tokens: int, generated: Callable[[], int]) -> Lease:
        """Counts a request until its lease is released, or raises `OverLimit`."""
        lease = Lease(self, quota, prompt_tokens, generated)
        if (verdict := await self._claim(lease)).reached == "concurrent_requests":
            await asyncio.sleep(SECOND_TRY_S)
            verdict = await self._claim(lease)
        if verdict.reached is not None:
            raise OverLimit(quota, verdict.reached, verdict.retry_after_s)
        return lease

    def release(self, lease: Lease, served: bool) -> None:
        account = self._account(lease.quota)
        account.leases.remove(lease)
        self._report(account, _new_tokens(lease) if served else -lease.prompt_tokens)

    def update(self, quotas: Iterable[Quota]) -> None:
        """Applies the limits of a reload.

        The router takes its limits from each report, so a report with an old limit would undo the reload.
        """
        for quota in quotas:
            if account := self._accounts.get(quota.tenant):
                account.quota = quota

    def tick(self) -> None:
        """Counts the tokens of open streams, and repeats this frontend's use to the router."""
        for tenant, account in list(self._accounts.items()):
            self._report(account, sum(map(_new_tokens, account.leases)))
            if not (account.leases or account.undecided or account.bucket.spent):
                del self._accounts[tenant]

    def on_verdict(self, verdict: Verdict) -> None:
        if (waiting := self._verdicts.get(verdict.claim)) and not waiting.done():
            waiting.set_result(verdict)

    def on_router_heard(self) -> None:
        """Goes back to asking the router, if it was down. The open requests are reported before any new claim."""
        if not self._router_answers:
            self._router_answers = True
            self.tick()

    def on_router_lost(self) -> None:
        """Has this frontend decide claims itself, including those that are waiting for the router."""
        self._router_answers = False
        for waiting in self._verdicts.values():
            if not waiting.done():
                waiting.set_result(None)

    async def _claim(self, lease: Lease) -> Verdict:
        """Has the router or else this frontend decide on a request, and counts the request if it is granted."""
        claim, account = Claim(next(self._ids), lease.quota, lease.prompt_tokens), self._account(lease.quota)
        account.quota = lease.quota
        account.undecided.add(claim.id)
        try:
            verdict = await self._ask_router(claim) if self._router_answers else None
        finally:
            account.undecided.remove(claim.id)
        if verdict is None:
            verdict = judge(claim, len(account.leases), account.bucket, time.monotonic())
        elif verdict.reached is None:
            account.bucket.update(claim.quota, time.monotonic(), claim.tokens)
        if verdict.reached is None:
            account.leases.add(lease)
        return verdict

    async def _ask_router(self, claim: Claim) -> Verdict | None:
        self._verdicts[claim.id] = asyncio.get_running_loop().create_future()
        self._send(claim)
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(ROUTER_TIMEOUT_S):
                    return await self._verdicts[claim.id]
        finally:
            del self._verdicts[claim.id]
        self.on_router_lost()
        return None

    def _account(self, quota: Quota) -> _Account:
        if (account := self._accounts.get(quota.tenant)) is None:
            account = self._accounts[quota.tenant] = _Account(quota, TokenBucket(time.monotonic()))
        return account

    def _report(self, account: _Account, tokens: int) -> None:
        """Takes `tokens` out of this frontend's own bucket, and sends the account's state to the router."""
        account.bucket.update(account.quota, time.monotonic(), tokens)
        if self._router_answers:
            requests, undecided = len(account.leases), list(account.undecided)
            self._send(QuotaUse(account.quota, requests, undecided, tokens, account.bucket.spent))


def _new_tokens(lease: Lease) -> int:
    """The tokens that a request has generated since the last call."""
    before, lease.counted = lease.counted, lease.generated()
    return lease.counted - before
