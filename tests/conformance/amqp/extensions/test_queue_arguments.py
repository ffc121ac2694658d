import pytest

from codec import Field
from harness import channel_error

INVALID = {
    "x-message-ttl": [-1, "100", 1.5],
    "x-expires": [0, -1, "100"],
    "x-max-length": [-1, "1"],
    "x-max-length-bytes": [-1, "1"],
    "x-overflow": ["drop-tail", 1],
    "x-max-priority": [-1, 256, "1"],
    "x-dead-letter-exchange": [1],
    "x-dead-letter-routing-key": ["a key without an exchange"],
    "x-single-active-consumer": ["true"],
    "x-queue-type": ["no-such-type"],
    "x-queue-leader-locator": ["nearest"],
}
TWO_VALUES = {
    "x-message-ttl": (60000, 60001),
    "x-expires": (60000, 60001),
    "x-max-length": (1, 2),
    "x-max-length-bytes": (1, 2),
    "x-max-priority": (1, 2),
    "x-dead-letter-exchange": ("a", "b"),
    "x-overflow": ("reject-publish", "reject-publish-dlx"),
}
HINTS = {
    "x-queue-mode": ["default", "lazy"],
    "x-queue-master-locator": ["min-masters", "client-local", "random"],
    "x-queue-leader-locator": ["client-local", "balanced"],
    "x-queue-type": ["classic"],
    "x-not-known-to-the-broker": [{"any": ["value"]}],
}


@pytest.mark.parametrize("key", INVALID)
def test_invalid_value_is_refused(broker, names, key):
    queue = names.queue()
    for value in INVALID[key]:
        with channel_error(406, "queue.declare"):
            broker.channel().queue({key: value}, name=queue, durable=True)
    assert not broker.has_queue(queue)


@pytest.mark.parametrize("key", TWO_VALUES)
def test_argument_cannot_be_changed_removed_or_added(broker, ch, key):
    one, other = TWO_VALUES[key]
    having, lacking = ch.queue({key: one}), ch.queue()
    assert ch.queue({key: one}, name=having) == having
    for queue, arguments in [(having, {key: other}), (having, {}), (lacking, {key: one})]:
        with channel_error(406, "queue.declare"):
            broker.channel().queue(arguments, name=queue)


@pytest.mark.parametrize("key", HINTS)
def test_hint_is_accepted_and_changes_nothing_visible(ch, key):
    for value in HINTS[key]:
        queue = ch.queue({key: value}, durable=True)
        ch.put(queue, "a", "b", delivery_mode=2)
        ch.queue({key: value}, name=queue, durable=True)
        assert ch.drain(queue) == ["a", "b"]


def test_integer_width_does_not_matter(ch):
    queue = ch.queue({"x-max-length": Field("b", 1)})
    for kind in "BsuIil":
        ch.queue({"x-max-length": Field(kind, 1)}, name=queue)
    ch.put(queue, "a", "b")
    assert ch.drain(queue) == ["b"]


def test_classic_type_and_unknown_arguments_do_not_break_equivalence(ch):
    implicit, explicit = ch.queue({"mine": 1}), ch.queue({"x-queue-type": "classic"})
    assert ch.queue({"x-queue-type": "classic", "mine": 2}, name=implicit) == implicit
    assert ch.queue(name=explicit) == explicit
