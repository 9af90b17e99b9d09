import asyncio
import contextlib
import socket
from urllib.request import urlopen

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.router.messages import hello
from tests.router.test_server import Peer
from tokenyard.protocol.addresses import address_of
from tokenyard.protocol.errors import SetupError
from tokenyard.protocol.routing import Subscribe, TierUse
from tokenyard.router.server import serve


def listen():
    return socket.create_server(("127.0.0.1", 0))


def scrape(address):
    with urlopen("http://{}:{}/metrics".format(*address), timeout=30) as answer:
        families = text_string_to_metric_families(answer.read().decode())
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


def test_the_router_exports_what_its_workers_report_until_it_is_cancelled():
    async def run():
        listening = listen()
        with listen() as spare:
            address = spare.getsockname()
        worker = Peer(address_of(listening))
        serving = asyncio.create_task(serve(listening, metrics_address=address))
        with contextlib.closing(worker.dialer):
            await worker.ask(
                hello("a", running=3, blocks_fetched=7, preemptions=2, tiers=(TierUse("disk", 900, 300, 5),)),
                hello("b", state="starting", draft_tokens=9, accepted_draft_tokens=4),
                Subscribe(),
            )
        series = await asyncio.to_thread(scrape, address)
        serving.cancel()
        await asyncio.wait([serving])
        socket.create_server(address).close()
        return series

    expected = {
        ("tokenyard_workers", "smol", "both", "ready"): 1,
        ("tokenyard_workers", "smol", "both", "starting"): 1,
        ("tokenyard_workers", "smol", "both", "draining"): 0,
        ("tokenyard_worker_running", "smol", "both", "a"): 3,
        ("tokenyard_worker_blocks", "smol", "both", "a"): 10_000,
        ("tokenyard_worker_blocks_fetched_total", "smol", "both", "a"): 7,
        ("tokenyard_worker_preemptions_total", "smol", "both", "a"): 2,
        ("tokenyard_worker_draft_tokens_total", "smol", "both", "b"): 9,
        ("tokenyard_worker_accepted_draft_tokens_total", "smol", "both", "b"): 4,
        ("tokenyard_worker_deaths_total", "smol"): 0,
        ("tokenyard_worker_tier_capacity_bytes", "smol", "both", "disk", "a"): 900,
        ("tokenyard_worker_tier_used_bytes", "smol", "both", "disk", "a"): 300,
        ("tokenyard_worker_tier_blocks_loaded_total", "smol", "both", "disk", "a"): 5,
        ("tokenyard_worker_tier_capacity_bytes", "smol", "both", "host", "a"): 0,
    }
    assert expected.items() <= asyncio.run(run()).items()


def test_a_metrics_port_in_use_stops_the_start():
    with listen() as taken, pytest.raises(SetupError, match=r"in use.*--metrics-port"):
        asyncio.run(serve(listen(), metrics_address=taken.getsockname()))
