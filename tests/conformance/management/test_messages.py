"""Publishing and getting messages over HTTP."""

import base64

import pytest

from mgmt import eventually, has, numbered

PROPERTIES = {
    "content_type": "text/plain",
    "content_encoding": "utf-8",
    "delivery_mode": 2,
    "priority": 3,
    "correlation_id": "c",
    "reply_to": "r",
    "expiration": "600000",
    "message_id": "m",
    "timestamp": 1700000000,
    "type": "t",
    "app_id": "a",
    "headers": {"text": "é", "number": 7, "flag": True, "list": [1, "a"], "table": {"k": "v"}},
}


@pytest.fixture(autouse=True)
def queue(vhost):
    vhost.queue("q")


def publish(vhost, exchange="amq.default", **fields):
    body = {"properties": {}, "routing_key": "q", "payload": "m", "payload_encoding": "string", **fields}
    return vhost.admin.call("POST", vhost.path("exchanges", exchange, "publish"), body)


def get(vhost, **fields):
    body = {"count": 1, "ackmode": "ack_requeue_false", "encoding": "auto", **fields}
    return vhost.admin.post(vhost.path("queues", "q", "get"), body).json()


def test_publish_says_whether_it_routed(vhost):
    for exchange in ("amq.default", ""):
        response = publish(vhost, exchange, payload="héllo")
        assert (response.status_code, response.json()) == (200, {"routed": True})
    assert publish(vhost, routing_key="nowhere").json() == {"routed": False}
    assert vhost.drain("q") == ["héllo", "héllo"]


def test_published_properties_and_bytes_reach_an_amqp_client(vhost):
    payload = bytes(range(256))
    publish(vhost, properties=PROPERTIES, payload=base64.b64encode(payload).decode(), payload_encoding="base64")
    _, properties, body = vhost.channel.basic_get("q")
    assert body == payload
    has(vars(properties), PROPERTIES)


def test_invalid_requests_move_no_messages(admin, vhost):
    vhost.send("q", "kept")
    assert publish(vhost, "missing").status_code == 404
    assert publish(vhost, payload_encoding="rot13").status_code == 400
    assert publish(vhost, payload="!!!", payload_encoding="base64").status_code == 400
    assert admin.status("POST", vhost.path("exchanges", "amq.default", "publish"), {"routing_key": "q"}) == 400
    assert admin.status("POST", vhost.path("queues", "q", "get"), {"count": 1, "encoding": "auto"}) == 400
    assert (
        admin.status(
            "POST",
            vhost.path("queues", "missing", "get"),
            {"count": 1, "ackmode": "ack_requeue_true", "encoding": "auto"},
        )
        == 404
    )
    assert vhost.drain("q") == ["kept"]


def test_get_describes_the_message(vhost):
    vhost.bind("amq.direct", "q", "k")
    vhost.send("k", "héllo", "next", exchange="amq.direct", **PROPERTIES)
    [message] = get(vhost)
    has(
        message,
        {
            "payload": "héllo",
            "payload_encoding": "string",
            "payload_bytes": 6,
            "exchange": "amq.direct",
            "routing_key": "k",
            "redelivered": False,
            "message_count": 1,
            "properties": PROPERTIES,
        },
    )


def test_get_returns_up_to_count_in_order(vhost):
    vhost.send("q", *numbered(3))
    assert [m["payload"] for m in get(vhost, count="1")] == ["0"]  # rabbitmqadmin v1 sends a string
    assert [m["payload"] for m in get(vhost, count=10)] == ["1", "2"]
    assert get(vhost) == []


@pytest.mark.parametrize(
    "ackmode, left, dead",
    [
        ("ack_requeue_true", ["0", "1", "2"], []),
        ("ack_requeue_false", ["2"], []),
        ("reject_requeue_true", ["0", "1", "2"], []),
        ("reject_requeue_false", ["2"], ["0", "1"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_ackmode(vhost, ackmode, left, dead):
    vhost.sink("dead")
    vhost.policy("p", "^q$", {"dead-letter-exchange": "dead"})
    vhost.send("q", *numbered(3))
    assert [m["payload"] for m in get(vhost, count=2, ackmode=ackmode)] == ["0", "1"]
    eventually(lambda: (vhost.depth("q"), vhost.depth("dead")) == (len(left), len(dead)))
    assert [(m["payload"], m["redelivered"]) for m in get(vhost, count=9)] == [(body, body != "2") for body in left]
    assert vhost.drain("dead") == dead


def test_base64_when_asked_for_or_not_utf8(vhost):
    vhost.send("q", b"text", b"\xff\x00")
    has(get(vhost, encoding="base64")[0], {"payload": "dGV4dA==", "payload_encoding": "base64", "payload_bytes": 4})
    has(get(vhost)[0], {"payload": "/wA=", "payload_encoding": "base64", "payload_bytes": 2})


def test_truncate_shortens_the_reply_only(vhost):
    vhost.send("q", "0123456789")
    has(get(vhost, truncate=4, ackmode="ack_requeue_true")[0], {"payload": "0123", "payload_bytes": 10})
    assert eventually(lambda: vhost.drain("q")) == ["0123456789"]
