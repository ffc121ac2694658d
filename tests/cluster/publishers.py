"""Publishers that keep going through a fault, and check afterwards what became of their messages."""

import threading
import time
from contextlib import contextmanager

import amqp

from processes import eventually
from running import PATIENCE


class Publisher:
    """Publishes numbers from a thread, with many unconfirmed at a time."""

    def __init__(self, node, queue, first):
        self.first, self.sent, self.acked, self.nacked = first, 0, set(), set()
        self.node, self.queue, self.unconfirmed, self.is_stopping = node, queue, set(), False

    def on_confirm(self, into):
        def note(tag, multiple):
            tags = {it for it in self.unconfirmed if it <= tag} if multiple else {tag}
            assert tags <= self.unconfirmed
            self.unconfirmed -= tags
            into.update(self.first + it - 1 for it in tags)

        return note

    def run(self):
        with self.node.connect_py_amqp() as connection:
            channel = connection.channel()
            channel.confirm_select()
            channel.events["basic_ack"].add(self.on_confirm(self.acked))
            channel.events["basic_nack"].add(self.on_confirm(self.nacked))
            while not self.is_stopping or self.unconfirmed:
                if self.is_stopping or len(self.unconfirmed) >= 50:
                    connection.drain_events(PATIENCE)
                    time.sleep(0.01)
                    continue
                message = amqp.Message(str(self.first + self.sent), delivery_mode=2)
                self.sent += 1
                self.unconfirmed.add(self.sent)
                channel.basic_publish(message, routing_key=self.queue)

    def advance(self):
        """Waits until messages that have not been sent yet are confirmed."""
        wanted = self.sent + 100
        eventually(lambda: len(self.acked) + len(self.nacked) >= wanted)

    def check(self, numbers):
        """Of all the numbers that a queue gave, its own are there once each and in order."""
        assert (self.nacked, self.unconfirmed) == (set(), set())
        own = [it for it in numbers if self.first <= it < self.first + 1_000_000]
        assert own == list(range(self.first, self.first + self.sent))


@contextmanager
def publishing(queue, *nodes):
    """Gives a publisher on each node. They have all had confirms before the block begins, and again after it ends."""
    publishers = [Publisher(node, queue, index * 1_000_000) for index, node in enumerate(nodes)]
    threads = [threading.Thread(target=publisher.run, daemon=True) for publisher in publishers]
    for thread in threads:
        thread.start()
    try:
        advance(publishers)
        yield publishers
        advance(publishers)
    finally:
        for publisher, thread in zip(publishers, threads, strict=True):
            publisher.is_stopping = True
            thread.join(PATIENCE)


def advance(publishers):
    for publisher in publishers:
        publisher.advance()
