"""Frontends that accept from one listening socket."""

import os
import socket

from tokenyard.frontend.server import descriptors_of


def test_a_frontend_that_starts_does_not_make_the_others_block_in_accept():
    with socket.create_server(("127.0.0.1", 0)) as others:
        others.setblocking(False)
        descriptors = descriptors_of(socket.socket(fileno=os.dup(others.fileno())))
        assert not os.get_blocking(others.fileno())
    for descriptor in descriptors:
        descriptor.close()
