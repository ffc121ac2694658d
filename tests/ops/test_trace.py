"""`leveret trace`, and the firehose's flag."""

import json
import os
import re
import signal
import subprocess
import time

import pika

from running import PATIENCE, environment, refusal


def start_trace(broker, *arguments):
    """Returns once it has printed its first line, with that line."""
    command = [os.environ["LEVERET_BIN"], "trace", "--url", f"127.0.0.1:{broker.ports['http']}", *arguments]
    process = subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE, text=True)
    return process, process.stdout.readline()


def pass_message(broker, message_id):
    with broker.connect() as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        channel.queue_declare("jobs", durable=True)
        channel.basic_publish("", "jobs", "m", pika.BasicProperties(message_id=message_id, delivery_mode=2))
        channel.basic_ack(next(channel.consume("jobs"))[0].delivery_tag)


def test_it_prints_each_step_as_it_happens_and_escapes_control_characters(broker):
    process, _ = start_trace(broker, "--match", "routing_key=jobs", "--seconds", "60")
    with process:
        pass_message(broker, "a\x1b[2J")
        lines = [process.stdout.readline() for _ in range(7)]
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE) == 0
    expected = ["published +by guest on ", "routed +to jobs", "queued +in jobs", "stored +in jobs", "confirmed"]
    expected += [r"delivered +from jobs to consumer ctag.*, waited", "acked +in jobs, held"]
    for line, words in zip(lines, expected, strict=True):
        assert re.match(rf"\d\d:\d\d:\d\d\.\d\d\d  #1 a\\u001b\[2J +[\d.]+ [µm]?s +\+[\d.]+ [µm]?s  {words}", line), (
            line
        )


def test_its_json_is_whole_also_when_it_is_interrupted(broker):
    process, text = start_trace(broker, "--match=message_id=42", "--seconds=60", "--json")
    with process:
        pass_message(broker, "41")
        pass_message(broker, "42")
        text += "".join(process.stdout.readline() for _ in range(7))
        process.terminate()
        steps = json.loads(text + process.stdout.read())
    assert [(step["message_id"], step["step"]) for step in steps[::6]] == [("42", "published"), ("42", "acked")]


def test_it_ends_by_itself_and_says_what_is_wrong(broker):
    assert broker.admin("trace", "--match", "type=x", "--seconds", "1").endswith("traced 0 messages\n")
    assert json.loads(broker.admin("trace", "--match", "type=x", "--seconds", "1", "--json")) == []
    assert "FIELD=VALUE" in refusal(broker.attempt("trace", "--match", "42"))
    assert "from 1 to 3600" in refusal(broker.attempt("trace", "--match", "type=x", "--seconds", "3601"))
    assert "no vhost" in refusal(broker.attempt("trace", "--match", "type=x", "--vhost", "missing"))


def test_it_fails_when_the_broker_stops(broker):
    process, _ = start_trace(broker, "--match", "type=x", "--seconds", "600")
    with process:
        broker.stop()
        assert process.wait(PATIENCE) == 1


def test_the_firehose_is_still_on_after_a_restart(start):
    broker = start()
    broker.admin("add", "vhost", "/", "--tracing", "true")
    broker.stop()
    with start().connect() as connection:
        channel = connection.channel()
        channel.queue_declare("firehose")
        channel.queue_bind("firehose", "amq.rabbitmq.trace", "publish.#")
        channel.basic_publish("amq.topic", "key", "m")
        assert next(channel.consume("firehose"))[0].routing_key == "publish.amq.topic"


def test_an_ack_keeps_its_message_across_a_pause_that_outlasts_the_trace_on_the_reactors(broker):
    process, _ = start_trace(broker, "--seconds=600", "--json")

    def next_step(name):
        while (step := json.loads(process.stdout.readline().lstrip(",")))["step"] != name:
            pass
        return step

    with process, broker.connect() as connection:
        try:
            channel = connection.channel()
            channel.queue_declare("jobs")
            deliveries = channel.consume("jobs")

            def deliver(message_id):
                channel.basic_publish("", "jobs", "m", pika.BasicProperties(message_id=message_id))
                return next(deliveries)[0].delivery_tag

            tag = deliver("before")
            next_step("delivered")
            broker.process.send_signal(signal.SIGSTOP)
            time.sleep(10.5)
            broker.process.send_signal(signal.SIGCONT)
            assert "stopped" in next_step("node_missing")["reason"]
            deliver("after")
            channel.basic_ack(tag)
            assert next_step("acked")["message_id"] == "before"
        finally:
            process.terminate()
