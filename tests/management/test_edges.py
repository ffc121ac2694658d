"""Odd names, odd values, large bodies and long lists."""

from concurrent.futures import ThreadPoolExecutor

from mgmt import ADMIN, Api, eventually, has, names, numbered


def publish(vhost, api=None, **properties):
    body = {"routing_key": "q", "payload": "m", "properties": properties}
    return (api or vhost.admin).status("POST", vhost.path("exchanges", "amq.default", "publish"), body)


def test_a_name_that_is_not_utf8_is_listed_and_can_be_addressed(admin, vhost):
    admin.put(vhost.path("queues") + "/caf%E9")
    assert names(admin.get(vhost.path("queues"), name="CAF", sort="name")) == ["caf\ufffd"]
    admin.delete(vhost.path("queues") + "/caf%E9")


def test_what_amqp_cannot_carry_is_400(admin, vhost):
    nested = {}
    for _ in range(110):
        nested = {"n": nested}
    assert admin.status("PUT", vhost.path("queues", "q" * 256)) == 400
    for arguments in ({"k" * 256: 1}, nested, "text"):
        assert admin.status("PUT", vhost.path("queues", "q"), {"arguments": arguments}) == 400
    for properties in ({"priority": 256}, {"type": "t" * 256}, {"expiration": "soon"}, {"colour": "red"}):
        assert publish(vhost, **properties) == 400, properties


def test_a_full_queue_and_a_false_user_id_are_400(vhost, make_user):
    vhost.queue("q", {"x-max-length": 1, "x-overflow": "reject-publish"})
    user = vhost.grant(make_user("management"))
    assert [publish(vhost, user.api, user_id=name) for name in ("boss", user.name, user.name)] == [400, 200, 400]


def test_an_exclusive_queue_stays_its_connections(admin, vhost):
    vhost.channel.queue_declare("q", exclusive=True)
    assert admin.status("GET", vhost.path("queues", "q", "peek")) == 400
    assert admin.status("DELETE", vhost.path("queues", "q")) == 400
    assert admin.status("POST", vhost.path("bindings", "e", "amq.fanout", "q", "q")) == 400


def test_a_refused_body_does_not_break_the_connection(admin, vhost):
    large = b" " * (17 << 20)
    assert admin.status("PUT", vhost.path("queues", "q"), data=large) == 413
    assert Api(ADMIN[0], "wrong").status("PUT", vhost.path("queues", "q"), data=large) == 401
    assert admin.get(vhost.path("queues")) == []


def test_limits_that_are_set_at_the_same_time_both_hold(admin, make_vhost):
    def put(route):
        Api(*ADMIN).put(route, {"value": 5})

    with ThreadPoolExecutor(2) as pool:
        for vhost in (make_vhost() for _ in range(5)):
            list(pool.map(put, [vhost.path("vhost-limits", name) for name in ("max-queues", "max-connections")]))
            assert admin.get(vhost.path("vhost-limits"))[0]["value"] == {"max-queues": 5, "max-connections": 5}


def test_lists_that_take_many_slices_are_whole(admin, vhost):
    queues = [f"q{number:04}" for number in range(1000)]
    admin.post(vhost.path("definitions"), {"queues": [{"name": name} for name in queues]})
    vhost.send("q0700", *numbered(2))
    page = admin.get(vhost.path("queues"), page=1, page_size=1, sort="messages", sort_reverse="true")
    has(has(page, {"page_count": 1000})["items"][0], {"name": "q0700", "messages": 2})
    assert admin.get(vhost.path("queues"), columns="consumers") == [{"consumers": 0}] * 1000

    connection = vhost.connect()
    channels = [connection.channel() for _ in range(200)]
    for name in queues[:300]:
        channels[150].basic_consume(name, lambda *_: None, consumer_tag=name)
    assert names(admin.get(vhost.path("consumers")), "consumer_tag") == queues[:300]
    assert eventually(lambda: len(admin.get(vhost.path("vhosts", "channels"))) == 201)


def test_settings_show_what_is_in_force(admin, vhost):
    vhost.queue("q", {"x-max-length": 9, "x-message-ttl": 5000})
    vhost.policy("p", "^q$", {"max-length": 3, "dead-letter-exchange": "dead"})
    queue = has(admin.get(vhost.path("queues", "q")), {"dead_letter_exchange": "dead", "dead_letter_routing_key": None})
    expected = {"max-length": 3, "overflow": "drop-head", "message-ttl": 5000, "dead-letter-exchange": "dead"}
    assert queue["settings"] == expected
