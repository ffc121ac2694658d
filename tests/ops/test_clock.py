"""Steps of the wall clock."""

from datetime import UTC, datetime

import pika
import pytest
import requests

from running import PATIENCE, until
from wall_clock import HOUR, SLACK, WallClock


@pytest.fixture
def clock(tmp_path):
    return WallClock(tmp_path)


def api(broker, path, **query):
    url = f"http://127.0.0.1:{broker.ports['http']}/api/{path}"
    return requests.get(url, query, auth=("guest", "guest"), timeout=PATIENCE).json()


def confirming(connection):
    channel = connection.channel()
    channel.confirm_delivery()
    return channel


def publish(channel, exchange, key, **properties):
    channel.basic_publish(exchange, key, b"", pika.BasicProperties(delivery_mode=2, **properties))


def store_deadlines_of_an_hour(broker):
    """One message each with its own TTL, its queue's TTL, a delay and a retry."""
    millis = HOUR * 1000
    with broker.connect() as connection:
        channel = confirming(connection)
        channel.queue_declare("own-ttl", durable=True, arguments={"x-expires": millis})
        publish(channel, "", "own-ttl", expiration=str(millis))
        channel.queue_declare("queue-ttl", durable=True, arguments={"x-message-ttl": millis})
        publish(channel, "", "queue-ttl")
        channel.queue_declare("retries", durable=True, arguments={"x-delayed-retry-min": millis})
        publish(channel, "", "retries")
        channel.basic_nack(channel.basic_get("retries")[0].delivery_tag)
        channel.exchange_declare("later", "x-delayed-message", durable=True, arguments={"x-delayed-type": "fanout"})
        channel.queue_declare("released", durable=True)
        channel.queue_bind("released", "later")
        publish(channel, "later", "", headers={"x-delay": millis})


def assert_all_still_wait(broker, clock, count):
    for queue in ["own-ttl", "queue-ttl"]:
        assert api(broker, f"queues/%2F/{queue}/peek")["total"] == count, queue
    for path in ["queues/%2F/retries/peek", "exchanges/%2F/later/peek"]:

        def due_in_an_hour(path=path):
            items = api(broker, path, state="delayed")["items"]
            assert len(items) == count, path
            return all(clock.shows(item["due"] / 1000, ahead=HOUR) for item in items)

        until(due_in_an_hour)


@pytest.mark.parametrize("end", ["stop", "kill"])
@pytest.mark.parametrize("error", [-2, 2])
def test_corrected_clock_moves_no_deadline(start, clock, error, end):
    clock.set(error)
    broker = clock.start(start)
    store_deadlines_of_an_hour(broker)
    clock.set(0)
    store_deadlines_of_an_hour(broker)
    for _ in range(2):
        getattr(broker, end)()
        broker = clock.start(start)
        assert_all_still_wait(broker, clock, 2)


@pytest.mark.parametrize("step", [-2, 2])
def test_step_moves_no_deadline_of_a_running_broker(start, clock, step):
    broker = clock.start(start)
    store_deadlines_of_an_hour(broker)
    clock.set(step)
    assert_all_still_wait(broker, clock, 1)


def test_step_that_the_broker_never_saw_moves_no_deadline(start, clock):
    broker = clock.start(start)
    store_deadlines_of_an_hour(broker)
    broker.kill()
    clock.set(2)
    assert_all_still_wait(clock.start(start), clock, 1)


def test_message_expires_on_time_after_a_step_back_and_a_restart(start, clock):
    broker = clock.start(start)
    clock.set(-2)
    with broker.connect() as connection:
        channel = confirming(connection)
        channel.queue_declare("jobs", durable=True)
        publish(channel, "", "jobs", expiration="1000")
    broker.kill()
    broker = clock.start(start)
    until(lambda: api(broker, "queues/%2F/jobs/peek")["total"] == 0)


def time_of_a_new_death(broker):
    with broker.connect() as connection:
        channel = confirming(connection)
        channel.queue_declare("dead")
        arguments = {"x-message-ttl": 0, "x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}
        channel.queue_declare("dying", arguments=arguments)
        publish(channel, "", "dying")
        properties = until(lambda: channel.basic_get("dead", auto_ack=True)[1])
        return properties.headers["x-death"][0]["time"].replace(tzinfo=UTC).timestamp()


@pytest.mark.parametrize("step", [-2, 2])
def test_times_shown_follow_a_step(start, clock, step):
    broker = clock.start(start)
    with broker.connect() as connection:
        publish(confirming(connection), "", "nowhere")
        since = until(lambda: api(broker, "history"))[-1]["timestamp"]
        clock.set(step)
        until(lambda: clock.shows(api(broker, "connections")[0]["connected_at"] / 1000))
    line = broker.logged("the wall clock has jumped")
    assert clock.shows(datetime.fromisoformat(line.split()[0]).timestamp())
    assert clock.shows(api(broker, "drops")[0]["timestamp"] / 1000)
    assert clock.shows(api(broker, "history", since=since)[-1]["timestamp"] / 1000)
    assert api(broker, "nodes")[0]["uptime"] < SLACK * 1000
    assert clock.shows(time_of_a_new_death(broker))
    broker.stop()
    assert clock.shows(time_of_a_new_death(clock.start(start)))


def test_certificate_expires_by_the_wall_clock(start, authority, clock):
    broker = clock.start(start, 'amqps = "127.0.0.1:0"\ntls = { certificate = "server.pem", key = "server.key" }')
    path = "health/checks/certificate-expiration/1/days"
    assert api(broker, path)["status"] == "ok"
    clock.set(24 * 31)
    until(lambda: api(broker, path)["status"] == "failed")
