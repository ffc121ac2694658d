"""Putting messages into a queue and taking them out, through any node."""

import time

import pika

from queues import declare_on
from running import PATIENCE

PERSISTENT = pika.BasicProperties(delivery_mode=2)


def fill(node, queue, bodies):
    """Declares the durable queue, on this node if it is new, and returns once the messages are confirmed."""
    is_new = node.call("GET", f"queues/%2F/{queue}").status_code == 404
    with node.connect() as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        if is_new:
            declare_on(node, channel, queue)
        else:
            channel.queue_declare(queue, durable=True)
        for body in bodies:
            channel.basic_publish("", queue, body, PERSISTENT, mandatory=True)


def count(channel, queue):
    return channel.queue_declare(queue, passive=True).method.message_count


def consume(channel, queue, parse=bytes, **options):
    """Returns the list that the deliveries go to, each as its method and its parsed body."""
    got = []
    channel.basic_consume(queue, lambda _, method, __, body: got.append((method, parse(body))), **options)
    return got


def wait_until(channel, condition):
    """Handles the events of the channel's connection meanwhile."""
    end = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < end
        channel.connection.process_data_events(0.05)


def take_all(node, queue):
    bodies = []
    with node.connect() as connection:
        channel = connection.channel()
        while (body := channel.basic_get(queue, auto_ack=True)[2]) is not None:
            bodies.append(body.decode())
    return bodies


def consume_all(node, queue):
    """Like `take_all`, and much quicker for many messages. It loses those that arrive meanwhile."""
    with node.connect() as connection:
        channel = connection.channel()
        total, got = count(channel, queue), consume(channel, queue, bytes.decode, auto_ack=True)
        wait_until(channel, lambda: len(got) >= total)
    return [body for _, body in got]
