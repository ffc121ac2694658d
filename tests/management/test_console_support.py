"""What the API has beyond RabbitMQ's so that the console can say what is so."""

import pytest

from mgmt import QUORUM, has, names

RETRIES = {"x-delayed-retry-min": 3_600_000}


def get(vhost, ackmode):
    return vhost.admin.post(vhost.path("queues", "q", "get"), {"count": 1, "ackmode": ackmode}).json()


@pytest.mark.parametrize("kind", [{}, QUORUM], ids=["classic", "quorum"])
def test_put_back_is_no_return(vhost, kind):
    vhost.queue("q", {**kind, **RETRIES, "x-delivery-limit": 1})
    vhost.send("q", "first", "second")
    for _ in range(4):
        assert names(get(vhost, "put_back"), "payload") == ["first"]
    assert vhost.depth("q") == 2


def test_a_vhosts_overview_counts_it_alone_with_its_delayed_messages(admin, vhost, make_vhost):
    make_vhost().queue("elsewhere")
    vhost.queue("q", RETRIES)
    vhost.send("q", "first", "second", "third")
    get(vhost, "ack_requeue_true")
    totals = {"messages": 3, "messages_ready": 2, "messages_delayed": 1}
    admin.shows(vhost.path("overview"), {"object_totals": {"queues": 1, "connections": 1}, "queue_totals": totals})
    has(admin.get(vhost.path("vhosts")), totals)


def test_a_missing_exchange_is_marked_and_one_that_exists_lists_its_feeders(admin, vhost):
    vhost.queue("q")
    vhost.queue("unrelated", {"x-dead-letter-exchange": ""})
    vhost.policy("p", "^q$", {"dead-letter-exchange": "rest"})
    vhost.exchange("x", arguments={"alternate-exchange": "rest"})

    def marks():
        return (
            admin.get(vhost.path("queues", "q"))["dead_letter_exchange_missing"],
            admin.get(vhost.path("exchanges", "x"))["alternate_exchange_missing"],
            admin.get(vhost.path("policies", "p"))["missing_exchanges"],
        )

    assert marks() == (True, True, ["rest"])
    vhost.exchange("rest")
    assert marks() == (False, False, [])
    feeders = admin.get(vhost.path("exchanges", "rest", "feeders"))
    assert feeders == [{"kind": "exchange", "name": "x"}, {"kind": "queue", "name": "q"}]
    assert names(admin.get(vhost.path("exchanges", "amq.default", "feeders"))) == ["unrelated"]


def test_a_dry_run_lists_the_queues_that_its_policies_change(admin, vhost):
    vhost.queue("loose")
    vhost.queue("tight", {"x-max-length": 1})
    file = {"policies": [{"name": "p", "pattern": "", "definition": {"max-length": 5}}]}
    report = admin.post(vhost.path("definitions-dry-run") + "?effects=true", file).json()
    changed = {"vhost": vhost.name, "name": "loose", "before": {}, "after": {"max-length": 5, "overflow": "drop-head"}}
    assert report["changed_queues"] == {"count": 1, "items": [changed]}
    assert admin.get(vhost.path("policies")) == []
