import pytest

from codec import Field

ALL = {
    "content_type": "application/json",
    "content_encoding": "gzip",
    "headers": {"k": Field("S", "v")},
    "delivery_mode": 2,
    "priority": 9,
    "correlation_id": "correlation",
    "reply_to": "replies",
    "expiration": "600000",
    "message_id": "メッセージ",
    "timestamp": 1_700_000_000,
    "type": "type",
    "user_id": "guest",
    "app_id": "app",
    "cluster_id": "cluster",
}
FIELDS = {
    "boolean and void": [Field("t", True), Field("t", False), Field("V", None)],
    "signed": [Field("b", -128), Field("s", -32768), Field("I", -(2**31)), Field("l", -(2**63)), Field("l", 1)],
    "unsigned": [Field("B", 255), Field("u", 65535), Field("i", 2**32 - 1)],
    "fractions": [Field("f", 1.5), Field("d", -1e300), Field("D", (2, 12345))],
    "timestamp": [Field("T", 1_700_000_000)],
    "strings": [
        Field("S", ""),
        Field("S", "한글\0"),
        Field("S", "\udcff\udcfe"),
        Field("S", "s" * 70_000),
        Field("x", b"\x00\xff"),
    ],
    "nesting": [
        Field("A", []),
        Field("F", {}),
        Field("A", [Field("b", 1), Field("F", {"k": Field("A", [Field("V", None)])})]),
    ],
}


def test_all_fourteen_properties_survive_delivery_and_requeue(ch):
    queue, sent = ch.queue(durable=True), {**ALL, "user_id": ch.connection.user}
    ch.put(queue, "m", **sent)
    first = ch.get(queue)
    ch.reject(first, requeue=True)
    ch.consume(queue)
    assert first.properties == ch.delivery().properties == sent


def test_absent_properties_stay_absent(ch):
    queue, everything = ch.queue(), {**ALL, "user_id": ch.connection.user}
    for sent in [{}, *({key: value} for key, value in everything.items())]:
        ch.put(queue, "m", **sent)
        assert ch.get(queue).properties == sent


def test_zero_and_empty_properties_stay_present(ch):
    queue = ch.queue()
    sent = {"content_type": "", "headers": {}, "priority": 0, "timestamp": 0, "message_id": ""}
    ch.put(queue, "", **sent)
    assert ch.get(queue).properties == sent


@pytest.mark.parametrize("group", FIELDS)
def test_header_values_keep_their_field_types(ch, group):
    queue = ch.queue(durable=True)
    headers = {f"key{i}": field for i, field in enumerate(FIELDS[group])}
    ch.put(queue, "m", headers=headers, delivery_mode=2)
    assert ch.get(queue).typed_headers == headers
