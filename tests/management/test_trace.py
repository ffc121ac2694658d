"""Following messages with POST /api/trace, and RabbitMQ's firehose."""

import json
import time

import pika
import pytest

from mgmt import API_ROOT, QUORUM, eventually, has

STREAM = {"x-queue-type": "stream"}


class Trace:
    """It is running once it has been made."""

    def __init__(self, vhost, *matches, user=None, seconds=60):
        api, body = user.api if user else vhost.admin, {"match": matches, "seconds": seconds}
        self.response = api.http.post(API_ROOT + vhost.path("trace"), json=body, stream=True, timeout=60)
        assert self.response.status_code == 200, self.response.text
        self.lines = map(json.loads, self.response.iter_lines(chunk_size=None))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.response.close()

    def take(self, count):
        return [next(self.lines) for _ in range(count)]

    def until(self, name):
        steps = [next(self.lines)]
        while steps[-1]["step"] != name:
            steps.append(next(self.lines))
        return steps


def names(steps):
    return [step["step"] for step in steps]


def get(channel, queue, **options):
    return eventually(lambda: (got := channel.basic_get(queue, **options))[0] and got)


def publish_over_http(vhost, exchange, key, payload, **properties):
    body = {"routing_key": key, "payload": payload, "properties": properties}
    return vhost.admin.post(vhost.path("exchanges", exchange, "publish"), body).json()["routed"]


@pytest.mark.parametrize("arguments", [{}, QUORUM, STREAM], ids=["classic", "quorum", "stream"])
def test_a_message_is_followed_from_its_publisher_to_its_ack(vhost, make_user, arguments):
    publisher, consumer = vhost.grant(make_user()), vhost.grant(make_user())
    vhost.queue("q", arguments)
    vhost.bind("amq.topic", "q", "eu.*")
    with Trace(vhost, "message_id=42") as trace:
        sending, channel = vhost.open(publisher), vhost.open(consumer)
        for number in ("41", "42"):
            properties = pika.BasicProperties(message_id=number, delivery_mode=2)
            sending.basic_publish("amq.topic", "eu.order", "body", properties)
        channel.basic_qos(prefetch_count=5)
        deliveries = channel.consume("q", arguments={"x-stream-offset": "first"} if arguments == STREAM else None)
        tag = [next(deliveries)[0] for _ in range(2)][1]
        channel.connection.sleep(0.2)
        channel.basic_ack(tag.delivery_tag, multiple=True)
        steps = trace.until("acked")

    assert names(steps) == ["published", "routed", "queued", "stored", "confirmed", "delivered", "acked"]
    assert {(step["message"], step["message_id"]) for step in steps} == {(1, "42")}
    has(steps[0], {"user": publisher.name, "exchange": "amq.topic", "routing_key": "eu.order", "channel": 1})
    has(steps[1], {"queues": ["q"]})
    has(steps[5], {"user": consumer.name, "queue": "q", "consumer_tag": tag.consumer_tag, "waited": int})
    assert steps[6]["held"] == steps[6]["since_previous"] >= 200_000
    assert 0 <= steps[6]["elapsed"] - sum(step["since_previous"] for step in steps) < len(steps)


def test_a_message_is_followed_through_requeues_and_deaths_that_change_its_key(vhost):
    vhost.queue("work", {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "parked"})
    vhost.queue("parked", {"x-message-ttl": 1})
    with Trace(vhost, "routing_key=work") as trace:
        vhost.send("work", "m")
        channel = vhost.open()
        channel.basic_nack(get(channel, "work")[0].delivery_tag)
        get(channel, "work")
        channel.close()
        channel = vhost.open()
        channel.basic_reject(get(channel, "work")[0].delivery_tag, requeue=False)
        steps = trace.until("dropped")[4:]

    assert [(step["message"], step["step"], step["queue"], step.get("reason")) for step in steps] == [
        (1, "got", "work", None),
        (1, "requeued", "work", "nack"),
        (1, "got", "work", None),
        (1, "requeued", "work", "channel_closed"),
        (1, "got", "work", None),
        (1, "rejected", "work", None),
        (1, "dead_lettered", "work", "rejected"),
        (1, "queued", "parked", None),
        (1, "expired", "parked", None),
        (1, "dropped", "parked", "expired"),
    ]
    assert steps[6]["queues"] == ["parked"]


