"""What the clients of a replicated queue see when its leader changes, its links break, or it first gets its group."""

import threading
import time
from contextlib import contextmanager

import amqp
import pytest
from pika.exceptions import NackError

from messages import PERSISTENT, consume, count, fill, wait_until
from processes import eventually
from publishers import advance, publishing
from queues import QUORUM, declare_replicated, describe, unique, wait_for_members
from running import PATIENCE


def consume_numbers(channel, queue, **options):
    channel.add_on_cancel_callback(lambda _: pytest.fail("a consumer was cancelled"))
    return consume(channel, queue, int, **options)


def publish(channel, queue, numbers):
    for number in numbers:
        channel.basic_publish("", queue, b"%d" % number, PERSISTENT)


def check_contents(node, queue, publishers):
    channel, total = node.channel(), sum(publisher.sent for publisher in publishers)
    assert count(channel, queue) == total
    got = consume_numbers(channel, queue, auto_ack=True)
    wait_until(channel, lambda: len(got) == total)
    for publisher in publishers:
        publisher.check([number for _, number in got])


@pytest.mark.parametrize("fault", ["kill", "stop", "pause"])
def test_publishes_are_enqueued_once_and_in_order_when_the_leader_goes(cluster, fault):
    queue, leader, *others = declare_replicated(cluster, QUORUM)
    with publishing(queue, *others) as publishers:
        getattr(leader, fault)()
    check_contents(others[0], queue, publishers)


def test_publishes_whose_results_were_lost_with_a_link_are_not_enqueued_again(cluster):
    queue, leader, node, _ = declare_replicated(cluster, QUORUM)
    with publishing(queue, node) as publishers:
        for _ in range(3):
            cluster.network.stall_one_way(leader, node, kinds=["data"])
            eventually(lambda: len(publishers[0].unconfirmed), 50)
            cluster.network.cut(leader, node, kinds=["data"])
            cluster.network.heal()
            advance(publishers)
    check_contents(node, queue, publishers)


def test_a_publish_that_was_refused_is_refused_again_when_there_is_room(cluster):
    queue, leader, node, _ = declare_replicated(cluster, QUORUM | {"x-max-length": 1, "x-overflow": "reject-publish"})
    channel, other = node.channel(), leader.channel()
    with pytest.raises(NackError):
        publish(channel, queue, range(3))
    cluster.network.stall_one_way(leader, node, kinds=["data"])
    outcome = []

    def publish_one_more():
        with pytest.raises(NackError):
            publish(channel, queue, [9])
        outcome.append("nacked")

    kept = count(other, queue)
    thread = threading.Thread(target=publish_one_more, daemon=True)
    thread.start()
    eventually(lambda: describe(leader, queue)["message_stats"]["publish"], kept + 2)
    other.queue_purge(queue)
    cluster.network.cut(leader, node, kinds=["data"])
    cluster.network.heal()
    thread.join(PATIENCE)
    assert (outcome, count(other, queue)) == (["nacked"], 0)


@pytest.mark.parametrize("is_global", [False, True])
def test_consumers_keep_their_deliveries_and_their_prefetch_across_a_failover(cluster, is_global):
    # A quorum queue has no global prefetch.
    queue = unique("resuming")
    with mirroring(cluster["a"], queue):
        cluster["a"].channel().queue_declare(queue, durable=True)
        leader = wait_for_members(cluster["a"], queue)
        channels = [node.channel() for node in cluster.without(leader)]
        publish(channels[0], queue, range(40))
        fetched = channels[0].basic_get(queue)[0]
        lists = []
        for channel in channels:
            channel.basic_qos(prefetch_count=5, global_qos=is_global)
            lists.append(got := consume_numbers(channel, queue))
            wait_until(channel, lambda got=got: len(got) == 5)

        leader.kill()
        channels[0].basic_ack(fetched.delivery_tag)
        for channel, got in zip(channels, lists, strict=True):
            for method, _ in got[:3]:
                channel.basic_ack(method.delivery_tag)
            wait_until(channel, lambda got=got: len(got) >= 8)
        assert count(channels[0], queue) == 40 - 1 - 16
        assert sorted(number for got in lists for _, number in got) == list(range(1, 17))
        for channel in channels:
            channel.close()
        assert count(cluster.without(leader)[0].channel(), queue) == 40 - 1 - 6


