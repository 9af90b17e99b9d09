"""Changes the workers from one plan to the next. It has no I/O, and the time is passed in."""

from typing import Literal

from ...protocol.errors import SetupError
from ..planning.plan import Plan, Pool
from .reconciler import Reconciler

ROOM_TIMEOUT_S = 300.0
"""How long a trial with no room waits for a cluster to gain a node. On one machine it fails at once."""


class Rollout:
    """The change of the workers in one reload.

    First comes a trial: one worker of each new or changed pool loads beside the running ones. Only if they all load do
    the pools roll to the new plan. If a trial worker has no room, a pool that is to change or to shrink gives up a
    worker, but never its last.
    """

    def __init__(self, reconciler: Reconciler, running: Plan, proposed: Plan) -> None:
        self.proposed = proposed
        self.stage: Literal["proposed", "trial", "rolling", "abandoned"] = "proposed"
        self._reconciler = reconciler
        self._running = running
        before = {pool.key: pool for pool in running.pools}
        self._changed = [pool for pool in proposed.pools if _differs(pool, before.get(pool.key))]
        self._tried = [pool for pool in self._changed if not pool.same_workers(before.get(pool.key))]
        self._sizes: dict[tuple[str, bool], int] = {}  # of the running pools, before any gave up a worker
        self._now_s = 0.0
        self._lacking_room_since_s: float | None = None
        self._failure: str | None = None

    @property
    def tokenizers(self) -> dict[str, str]:
        return {pool.model_name: pool.tokenizer for pool in self.proposed.pools}

    @property
    def removed(self) -> list[str]:
        return [name for name in self._running.model_names if name not in self.proposed.model_names]

    @property
    def summary(self) -> str:
        """What has become of the models, in sentences."""
        added = [name for name in self.proposed.model_names if name not in self._running.model_names]
        replaced = [pool.model_name for pool in self._tried if pool.model_name not in added]
        resized = [pool.model_name for pool in self._changed if pool.model_name not in (*added, *replaced)]
        short = [pool.model_name for pool in self._changed if self._reconciler.without_room(pool, self._now_s)]
        lists = {"Added": added, "Removed": self.removed, "Replaced the workers of": replaced, "Resized": resized}
        lists["Some workers wait for room"] = short
        sentences = [f"{verb}: {', '.join(dict.fromkeys(names))}." for verb, names in lists.items() if names]
        return " ".join(sentences) or "The workers need no change."

    def is_trying(self, pool: Pool) -> bool:
        return self.stage == "trial" and any(pool is each for each in self._tried)

    def start_trial(self) -> None:
        self.stage = "trial"
        self._sizes = {pool.key: self._reconciler.size(pool) for pool in self._running.pools}
        for pool in self._tried:
            self._reconciler.add_pool(pool)
            self._reconciler.resize(pool, 1)

    def tick(self, now_s: float) -> None:
        """Advances the clock, and looks for room for a worker on trial that Ray cannot place."""
        self._now_s = now_s
        if self.stage != "trial":
            return
        unplaced = [pool for pool in self._tried if self._reconciler.without_room(pool, now_s)]
        if not unplaced or self._make_room(unplaced[0]):
            self._lacking_room_since_s = None
            return
        if self._lacking_room_since_s is None:
            self._lacking_room_since_s = now_s
        if self.proposed.ray_address is None or now_s - self._lacking_room_since_s >= ROOM_TIMEOUT_S:
            self._fail_for_room(unplaced[0])

    def worker_failed(self, pool: Pool, message: str, no_room: bool = False) -> None:
        """Records that a worker has failed. With `no_room`, it lacked only the memory that others hold."""
        if no_room:
            if self.is_trying(pool) and not self._make_room(pool):
                self._fail_for_room(pool)
        elif any(pool is each for each in self._changed):
            self._failure = self._failure or f"{pool.model_name}: {message}"

    def trial_passed(self) -> bool:
        """Whether every worker on trial has loaded. Raises `SetupError` once one of them cannot."""
        self._check()
        loaded = [(pool, self._reconciler.tokenizers(pool)) for pool in self._tried]
        for pool, tokenizers in loaded:
            if tokenizers - {None, pool.tokenizer}:
                raise SetupError(
                    f"A new worker of {pool.model_name} read other tokenizer files than the supervisor did. Reload "
                    "once they are all written, and the same on every machine."
                )
        return all(tokenizers for _, tokenizers in loaded)

    def abandon(self) -> None:
        """Ends the workers on trial, and gives the running pools their sizes back."""
        self.stage = "abandoned"
        for pool in self._tried:
            self._reconciler.remove_pool(pool, "was started for a reload that failed")
        for pool in self._running.pools:
            self._reconciler.resize(pool, self._sizes[pool.key])

    def roll(self) -> None:
        """Hands the running workers to the new pools. A pool that scales keeps its size, within its new limits."""
        self.stage, self._failure = "rolling", None
        before = {pool.key: pool for pool in self._running.pools}
        for pool in self.proposed.pools:
            self._reconciler.add_pool(pool)
            if old := before.pop(pool.key, None):
                self._reconciler.hand_over(old, pool)
            self._reconciler.resize(pool, min(max(self._sizes.get(pool.key, 0), pool.size), pool.max_size))
        for pool in before.values():
            self._reconciler.remove_pool(pool, "is no longer in the config")

    def finished(self) -> bool:
        """Whether the pools that changed are as the plan has them. Raises `SetupError` if one's worker has failed."""
        self._check()
        return all(self._reconciler.is_settled(pool, self._now_s) for pool in self._changed)

    def _check(self) -> None:
        if self._failure is not None:
            raise SetupError(self._failure)

    def _make_room(self, pool: Pool) -> bool:
        """Has a running pool give up a worker for one of `pool`. Returns whether room may yet come."""
        if self._reconciler.is_any_leaving:
            return True
        limits = {each.key: each.max_size for each in self.proposed.pools}
        shrinkable = [
            old
            for old in self._running.pools
            if old.engine.device == pool.engine.device
            and self._reconciler.ready_count(old) > 1
            and (old.key == pool.key or self._reconciler.size(old) > limits.get(old.key, 0))
        ]
        spare = [worker for old in shrinkable for worker in self._reconciler.members(old)[1:]]
        if not shrinkable or not self._reconciler.fits_without(pool, {*spare, *self._reconciler.members(pool)}):
            return False
        self._reconciler.resize(shrinkable[0], self._reconciler.size(shrinkable[0]) - 1)
        return True

    def _fail_for_room(self, pool: Pool) -> None:
        self._failure = self._failure or (
            f"There is no room for a new worker of {pool.model_name} beside the running ones, and a reload never stops "
            "a model's last worker first. Make room, or restart with the new config."
        )


def _differs(pool: Pool, old: Pool | None) -> bool:
    return old is None or not pool.same_workers(old) or (pool.size, pool.headroom) != (old.size, old.headroom)
