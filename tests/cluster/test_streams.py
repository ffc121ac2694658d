"""Streams through failovers, and as an operator sees them from any node."""

import pytest

from messages import wait_until
from processes import eventually
from queues import STREAM, declare_replicated, names, shows, unique

BILLING = {"x-stream-consumer-name": "billing"}


def publish(channel, stream, *bounds):
    for number in range(*bounds):
        channel.basic_publish("", stream, str(number))


def consume(channel, stream, prefetch=100, **arguments):
    """Returns the list that the deliveries' offsets go to. Their tags count from 1."""
    got = []

    def take(_channel, _method, properties, body):
        got.append(properties.headers["x-stream-offset"])
        assert int(body) == got[-1]

    channel.add_on_cancel_callback(lambda _: pytest.fail("a consumer was cancelled"))
    channel.basic_qos(prefetch_count=prefetch)
    channel.basic_consume(stream, take, arguments={"x-stream-offset": "first", **arguments})
    return got


def test_a_consumer_goes_on_and_a_name_resumes_after_a_failover(cluster):
    stream, leader, one, other = declare_replicated(cluster, STREAM)
    publisher, lasting, leaving = one.channel(), other.channel(), leader.channel()
    publish(publisher, stream, 20)
    seen, seen_by_name = consume(lasting, stream, 5), consume(leaving, stream, **BILLING)
    wait_until(lasting, lambda: len(seen) == 5)
    wait_until(leaving, lambda: len(seen_by_name) == 20)
    leaving.basic_ack(12, multiple=True)
    # The answer shows that the acknowledgement is committed.
    leaving.queue_declare(stream, passive=True)

    leader.kill()
    publish(publisher, stream, 20, 30)
    for count in range(5, 30, 5):
        lasting.basic_ack(count, multiple=True)
        wait_until(lasting, lambda count=count: len(seen) >= count + 5)
    assert seen == list(range(30))
    resumed = consume(publisher, stream, **BILLING)
    wait_until(publisher, lambda: len(resumed) >= 18)
    assert resumed == list(range(12, 30))


def test_a_member_that_lost_its_disk_catches_up_with_messages_and_names(cluster):
    stream, leader, wiped, other = declare_replicated(cluster, STREAM)
    route, channel = f"queues/%2F/{stream}", leader.channel()
    publish(channel, stream, 10)
    seen = consume(channel, stream, **BILLING)
    wait_until(channel, lambda: len(seen) == 10)
    channel.basic_ack(4, multiple=True)
    channel.close()
    wiped.wipe()
    cluster.heal()
    shows(leader, route, online=names(*cluster))
    for node in leader, other:
        change = {"node": f"leveret@{node}"}
        delete = f"queues/quorum/%2F/{stream}/replicas/delete"
        eventually(lambda change=change, delete=delete: leader.call("DELETE", delete, change).status_code, 202)
    shows(other, route, leader=f"leveret@{wiped}", members=names(wiped), next_offset=10, max_lag=6)
    assert [item["payload"] for item in other.get(f"{route}/peek?offset=8")["items"]] == ["8", "9"]
    other.api("DELETE", route)


def test_offsets_peeks_and_checks_are_the_same_through_every_node(cluster):
    stream, leader, follower, _ = declare_replicated(cluster, STREAM)
    route, channel = f"queues/%2F/{stream}", follower.channel()
    publish(channel, stream, 10)
    seen = consume(channel, stream, **BILLING)
    wait_until(channel, lambda: len(seen) == 10)
    channel.basic_ack(3, multiple=True)
    channel.close()
    for node in cluster:
        assert node.get(f"{route}/offsets") == [{"name": "billing", "next_offset": 3, "lag": 7, "consumers": 0}]
        assert [item["offset"] for item in node.get(f"{route}/peek?offset=4&count=2")["items"]] == [4, 5]
        shows(node, route, type="stream", messages=10, first_offset=0, next_offset=10, max_lag=7)
        assert node.call("DELETE", f"{route}/contents").status_code == 400
    assert leader.metrics()[f'leveret_stream_consumer_lag{{vhost="/",queue="{stream}",name="billing"}}'] == "7"
    assert len(follower.get(f"queues/quorum/%2F/{stream}/status")) == 3
    table = [line.split() for line in follower.admin("offsets", stream).splitlines()]
    assert table == [["name", "next_offset", "lag", "consumers"], ["billing", "3", "7", "0"]]
    follower.admin("offsets", stream, "--remove", "billing")
    assert leader.admin("offsets", stream, "--json") == []

    follower.kill()

    def is_critical():
        answer = leader.call("GET", "health/checks/node-is-quorum-critical").json()
        return (stream, "stream") in [(queue["name"], queue["type"]) for queue in answer.get("queues", [])]

    eventually(is_critical)


def test_a_stream_of_one_member_can_grow(cluster):
    a, stream = cluster["a"], unique("stream")
    channel, route = a.channel(), f"queues/%2F/{stream}"
    channel.queue_declare(stream, durable=True, arguments={**STREAM, "x-initial-cluster-size": 1})
    publish(channel, stream, 3)
    assert len(a.get(route)["members"]) == 1
    for node in cluster:
        a.api("POST", f"queues/quorum/%2F/{stream}/replicas/add", {"node": f"leveret@{node}"})
    shows(a, route, online=names(*cluster), messages=3)
