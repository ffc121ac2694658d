"""The pages of metrics for Prometheus."""

import itertools
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pika
import pytest
from scraping import fetch, scrape

from mgmt import ADMIN, User, eventually, numbered

METRICS_DOC = (Path(__file__).parents[2] / "docs/metrics.md").read_text()
# What RabbitMQ's overview dashboard and its widely copied alerts ask for.
EXPECTED = """
    identity_info build_info erlang_uptime_seconds process_resident_memory_bytes resident_memory_limit_bytes
    disk_space_available_bytes disk_space_available_limit_bytes process_open_fds process_max_fds connections channels
    queues global_publishers global_consumers queue_messages_ready queue_messages_unacked connections_opened_total
    channels_closed_total queues_declared_total message_size_bytes_bucket global_messages_received_confirm_total
    global_messages_delivered_consume_auto_ack_total alarms_memory_used_watermark alarms_free_disk_space_watermark
    alarms_file_descriptor_limit channel_messages_unroutable_dropped_total queue_messages queue_consumers
"""


def test_rabbitmqs_names_are_there():
    assert {f"rabbitmq_{name}" for name in EXPECTED.split()} <= {series.partition("{")[0] for series in scrape()}


def test_memory_is_shown_by_account(admin, vhost):
    vhost.queue("q")
    vhost.send("q", "m" * 100_000)
    accounts = admin.get(f"nodes/{admin.get('overview')['node']}/memory")["memory"]["accounts"]
    samples = {series: size for series, size in scrape().items() if series.startswith("leveret_memory_bytes")}
    assert set(samples) == {f'leveret_memory_bytes{{account="{name}"}}' for name in accounts}
    assert samples['leveret_memory_bytes{account="ready"}'] >= 100_000


def test_counters_count_and_outlive_their_vhost(admin, vhost):
    vhost.queue("q")
    before = scrape()
    vhost.send("q", *numbered(3))
    vhost.send("nowhere", "m")
    vhost.drain("q")
    admin.delete(vhost.path("vhosts"))
    after = scrape()
    for name, count in {"received": 4, "confirmed": 4, "routed": 3, "unroutable_dropped": 1, "delivered": 3}.items():
        series = f'rabbitmq_global_messages_{name}_total{{protocol="amqp091"}}'
        assert after[series] - before[series] == count, name


def test_names_stay_text_and_need_a_monitoring_user(vhost, make_user):
    name = 'a"} 1\n\\'
    vhost.sink(name)
    vhost.send(name, *numbered(2))
    vhost.admin.post(vhost.path("queues", name, "get"), {"count": 1, "ackmode": "ack_requeue_false"})
    for odd in ("%FE", "%FF", "%5Cxff", "%5C%5Cxff"):
        vhost.admin.put(f"{vhost.path('queues')}/{odd}")
    samples, labels = scrape("metrics/per-object", ADMIN), rf'{{vhost="{vhost.name}",queue="a\"}} 1\n\\"}}'
    assert (samples[f"rabbitmq_queue_messages{labels}"], samples[f"leveret_queue_wait_seconds_count{labels}"]) == (1, 1)

    assert vhost.name not in fetch("metrics").text
    user = vhost.grant(make_user("management"))
    assert [fetch("metrics/per-object", auth).status_code for auth in (None, (user.name, user.password))] == [401, 401]


def gained(before, series):
    return scrape()[series] - before[series]


def test_times_of_messages_are_in_histograms(admin, vhost):
    vhost.queue("q")
    before = scrape()
    vhost.send("q", *numbered(3), delivery_mode=2)
    # A wait ends with the start of the get's turn, so this is well over the 0.15 s that the checks need.
    time.sleep(0.5)
    for _ in range(2):
        vhost.channel.basic_ack(vhost.channel.basic_get("q")[0].delivery_tag)
    vhost.depth("q")
    assert [gained(before, f"leveret_{name}_seconds_count") for name in ("confirm", "wait", "ack")] == [3, 2, 2]
    assert [gained(before, f'leveret_wait_seconds_bucket{{le="{bound}"}}') for bound in (0.1, 3600)] == [0, 2]
    assert gained(before, "leveret_wait_seconds_sum") > 0.28 and gained(before, "leveret_confirm_seconds_sum") > 0

    samples, labels = scrape("metrics/per-object", ADMIN), f'vhost="{vhost.name}",queue="q"'
    assert samples[f'leveret_queue_wait_time_seconds_bucket{{{labels},le="3600"}}'] == 2
    assert samples[f'leveret_queue_wait_seconds{{{labels},quantile="0.99"}}'] > 0.15
    assert samples[f"leveret_queue_behind_seconds{{{labels}}}"] > 0.15
    admin.delete(vhost.path("queues", "q"))
    assert gained(before, "leveret_wait_seconds_count") == 2


