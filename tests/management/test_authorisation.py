"""Walks every route of the broker's own table, and holds each against rules that are written down here."""

import re
from pathlib import Path

import pytest
import requests

from mgmt import API_ROOT, eventually, path

TABLE = (Path(__file__).parents[2] / "src/management/api/routes.rs").read_text().partition("pub static ROUTES")[2]
ROUTES = re.findall(r'(GET|PUT|POST|DELETE) "([^"]+)" =>', TABLE)

FOR_ADMINISTRATORS = re.compile(
    r"\w+ (users|auth|permissions|topic-permissions|definitions|global-parameters|backup|log-level)\b"
    r"|GET vhosts/.*permissions|(PUT|POST|DELETE) (vhosts|vhost-limits|user-limits|operator-policies|cluster)"
    r"|(POST|DELETE) (queues/quorum|rebalance)/"
)
TAGS = {"": set(), "management": set(), "policymaker": {"policies", "links"}, "monitoring": {"node", "links"}}


def body(route):
    """One that would do harm, if the request were let through."""
    if route.endswith(("/find", "/move", "/discard", "/redrive")):
        return {"match": ["body=kept"]} | ({"destination": "idle"} if route.endswith("/move") else {})
    fields = {"routing_key": "", "payload": "intruder", "count": 1, "ackmode": "ack_requeue_false"}
    kind = "fanout" if route.startswith("exchanges") else "classic"
    return {**fields, "type": kind, "pattern": ".*", "definition": {"max-length": 0}}


def privilege(method, route):
    if FOR_ADMINISTRATORS.match(f"{method} {route}"):
        return "everything"
    is_of_links = route.startswith(("shovels", "federation-links"))
    if route.startswith("parameters") or ((route.startswith("policies") or is_of_links) and method != "GET"):
        return "policies"
    if is_of_links:
        return "node" if route.endswith(":name") else "links"
    return "node" if route.startswith(("nodes", "reactors", "stalls")) or route == "cluster" else None


@pytest.fixture
def fill(admin, vhost, make_user):
    """Turns a route into a path that names things of `vhost`, which must all be unharmed afterwards."""
    owner = vhost.grant(make_user())
    vhost.sink("s")
    vhost.policy("s", "^$", {"max-length": 9})
    channel = vhost.open(owner)
    channel.basic_publish("s", "", "kept")
    vhost.queue("idle")
    channel.basic_consume("idle", lambda *_: None)
    [listed] = eventually(lambda: admin.get(vhost.path("vhosts", "channels")))
    parts = {"vhost": vhost.name, "user": owner.name, "kind": "q", "key": "~", "channel": listed["name"]}
    parts["connection"] = listed["connection_details"]["name"]
    before = admin.get(vhost.path("definitions"))
    yield lambda route: re.sub(r":(\w+)", lambda part: path(parts.get(part[1], "s")), route)
    assert admin.get(vhost.path("definitions")) == before
    assert channel.basic_get("s")[2] == b"kept"


def test_the_whole_table_was_read():
    assert len(ROUTES) == TABLE.count("=>") > 100


def test_every_route_refuses_a_missing_login(fill):
    with requests.Session() as anonymous:
        anonymous.trust_env = False
        for method, route in ROUTES:
            assert anonymous.request(method, API_ROOT + fill(route), json=body(route)).status_code == 401, (
                method,
                route,
            )


@pytest.mark.parametrize("tag", TAGS)
def test_every_route_refuses_a_wrong_tag(vhost, make_user, fill, tag):
    user = vhost.grant(make_user(tag))
    for method, route in ROUTES:
        if not tag or privilege(method, route) not in {None, *TAGS[tag]}:
            assert user.api.status(method, fill(route), body(route)) == 401, (method, route)


def test_every_route_refuses_or_hides_from_another_vhosts_user(vhost, make_vhost, make_user, fill):
    stranger = make_vhost().grant(make_user("policymaker"))
    for method, route in ROUTES:
        response = stranger.api.call(method, fill(route), body(route))
        if re.search(r":(vhost|connection|channel)\b", route) or method != "GET":
            assert response.status_code == 401, (method, route)
        else:
            assert vhost.name not in response.text, route


def test_monitoring_changes_nothing_and_reads_no_messages_without_a_permission(make_user, fill):
    watcher = make_user("monitoring")
    for method, route in ROUTES:
        if (method != "GET" and not route.endswith("explain")) or route.endswith("peek"):
            assert watcher.api.status(method, fill(route), body(route)) == 401, (method, route)
