import socket

from tokenyard.deploy.cluster import nodes
from tokenyard.deploy.cluster.nodes import Node


def test_a_node_that_has_ended_but_is_still_listed_adds_no_gpus(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as running, socket.socket() as ended:
        ended.bind(("127.0.0.1", 0))
        listed = [Node("node", "127.0.0.1", 8, 4, port=each.getsockname()[1]) for each in (ended, running)]
        monkeypatch.setattr(nodes, "live_nodes", lambda: listed)
        assert nodes.cluster_gpus() == 4
