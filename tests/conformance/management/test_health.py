"""Health checks: 200 with status "ok", or 503 with status "failed"."""

from mgmt import has, path, unique


def failed(admin, route):
    response = admin.call("GET", route)
    assert response.status_code == 503
    return has(response.json(), {"status": "failed", "reason": str})


def test_healthy_broker_passes(admin):
    for check in (
        "alarms",
        "local-alarms",
        "virtual-hosts",
        "node-is-quorum-critical",
        "is-in-service",
        "ready-to-serve-clients",
        "below-node-connection-limit",
        "certificate-expiration/1/days",
    ):
        assert admin.get(f"health/checks/{check}")["status"] == "ok", check


def test_port_listener(admin):
    port = next(l["port"] for l in admin.get("overview")["listeners"] if l["protocol"] == "amqp")
    has(admin.get(f"health/checks/port-listener/{port}"), {"status": "ok", "port": port})
    has(failed(admin, "health/checks/port-listener/1"), {"missing": 1})


def test_protocol_listener(admin):
    assert admin.get("health/checks/protocol-listener/amqp")["status"] == "ok"
    body = has(failed(admin, "health/checks/protocol-listener/stomp"), {"missing": ["stomp"]})
    assert "amqp" in body["protocols"]


def test_older_checks(admin, vhost):
    assert admin.get(vhost.path("aliveness-test"))["status"] == "ok"
    assert admin.get("healthchecks/node")["status"] == "ok"
    assert admin.status("GET", path("aliveness-test", unique("nowhere"))) == 404
