"""A mixed load while faults are injected. By default it is one round of faults.

It goes on until it has lasted SOAK_SECONDS and has sent SOAK_REQUESTS, and SOAK_SEED picks other requests and faults.
`make soak` runs it at full length. `deployment` has the models, `mix` the requests, and `fault_injector` the faults.
The simulated engine has no experts or windows and reads no pixels, and 97% of its requests ask for 1 to 4 tokens.

It passes only if all of these hold:

- No admitted request fails or falls silent.
- Each answer has the text and logprobs of its twin: the same request to the same weights and adapter, with no fault and
  nothing cached.
- The server's count of each tenant's requests equals the clients'.
- At rest no block is in use or pinned, and no process has more descriptors than before, or more memory than `footprint`
  allows. One worker is spared all faults, so that a leak can build up in it.
- Every fault, adapter and tenant, both versions of what is reloaded, images, and both tiers were used.
"""

import os
import time
from collections import Counter

import pytest

from tests.e2e.fleet import serving
from tests.soak.deployment import ADAPTERS, ADMIN_KEY, HYBRID, TENANTS, WINDOWED, Deployment, write_models
from tests.soak.fault_injector import FAULTS, Pace
from tests.soak.footprint import FIRST_USE_MIB
from tests.soak.mix import contrasting_requests
from tests.soak.stages import Load, Soak
from tokenyard.protocol.descriptors import allow_all_descriptors

pytestmark = pytest.mark.slow

SECONDS = float(os.environ.get("SOAK_SECONDS", 0))
REQUESTS = int(os.environ.get("SOAK_REQUESTS", 0))
SEED = int(os.environ.get("SOAK_SEED", 0))
IS_LONG = SECONDS or REQUESTS
WARM_UP_S = 5

# The pool holds fewer prefixes than host memory, and that fewer than the disk.
REAL = {"device": "cpu", "kv-cache-memory-bytes": "1M", "kv-offloading-size": 4 / 1024, "kv-disk-size": 32 / 1024}
SIMULATED = {"engine": "simulated", "simulated-step-ms": 30}
SIMULATED |= {"kv-cache-memory-bytes": "3G", "kv-offloading-size": 8, "kv-disk-size": 48}
LOADS = {"real": Load(REAL, 24, 4, 10), "simulated": Load(SIMULATED, 1000, 1000, 2000, 84)}


@pytest.fixture(scope="module")
def models(tmp_path_factory, smollm2):
    return write_models(tmp_path_factory.mktemp("models"), smollm2)


@pytest.mark.parametrize("name", LOADS)
def test_no_request_fails_or_differs_and_nothing_leaks(models, tmp_path, name):
    load = LOADS[name]
    deployment = Deployment(tmp_path / "fleet.yaml", models, load.settings, load.limited_clients // 2)
    deployment.write()
    allow_all_descriptors()
    with serving("--config", deployment.path) as server:
        server.key = ADMIN_KEY
        soak = Soak(server, deployment, load, SEED)
        traffic = soak.traffic
        soak.learn_twins()
        soak.reloader.rotate_keys()  # an event loop opens /dev/null with its first child process, and keeps it
        soak.run_clients(lambda: time.sleep(WARM_UP_S))

        # One quick round, with freezes just long enough to be noticed. It leaves the second versions being served.
        before = soak.resting_footprints()
        soak.disturb(Pace(pause_s=(1, 2), freeze_s=(6, 7), repeats=False))
        soak.learn_twins()
        leaks = soak.leaks_since(before, FIRST_USE_MIB)
        traffic.compare_the_rest()
        if IS_LONG:  # its freezes are from too short to notice, to long enough to be replaced
            before = soak.resting_footprints()
            soak.disturb(Pace(pause_s=(3, 20), freeze_s=(1, 20), repeats=True), SECONDS, REQUESTS)
            leaks += soak.leaks_since(before, first_use_mib={})
            traffic.compare_the_rest()
        soak.print_progress()
        soak.use_whole_limit()
        happened = tally(soak)
        print(*(f"{what}: {dict(counts)}" for what, counts in happened.items()), sep="\n")

        assert not traffic.faults
        assert not leaks
        assert "Traceback" not in server.log
        assert happened["requests by tenant"] == traffic.admitted
        assert_contrasts(traffic.twins)
        assert_all_happened(happened, traffic)
        assert traffic.most_open > load.clients - load.limited_clients
        assert traffic.succeeded.total() >= max(load.requests_per_s * SECONDS, REQUESTS)


def assert_contrasts(twins):
    """No two versions, adapters or images of one model give the same answer, so a mix-up of them would show."""
    contrasting = set(contrasting_requests())
    texts = [(request.model, twin.texts[0]) for (request, _), twin in twins.items() if request in contrasting]
    assert len(set(texts)) == len(texts) > len(contrasting)


def tally(soak):
    """What has happened, by the clients' counts and the server's."""
    answers, counters = Counter(), soak.counters
    counters.scrape()
    for (request, _), count in soak.traffic.matched.items():
        answers.update({request.model: count, request.adapter: count, "image": count * (request.image is not None)})
    del answers[None]
    return {
        "faults injected": soak.injector.injected,
        "clients": soak.traffic.succeeded + Counter(refused=soak.traffic.refused),
        "answers": +answers,
        "requests by tenant": counters.total("key_requests", "key"),
        "blocks loaded": counters.total("worker_tier_blocks_loaded", "model", "tier"),
        "blocks fetched": counters.total("worker_blocks_fetched", "model"),
        "preemptions": counters.total("worker_preemptions", "model"),
        "resumptions": counters.total("resumptions", "cause"),
    }


def assert_all_happened(happened, traffic):
    wanted = {
        "faults injected": FAULTS,
        "clients": ["ordinary", "cancelling", "slow", "whole", "refused"],
        "answers": ["image", *(name for model, adapters in ADAPTERS.items() for name in (model, *adapters))],
        "requests by tenant": TENANTS,
        "blocks loaded": [f"{HYBRID} host", f"{HYBRID} disk", f"{WINDOWED} disk"],
        "resumptions": ["crash"],
    }
    if IS_LONG:  # a drain may find no peer with room, and the shared disk leaves little to load from elsewhere
        wanted["blocks loaded"].append(f"{WINDOWED} host")
        wanted |= {"resumptions": ["crash", "drain"], "blocks fetched": [WINDOWED], "preemptions": list(ADAPTERS)}
    assert not [(what, name) for what, names in wanted.items() for name in names if not happened[what][name]]
    assert {version for _, version in traffic.matched} == {version for _, version in traffic.twins}
