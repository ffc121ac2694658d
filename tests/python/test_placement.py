"""Which reactor a queue lives on, and connections that follow their traffic."""

import os
import time

import pytest

from shortcuts import receive


@pytest.fixture
def broker(start_broker, monkeypatch):
    core = min(os.sched_getaffinity(0))
    monkeypatch.setenv("LEVERET_CORES", f"{core},{core}")
    monkeypatch.delenv("LEVERET_PLACEMENT", raising=False)
    return start_broker()


def reactors(broker, route):
    return sorted(item["reactor"] for item in broker.get(f"/api/{route}"))


@pytest.mark.parametrize("argument", ["x-queue-leader-locator", "x-queue-master-locator"])
@pytest.mark.parametrize(("locator", "expected"), [("client-local", [0] * 4), ("min-masters", [0, 0, 1, 1])])
def test_locator_chooses_the_reactor(broker, argument, locator, expected):
    ch = broker.channel()
    for _ in range(4):
        ch.queue({argument: locator})
    assert reactors(broker, "queues") == expected


def test_connections_move_to_their_queue_and_messages_keep_their_order(broker):
    declarer, publisher, _, consumer = (broker.channel(confirm=True) for _ in range(4))
    queue = declarer.queue(durable=True)
    consumer.consume(queue, no_ack=True)
    assert reactors(broker, "connections") == [0, 0, 1, 1]

    sent, deadline = 0, time.monotonic() + 60
    while reactors(broker, "connections") != [0] * 4:
        assert time.monotonic() < deadline, "they never moved"
        bodies = [str(sent + n) for n in range(50)]
        publisher.put(queue, *bodies, wait=False, delivery_mode=2)
        assert receive(consumer, 50) == bodies
        sent += 50
        time.sleep(0.05)

    publisher.put(queue, "after the move")
    assert receive(consumer, 1) == ["after the move"]
    assert publisher.all_confirms() == [True] * (sent + 1)
    moved = [connection for connection in broker.get("/api/connections") if connection["reactor_moves"]]
    assert [(it["reactor_moves"], it["messages_local"] > 0, it["messages_crossed"] > 0) for it in moved] == [
        (1, True, True)
    ] * 2
