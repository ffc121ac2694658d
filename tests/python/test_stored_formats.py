"""What a release stored opens, whole. The directories in tests/data are never made anew."""

import json
import shutil
from pathlib import Path

import pytest
import requests

from shortcuts import deaths, numbered
from streams import numbers, offsets, read_to, reader

DATA = Path(__file__).parents[1] / "data"


@pytest.fixture
def broker(start_broker, tmp_path):
    """Its directory has had two runs on two reactors. The first stopped cleanly, and the second was killed."""
    return start_broker(data_dir=shutil.copytree(DATA / "broker-format-1", tmp_path / "data"))


def check_definitions(broker, export, users):
    exported = broker.get("/api/definitions")
    for kind, entries in json.loads((DATA / export).read_text("utf-8")).items():
        for entry in entries:
            assert any(entry.items() <= found.items() for found in exported[kind]), entry
    for user in users:
        assert requests.get(f"{broker.http_url}/api/whoami", auth=(user, "sesame"), timeout=60).ok


def test_definitions_of_format_1_are_all_there(broker):
    check_definitions(broker, "broker-format-1.json", ["clerk", "robot"])


def test_messages_of_format_1_are_all_there(broker, ch):
    urgent = ch.take("ranked")
    assert (urgent.text, urgent.properties["message_id"], urgent.redelivered) == ("high", "id", True)
    assert urgent.headers == {"list": [1, "a"], "table": {"k": True}}
    assert ch.drain("ranked") == ["low"]
    assert ch.drain("deep") == numbered(400, size=1000)[1:]
    assert ch.take("counted").headers == {"x-delivery-count": 1}
    assert ch.take("late").text == "delayed"
    assert deaths(ch.take("dead")) == [("brief", "expired", 1)]
    assert not (broker.data_dir / "damaged").exists()


def test_all_that_0_2_0_stores_in_format_2_is_there(start_broker, tmp_path):
    """Its first run stopped cleanly, and its second was killed. Its clock was 70 years ahead, so no deadline passes."""
    broker = start_broker(data_dir=shutil.copytree(DATA / "broker-format-2", tmp_path / "data"))
    check_definitions(broker, "broker-format-2.json", ["clerk", "robot", "veteran"])
    assert broker.get("/api/vhosts/traced")["tracing"] is True
    ch = broker.channel(confirm=True)
    urgent = ch.take("ranked")
    assert (urgent.text, urgent.headers) == ("high", {"list": [1, "a"], "table": {"k": True}})
    assert ch.drain("ranked") == ["low"]
    assert ch.drain("deep") == numbered(300, size=1000)[1:]
    assert ch.take("counted").headers == {"x-delivery-count": 1}
    assert deaths(ch.take("dead")) == [("brief", "expired", 1)]
    for route, body in ("exchanges/%2F/x.delayed", "delayed"), ("queues/%2F/retried", "retried"):
        assert [item["payload"] for item in broker.get(f"/api/{route}/peek?state=delayed")["items"]] == [body]
    for message_id in "first run", "second run", "new":
        ch.put("once", f"{message_id} again", message_id=message_id)
    assert ch.drain("once") == ["second run", "new again"]
    ch.put("in", "shovelled")
    assert ch.take("out").text == "shovelled"
    assert not (broker.data_dir / "damaged").exists()


def test_streams_of_format_3_are_all_there(start_broker, tmp_path):
    """Its first run stopped cleanly after 100 messages, and its second was killed after 101 more."""
    broker = start_broker(data_dir=shutil.copytree(DATA / "broker-streams-format-3", tmp_path / "data"))
    ch = broker.channel(confirm=True)
    assert [ch.depth(name) for name in ("events", "empty", "late")] == [150, 0, 1]
    stored = broker.get("/api/queues/%2F/events/offsets")
    assert {row["name"]: row["next_offset"] for row in stored} == {"audit": 150, "billing": 70}
    messages = read_to(reader(ch, "events", "first"), "200")
    assert offsets(messages) == numbers(messages) == list(range(51, 201))
    assert messages[0].properties["message_id"] == "51"
    assert numbers(reader(ch, "events", 196, {"x-stream-filter": "odd"}).deliveries(2)) == [197, 199]
    ch.put("late", "new")
    assert offsets(read_to(reader(ch, "late", "first"), "new")) == [0, 1]
    assert not (broker.data_dir / "damaged").exists()
