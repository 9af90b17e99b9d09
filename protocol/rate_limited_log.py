"""A rate limit for warnings that a peer can cause at will, so that no peer can flood the log."""

import logging
import time
from collections import Counter

log = logging.getLogger(__name__)

QUIET_S = 60.0


class RateLimitedLog:
    """Logs each message template at most once in `QUIET_S`, with a count of the repeats that were suppressed."""

    def __init__(self) -> None:
        self._quiet_until_s: dict[str, float] = {}
        self._suppressed: Counter[str] = Counter()

    def warn(self, template: str, *values: object) -> None:
        now_s = time.monotonic()
        if now_s < self._quiet_until_s.get(template, now_s):
            self._suppressed[template] += 1
            return
        self._quiet_until_s[template] = now_s + QUIET_S
        others = self._suppressed.pop(template, 0)
        log.warning(template + (f" ({others} more since this was last logged.)" if others else ""), *values)