def test_requests_and_a_transaction_that_meet_a_failover_complete(cluster):
    queue, leader, node, _ = declare_replicated(cluster, QUORUM)
    channel, transaction = node.channel(), node.connect().channel()
    publish(channel, queue, range(3))
    transaction.tx_select()
    transaction.basic_ack(transaction.basic_get(queue)[0].delivery_tag)
    publish(transaction, queue, [3])
    channel.basic_qos(prefetch_count=1)
    got = consume_numbers(channel, queue, consumer_tag="tag")
    wait_until(channel, lambda: got)
    getter = node.channel()

    leader.pause()
    actions = [transaction.tx_commit, lambda: channel.basic_cancel("tag"), lambda: getter.basic_get(queue)[2]]
    results = {}
    threads = [threading.Thread(target=lambda it=it: results.update({it: it()}), daemon=True) for it in actions]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(PATIENCE)
    assert len(results) == 3 and results[actions[2]] == b"2"
    channel.basic_ack(got[0][0].delivery_tag)
    for it in (channel, transaction):
        it.close()
    assert [getter.basic_get(queue)[2] for _ in range(2)] == [b"3", None]


def test_the_leaders_own_clients_go_on_after_it_was_cut_off(cluster):
    queue, leader, *_ = declare_replicated(cluster, QUORUM)
    consumer = leader.channel()
    consumer.basic_qos(prefetch_count=3)
    got = consume_numbers(consumer, queue)
    with publishing(queue, leader) as publishers:
        wait_until(consumer, lambda: len(got) == 3)
        cluster.network.isolate(leader)
        other = cluster.without(leader)[0]
        eventually(lambda: describe(other, queue).get("leader") not in (None, f"leveret@{leader}"))
        cluster.network.heal()
    consumer.basic_ack(got[-1][0].delivery_tag, multiple=True)
    consumer.basic_qos(prefetch_count=0)
    seen = {number for _, number in got}

    def has_all():
        for method, number in got[3:]:
            seen.add(number)
            consumer.basic_ack(method.delivery_tag)
        del got[3:]
        return seen >= publishers[0].acked

    wait_until(consumer, has_all)


def test_the_single_active_consumer_keeps_its_place_across_a_failover(cluster):
    queue, leader, *others = declare_replicated(cluster, QUORUM | {"x-single-active-consumer": True})
    active, waiting = (node.channel() for node in others)
    got, later = consume_numbers(active, queue, auto_ack=True), consume_numbers(waiting, queue, auto_ack=True)
    publish(waiting, queue, [0])
    wait_until(active, lambda: got)
    leader.kill()
    publish(waiting, queue, [1])
    wait_until(active, lambda: len(got) == 2)
    active.close()
    publish(waiting, queue, [2])
    wait_until(waiting, lambda: later)
    assert [[number for _, number in it] for it in (got, later)] == [[0, 1], [2]]


def test_a_consumer_goes_on_after_its_node_was_given_up_and_its_old_ack_settles_nothing(cluster):
    queue, leader, node, _ = declare_replicated(cluster, QUORUM)
    channel, other = node.channel(), leader.channel()
    publish(channel, queue, [0])
    got = consume_numbers(channel, queue)
    wait_until(channel, lambda: got)
    node.pause()
    eventually(lambda: count(other, queue), 1)
    node.resume()
    wait_until(channel, lambda: len(got) == 2)
    assert (got[1][0].redelivered, got[1][1]) == (True, 0)
    channel.basic_ack(got[0][0].delivery_tag)
    channel.close()
    assert count(other, queue) == 1


