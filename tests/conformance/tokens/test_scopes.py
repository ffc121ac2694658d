"""A scope is AUDIENCE.permission:vhost/name[/routing key], or AUDIENCE.tag:name."""

from issuer import AUDIENCE
from mgmt import has, path
from tokens import EVERYTHING, http, refused


def test_each_permission_has_its_own_patterns(realm, issuer):
    token = issuer.token("configure:*/mine.*", "configure:*/*.tmp", "write:*/amq.fanout", "read:*/inbox")
    owner, ch = realm.channel(), realm.log_in(token)
    owner.bind(owner.queue(name="inbox", durable=True), "amq.fanout")
    for name in "mine.a", "b.tmp":
        ch.queue(name=name, durable=True)
    assert ch.publish("amq.fanout", "", "m")
    assert ch.get("inbox").text == "m"
    for forbidden in (
        lambda ch: ch.queue(name="theirs", durable=True),
        lambda ch: ch.publish("amq.direct", ""),
        lambda ch: ch.get("mine.a"),
    ):
        with refused():
            forbidden(realm.log_in(token))


def test_only_scopes_for_this_broker_and_vhost_open_it(realm, issuer):
    realm.log_in(issuer.token(scope=["openid", f"{AUDIENCE}.read:{realm.name}/*"]))  # a list does as well as a string
    for scope in f"{AUDIENCE}.read:%2F/*", "other.read:*/*", "read:*/*", f"{AUDIENCE}.tag:administrator", None:
        with refused(403, 530):
            realm.log_in(issuer.token(scope=scope))


def test_third_part_limits_routing_keys_on_topic_exchanges(realm, issuer):
    ch = realm.log_in(issuer.token("write:*/amq.topic/eu.*"))
    assert ch.publish("amq.topic", "eu.orders.new")
    with refused():
        ch.publish("amq.topic", "us.orders.new")


def test_tags_and_permissions_hold_on_the_http_api(realm, issuer):
    def status(method, route, *scopes):
        return http(method, route, {"durable": True} if method == "PUT" else None, issuer.token(*scopes)).status_code

    has(http("GET", "whoami", token=issuer.token("tag:monitoring")).json(), {"name": "alice", "tags": ["monitoring"]})
    assert status("GET", "overview", *EVERYTHING) == 401
    assert [status("GET", "users", "tag:" + tag) for tag in ("management", "administrator")] == [401, 200]
    assert [
        status("PUT", path("queues", realm.name, name), "tag:management", "configure:*/mine")
        for name in ("theirs", "mine")
    ] == [401, 201]
