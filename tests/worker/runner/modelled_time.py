"""A clock for the drafting code on which a forward pass takes the time of a real model's, however small it is."""

import contextlib
from unittest import mock

from tokenyard.worker.runner import draft_model, draft_proposer, model_runner
from tokenyard.worker.runner.native_backend import NativeBackend
from tokenyard.worker.runner.sampler import Sampler


class ModelledTime:
    """A pass of the served model takes 100 ms and 3 ms a row, and one of the draft model 5 ms and 0.5 ms a row.

    As on a GPU, passes queue up, and the clock moves when their samples are waited for.
    """

    def __init__(self):
        self.served, self.drafted = [], []  # the chunks of each model's passes
        self.pass_s = 0.005
        self._now_s = self._busy_until_s = 0.0

    def perf_counter(self):
        return self._now_s

    def record(self, backend, step):
        rows = sum(chunk.end - chunk.start for chunk in step.chunks)
        is_draft = isinstance(backend, draft_model._DraftBackend)
        (self.drafted if is_draft else self.served).append(step.chunks)
        duration_s = self.pass_s + 0.0005 * rows if is_draft else 0.1 + 0.003 * rows
        self._busy_until_s = max(self._now_s, self._busy_until_s) + duration_s

    def timed_wait(self, wait):
        ends_s = self._busy_until_s

        def timed():
            self._now_s = max(self._now_s, ends_s)
            return wait()

        return timed


@contextlib.contextmanager
def modelled_time():
    clock, forward, sample = ModelledTime(), NativeBackend.forward, Sampler.__call__

    def timed(backend, step, batch):
        clock.record(backend, step)
        return forward(backend, step, batch)

    with (
        mock.patch.object(NativeBackend, "forward", timed),
        mock.patch.object(Sampler, "__call__", lambda *arguments: clock.timed_wait(sample(*arguments))),
        mock.patch.object(draft_proposer, "time", clock),
        mock.patch.object(model_runner, "time", clock),
    ):
        yield clock
