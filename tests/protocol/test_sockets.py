import asyncio
import socket

from tests.waiting import until
from tokenyard.protocol.generation import Accepted, Cancel, FromWorker, ToWorker
from tokenyard.protocol.routing import Subscribe
from tokenyard.protocol.sockets.dialer import Dialer
from tokenyard.protocol.sockets.listener import Listener


def acknowledging_listener():
    listener = Listener(
        socket.create_server(("127.0.0.1", 0)),
        ToWorker,
        lambda peer, message: listener.send(peer, Accepted(1000 // message.attempt)),
    )
    return listener


def exchange(messages, replies_expected):
    async def run():
        listener, replies = acknowledging_listener(), []
        dialer = Dialer(listener.address, FromWorker, replies.append)
        assert all(dialer.send(message) for message in messages)
        await until(lambda: len(replies) >= replies_expected)
        dialer.close()
        listener.close()
        return replies

    return asyncio.run(run())


def test_a_burst_arrives_whole_and_in_order():
    attempts = range(1, 5000)
    assert exchange([Cancel(n) for n in attempts], len(attempts)) == [Accepted(1000 // n) for n in attempts]


def test_a_foreign_message_or_a_failing_handler_costs_one_message(caplog):
    assert exchange([Subscribe(), Cancel(0), Cancel(1)], 1) == [Accepted(1000)]
    assert "not in the protocol" in caplog.text
    assert "ZeroDivisionError" in caplog.text


def test_a_dialer_hears_that_its_listener_has_closed():
    async def run():
        listener, replies, closed = acknowledging_listener(), [], asyncio.Event()
        dialer = Dialer(listener.address, FromWorker, replies.append, closed.set)
        dialer.send(Cancel(1))
        await until(lambda: replies)
        assert not closed.is_set()
        listener.close()
        await until(closed.is_set)
        dialer.close()

    asyncio.run(run())


def test_a_send_to_an_unknown_peer_reports_failure():
    async def run():
        listener = acknowledging_listener()
        assert not listener.send(b"nobody", Accepted(1))
        listener.close()

    asyncio.run(run())


def test_posted_messages_keep_their_order_among_sent_ones_and_a_failure_costs_only_its_own(caplog):
    async def run():
        listener, replies = acknowledging_listener(), []
        dialer = Dialer(listener.address, FromWorker, replies.append)
        for attempt in (1, 0, 2):
            dialer.post(Cancel(attempt))
        dialer.send(Cancel(4))
        dialer.post(Cancel(5))
        await until(lambda: len(replies) == 4)
        dialer.close()
        listener.close()
        return replies

    assert asyncio.run(run()) == [Accepted(1000), Accepted(500), Accepted(250), Accepted(200)]
    assert "ZeroDivisionError" in caplog.text and "by zero" not in caplog.text
