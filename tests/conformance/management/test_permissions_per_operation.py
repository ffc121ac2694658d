"""Each AMQP operation needs exactly these permissions, on exactly these names."""

import pytest

from mgmt import channel_error

# Exchanges x and y and queue q exist; "new" does not.
OPERATIONS = {
    "exchange.declare": (lambda c: c.exchange_declare("new"), {"configure": "new"}),
    "exchange.declare with alternate": (
        lambda c: c.exchange_declare("new", arguments={"alternate-exchange": "y"}),
        {"configure": "new", "read": "new", "write": "y"},
    ),
    "exchange.delete": (lambda c: c.exchange_delete("x"), {"configure": "x"}),
    "exchange.bind": (lambda c: c.exchange_bind(destination="y", source="x"), {"read": "x", "write": "y"}),
    "exchange.unbind": (
        lambda c: c.exchange_unbind(destination="y", source="x", routing_key="k"),
        {"read": "x", "write": "y"},
    ),
    "queue.declare": (lambda c: c.queue_declare("new", durable=True), {"configure": "new"}),
    "queue.declare with dead letters": (
        lambda c: c.queue_declare("new", durable=True, arguments={"x-dead-letter-exchange": "y"}),
        {"configure": "new", "read": "new", "write": "y"},
    ),
    "queue.delete": (lambda c: c.queue_delete("q"), {"configure": "q"}),
    "queue.bind": (lambda c: c.queue_bind("q", "x", "other"), {"read": "x", "write": "q"}),
    "queue.unbind": (lambda c: c.queue_unbind("q", "x", "k"), {"read": "x", "write": "q"}),
    "queue.purge": (lambda c: c.queue_purge("q"), {"read": "q"}),
    "basic.publish": (lambda c: c.basic_publish("x", "k", "m"), {"write": "x"}),
    "basic.publish to the default exchange": (lambda c: c.basic_publish("", "q", "m"), {"write": r"amq\.default"}),
    "basic.get": (lambda c: c.basic_get("q"), {"read": "q"}),
    "basic.consume": (lambda c: c.basic_consume("q", lambda *_: None), {"read": "q"}),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_operation(vhost, make_user, name):
    operation, needs = OPERATIONS[name]
    vhost.exchange("x")
    vhost.exchange("y")
    vhost.queue("q")
    vhost.bind("x", "q", "k")
    vhost.bind("x", "y", "k", to="e")
    user = make_user()

    for withheld in needs:
        vhost.grant(user, **{withheld: ""})
        with channel_error(403):
            operation(vhost.open(user))

    vhost.grant(user, **{"configure": "", "write": "", "read": "", **{k: f"^{v}$" for k, v in needs.items()}})
    channel = vhost.open(user)
    operation(channel)
    assert channel.is_open


def test_passive_declare_with_read_permission_alone(vhost, make_user):
    vhost.queue("q")
    vhost.send("q", "m")
    channel = vhost.open(vhost.grant(make_user(), configure="", write=""))
    assert channel.queue_declare("q", passive=True).method.message_count == 1
