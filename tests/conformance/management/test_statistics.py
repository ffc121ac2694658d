"""Gauges, counters and rates. A counter may be absent until its event first happens."""

import pika
import pytest

from mgmt import NUMBER, eventually, has, numbered

pytestmark = pytest.mark.usefixtures("backlog", "consumed", "routed")

RATE = {"rate": NUMBER}
DEPTH = {"messages": 5, "messages_ready": 3, "messages_unacknowledged": 2}
TOTALS = {name: 2 * count for name, count in DEPTH.items()}


def counters(**counts):
    return {"message_stats": {**counts, **{f"{name}_details": RATE for name in counts}}}


@pytest.fixture(scope="module")
def backlog(make_module_vhost):
    """A classic and a quorum queue, each with five 4-byte messages, two of them delivered."""
    vhost = make_module_vhost()
    vhost.channel.basic_qos(prefetch_count=2)
    for name in ("classic", "quorum"):
        vhost.queue(name, {"x-queue-type": name})
        vhost.send(name, *["abcd"] * 5)
        vhost.channel.basic_consume(name, lambda *_: None)
    return vhost


@pytest.fixture(scope="module")
def consumed(make_module_vhost):
    """Four messages: one got without ack, one got and requeued, then three consumed and acked."""
    vhost = make_module_vhost()
    vhost.queue("q")
    vhost.send("q", *numbered(4))
    channel = vhost.channel
    channel.basic_get("q", auto_ack=True)
    channel.basic_reject(channel.basic_get("q")[0].delivery_tag, requeue=True)
    deliveries = channel.consume("q")
    for _ in range(3):
        channel.basic_ack(next(deliveries)[0].delivery_tag)
    return vhost


@pytest.fixture(scope="module")
def routed(make_module_vhost):
    """Six messages into one exchange: three routed, two dropped, one returned."""
    vhost = make_module_vhost()
    vhost.exchange("x")
    vhost.queue("q")
    vhost.bind("x", "q", "k")
    vhost.send("k", *numbered(3), exchange="x")
    vhost.send("nowhere", *numbered(2), exchange="x")
    with pytest.raises(pika.exceptions.UnroutableError):
        vhost.channel.basic_publish("x", "nowhere", "m", mandatory=True)
    return vhost


def test_rates_are_positive_under_traffic(admin, vhost):
    vhost.queue("q")

    def moving():
        vhost.send("q", "m")
        vhost.drain("q")
        stats = has(admin.get(vhost.path("queues", "q")), counters(publish=int, deliver_get=int))["message_stats"]
        return stats["publish_details"]["rate"] > 0 and stats["deliver_get_details"]["rate"] > 0

    eventually(moving)


@pytest.mark.parametrize("queue", ["classic", "quorum"])
def test_queue_depth(admin, backlog, queue):
    shape = {
        **DEPTH,
        **{f"{name}_details": RATE for name in DEPTH},
        "consumers": 1,
        "state": "running",
        "memory": int,
        "message_bytes": 20,
        "message_bytes_ready": 12,
        "message_bytes_unacknowledged": 8,
        "effective_policy_definition": {},
    }
    admin.shows(backlog.path("queues", queue), shape)
    eventually(lambda: has({q["name"]: q for q in admin.get(backlog.path("queues"))}[queue], shape))


def test_vhost_and_overview_totals(admin, backlog):
    admin.shows(backlog.path("vhosts"), TOTALS)
    eventually(lambda: admin.get("overview")["queue_totals"].get("messages", 0) >= TOTALS["messages"] + 3)


def test_overview_covers_only_the_callers_vhosts(backlog, make_user):
    backlog.grant(make_user("management")).api.shows(
        "overview",
        {"object_totals": {"queues": 2}, "queue_totals": {**TOTALS, "messages_details": RATE}, **counters(publish=10)},
    )


def test_queue_counters(admin, consumed):
    admin.shows(
        consumed.path("queues", "q"),
        counters(publish=4, get_no_ack=1, get=1, deliver=3, deliver_get=5, redeliver=1, ack=3),
    )


def test_columns_reach_into_statistics(admin, consumed):
    eventually(
        lambda: (
            admin.get(consumed.path("queues"), columns="name,message_stats.publish")
            == [{"name": "q", "message_stats": {"publish": 4}}]
        )
    )


def test_exchange_and_vhost_counters(admin, routed):
    admin.shows(routed.path("exchanges", "x"), counters(publish_in=6, publish_out=3))
    admin.shows(routed.path("vhosts"), counters(publish=6, confirm=6, drop_unroutable=2, return_unroutable=1))
