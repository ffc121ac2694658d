"""The five messaging patterns, as an application on stock pika writes them."""

import pika

from wire import PATIENCE


def listen(channel, queue, **options):
    """Starts a consumer and returns a function that waits for its next (method, properties, body)."""
    inbox = []
    channel.basic_consume(queue, lambda _, *message: inbox.append(message), **options)

    def next_message():
        for _ in range(PATIENCE * 10):
            if inbox:
                return inbox.pop(0)
            channel.connection.process_data_events(0.1)
        raise TimeoutError(f"nothing arrived from {queue}")

    return next_message


def subscribe(broker, exchange, *keys):
    channel = broker.pika_channel()
    queue = channel.queue_declare("", exclusive=True).method.queue
    for key in keys:
        channel.queue_bind(queue, exchange, key)
    next_message = listen(channel, queue, auto_ack=True)
    return lambda count: [next_message()[2].decode() for _ in range(count)]


def publisher_to(broker, exchange_type):
    channel, exchange = broker.pika_channel(), broker.names.exchange()
    channel.confirm_delivery()
    channel.exchange_declare(exchange, exchange_type)
    return exchange, lambda *keys: [channel.basic_publish(exchange, key, key) for key in keys]


def test_work_queue(broker, names):
    producer, stuck, diligent, queue = *(broker.pika_channel() for _ in range(3)), names.queue()
    producer.confirm_delivery()
    producer.queue_declare(queue, durable=True)
    for job in ("hard", "easy 1", "easy 2"):
        producer.basic_publish("", queue, job, pika.BasicProperties(delivery_mode=2))
    for worker in (stuck, diligent):
        worker.basic_qos(prefetch_count=1)

    assert listen(stuck, queue)()[2] == b"hard"
    next_job = listen(diligent, queue)
    for expected in (b"easy 1", b"easy 2"):
        method, _, body = next_job()
        assert (body, method.redelivered) == (expected, False)
        diligent.basic_ack(method.delivery_tag)
    stuck.connection.close()
    method, _, body = next_job()
    assert (body, method.redelivered) == (b"hard", True)


def test_publish_subscribe(broker):
    exchange, publish = publisher_to(broker, "fanout")
    early = subscribe(broker, exchange, "")
    publish("morning")
    late = subscribe(broker, exchange, "")
    publish("evening")
    assert (early(2), late(1)) == (["morning", "evening"], ["evening"])


def test_routing(broker):
    exchange, publish = publisher_to(broker, "direct")
    pager, archive = subscribe(broker, exchange, "error"), subscribe(broker, exchange, "warning", "error")
    publish("warning", "debug", "error")
    assert (pager(1), archive(2)) == (["error"], ["warning", "error"])


def test_topics(broker):
    exchange, publish = publisher_to(broker, "topic")
    failures, orders = subscribe(broker, exchange, "*.failed"), subscribe(broker, exchange, "order.#", "order.*")
    publish("order", "login.failed", "order.eu.paid", "login", "order.failed")
    assert failures(2) == ["login.failed", "order.failed"]
    assert orders(3) == ["order", "order.eu.paid", "order.failed"]


def test_rpc_by_direct_reply_to(broker, names):
    server, caller, queue = broker.pika_channel(), broker.pika_channel(), names.queue()
    server.queue_declare(queue)
    next_request = listen(server, queue, auto_ack=True)
    next_reply = listen(caller, "amq.rabbitmq.reply-to", auto_ack=True)
    for word in ("hare", "leveret"):
        caller.basic_publish(
            "", queue, word, pika.BasicProperties(reply_to="amq.rabbitmq.reply-to", correlation_id=word)
        )
        _, request, body = next_request()
        server.basic_publish(
            "", request.reply_to, body.upper(), pika.BasicProperties(correlation_id=request.correlation_id)
        )
        _, reply, body = next_reply()
        assert (reply.correlation_id, body.decode()) == (word, word.upper())
