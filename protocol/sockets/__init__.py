"""ZeroMQ sockets that carry typed messages on the running asyncio loop.

A send never blocks: it says whether the message was queued, and even a queued one can be lost with its connection.
In a process with the cluster's secret, sockets talk only to peers that hold the same one. Every command that serves
has a secret. Without one, as in a test, sockets stay on loopback.

Each delivery wakes two threads at either end, which costs more than most messages take to handle. So messages that
are posted in one turn of the loop travel together, a frame each, and so do the replies that they get at once.
"""
