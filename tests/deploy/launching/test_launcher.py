"""The order in which the launcher stops its children, which real processes show only by chance."""

import asyncio

import pytest

from tokenyard.deploy.launching import launcher
from tokenyard.deploy.launching.jobs import FrontendJob, RouterJob, kind_of
from tokenyard.deploy.logs import LogStyle
from tokenyard.frontend.settings import FrontendSettings
from tokenyard.protocol.errors import SetupError


def test_a_child_that_fails_the_start_is_not_run_again_while_the_frontends_stop(monkeypatch):
    started, frontend_is_up = [], asyncio.Event()

    async def run_child(spec, *_):
        started.append(kind_of(spec.job))
        if isinstance(spec.job, FrontendJob):
            frontend_is_up.set()
            try:
                await asyncio.Event().wait()
            finally:
                for _ in range(100):  # it is slow to go
                    await asyncio.sleep(0)
        await frontend_is_up.wait()
        return 1

    monkeypatch.setattr(launcher, "run_child", run_child)
    monkeypatch.setattr(launcher, "RESTART_INTERVAL_S", 0)
    frontend, router = FrontendJob(FrontendSettings([], "tcp://127.0.0.1:7000"), None), RouterJob("auto")
    server = launcher.Launcher([launcher.Child(frontend)], [launcher.Child(router)], LogStyle())
    with pytest.raises(SetupError, match="The router process exited with status 1"):
        asyncio.run(server.run(asyncio.Event().wait))
    assert sorted(started) == ["frontend", "router"]
