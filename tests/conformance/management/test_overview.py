"""What the broker says about itself."""

import re

from mgmt import has, names, path


def test_overview(admin):
    overview = has(
        admin.get("overview"),
        {
            "rabbitmq_version": str,
            "management_version": str,
            "product_name": str,
            "product_version": str,
            "cluster_name": admin.get("cluster-name")["name"],
            "node": str,
            "disable_stats": False,
            "message_stats": dict,
            "queue_totals": dict,
            "churn_rates": dict,
            "object_totals": dict.fromkeys(("connections", "channels", "consumers", "exchanges", "queues"), int),
        },
    )
    version = re.match(r"(\d+)\.(\d+)\.\d+", overview["rabbitmq_version"])
    assert tuple(map(int, version.groups())) >= (3, 10)  # NServiceBus refuses anything older
    assert {"direct", "fanout", "topic", "headers"} <= set(names(overview["exchange_types"]))
    for listener in overview["listeners"]:
        has(listener, {"node": str, "protocol": str, "ip_address": str, "port": int})
    assert "amqp" in names(overview["listeners"], "protocol")


def test_nodes(admin):
    name = admin.get("overview")["node"]
    shape = {
        "name": name,
        "type": str,
        "running": True,
        "being_drained": False,
        "partitions": [],
        "mem_alarm": False,
        "disk_free_alarm": False,
        **dict.fromkeys(
            ("mem_used", "mem_limit", "disk_free", "disk_free_limit", "fd_used", "fd_total", "uptime"), int
        ),
    }
    node = admin.shows(path("nodes", name), shape)
    assert 0 < node["mem_used"] < node["mem_limit"]
    has({n["name"]: n for n in admin.get("nodes")}[name], shape)


def test_node_memory_has_a_total(admin):
    """Telegraf takes a number, or an object of estimates."""
    total = admin.get(path("nodes", admin.get("overview")["node"], "memory"))["memory"]["total"]
    assert (total["rss"] if isinstance(total, dict) else total) > 0


def test_feature_flags(admin):
    flags = admin.get("feature-flags")
    for flag in flags:
        has(flag, dict.fromkeys(("name", "state", "desc", "doc_url", "stability", "provided_by"), str))
    assert {flag["name"]: flag["state"] for flag in flags}["quorum_queue"] == "enabled"
