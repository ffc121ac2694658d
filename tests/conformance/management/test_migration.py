"""Import files from RabbitMQ, then log in and route as the applications would.

Each user's password is its name followed by "-secret". Vhosts and users get a
unique prefix, and "guest" and "/" are left out, so the target keeps its own.
"""

import json
from pathlib import Path

import pytest

from mgmt import channel_error, connection_refused, drain, eventually, has, numbered, path, unique


@pytest.fixture
def migrate(admin, make_vhost, make_user):
    def load(filename, keep=lambda item: True):
        document = json.loads((Path(__file__).parent / "data" / filename).read_text(encoding="utf-8"))
        prefix = unique("import") + "-"
        vhosts = {
            v["name"]: make_vhost(prefix + v["name"], create=False) for v in document["vhosts"] if v["name"] != "/"
        }
        users = {
            u["name"]: make_user(name=prefix + u["name"], password=u["name"] + "-secret", create=False)
            for u in document["users"]
            if u["name"] != "guest"
        }
        for kind, items in document.items():
            if isinstance(items, list):
                keys = ["name"] if kind in ("users", "vhosts") else ["user", "vhost"]
                document[kind] = [
                    {**item, **{key: prefix + item[key] for key in keys if key in item}}
                    for item in items
                    if keep(item) and not any(item.get(key) in ("guest", "/") for key in keys)
                ]
        assert admin.status("POST", "definitions", document) == 204
        for vhost in vhosts.values():
            vhost.admit_suite()
        return vhosts, users

    return load


def test_4_2_users_keep_passwords_tags_and_restrictions(admin, migrate):
    vhosts, users = migrate("definitions-4.2.5.json")
    for name, tags in (
        ("ops", ["administrator"]),
        ("grafana", ["monitoring"]),
        ("warehouse", ["management", "policymaker"]),
    ):
        assert sorted(users[name].api.get("whoami")["tags"]) == tags
    shop, checkout = vhosts["shop"], users["checkout"]
    assert checkout.api.status("GET", "whoami") == 401
    with connection_refused(530):
        vhosts["telemetry"].connect(checkout)
    with channel_error(403):
        shop.open(checkout).basic_get("orders.fulfil")
    with channel_error(403):
        shop.open(checkout).basic_publish("orders", "refund.eu", "outside its topic permission")
    has(admin.get(shop.path("vhosts")), {"description": "Order processing", "tags": ["production", "eu"]})
    assert admin.get(shop.path("vhost-limits"))[0]["value"] == {"max-connections": 500}
    assert admin.get(shop.path("operator-policies", "ceiling"))["definition"] == {"max-length": 100000}
    assert admin.get(path("user-limits", users["sensor"].name))[0]["value"] == {"max-channels": 20}


def test_4_2_topology_routes(admin, migrate):
    vhosts, users = migrate("definitions-4.2.5.json")
    shop, telemetry, staging = vhosts["shop"], vhosts["telemetry"], vhosts["team/staging"]

    checkout, warehouse = shop.open(users["checkout"]), shop.open(users["warehouse"])
    for state in ("placed", "paid", "shipped"):
        checkout.basic_publish("orders", f"order.eu.{state}", state)
    assert drain(warehouse, "orders.email") == ["placed", "paid", "shipped"]
    assert shop.drain("audit.log") == ["paid", "shipped"]  # through an internal exchange, capped by a policy
    assert admin.get(shop.path("queues", "orders.fulfil"))["type"] == "quorum"
    warehouse.basic_reject(warehouse.basic_get("orders.fulfil")[0].delivery_tag, requeue=False)
    assert eventually(lambda: shop.drain("orders.dead")) == ["paid"]

    shop.send("refund", "stray", exchange="orders")
    assert shop.drain("unrouted") == ["stray"]
    for signed in (True, False):
        shop.send("", f"signed={signed}", exchange="documents", headers={"format": "pdf", "signed": signed})
    assert shop.drain("documents.pdf") == ["signed=True"]

    for exchange, channel in (("readings", telemetry.open(users["sensor"])), ("rollups", telemetry.channel)):
        for key in numbered(40):
            channel.basic_publish(exchange, key, key)
        depths = [telemetry.depth(f"{exchange}.{n}") for n in (1, 2)]
        assert all(depths) and sum(depths) == 40
    assert admin.get(telemetry.path("vhosts"))["default_queue_type"] == "quorum"

    staging.open(users["warehouse"]).basic_publish("amq.topic", "cv.new", "hello")
    assert staging.drain("résumés") == ["hello"]


def test_3_8_file_without_its_mirroring_policy(migrate):
    """RabbitMQ 4.2.5 answers 400 to the "ha-mode" policy. A broker may accept it, so that is not tested."""
    vhosts, users = migrate("definitions-3.8.json", keep=lambda item: item.get("name") != "ha-all")
    assert sorted(users["celery"].api.get("whoami")["tags"]) == ["monitoring", "policymaker"]
    worker = vhosts["jobs"].open(users["worker"])
    for queue in ("tasks", "reports"):
        for body in numbered(3):
            worker.basic_publish("work", queue, body)
    assert (drain(worker, "tasks"), drain(worker, "reports")) == (["1", "2"], ["0", "1", "2"])
