"""Waits and their history across nodes, and the dashboard and the alert rules, which also name a cluster's metrics."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from messages import PERSISTENT, consume, wait_until
from processes import eventually
from queues import QUORUM, declare_on, wait_for_members

MONITORING = Path(__file__).parents[2] / "packaging/monitoring"
DASHBOARD = MONITORING / "grafana-dashboard.json"


def promtool(*arguments, stdin=None):
    result = subprocess.run(["promtool", *arguments], input=stdin, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr


def test_promtool_accepts_the_rules_and_the_dashboards_queries(tmp_path):
    promtool("check", "rules", MONITORING / "alerts.yml")
    promtool("test", "rules", MONITORING / "alerts.test.yml")
    queries = [it["expr"] for panel in json.loads(DASHBOARD.read_text())["panels"] for it in panel.get("targets", [])]
    rules = [{"record": f"query:{n}", "expr": it.replace("$__rate_interval", "1m")} for n, it in enumerate(queries)]
    assert len(rules) > 20
    (tmp_path / "queries.yml").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    promtool("check", "rules", tmp_path / "queries.yml")


def test_every_metric_that_they_name_exists(cluster):
    node = cluster["a"]
    channel = node.channel()
    queue = channel.queue_declare("", exclusive=True).method.queue
    channel.basic_publish("", queue, b"m")
    channel.basic_get(queue, auto_ack=True)

    def names(text):
        return set(re.findall(r"\b(?:rabbitmq|leveret)_\w+", text))

    plain, per_object = (re.sub(r"(?m)^#.*", "", node.scrape(page)) for page in ("metrics", "metrics/per-object"))
    assert names(DASHBOARD.read_text()) - names(per_object) == set()
    for text in (plain, per_object):
        assert names((MONITORING / "alerts.yml").read_text()) - names(text) == set()
    for page in ("metrics", "metrics/per-object", "metrics/detailed?family=leveret_queue_metrics"):
        # This name of RabbitMQ's breaks Prometheus's conventions.
        promtool("check", "metrics", stdin=re.sub(r".*cluster_peers_count.*\n", "", node.scrape(page)))


@pytest.mark.parametrize("kind", ["classic", "quorum"])
def test_any_node_says_which_consumer_holds_a_message(cluster, kind):
    a, b, _ = cluster
    queue, publisher = f"held-{kind}", a.channel()
    publisher.queue_declare(queue, durable=True, arguments={"x-queue-type": kind})
    for node in (a, b):
        publisher.basic_publish("", queue, node.name, PERSISTENT)
        channel = node.channel()
        channel.basic_qos(prefetch_count=1)
        # A leader counts a delivery before it is committed, and so before the channel has it.
        got = consume(channel, queue, consumer_tag=f"on-{node}")
        wait_until(channel, lambda got=got: got)
    route = f"queues/%2F/{queue}"
    for node in cluster:
        items = node.get(f"{route}/peek", params={"state": "unacked"})["items"]
        holders = {it["payload"]: (it["holder"]["consumer_tag"], it["holder"]["node"]) for it in items}
        assert holders == {"a": ("on-a", "leveret@a"), "b": ("on-b", "leveret@b")}
        shown = node.get(route)
        assert shown["latency"]["behind"] == shown["latency"]["oldest_unacked_age"] > 0
        ages = [it["latency"]["oldest_unacked_age"] for it in shown["consumer_details"]]
        assert len(ages) == 2 and all(age > 0 for age in ages)
    a.api("DELETE", route)


def test_the_history_keeps_what_a_lost_node_did_and_counts_a_queue_once(cluster):
    a, b, _ = cluster
    a.api("PUT", "vhosts/incident", {})
    channel = b.channel(vhost="incident")
    declare_on(b, channel, "local", "incident")
    channel.basic_publish("", "local", b"m", PERSISTENT)
    channel.queue_declare("replicated", durable=True, arguments=QUORUM)
    for _ in range(10):
        channel.basic_publish("", "replicated", b"m", PERSISTENT)

    def latest():
        return [(it["messages_ready"], (it["worst_queue"] or {}).get("name")) for it in a.get("history/incident")[-1:]]

    eventually(latest, [(11, "local")])
    b.kill()
    eventually(latest, [(10, "replicated")])
    assert (11, "local") in [
        (it["messages_ready"], (it["worst_queue"] or {}).get("name")) for it in a.get("history/incident")
    ]
    b.start()
    leader = wait_for_members(a, "replicated", "incident")
    eventually(lambda: latest()[0][0], 11)
    # A node that stops leading, and goes on running, must no longer count the queue.
    a.api("DELETE", "queues/quorum/incident/replicated/replicas/delete", {"node": f"leveret@{leader}"})
    eventually(lambda: a.get("queues/incident/replicated")["leader"] not in (None, f"leveret@{leader}"))
    since = a.get("history/incident")[-1]["timestamp"] + 2000
    eventually(lambda: [it["messages_ready"] for it in a.get("history/incident") if it["timestamp"] > since][-1:], [11])
    a.api("DELETE", "vhosts/incident")