@contextmanager
def mirroring(node, queue):
    node.api("PUT", f"policies/%2F/{queue}", {"pattern": f"^{queue}$", "definition": {"ha-mode": "all"}})
    yield
    next(it for it in node.cluster if it.running).api("DELETE", f"policies/%2F/{queue}")


def test_a_busy_queue_gets_its_group_without_a_nack_a_loss_or_a_cancel(cluster):
    queue, channels = unique("resuming"), [node.channel() for node in cluster]
    channels[0].queue_declare(queue, durable=True)
    publish(channels[0], queue, range(-9, 0))
    fetched, lists = [channel.basic_get(queue)[0] for channel in channels], []
    for channel in channels:
        channel.basic_qos(prefetch_count=2)
        lists.append(got := consume_numbers(channel, queue, consumer_tag="tag"))
        wait_until(channel, lambda got=got: len(got) == 2)

    with publishing(queue, *cluster) as publishers, mirroring(cluster["b"], queue):
        wait_for_members(cluster["a"], queue)
        advance(publishers)
        for channel, got, method in zip(channels, lists, fetched, strict=True):
            channel.basic_ack(method.delivery_tag)
            channel.basic_ack(got[0][0].delivery_tag)
            wait_until(channel, lambda got=got: len(got) == 3)
            channel.basic_cancel("tag")
            channel.basic_ack(got[1][0].delivery_tag)
    for channel in channels:
        channel.close()
    check_contents(cluster["c"], queue, publishers)


def test_a_queue_that_cannot_commit_holds_up_no_other_queue_of_its_node(cluster):
    stuck, leader, node, third = declare_replicated(cluster, QUORUM)
    fill(leader, bystander := f"{stuck}-bystander", [])
    channel, sent = node.channel(), []
    publish(channel, stuck, [0])

    def flood():
        with node.connect_py_amqp() as connection:
            flooder = connection.channel()
            for _ in range(80):
                flooder.basic_publish(amqp.Message(bytes(64 << 10)), routing_key=stuck)
                sent.append(1)
            flooder.close()

    def has_stopped():
        before = len(sent)
        time.sleep(0.3)
        return 0 < before == len(sent)

    for pair in [(leader, node), (leader, third), (node, third)]:
        cluster.network.stall(*pair, ["replication"])
    thread = threading.Thread(target=flood, daemon=True)
    thread.start()
    eventually(has_stopped)
    # Together with what is stuck, this is more than a link's window.
    channel.basic_publish("", bystander, bytes(5 << 20))
    publish(channel, bystander, range(10))
    assert thread.is_alive()
    cluster.network.heal()
    thread.join(PATIENCE)
    assert count(channel, stuck) == 81
    for queue in (stuck, bystander):
        channel.queue_delete(queue)


def test_an_alarm_blocks_a_queues_publishers_only_until_its_node_has_handed_over(make_cluster):
    cluster = make_cluster()
    a, b, _ = cluster
    cluster.start()
    queue, policy = "alarmed", {"pattern": "", "definition": {"ha-mode": "nodes", "ha-params": ["leveret@a"]}}
    b.api("PUT", "policies/%2F/mirrors", policy)
    channel = a.channel()
    channel.queue_declare(queue, durable=True)
    publish(channel, queue, [0])
    a.config = 'disk_free_limit = "1000000 GB"'
    a.restart()

    connection, events = b.connect(), []
    connection.add_on_connection_blocked_callback(lambda _, frame: events.append(frame.method.reason))
    connection.add_on_connection_unblocked_callback(lambda *_: events.append("unblocked"))
    channel, sent = connection.channel(), 1
    while not events:
        publish(channel, queue, [sent])
        connection.process_data_events(0.1)
        sent += 1
        assert sent < 10 * PATIENCE
    assert events == ["low on disk on node leveret@a"]

    b.api("PUT", "policies/%2F/mirrors", policy | {"definition": {"ha-mode": "all"}})
    wait_until(channel, lambda: events[-1] == "unblocked")
    publish(b.channel(), queue, [sent])
    assert count(channel, queue) == sent + 1
