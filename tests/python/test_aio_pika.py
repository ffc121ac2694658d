"""An asyncio application on aio-pika, which reconnects and declares everything again by itself."""

import asyncio
import socket

import aio_pika

from wire import PATIENCE


async def ride_out_a_restart(broker, start_broker):
    async with await aio_pika.connect_robust(broker.url, reconnect_interval=0.1) as connection:
        reconnected, inbox = asyncio.Event(), asyncio.Queue()
        connection.reconnect_callbacks.add(lambda *_: reconnected.set())
        channel = await connection.channel()
        await channel.set_qos(prefetch_count=1)
        exchange = await channel.declare_exchange("events", aio_pika.ExchangeType.TOPIC)
        queue = await channel.declare_queue("orders", durable=True)
        await queue.bind(exchange, "order.*")
        await queue.consume(inbox.put)

        await exchange.publish(aio_pika.Message(b"before", delivery_mode=2), "order.new")
        seen = [await inbox.get()]
        broker.process.terminate()
        await asyncio.to_thread(broker.process.wait)
        await asyncio.to_thread(start_broker, address=broker.address)
        await reconnected.wait()
        await exchange.publish(aio_pika.Message(b"after"), "order.paid")
        for _ in range(2):
            seen.append(await inbox.get())
            await seen[-1].ack()
        return [(message.body, message.redelivered) for message in seen]


def test_robust_connection_rides_out_a_restart(start_broker):
    # A socket that is only bound lets a broker listen, and keeps the port from others while none does.
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        broker = start_broker(address=f"127.0.0.1:{reserved.getsockname()[1]}")
        seen = asyncio.run(asyncio.wait_for(ride_out_a_restart(broker, start_broker), 6 * PATIENCE))
    assert seen == [(b"before", False), (b"before", True), (b"after", False)]
