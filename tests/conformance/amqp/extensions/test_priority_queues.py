import pytest

from wire import texts


@pytest.mark.parametrize(
    "maximum, priorities, order",
    [
        (9, [1, 9, 5, 9, 1], "bdcae"),
        (10, [10, 11, 255, 9, 10], "abced"),
        (5, [None, 0, 1, None], "cabd"),
        (255, [254, 0, 255], "cab"),
        (0, [1, 9, 5], "abc"),
        (None, [1, 9, 5], "abc"),
    ],
    ids=[
        "highest first then oldest",
        "capped at the maximum",
        "absent is zero",
        "widest range",
        "maximum zero",
        "ordinary queue",
    ],
)
def test_order(ch, maximum, priorities, order):
    queue = ch.queue({} if maximum is None else {"x-max-priority": maximum})
    sent = dict(zip("abcde", priorities))
    for body, priority in sent.items():
        ch.put(queue, body, priority=priority)
    ch.consume(queue)
    assert [(m.text, m.properties.get("priority")) for m in ch.deliveries(len(sent))] == [
        (body, sent[body]) for body in order
    ]


def test_priority_matters_only_among_waiting_messages(ch):
    queue = ch.queue({"x-max-priority": 9})
    ch.qos(2)
    ch.consume(queue)
    for priority in (1, 2, 3, 4):
        ch.put(queue, str(priority), priority=priority)
    first = ch.deliveries(2)
    ch.ack(first[1], multiple=True)
    assert texts(first + ch.deliveries(2)) == list("1243")


def test_requeued_message_heads_its_own_priority(ch):
    queue = ch.queue({"x-max-priority": 9})
    ch.put(queue, "requeued", "low", priority=1)
    held = ch.get(queue)
    ch.put(queue, "high", priority=2)
    ch.reject(held, requeue=True)
    assert ch.drain(queue) == ["high", "requeued", "low"]
