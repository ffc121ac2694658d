"""With the default ack mode a shovel may repeat a message, but loses none."""

import pytest

from mgmt import eventually, numbered
from sites import QUEUES, stays


@pytest.mark.parametrize("end", ["source", "destination"])
def test_reconnects_after_its_connection_is_closed(near, far, end):
    source, destination = (far, near) if end == "source" else (near, far)
    near.shovel(source, destination, QUEUES)
    near.shovel_runs()
    far.bar()
    far.cut()
    source.ch.put("in", *numbered(20))
    eventually(lambda: [s["state"] for s in near.shovels()] in (["starting"], ["terminated"]))
    far.admit()
    destination.gather("out", numbered(20))
    near.shovel_runs()


def test_one_working_uri_among_several_is_enough(near, far):
    near.queue("in", "m")
    uris = [far.uri + "-missing", far.uri.replace(far.password, "wrong"), far.uri]
    near.shovel(near, far, {**QUEUES, "dest-uri": uris, "dest-queue": far.queue("out")})
    assert far.ch.take("out").text == "m"
    assert near.shovel_runs()["dest_uri"] == far.bare_uri


def test_what_a_full_destination_refuses_is_sent_again(near, far):
    near.queue("in", *numbered(10))
    far.queue("out", arguments={"x-max-length": 3, "x-overflow": "reject-publish"})
    near.shovel(near, far, QUEUES)
    eventually(lambda: far.ch.depth("out") == 3)
    stays(lambda: far.ch.depth("out") == 3)  # while the rest are refused
    far.gather("out", numbered(10))


def test_missing_destination_exchange_loses_nothing(near, far):
    near.queue("in", *numbered(5))
    far.ch.bind(far.queue("out"), "amq.fanout")
    near.shovel(near, far, {"src-queue": "in", "dest-exchange": "x"})
    stays(lambda: not far.broker.has_exchange("x"), seconds=1)
    far.ch.exchange("direct", {"alternate-exchange": "amq.fanout"}, "x")  # routes from its first moment
    far.gather("out", numbered(5))


@pytest.mark.parametrize("end", ["src", "dest"])
def test_predeclared_queue_is_waited_for(near, far, end):
    source, destination, awaited = (far, near, "in") if end == "src" else (near, far, "out")
    near.queue("in", "m")
    near.queue("out")
    near.shovel(source, destination, {**QUEUES, end + "-predeclared": True})
    stays(lambda: not far.broker.has_queue(awaited), seconds=1)
    far.queue(awaited, *(["m"] if end == "src" else []))
    assert destination.ch.take("out").text == "m"
