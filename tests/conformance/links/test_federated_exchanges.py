"""A binding has reached the upstream once a mandatory publish there is no longer returned."""

import pytest

from codec import Field
from mgmt import eventually, has, numbered
from sites import FAR, NEAR, stays


@pytest.mark.parametrize("role", ["downstream", "upstream"])
def test_bound_messages_arrive_and_say_where_from(near, far, role):
    down, up = (near, far) if role == "downstream" else (far, near)
    down.sink("x", "a.*")
    down.federate("x", up)
    has(up.api.get(up.path("exchanges", "x")), {"type": "topic", "durable": True})  # made by the link
    eventually(lambda: up.routes("x", "a.1", "m", headers={"own": 1}, message_id="id"))
    assert not up.routes("x", "b.1")
    message = down.ch.take("out")
    assert (message.exchange, message.routing_key, message.text) == ("x", "a.1", "m")
    assert (message.headers["own"], message.properties["message_id"]) == (1, "id")
    [hop] = message.headers["x-received-from"]
    has(
        hop,
        {
            "uri": up.bare_uri,
            "exchange": "x",
            "redelivered": False,
            "vhost": up.name,
            "cluster-name": up.api.get("cluster-name")["name"],
        },
    )


def test_what_a_rabbitmq_downstream_declares_is_accepted(near):
    purpose, ch = {"x-internal-purpose": "federation"}, near.ch
    arguments = {**purpose, "x-max-hops": Field("l", 1), "x-downstream-name": "rabbit@b", "x-downstream-vhost": "/"}
    relay = ch.exchange(
        "x-federation-upstream", arguments, "federation: x -> rabbit@b B", durable=True, internal=True, auto_delete=True
    )
    buffer = ch.bind(near.queue("federation: x -> rabbit@b", arguments=purpose), relay)
    origin = {"cluster-name": "rabbit@b", "vhost": "/", "exchange": "/:x B", "hops": Field("s", 1)}
    ch.link(near.exchange("x"), relay, "a.*", {"x-bound-from": [origin]})
    ch.publish("x", "a.1", "new")
    ch.publish("x", "a.1", "has made its hop", headers={"x-received-from": [{"cluster-name": "rabbit@c"}]})
    assert ch.drain(buffer) == ["new"]


def test_a_key_is_drawn_while_any_queue_is_bound_with_it(near, far):
    near.exchange("x")
    near.federate("x", far)
    near.sink("x", "k", "one")
    near.sink("x", "k", "two")
    eventually(lambda: far.routes("x", "k", "both"))
    assert (near.ch.take("one").text, near.ch.take("two").text) == ("both", "both")
    near.ch.unbind("one", "x", "k")
    near.sink("x", "later", "one")
    eventually(lambda: far.routes("x", "later"))
    assert far.routes("x", "k", "last")
    assert near.bodies_before("two", "last") == []
    near.ch.call("queue.delete", queue="two")
    eventually(lambda: not far.routes("x", "k"))
    near.ch.unbind("one", "x", "later")
    eventually(lambda: not far.routes("x", "later"))


def test_headers_bindings_on_an_upstream_exchange_of_another_name(near, far):
    near.ch.bind(near.queue("out"), near.exchange("x", "headers"), "", {"x-match": "all", "colour": "red"})
    far.exchange("theirs", "headers")
    has(near.federate("x", far, {"exchange": "theirs"}), {"exchange": "x", "upstream_exchange": "theirs"})
    eventually(lambda: far.routes("theirs", "", "m", headers={"colour": "red"}))
    assert not far.routes("theirs", "", headers={"colour": "blue"})
    assert near.ch.take("out").exchange == "x"


@pytest.mark.parametrize(
    "definition, chosen",
    [
        ({"federation-upstream-set": "all"}, ["a", "b"]),
        ({"federation-upstream-set": "some"}, ["b"]),
        ({"federation-upstream-pattern": "^a"}, ["a"]),
    ],
    ids=["all", "set", "pattern"],
)
def test_policy_chooses_upstreams(near, far, definition, chosen):
    near.sink("x")
    near.upstream(far, {"exchange": far.exchange("a")}, "a")
    NEAR.put(near.path("parameters/federation-upstream-set", "some"), {"value": [{"upstream": "b"}]})
    near.policy("^x$", definition, "exchanges")
    near.upstream(far, {"exchange": far.exchange("b")}, "b")  # after the policy that names it
    assert sorted(link["upstream"] for link in near.links_run(len(chosen))) == chosen
    for name in chosen:
        eventually(lambda: far.routes(name, "k", name))
        assert near.ch.take("out").text == name
    assert [name for name in "ab" if far.routes(name, "k")] == chosen


@pytest.mark.parametrize("settings, expected", [({}, []), ({"max-hops": 2}, ["two hops"])], ids=["default", "2"])
def test_max_hops(near, far, make_site, settings, expected):
    origin = make_site(NEAR)
    near.sink("x")
    far.sink("x")
    far.federate("x", origin, {"max-hops": 2})
    near.federate("x", far, settings)
    eventually(lambda: origin.routes("x", "k", "two hops"))
    assert far.ch.take("out").text == "two hops"
    far.ch.publish("x", "k", "one hop")
    assert near.bodies_before("out", "one hop") == expected


def test_bindings_travel_as_far_as_max_hops(near, far, make_site):
    origin = make_site(FAR)
    near.exchange("x")
    far.sink("x", "k")
    near.federate("x", origin, {"max-hops": 2})
    assert not origin.routes("x", "k")
    far.federate("x", near, {"max-hops": 2})
    eventually(lambda: origin.routes("x", "k", "m"))
    assert [hop["uri"] for hop in far.ch.take("out").headers["x-received-from"]] == [near.bare_uri, origin.bare_uri]


def test_two_way_federation_does_not_echo(near, far):
    for site, other in (near, far), (far, near):
        site.sink("x")
        site.federate("x", other, {"max-hops": 5})
    for site, other in (near, far), (far, near):
        site.ch.publish("x", "k", "there")
        assert other.bodies_before("out", "there") == []
        other.ch.publish("x", "k", "back")  # follows any echo
        assert (site.bodies_before("out", "back"), other.bodies_before("out", "back")) == (["there"], [])
    stays(lambda: near.ch.depth("out") == far.ch.depth("out") == 0)


def test_messages_wait_upstream_while_the_link_is_down(near, far):
    near.sink("x")
    near.federate("x", far, {"expires": 600_000, "message-ttl": 300_000})
    [buffer] = far.api.get(far.path("queues"))
    has(buffer, {"durable": True, "arguments": {"x-expires": 600_000, "x-message-ttl": 300_000}})
    far.bar()
    far.cut()
    for body in numbered(10):
        assert far.routes("x", "k", body)
    far.admit()
    near.gather("out", numbered(10))


@pytest.mark.parametrize("trusted", [False, True])
def test_user_id_is_passed_on_only_if_trusted(near, far, trusted):
    near.sink("x")
    near.federate("x", far, {"trust-user-id": True} if trusted else {})
    user = far.ch.connection.user
    eventually(lambda: far.routes("x", "k", user_id=user))
    assert near.ch.take("out").properties.get("user_id") == (user if trusted else None)
