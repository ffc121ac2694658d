"""Everyday patterns, start to finish, on an unmodified client library."""

from datetime import UTC, datetime
from decimal import Decimal
from itertools import islice

import pika
import pytest


def test_work_queue(broker, app):
    queue, worker = app.queue(), broker.pika_channel()
    for task in "abc":
        app.publish("", queue, task, delivery_mode=2)
    worker.basic_qos(prefetch_count=1)
    done = []
    for method, _, body in islice(worker.consume(queue, inactivity_timeout=10), 3):
        done.append(body)
        worker.basic_ack(method.delivery_tag)
    worker.close()
    assert (done, app.drain(queue)) == ([b"a", b"b", b"c"], [])


def test_request_and_reply_through_a_temporary_queue(broker, app):
    requests, client = app.queue(), broker.pika_channel()
    replies = client.queue_declare("", exclusive=True).method.queue
    client.basic_publish("", requests, "ping", pika.BasicProperties(reply_to=replies, correlation_id="7"))
    _, request, body = next(app.channel.consume(requests, auto_ack=True, inactivity_timeout=10))
    app.publish("", request.reply_to, body.upper(), correlation_id=request.correlation_id)
    _, reply, body = next(client.consume(replies, auto_ack=True, inactivity_timeout=10))
    assert (reply.correlation_id, body) == ("7", b"PING")


def test_native_header_values(app):
    queue = app.queue()
    headers = {
        "text": "ü",
        "big": 2**40,
        "negative": -1,
        "flag": True,
        "none": None,
        "raw": b"\xff",
        "money": Decimal("1.25"),
        "when": datetime(2024, 1, 2, tzinfo=UTC),
        "nested": {"list": [1, "two"]},
    }
    app.publish("", queue, "m", headers=headers)
    assert app.channel.basic_get(queue)[1].headers == headers


def test_failures_surface_as_the_usual_exceptions(app, names):
    with pytest.raises(pika.exceptions.UnroutableError):
        app.publish("", names.queue(), "m", mandatory=True)
    with pytest.raises(pika.exceptions.ChannelClosedByBroker) as caught:
        app.channel.queue_declare(names.queue(), passive=True)
    assert caught.value.reply_code == 404
