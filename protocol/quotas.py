"""Rate limits for keys: the messages between frontends and the router, and the rule that both of them apply.

Before a frontend runs a request of a key that has limits, it asks the router, so the limits hold across all frontends.
Each frontend also keeps reporting what it has open. A new router therefore soon has the counts, and no lost message or
dead frontend blocks a key for long.
"""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from msgspec import Struct

ClaimId: TypeAlias = int
Limit: TypeAlias = Literal["concurrent_requests", "tokens_per_minute"]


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
    reached: Limit | None = None  # the limit that refuses the claim; None grants the claim
    retry_after_s: float = 0.0


class QuotaUse(Struct, frozen=True, tag=True):
    """One frontend's use of a quota. Sent when a request ends, and at each tick while the quota is in use."""

    quota: Quota
    requests: int  # its open requests
    undecided: list[ClaimId]  # its claims whose verdicts it has yet to act on; `requests` leaves them out
    tokens: int  # used since its last `QuotaUse`, apart from those in claims; negative to give some back
    spent: float  # how many tokens are missing from the bucket, by this frontend's own count


@dataclass(slots=True)
class TokenBucket:
    """A minute's worth of tokens, which refills steadily.

    An answer's length is not known beforehand. So a request may start while any token is left, and may overdraw the
    bucket. The next request is refused until the refill has covered that.
    """

    updated_s: float
    spent: float = 0.0

    def update(self, quota: Quota, now_s: float, tokens: int = 0) -> None:
        """Refills the bucket for the time that has passed, and takes out `tokens`."""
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
