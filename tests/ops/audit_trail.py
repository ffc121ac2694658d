"""What the tests of the audit trail share, on one broker and in a cluster."""

import re
from pathlib import Path

JSON_LOG = "log.format = 'json'\n"
TABLE = (
    (Path(__file__).resolve().parents[2] / "src/management/api/routes.rs").read_text().partition("pub static ROUTES")[2]
)
ROUTES = re.findall(r'([A-Z]+) "([^"]+)" =>', TABLE)
CHANGING_ROUTES = {f"{method} {route}" for method, route in ROUTES if method != "GET"}

# These change something only in a cluster, so tests/cluster/test_audit.py walks them.
ROUTES_OF_CLUSTERS = {
    "PUT cluster/nodes/:node",
    "POST cluster/nodes/:node/drain",
    "DELETE cluster/nodes/:node",
    "POST queues/quorum/:vhost/:queue/replicas/add",
    "DELETE queues/quorum/:vhost/:queue/replicas/delete",
    "POST queues/quorum/replicas/on/:node/grow",
    "DELETE queues/quorum/replicas/on/:node/shrink",
    "POST rebalance/queues",
}


def fill_route(route, *parts):
    """The method, and the path with these parts in their order."""
    method, pattern = route.split()
    return method, re.sub(r":\w+", "{}", pattern).format(*(part.replace("/", "%2F") for part in parts))


def has(line, **fields):
    return fields.items() <= line.items()


def only(lines, event, **fields):
    """The one line of this event that has these fields."""
    found = [line for line in lines if has(line, audit=event, **fields)]
    assert len(found) == 1, f"{event} {fields} in {lines}"
    return found[0]
