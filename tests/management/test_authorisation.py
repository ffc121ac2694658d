"""Walks every route of the broker's own table, and holds each against rules that are written down here."""

import itertools
import re
from pathlib import Path

import pytest
import requests

from mgmt import API_ROOT, eventually, path

SOURCES = Path(__file__).parents[2] / "src/management"
TABLE = (SOURCES / "api/routes.rs").read_text().partition("pub static ROUTES")[2]
ROUTES = re.findall(r'(GET|PUT|POST|DELETE) "([^"]+)" =>', TABLE)

FOR_ADMINISTRATORS = re.compile(
    r"\w+ (users|auth|permissions|topic-permissions|definitions|global-parameters|backup|log-level)\b"
    r"|GET vhosts/.*permissions|(PUT|POST|DELETE) (vhosts|vhost-limits|user-limits|operator-policies|cluster)"
    r"|(POST|DELETE) (queues/quorum|rebalance)/"
)
# The routes outside /api/, and whether each needs the monitoring tag. The others need no login, and name nothing.
OTHER_ROUTES = {
    "/health/live": False,
    "/health/ready": False,
    "/metrics": False,
    "/metrics/per-object": True,
    "/metrics/detailed": True,
}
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
    routed = {path for file in SOURCES.rglob("*.rs") for path in re.findall(r'\.route\(\s*"([^"]+)"', file.read_text())}
    assert routed == {"/api/{*route}", *OTHER_ROUTES}


def test_every_route_outside_the_api_asks_for_monitoring_or_names_nothing(vhost, make_user):
    vhost.queue("q")
    users = {tag: vhost.grant(make_user(tag)) for tag in TAGS}
    logins = {None: None} | {tag: (user.name, user.password) for tag, user in users.items()}
    with requests.Session() as client:
        client.trust_env = False
        for (route, needs_tag), (tag, login) in itertools.product(OTHER_ROUTES.items(), logins.items()):
            response = client.get(API_ROOT.removesuffix("/api/") + route + "?family=queue_coarse_metrics", auth=login)
            is_shown = needs_tag and tag == "monitoring"
            expected = 401 if needs_tag and not is_shown else 200
            assert (response.status_code, vhost.name in response.text) == (expected, is_shown), (route, tag)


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


def test_a_member_without_rights_changes_nothing_and_reads_no_messages(vhost, make_user, fill):
    member = vhost.grant(make_user("management"), "", "", "")
    for method, route in ROUTES:
        # A trace checks the rights for each step that it shows.
        if (method != "GET" and not route.endswith(("explain", "trace/:vhost"))) or route.endswith("peek"):
            assert member.api.status(method, fill(route), body(route)) == 401, (method, route)
