"""What the supervisor remembers of its workers, with no Ray and no sockets."""

from msgspec.structs import replace

from tests.deploy.supervisor.test_rollout import plan, pool
from tests.router.messages import CARD, hello
from tokenyard.deploy.supervisor import server
from tokenyard.deploy.supervisor.group import Group, Label, fingerprint
from tokenyard.deploy.supervisor.rank import FleetConfig
from tokenyard.protocol.adapter import LoraSupport
from tokenyard.protocol.routing import Fleet, Member, Occupancy


def test_adapters_can_still_be_checked_while_a_new_router_lists_no_worker(monkeypatch):
    monkeypatch.setattr(server, "live_nodes", list)
    running, config = plan(only := pool("folder")), FleetConfig("default", "router", logs=None, secret=None)
    supervisor = server.Supervisor(running, config, print, None, None, lambda *_: None)
    group = Group(Label("default", "w0", fingerprint(only, config)), placement=None, ranks=[], node=None)
    supervisor._workers["w0"] = server._ManagedWorker(only, group)
    info = hello("w0", model="model", card=replace(CARD, lora=(lora := LoraSupport(2, 64)))).worker

    assert supervisor.lora_supports(running) == {}
    for members in [Member(info, Occupancy())], []:
        supervisor._on_fleet(Fleet(1, members))
        assert supervisor.lora_supports(running) == {"model": {lora}}
    assert supervisor.lora_supports(plan(pool("other weights"))) == {}
