"""What a release stored opens, whole. The directories in tests/data are never made anew."""

import json
import shutil
from pathlib import Path

import pytest
import requests

from shortcuts import deaths, numbered

DATA = Path(__file__).parents[1] / "data"


@pytest.fixture
def broker(start_broker, tmp_path):
    """Its directory has had two runs on two reactors. The first stopped cleanly, and the second was killed."""
    return start_broker(data_dir=shutil.copytree(DATA / "broker-format-1", tmp_path / "data"))


def test_definitions_of_format_1_are_all_there(broker):
    exported = broker.get("/api/definitions")
    for kind, entries in json.loads((DATA / "broker-format-1.json").read_text("utf-8")).items():
        for entry in entries:
            assert any(entry.items() <= found.items() for found in exported[kind]), entry
    for user in ("clerk", "robot"):
        assert requests.get(f"{broker.http_url}/api/whoami", auth=(user, "sesame"), timeout=60).ok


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