def test_messages_that_no_queue_takes(vhost):
    vhost.queue("full", {"x-max-length": 0, "x-overflow": "reject-publish"})
    vhost.queue("once", {"x-deduplication-window": 60_000})
    vhost.send("once", "first", message_id="1")
    with Trace(vhost, "body=lost") as trace:
        vhost.send("typo", "lost")
        with pytest.raises(pika.exceptions.UnroutableError):
            vhost.channel.basic_publish("", "typo", "lost", mandatory=True)
        with pytest.raises(pika.exceptions.NackError):
            vhost.send("full", "lost")
        vhost.send("once", "lost", message_id="1")
        steps = trace.take(16)
    ends = [["dropped", "confirmed"], ["returned", "confirmed"], ["refused", "nacked"], ["duplicate", "confirmed"]]
    assert names(steps) == [name for end in ends for name in ["published", "routed", *end]]
    assert [step["queues"] for step in steps[1::4]] == [[], [], ["full"], ["once"]]


def test_steps_keep_their_order_from_one_round_to_the_next(vhost):
    count = 60
    with Trace(vhost) as trace:
        for _ in range(count):
            vhost.send("typo", "m")
            # This spreads the messages over several rounds, which are 100 ms apart.
            time.sleep(0.004)
        steps = trace.take(4 * count)
    assert names(steps) == ["published", "routed", "dropped", "confirmed"] * count


def test_messages_that_are_alike_keep_their_own_steps_in_a_transaction_and_a_fan_out(vhost):
    for queue in "ab":
        vhost.queue(queue)
        vhost.bind("amq.fanout", queue)
    channel = vhost.connect().channel()
    channel.tx_select()
    with Trace(vhost) as trace:
        for _ in range(3):
            channel.basic_publish("amq.fanout", "", "same")
        channel.tx_commit()
        tags = [get(channel, queue)[0].delivery_tag for queue in "aaab"]
        channel.basic_ack(tags[1])
        channel.tx_commit()
        steps = trace.until("acked")
    assert [step["message"] for step in steps if step["step"] == "published"] == [1, 2, 3]
    told = [(step["step"], step["message"], step["queue"]) for step in steps[-5:]]
    assert told == [("got", 1, "a"), ("got", 2, "a"), ("got", 3, "a"), ("got", 1, "b"), ("acked", 2, "a")]


def test_a_delayed_message_that_is_published_and_got_over_http(admin, vhost):
    vhost.exchange("later", "x-delayed-message", {"x-delayed-type": "fanout"})
    vhost.queue("q")
    vhost.bind("later", "q")
    with Trace(vhost, "header.tenant=acme") as trace:
        publish_over_http(vhost, "later", "", "m", headers={"tenant": "acme", "x-delay": 100})
        request = {"count": 1, "ackmode": "reject_requeue_false"}
        eventually(lambda: admin.post(vhost.path("queues", "q", "get"), request).json())
        steps = trace.until("dropped")
    assert names(steps) == ["published", "routed", "queued", "routed", "queued", "got", "rejected", "dropped"]
    has(steps[1], {"queues": [], "delayed_exchanges": ["later"]})
    has(steps[3], {"queues": ["q"], "delayed_exchange": "later", "message": 1})
    has(steps[5], {"connection": "HTTP", "message": 1})


def test_a_trace_shows_only_what_its_user_may_read(admin, vhost, make_vhost, make_user):
    user, other = vhost.grant(make_user("management"), read="^open$"), make_vhost()
    for queue in ("open", "secret"):
        vhost.queue(queue)
        vhost.bind("amq.fanout", queue)
    other.queue("open")
    with Trace(vhost, user=user) as trace:
        other.send("open", "m")
        vhost.send("secret", "m")
        vhost.send("nowhere", "m")
        assert vhost.drain("secret") == ["m"]
        vhost.send("", "m", exchange="amq.fanout")
        steps = trace.until("confirmed")
        assert names(steps) == ["published", "routed", "queued", "confirmed"]
        assert (steps[1]["queues"], steps[2]["queue"]) == (["open"], "open")

        admin.delete(vhost.path("permissions", user.name))
        [ended] = trace.lines
        assert "refused" in ended["error"]


