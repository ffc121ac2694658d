"""What the log says of connections and channel errors, by default and under churn."""

import json
import os

import pika
import pytest

from audit_trail import JSON_LOG, has
from pairs import eventually
from running import PATIENCE


def connect(broker, name):
    properties = {"connection_name": name}
    parameters = pika.ConnectionParameters("127.0.0.1", broker.ports["amqp"], client_properties=properties)
    return pika.BlockingConnection(parameters)


def test_a_connection_and_its_channel_errors_have_its_name_and_user(start):
    broker, who = start(JSON_LOG), {"connection_name": "billing", "user": "guest", "vhost": "/", "from": "127.0.0.1"}
    connection = connect(broker, "billing")
    assert has(json.loads(broker.logged("connection opened")), **who)
    connection.channel().queue_declare("orders")
    for mistake, queue in [
        (lambda it: it.queue_declare("orders", durable=True), "orders"),
        (lambda it: it.basic_get("absent"), "absent"),
        (lambda it: it.queue_bind("orders", "absent"), "orders"),
    ]:
        with pytest.raises(pika.exceptions.ChannelClosedByBroker) as error:
            mistake(connection.channel())
        assert has(json.loads(broker.logged("closing a channel")), **who, queue=queue, error=error.value.reply_text)
    connection.close(reply_text="done")
    assert has(json.loads(broker.logged("closed by the client")), **who, reason="done")


def test_each_end_of_a_connection_has_one_line_that_says_why(start_site):
    site = start_site("site", JSON_LOG)
    site.channel().connection.drop()
    assert has(json.loads(site.broker.logged("closed unexpectedly")), user="guest")
    site.api("DELETE", "connections/username/guest")
    assert "management API" in json.loads(site.broker.logged("closing a connection"))["error"]
    kept = connect(site.broker, "kept")
    ends = [line for line in map(json.loads, site.log().splitlines()) if "clos" in line["message"] and "vhost" in line]
    assert [(line["connection_name"], "shutdown" in line["error"]) for line in ends] == [("kept", True)]
    assert kept.is_open


def test_churn_is_counted_and_hides_no_error(start_site):
    site, count = start_site("site", JSON_LOG), 400
    for _ in range(count):
        site.channel().connection.drop()
    with pytest.raises(pika.exceptions.ProbableAuthenticationError):
        site.broker.connect("nobody")
    eventually(lambda: len(site.get("connections")) == 1)

    written, left_out, is_refusal_logged = 0, 0, False
    while written + left_out < 1 + 2 * count or not is_refusal_logged:
        line = json.loads(site.broker.log.get(timeout=PATIENCE))
        written += line["message"].startswith("connection ")
        left_out += line["count"] if has(line, kind="connections") else 0
        is_refusal_logged |= line["message"] == "login refused"
    assert written + left_out == 1 + 2 * count and left_out > 0


def test_the_log_s_thread_keeps_off_the_reactor_s_core(start, monkeypatch):
    cores = os.sched_getaffinity(0)
    monkeypatch.setenv("LEVERET_CORES", str(min(cores)))
    broker = start()
    broker.logged("broker started")
    [log] = broker.threads("log")
    assert os.sched_getaffinity(log) == (cores - {min(cores)} or cores)
