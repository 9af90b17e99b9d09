"""Warnings that a peer can cause at will, and so must not be able to flood a log with."""

import logging
import time
from collections import Counter

log = logging.getLogger(__name__)

QUIET_S = 60.0


class RateLimitedLog:
    """Logs each kind of warning once in a while, with the number of its kind that were passed over."""

    def __init__(self) -> None:
        self._quiet_until_s: dict[str, float] = {}
        self._passed_over: Counter[str] = Counter()

    def warn(self, template: str, *values: object) -> None:
        now_s = time.monotonic()
        if now_s < self._quiet_until_s.get(template, now_s):
            self._passed_over[template] += 1
            return
        self._quiet_until_s[template] = now_s + QUIET_S
        others = self._passed_over.pop(template, 0)
        log.warning(template + (f" ({others} more since this was last logged.)" if others else ""), *values)