def test_a_trace_ends_by_itself_or_with_its_client_and_only_eight_run_at_once(admin, vhost):
    with Trace(vhost, seconds=1) as trace:
        [ended] = trace.lines
        has(ended, {"step": "ended", "messages": 0, "left_out": 0, "error": None})
    traces = [Trace(vhost, seconds=3600) for _ in range(8)]
    assert admin.status("POST", vhost.path("trace"), {"seconds": 1}) == 429
    for trace in traces:
        trace.response.close()
    eventually(lambda: admin.status("POST", vhost.path("trace"), {"seconds": 1}) == 200)


def test_a_flood_is_cut_short_and_loses_no_message(vhost):
    for number in range(100):
        vhost.queue(f"q{number}")
        vhost.bind("amq.fanout", f"q{number}")
    channel = vhost.connect().channel()
    channel.tx_select()
    with Trace(vhost) as trace:
        for _ in range(1000):
            channel.basic_publish("amq.fanout", "", "m")
        channel.tx_commit()
        assert trace.until("left_out")[-1]["count"] > 0
    assert vhost.depth("q0") == vhost.depth("q99") == 1000


@pytest.mark.parametrize(
    "body, cause",
    [({"match": ["colour=red"]}, "colour"), ({"matches": []}, "matches"), ({"seconds": 0}, "from 1 to 3600")],
)
def test_a_bad_request_is_refused(admin, vhost, body, cause):
    response = admin.call("POST", vhost.path("trace"), body)
    assert (response.status_code, cause in response.json()["reason"]) == (400, True)


@pytest.fixture
def firehose(admin, vhost):
    vhost.queue("firehose")
    vhost.bind("amq.rabbitmq.trace", "firehose", "#")
    admin.put(vhost.path("vhosts"), {"tracing": True})
    return lambda: get(vhost.channel, "firehose", auto_ack=True)


def test_the_firehose_copies_publishes_and_deliveries_and_not_its_own(admin, vhost, make_vhost, make_user, firehose):
    user, other = vhost.grant(make_user()), make_vhost()
    vhost.queue("q")
    vhost.bind("amq.direct", "q", "k")
    other.queue("firehose")
    other.bind("amq.rabbitmq.trace", "firehose", "#")
    other.send("typo", "elsewhere")
    channel = vhost.open(user)
    properties = {"message_id": "7", "delivery_mode": 2, "headers": {"CC": ["cc"], "tenant": "acme"}}
    channel.basic_publish("amq.direct", "k", "body", pika.BasicProperties(**properties))
    channel.basic_nack(get(channel, "q")[0].delivery_tag)
    next(channel.consume("q"))

    common = {"exchange_name": "amq.direct", "routing_keys": ["k", "cc"], "properties": properties, "channel": 1}
    common |= {"vhost": vhost.name, "user": user.name}
    own = [{"routed_queues": ["q"]}, {"redelivered": 0}, {"redelivered": 1}]
    for key, headers in zip(["publish.amq.direct", "deliver.q", "deliver.q"], own, strict=True):
        method, copy, body = firehose()
        assert (method.exchange, method.routing_key, body) == ("amq.rabbitmq.trace", key, b"body")
        assert "@" in copy.headers.pop("node") and " -> " in copy.headers.pop("connection")
        assert (copy.headers, copy.message_id) == (common | headers, None)
    assert vhost.depth("firehose") == other.depth("firehose") == 0

    admin.put(vhost.path("vhosts"), {"description": "the flag stays"})
    assert [it["name"] for it in admin.get("vhosts") if it["tracing"]] == [vhost.name]
    admin.put(vhost.path("vhosts"), {"tracing": False})
    vhost.send("q", "unseen")
    assert vhost.depth("firehose") == 0


def test_the_firehose_takes_http_clients_long_names_and_the_largest_headers(admin, vhost, firehose):
    queue = "q" * 255
    vhost.queue(queue)
    assert not publish_over_http(vhost, "amq.default", "typo", "m")
    method, copy, _ = firehose()
    assert (method.routing_key, copy.headers["routed_queues"]) == ("publish.", [])

    vhost.send(queue, "m", headers={"large": "x" * 131_000}, type="big")
    assert firehose()[1].headers["properties"] == {"type": "big"}
    admin.post(vhost.path("queues", queue, "get"), {"count": 1, "ackmode": "ack_requeue_false"})
    assert firehose()[0].routing_key == f"deliver.{queue}"[:255]


def test_an_import_turns_the_firehose_on(admin, vhost):
    admin.post("definitions", {"vhosts": [{"name": vhost.name, "tracing": True}]})
    assert admin.get(vhost.path("vhosts"))["tracing"] is True
