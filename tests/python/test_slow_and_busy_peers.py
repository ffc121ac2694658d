"""One client's slowness, speed or sudden end is nobody else's problem."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from codec import method_frame
from harness import channel_error, dead_letter_to
from shortcuts import fill, numbered, pipeline, receive, reset
from wire import ChannelClosed, eventually

MANY = 20_000  # several turns' worth of work


@pytest.mark.parametrize("no_ack", [True, False], ids=["no-ack", "unlimited prefetch"])
def test_consumer_that_stops_reading_leaves_the_backlog_to_others(broker, ch, no_ack):
    queue, stalled, reader = ch.queue(), broker.channel(), broker.channel()
    stalled.consume(queue, no_ack=no_ack)
    bodies = numbered(1000, size=64_000)
    fill(ch, queue, bodies)
    # Socket buffers and the broker's own hold a few megabytes of these 64.
    assert ch.depth(queue) > 500

    reader.consume(queue, no_ack=True)
    taken = set()
    while len(bodies) - 1 not in taken:
        taken.add(int(reader.delivery().text.lstrip("0")))
    left = [body for n, body in enumerate(bodies) if n not in taken]
    is_the_rest_in_order = receive(stalled, len(left)) == left
    assert is_the_rest_in_order


def test_consumer_that_reads_again_gets_the_rest(broker, ch):
    queue, stalled, bodies = ch.queue(), broker.channel(), numbered(400, size=64_000)
    stalled.consume(queue, no_ack=True)
    fill(ch, queue, bodies)
    is_all_in_order = receive(stalled, len(bodies)) == bodies
    assert is_all_in_order


def test_trickled_body_holds_up_nobody(broker, ch):
    queue, slow = ch.queue(), broker.channel()
    data = b"".join(slow.frames("", queue, "slow" * 1000))
    for start in range(0, 3000, 500):
        slow.connection.write(data[start : start + 500])
        ch.put(queue, "fast")
        assert ch.drain(queue) == ["fast"]
    slow.connection.write(data[3000:])
    assert ch.take(queue).text == "slow" * 1000


def test_others_are_served_during_a_flood(broker, ch):
    flooder, queue, done = broker.channel(), ch.queue(), Event()
    burst = b"".join(flooder.frames("", flooder.queue({"x-max-length": 10}), "flood")) * 2000

    def flood():
        while not done.is_set():
            flooder.connection.write(burst)

    with ThreadPoolExecutor() as pool:
        flooding = pool.submit(flood)
        try:
            for body in numbered(30):
                ch.put(queue, body)
                assert ch.get(queue, no_ack=True).text == body
        finally:
            done.set()
        flooding.result()


def test_mass_requeue_is_finished_before_anything_is_delivered_past_it(broker, ch):
    queue, hoarder, bodies = ch.queue(), broker.channel(), numbered(MANY + 1)
    fill(ch, queue, bodies)
    hoarder.qos(MANY)
    hoarder.consume(queue)
    receive(hoarder, MANY)
    hoarder.close()
    successor = hoarder.connection.channel()
    successor.consume(queue, no_ack=True)
    assert receive(successor, MANY + 1) == bodies


def test_mass_expiry_dead_letters_everything_in_order(ch, dead):
    bodies = numbered(MANY)
    fill(ch, ch.queue({"x-message-ttl": 500, **dead_letter_to(dead)}), bodies)
    ch.consume(dead, no_ack=True)
    assert receive(ch, MANY) == bodies


def test_mass_purge_spares_the_message_right_behind_it(ch):
    queue = ch.queue()
    fill(ch, queue, numbered(MANY))
    ch.send("queue.purge", queue=queue)
    ch.put(queue, "after")
    assert ch.expect("queue.purge-ok").message_count == MANY
    assert ch.drain(queue) == ["after"]


def test_one_large_message_can_push_out_a_mass_of_small_ones(ch, dead):
    queue, bodies = ch.queue({"x-max-length-bytes": MANY * 5, **dead_letter_to(dead)}), numbered(MANY, size=5)
    fill(ch, queue, [*bodies, "L" * MANY * 5])
    assert len(ch.get(queue).body) == MANY * 5
    ch.consume(dead, no_ack=True)
    assert receive(ch, MANY) == bodies


def test_reset_in_mid_delivery_requeues_each_message_once_in_place(broker, ch):
    queue, victim, bodies = ch.queue(), broker.channel(), numbered(200, size=64_000)
    fill(ch, queue, bodies)
    victim.get(queue)
    victim.consume(queue)
    victim.delivery()
    reset(victim.connection)
    eventually(lambda: (ch.consumers(queue), ch.depth(queue)), (0, len(bodies)))
    is_all_in_order = ch.drain(queue) == bodies
    assert is_all_in_order


@pytest.mark.parametrize("durable", [False, True], ids=["transient", "durable"])
def test_publishes_racing_a_delete_are_each_confirmed_once(broker, ch, durable):
    deleter = broker.channel()
    for _ in range(20):
        queue = deleter.queue(durable=durable)
        for n in range(50):
            ch.publish("", queue, "m", wait=False, delivery_mode=2)
            if n == 25:
                deleter.send("queue.delete", queue=queue)
        deleter.expect("queue.delete-ok")
    assert len(ch.all_confirms()) == 1000


def test_gets_and_acks_racing_a_delete_are_answered(broker, ch):
    connection = broker.connect()
    for _ in range(30):
        queue, getter = ch.queue(), connection.channel()
        ch.put(queue, "held", "wanted")
        held = getter.get(queue)
        ch.send("queue.delete", queue=queue)
        getter.ack(held)
        try:
            message = getter.get(queue)
            assert message is None or message.text == "wanted"
        except ChannelClosed as error:
            assert error.code == 404
        ch.expect("queue.delete-ok")


def test_confirms_that_finish_out_of_order_keep_their_verdicts(broker, ch):
    full = broker.channel().queue({"x-max-length": 0, "x-overflow": "reject-publish"})
    queues = [ch.queue(durable=True), full, broker.channel().queue()]
    for n in range(900):
        ch.publish("", queues[n % 3], "m", wait=False, delivery_mode=2)
    assert ch.all_confirms() == [True, False, True] * 300


def test_client_that_never_answers_the_close_does_not_hold_up_a_stop(start_broker):
    broker = start_broker()
    broker.channel().queue()
    broker.process.terminate()
    assert broker.process.wait(30) == 0


def test_gets_whose_answers_are_never_read_leave_the_rest_in_the_queue(broker, ch):
    queue, getter = ch.queue(), broker.channel()
    fill(ch, queue, numbered(60, size=1_000_000))
    getter.connection.write(method_frame(getter.number, "basic.get", queue=queue, no_ack=True) * 60)
    eventually(lambda: ch.depth(queue) < 50)
    assert ch.depth(queue) > 20
    assert [int(getter.expect("basic.get-ok").text[-2:]) for _ in range(60)] == list(range(60))


def test_no_wait_definitions_take_effect_in_order_and_a_refusal_closes_the_channel(ch, names):
    exchange, queues = names.exchange(), [names.queue() for _ in range(300)]
    methods = [("exchange.declare", {"exchange": exchange, "type": "fanout", "durable": True, "no_wait": True})]
    for queue in queues:
        methods.append(("queue.declare", {"queue": queue, "durable": True, "no_wait": True}))
        methods.append(("queue.bind", {"queue": queue, "exchange": exchange, "no_wait": True}))
    ch.connection.write(b"".join(method_frame(ch.number, name, **fields) for name, fields in methods))
    assert ch.publish(exchange, "", "to all")
    assert [ch.depth(queue) for queue in queues] == [1] * 300
    with channel_error(404, "queue.bind"):
        pipeline(ch, [("queue.bind", {"queue": queues[0], "exchange": names.exchange(), "no_wait": True})])
