"""Moves that several test files make with the raw client."""

import socket
import struct
import time
from contextlib import contextmanager

from codec import method_frame

# Far beyond any test's patience: what waits this long never happens within a test.
NEVER_MS = 3_600_000


def handshake(connection, properties, frame_max=131072, channel_max=2047):
    """Opens a connection with exactly these client properties and limits."""
    connection.greet()
    login = f"\0{connection.user}\0{connection.password}"
    connection.control.send("connection.start-ok", properties=properties, mechanism="PLAIN", response=login)
    connection.control.expect("connection.tune")
    connection.control.send("connection.tune-ok", frame_max=frame_max, channel_max=channel_max)
    connection.control.call("connection.open", virtual_host=connection.vhost)
    connection.frame_max, connection.is_open = frame_max, True
    return connection


def reset(connection):
    """Ends the connection with a TCP reset, so that the broker's next write to it fails."""
    connection.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.drop()


def numbered(count, size=0):
    return [str(n).zfill(size) for n in range(count)]


def fill(channel, queue, bodies, **properties):
    """Publishes without waiting in between. On a confirming channel, returns once all are confirmed."""
    for body in bodies:
        channel.publish("", queue, body, wait=False, **properties)
    if channel.published:
        assert all(channel.all_confirms())


def pipeline(channel, methods):
    """Sends (name, arguments) pairs in one write, and returns once the broker has acted on them."""
    channel.connection.write(b"".join(method_frame(channel.number, name, **fields) for name, fields in methods))
    channel.sync()


def receive(channel, count):
    return [channel.delivery().text for _ in range(count)]


def deaths(message):
    return [(death["queue"], death["reason"], death["count"]) for death in message.headers["x-death"]]


@contextmanager
def takes_at_least(milliseconds):
    """A slow machine cannot break a lower bound. The slack is for the broker's rounding of its clock."""
    started = time.monotonic()
    yield
    assert (time.monotonic() - started) * 1000 >= milliseconds - 5
