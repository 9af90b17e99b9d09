"""What a child's watcher removes when the child ends."""

import asyncio
import socket

import psutil

from tests.waiting import until, wait_until
from tokenyard.deploy.launching.child import ChildSpec, run_child
from tokenyard.deploy.launching.jobs import RouterJob
from tokenyard.deploy.logs import LogStyle
from tokenyard.protocol.shared_counters import make_shared_memory


def test_a_child_that_dies_while_the_launcher_is_busy_leaves_no_folder(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    before = set(psutil.Process().children())

    def serving():
        return [
            each for each in set(psutil.Process().children()) - before if each.children() and each.num_threads() > 1
        ]

    async def kill_while_busy(spec):
        running = asyncio.create_task(run_child(spec, print, asyncio.Event()))
        [child] = await until(serving, 120)
        child.kill()
        wait_until(lambda: not child.is_running())  # which holds up the loop until the exit is known
        return await running

    with socket.create_server(("127.0.0.1", 0)) as listening:
        spec = ChildSpec(RouterJob("auto"), LogStyle(), str(scratch), make_shared_memory(1), [listening.fileno()], None)
        assert asyncio.run(kill_while_busy(spec)) == -9
    assert not scratch.exists()
