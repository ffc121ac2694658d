"""Streams in the HTTP API and the metrics."""

import pytest
from scraping import scrape

from mgmt import ADMIN, eventually, exactly, has, numbered

STREAM = {"x-queue-type": "stream"}


@pytest.fixture
def route(admin, vhost):
    """A stream that was sent the numbers up to 29, and has room for the last 20."""
    vhost.queue("s", {**STREAM, "x-max-length-bytes": 40})
    vhost.send("s", *numbered(30))
    admin.shows(vhost.path("queues", "s"), {"first_offset": 10})
    return vhost.path("queues", "s")


def read_as(vhost, name, count):
    """Acknowledges some messages under a name. Returns the channel, whose consumer goes on."""
    channel = vhost.open()
    channel.basic_qos(prefetch_count=1)
    messages = channel.consume("s", arguments={"x-stream-offset": "first", "x-stream-consumer-name": name})
    for _ in range(count):
        channel.basic_ack(next(messages)[0].delivery_tag)
    return channel


def test_figures(admin, route):
    figures = {"messages": 20, "message_bytes": 40, "first_offset": 10, "next_offset": 30, "max_lag": None}
    admin.shows(route, {**figures, "members": list, "settings": exactly({"max-length-bytes": 40})})


def test_a_peek_starts_at_any_offset(admin, vhost, route):
    def peek(**query):
        page = admin.get(f"{route}/peek", count=3, **query)
        has(page, {"total": 20, "first_offset": 10, "next_offset": 30})
        assert [item["payload"] for item in page["items"]] == [str(item["offset"]) for item in page["items"]]
        return [item["offset"] for item in page["items"]]

    assert [peek(), peek(offset=3), peek(offset=17)] == [[10, 11, 12], [10, 11, 12], [17, 18, 19]]
    assert [peek(offset=29), peek(offset=30), peek(offset=2**62)] == [[29], [], []]
    assert admin.get(f"{route}/peek", count=0)["items"] == []
    assert admin.status("GET", f"{route}/peek?state=unacked") == 400


def test_each_name_has_its_offset_and_lag_until_it_is_deleted(admin, vhost, route):
    name = 'a/"b"\n'
    busy = read_as(vhost, name, 5)
    read_as(vhost, "done", 20).close()
    rows = [
        {"name": name, "next_offset": 15, "lag": 15, "consumers": 1},
        {"name": "done", "next_offset": 30, "lag": 0, "consumers": 0},
    ]
    eventually(lambda: admin.get(f"{route}/offsets") == rows)
    assert admin.get(f"{route}/offsets", sort="lag", page=1, page_size=1)["items"] == rows[1:]
    has(admin.get(route), {"stored_offsets": 2, "max_lag": 15, "messages": 20})
    samples, labels = scrape("metrics/per-object", ADMIN), f'vhost="{vhost.name}",queue="s"'
    assert samples[f"leveret_stream_next_offset{{{labels}}}"] == 30
    assert samples[f'leveret_stream_consumer_lag{{{labels},name="a/\\"b\\"\\n"}}'] == 15

    stored = vhost.path("queues", "s", "offsets", name)
    assert admin.status("DELETE", stored) == 409
    busy.close()
    assert [admin.status("DELETE", stored) for _ in range(2)] == [204, 404]
    read_as(vhost, name, 1).close()
    assert admin.get(f"{route}/offsets")[0]["next_offset"] == 11


def test_deleting_a_name_needs_the_read_permission(vhost, route, make_user):
    read_as(vhost, "kept", 1).close()
    user = vhost.grant(make_user("management"), read="")
    assert [row["name"] for row in user.api.get(f"{route}/offsets")] == ["kept"]
    assert user.api.status("DELETE", f"{route}/offsets/kept") == 401
    assert user.api.status("GET", f"{route}/peek") == 401


def test_a_queue_has_no_offsets(admin, vhost):
    vhost.queue("q")
    assert admin.status("GET", vhost.path("queues", "q", "offsets")) == 400


def test_a_policy_overrules_an_argument_and_an_operator_policy_only_lowers(admin, vhost):
    vhost.queue("s", {**STREAM, "x-max-age": "1h", "x-max-length-bytes": 100})
    vhost.policy("longer", "s", {"max-age": "1D", "max-length-bytes": 900}, apply_to="streams")
    vhost.operator_policy("cap", "s", {"max-age": "7D", "max-length-bytes": 500})
    assert admin.get(vhost.path("queues", "s"))["settings"] == {"max-age": "86400s", "max-length-bytes": 500}