def test_failed_logins_are_counted(vhost):
    before, stranger = scrape(), User("nobody", "wrong")
    with pytest.raises(pika.exceptions.AMQPConnectionError):
        vhost.connect(stranger)
    assert stranger.api.status("GET", "overview") == 401
    assert stranger.api.status("POST", "login", {"username": "nobody", "password": "wrong"}) == 401
    assert fetch("api/overview").status_code == 401
    failed = [gained(before, f'rabbitmq_auth_attempts_failed_total{{protocol="{it}"}}') for it in ("amqp091", "http")]
    assert failed == [1, 2]


def test_dead_letters_are_counted_by_reason(vhost):
    vhost.sink("dead")
    vhost.queue("q", {"x-dead-letter-exchange": "dead", "x-max-length": 1})
    vhost.queue("plain", {"x-max-length": 0})
    before = scrape()
    vhost.send("plain", "m")
    vhost.send("q", *numbered(3))
    vhost.channel.basic_reject(vhost.channel.basic_get("q")[0].delivery_tag, requeue=False)
    vhost.send("q", "m", expiration="1")
    eventually(lambda: vhost.depth("dead") == 4)
    reasons = ("maxlen", "rejected", "expired", "delivery_limit")
    assert [gained(before, f'leveret_messages_dead_lettered_total{{reason="{it}"}}') for it in reasons] == [2, 1, 1, 0]
    series = 'rabbitmq_global_messages_dead_lettered_maxlen_total{{dead_letter_strategy="{}"}}'
    assert [gained(before, series.format(it)) for it in ("disabled", "at_most_once", "at_least_once")] == [1, 2, 0]


def test_the_detailed_page_has_only_what_is_asked_for(vhost, make_vhost, make_user):
    other = make_vhost()
    for it, name in ((vhost, "q"), (vhost, "idle"), (other, "q")):
        it.queue(name)
    vhost.send("q", *numbered(2))
    vhost.channel.basic_reject(vhost.channel.basic_get("q")[0].delivery_tag)
    vhost.channel.basic_get("q")

    def detailed(query):
        samples = scrape(f"metrics/detailed?{query}", ADMIN)
        return {series: value for series, value in samples.items() if "_info{" not in series}

    labels = f'{{vhost="{vhost.name}",queue="q"}}'
    counts = {"messages": 2, "messages_ready": 1, "messages_unacked": 1, "consumers": 0}
    query = f"family=queue_coarse_metrics&family=queue_consumer_count&vhost={vhost.name}&queue=^q$"
    assert detailed(query) == {f"rabbitmq_detailed_queue_{name}{labels}": count for name, count in counts.items()}
    samples = detailed(f"family=queue_delivery_metrics&vhost={vhost.name}&vhost={other.name}")
    names = ("get_ack", "messages_redelivered")
    assert [samples[f"rabbitmq_detailed_queue_{name}_total{labels}"] for name in names] == [2, 1]
    assert len(samples) == 3 * 7
    assert detailed("") == detailed("family=ra_metrics") == detailed("family=queue_metrics&vhost=absent") == {}

    families = re.findall(
        r"(?m)^\| `(\w+)` \| .* \| .* \|$", METRICS_DOC.partition("## The detailed page")[2].partition("\n## ")[0]
    )
    assert len(families) == 19
    for family in families:
        assert detailed(f"family={family}&vhost={vhost.name}"), family

    user = vhost.grant(make_user("management"))
    assert [fetch("metrics/detailed", auth).status_code for auth in (None, (user.name, user.password))] == [401, 401]
    assert fetch("metrics/detailed?queue=(", ADMIN).status_code == 400


def test_scrapes_and_health_checks_go_ahead_of_listings(admin, vhost):
    admin.post(vhost.path("definitions"), {"queues": [{"name": name, "durable": True} for name in numbered(3000)]})
    listing = f"api/{vhost.path('queues')}"
    with ThreadPoolExecutor(4) as pool:
        # Listings that waited in line would let one request in between two of them, and so three in all.
        listings, answered = [pool.submit(fetch, listing, ADMIN) for _ in range(4)], 0
        for page in itertools.cycle(["metrics", "api/health/checks/virtual-hosts", "health/ready"]):
            assert fetch(page, ADMIN).ok
            if any(it.done() for it in listings):
                break
            answered += 1
    assert answered >= 9
    assert [len(it.result().json()) for it in listings] == [3000] * 4
