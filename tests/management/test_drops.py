"""The list of recent drops."""

import pika
import pytest

from mgmt import eventually, has


def drops(vhost, total):
    """By routing key, once they count this many messages."""
    eventually(lambda: sum(it["count"] for it in vhost.admin.get(vhost.path("drops"))) == total)
    return {row["routing_key"]: row for row in vhost.admin.get(vhost.path("drops"))}


def flood(vhost, exchange, keys):
    channel = vhost.connect().channel()
    for number, key in enumerate(keys):
        channel.basic_publish(exchange, key, "m", pika.BasicProperties(message_id=str(number)))
    channel.confirm_delivery()


def test_drops_are_grouped_and_another_vhosts_flood_pushes_none_out(vhost, make_vhost):
    for number in range(5):
        vhost.send(f"typo{number}", "m", exchange="amq.direct", message_id=f"id{number}")
    other = make_vhost()
    other.queue("q", {"x-max-length": 0})
    flood(other, "", ["q"] * 300)

    [overflows] = drops(other, 300).values()
    has(overflows, {"reason": "maxlen", "message_id": "299", "message_ids": ["299", "298", "297", "296", "295"]})
    assert overflows["first_timestamp"] <= overflows["timestamp"]
    assert {key: it["message_id"] for key, it in drops(vhost, 5).items()} == {f"typo{n}": f"id{n}" for n in range(5)}


def test_a_flood_of_keys_that_never_repeat_pushes_out_only_its_own(admin, vhost):
    channel = vhost.open()
    channel.basic_publish("amq.direct", "typo", "m")
    for number in range(400):
        channel.basic_publish("amq.topic", f"order.{number}", "m")
    keys = [it["routing_key"] for it in admin.get(vhost.path("drops"))]
    assert (keys[0], keys[-1]) == ("order.399", "typo")
    assert len(keys) < 400


def test_the_drops_of_many_connections_are_one_group(vhost):
    for number in range(4):
        vhost.open().basic_publish("", "typo", "m", pika.BasicProperties(message_id=str(number)))
    has(drops(vhost, 4)["typo"], {"count": 4, "message_id": "3"})


def test_returned_refused_and_http_publishes_are_listed(admin, vhost):
    vhost.queue("full", {"x-max-length": 0, "x-overflow": "reject-publish"})
    with pytest.raises(pika.exceptions.UnroutableError):
        vhost.channel.basic_publish("", "mandatory", "m", pika.BasicProperties(message_id="1"), mandatory=True)
    body = {"routing_key": "http", "payload": "m", "properties": {"message_id": "2"}}
    admin.post(vhost.path("exchanges", "amq.direct", "publish"), body)
    flood(vhost, "", ["full"])
    rows = drops(vhost, 3)
    has(rows["mandatory"], {"reason": "unroutable", "returned": True, "message_id": "1"})
    has(rows["http"], {"reason": "unroutable", "returned": True, "message_id": "2"})
    assert rows["http"]["sender"].endswith(" over HTTP")
    has(rows["full"], {"reason": "refused", "returned": False, "queue": "full", "headers": None})


def test_a_refused_http_publish_is_listed(admin, vhost):
    vhost.queue("full", {"x-max-length": 0, "x-overflow": "reject-publish"})
    body = {"routing_key": "full", "payload": "m", "properties": {"message_id": "1"}}
    assert admin.status("POST", vhost.path("exchanges", "amq.default", "publish"), body) == 400
    has(drops(vhost, 1)["full"], {"reason": "refused", "queue": "full", "message_id": "1"})


def test_small_headers_are_kept_for_those_who_may_read(vhost, make_user):
    vhost.send("small", "m", exchange="amq.headers", headers={"kind": "report", "size": 3})
    vhost.send("large", "m", exchange="amq.headers", headers={"kind": "x" * 5000})
    vhost.send("none", "m", exchange="amq.headers")
    headers = {key: row["headers"] for key, row in drops(vhost, 3).items()}
    assert headers == {"small": {"kind": "report", "size": 3}, "large": None, "none": {}}
    assert [row["headers"] for row in make_user("monitoring").api.get(vhost.path("drops"))] == [None] * 3


def test_a_new_vhost_has_none_of_the_drops_of_a_deleted_one(admin, vhost):
    vhost.send("typo", "m")
    drops(vhost, 1)
    vhost.disconnect()
    admin.delete(vhost.path("vhosts"))
    admin.put(vhost.path("vhosts"))
    assert admin.get(vhost.path("drops")) == []
