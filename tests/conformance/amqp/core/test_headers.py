import pytest

from codec import Field
from harness import channel_error

BOTH = {"format": "pdf", "type": "report"}
RULES = {
    # binding arguments, headers that match, headers that do not
    "all": (
        {"x-match": "all", **BOTH},
        [BOTH, {**BOTH, "extra": 1}],
        [{"format": "pdf"}, {"format": "zip", "type": "report"}, {}, None],
    ),
    "all is the default": (BOTH, [BOTH], [{"format": "pdf"}]),
    "any": (
        {"x-match": "any", **BOTH},
        [BOTH, {"format": "pdf"}, {"format": "zip", "type": "report"}],
        [{"format": "zip"}, {"other": "pdf"}, {}, None],
    ),
    "all of nothing": ({}, [BOTH, {}, None], []),
    "any of nothing": ({"x-match": "any"}, [], [BOTH, {"x-match": "any"}, None]),
    "all skips x-": ({"x-match": "all", "x-k": 1, "a": 1}, [{"a": 1}, {"a": 1, "x-k": 2}], [{"x-k": 1}]),
    "any skips x-": ({"x-match": "any", "x-k": 1, "a": 1}, [{"a": 1}], [{"x-k": 1}]),
    "all-with-x": ({"x-match": "all-with-x", "x-k": 1, "a": 1}, [{"a": 1, "x-k": 1}], [{"a": 1}, {"a": 1, "x-k": 2}]),
    "any-with-x": (
        {"x-match": "any-with-x", "x-k": 1, "a": 1},
        [{"x-k": 1}, {"a": 1}],
        [{"x-k": 2}, {"x-match": "any-with-x"}],
    ),
    "void asks for presence": ({"a": None}, [{"a": "anything"}, {"a": 0}, {"a": None}], [{"b": 1}, None]),
    "integers of any width": (
        {"n": Field("s", 7)},
        [{"n": Field(kind, 7)} for kind in "bBsuIil"],
        [{"n": 8}, {"n": "7"}, {"n": 7.0}],
    ),
    "floats of either width": ({"n": Field("f", 1.5)}, [{"n": Field("f", 1.5)}, {"n": 1.5}], [{"n": 2.5}]),
    "booleans": ({"a": True}, [{"a": True}], [{"a": False}, {"a": 1}, {"a": "true"}]),
}


@pytest.mark.parametrize("rule", RULES)
def test_matching(ch, rule):
    arguments, hits, misses = RULES[rule]
    exchange = ch.exchange("headers")
    queue = ch.bind(ch.queue(), exchange, "binding key is ignored", arguments)
    for headers in misses + hits:
        ch.publish(exchange, "so is the routing key", repr(headers), headers=headers)
    assert ch.drain(queue) == [repr(headers) for headers in hits]


@pytest.mark.parametrize("value", ["some", 1])
def test_unknown_x_match_is_refused(ch, value):
    exchange, queue = ch.exchange("headers"), ch.queue()
    with channel_error(406, "queue.bind"):
        ch.bind(queue, exchange, "", {"x-match": value})


def test_x_match_belongs_to_the_binding_not_the_queue(app):
    exchange = app.exchange("headers")
    queue = app.bind(app.queue({"x-match": "any"}), exchange, "", {"hoge": "test1", "foo": "test2"})
    app.publish(exchange, "", "one", headers={"hoge": "test1"})
    app.publish(exchange, "", "both", headers={"hoge": "test1", "foo": "test2"})
    assert app.drain(queue) == ["both"]


def test_bindings_differ_by_arguments_whatever_their_order(ch):
    exchange, queue = ch.exchange("headers"), ch.queue()
    ch.bind(queue, exchange, "", {"a": 1, "b": 2})
    ch.bind(queue, exchange, "", {"c": 3})
    ch.publish(exchange, "", "once", headers={"a": 1, "b": 2, "c": 3})
    ch.unbind(queue, exchange, "", {"b": 2, "a": 1})
    ch.publish(exchange, "", "unbound", headers={"a": 1, "b": 2})
    ch.publish(exchange, "", "still bound", headers={"c": 3})
    assert ch.drain(queue) == ["once", "still bound"]
