"""Listening to amq.rabbitmq.event, which is in the vhost / and tells of all vhosts."""

import pytest

from sites import NEAR

EXCHANGE = "amq.rabbitmq.event"


class Events:
    def __init__(self, ch):
        self.ch = ch
        ch.consume(ch.bind(ch.queue(name="", exclusive=True), EXCHANGE, "#"), no_ack=True)

    def expect(self, key, /, **headers):
        """Waits for an event with this routing key and these headers, and removes it."""

        def matching():
            return [
                event
                for event in self.ch.pending("basic.deliver")
                if event.routing_key == key and all(event.headers.get(k) == v for k, v in headers.items())
            ]

        self.ch.wait(matching)
        event = matching()[0]
        self.ch.inbox.remove(event)
        return event


@pytest.fixture
def events():
    broker = NEAR.broker("/")
    yield Events(broker.channel())
    broker.clean_up()
