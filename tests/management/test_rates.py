"""Rates and consumer capacity cover the last few seconds, whoever looked when."""

from scraping import scrape

from mgmt import ADMIN, eventually, has, numbered, path

BURST = 200


def rate(admin, route, field):
    value = admin.get(route)
    for key in f"{field}_details.rate".split("."):
        value = value[key]
    return value


def test_a_burst_shows_in_every_rate_though_nobody_looked_before_it(admin, vhost):
    vhost.sink("q")
    vhost.send("", *numbered(BURST), exchange="q")
    [channel] = admin.get(vhost.path("vhosts", "channels"))
    fields = [
        (vhost.path("queues", "q"), "message_stats.publish"),
        (vhost.path("queues", "q"), "messages_ready"),
        (vhost.path("exchanges", "q"), "message_stats.publish_in"),
        (vhost.path("vhosts"), "message_stats.confirm"),
        (vhost.path("vhosts"), "messages"),
        (path("channels", channel["name"]), "message_stats.publish"),
    ]
    connection = path("connections", channel["connection_details"]["name"])

    def is_spread_over_a_few_seconds():
        rates = [rate(admin, *it) for it in fields]
        return all(BURST / 20 < it < BURST for it in rates) and rate(admin, connection, "recv_oct") > BURST

    eventually(is_spread_over_a_few_seconds)


def test_an_idle_queue_has_no_rate_however_long_ago_the_last_look_was(admin, vhost):
    vhost.sink("watched")
    vhost.queue("left")
    vhost.bind("watched", "left")
    watched, left = vhost.path("queues", "watched"), vhost.path("queues", "left")
    assert [rate(admin, route, "message_stats.publish") for route in (watched, left)] == [0, 0]
    vhost.send("", *numbered(BURST), exchange="watched")
    eventually(lambda: rate(admin, watched, "message_stats.publish") > 0)
    eventually(lambda: rate(admin, watched, "message_stats.publish") == 0)
    assert rate(admin, left, "message_stats.publish") == 0


def test_deleting_a_queue_lowers_its_vhosts_depth(admin, vhost):
    vhost.queue("q")
    vhost.send("q", *numbered(BURST))
    eventually(lambda: rate(admin, vhost.path("vhosts"), "messages") > 0)
    admin.delete(vhost.path("queues", "q"))
    eventually(lambda: rate(admin, vhost.path("vhosts"), "messages") < 0)


def test_consumer_capacity_is_the_share_of_time_in_which_no_message_waits(admin, vhost):
    def capacity():
        queue = admin.get(vhost.path("queues", "q"))
        return has(queue, {"consumer_utilisation": queue["consumer_capacity"]})["consumer_capacity"]

    vhost.queue("q")
    assert capacity() == 0
    consumer = vhost.open()
    consumer.basic_qos(prefetch_count=1)
    consumer.basic_consume("q", lambda *_: None)
    assert capacity() == 1
    samples = scrape("metrics/per-object", ADMIN)
    for name in ("capacity", "utilisation"):
        assert samples[f'rabbitmq_queue_consumer_{name}{{vhost="{vhost.name}",queue="q"}}'] == 1

    vhost.send("q", "held", "waiting")
    eventually(lambda: 0 < capacity() < 1)
    eventually(lambda: capacity() == 0)
    admin.delete(vhost.path("queues", "q", "contents"))
    eventually(lambda: 0 < capacity() < 1)
    eventually(lambda: capacity() == 1)
