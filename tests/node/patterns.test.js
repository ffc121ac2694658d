// The five classic messaging patterns on stock amqplib, against the broker at AMQP_URL.

import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { EventEmitter, on } from "node:events";
import { test } from "node:test";

import amqp from "amqplib";

const url = process.env.AMQP_URL ?? "amqp://guest:guest@127.0.0.1:5672/%2F";
const patience = { timeout: 30_000 };

/** A confirm channel on a connection of its own, which closes with the test. */
async function open(t, address = url) {
  const connection = await amqp.connect(address);
  t.after(() => connection.close());
  return connection.createConfirmChannel();
}

/** Starts a consumer and returns a function that waits for its next message. */
async function listen(channel, queue, options) {
  const inbox = new EventEmitter();
  const messages = on(inbox, "message");
  await channel.consume(queue, (message) => inbox.emit("message", message), options);
  return async () => (await messages.next()).value[0];
}

async function texts(next, count) {
  const messages = await Promise.all(Array.from({ length: count }, next));
  return messages.map((message) => message.content.toString());
}

async function declareExchange(channel, type) {
  const { exchange } = await channel.assertExchange(randomUUID(), type, { durable: false, autoDelete: true });
  return exchange;
}

async function subscribe(t, exchange, keys) {
  const channel = await open(t);
  const { queue } = await channel.assertQueue("", { exclusive: true });
  await Promise.all(keys.map((key) => channel.bindQueue(queue, exchange, key)));
  return listen(channel, queue, { noAck: true });
}

/** Publishes each routing key as its own body. */
function publishKeys(channel, exchange, keys) {
  for (const key of keys) channel.publish(exchange, key, Buffer.from(key));
  return channel.waitForConfirms();
}

test("a work queue feeds the free worker and takes back the job of one that quits", patience, async (t) => {
  const [boss, quitter, steady] = await Promise.all([open(t), open(t), open(t)]);
  const { queue } = await boss.assertQueue(randomUUID(), { durable: true });
  for (const job of ["a", "b", "c"]) boss.sendToQueue(queue, Buffer.from(job), { persistent: true });
  await boss.waitForConfirms();

  await Promise.all([quitter.prefetch(1), steady.prefetch(1)]);
  assert.deepEqual(await texts(await listen(quitter, queue), 1), ["a"]);
  const next = await listen(steady, queue);
  const work = async () => {
    const job = await next();
    steady.ack(job);
    return [job.content.toString(), job.fields.redelivered];
  };
  assert.deepEqual(await work(), ["b", false]);
  assert.deepEqual(await work(), ["c", false]);
  await quitter.close();
  assert.deepEqual(await work(), ["a", true]);
  assert.equal((await boss.deleteQueue(queue)).messageCount, 0);
});

test("every subscriber gets every message", patience, async (t) => {
  const publisher = await open(t);
  const exchange = await declareExchange(publisher, "fanout");
  const [one, other] = await Promise.all([subscribe(t, exchange, [""]), subscribe(t, exchange, [""])]);
  await publishKeys(publisher, exchange, ["opened", "closed"]);
  assert.deepEqual(await texts(one, 2), ["opened", "closed"]);
  assert.deepEqual(await texts(other, 2), ["opened", "closed"]);
});

test("a direct exchange routes by exact key", patience, async (t) => {
  const publisher = await open(t);
  const exchange = await declareExchange(publisher, "direct");
  const refunds = await subscribe(t, exchange, ["refunded"]);
  const ledger = await subscribe(t, exchange, ["paid", "refunded"]);
  await publishKeys(publisher, exchange, ["quoted", "paid", "refunded"]);
  assert.deepEqual(await texts(refunds, 1), ["refunded"]);
  assert.deepEqual(await texts(ledger, 2), ["paid", "refunded"]);
});

test("a topic exchange routes by pattern, one copy a queue", patience, async (t) => {
  const publisher = await open(t);
  const exchange = await declareExchange(publisher, "topic");
  const europe = await subscribe(t, exchange, ["eu.#"]);
  const cards = await subscribe(t, exchange, ["*.card.*", "#.failed"]);
  await publishKeys(publisher, exchange, ["us.wire.paid", "us.card.failed", "eu", "eu.card.paid"]);
  assert.deepEqual(await texts(europe, 2), ["eu", "eu.card.paid"]);
  assert.deepEqual(await texts(cards, 2), ["us.card.failed", "eu.card.paid"]);
});

const replyQueues = {
  "a private queue": async (channel) => (await channel.assertQueue("", { exclusive: true })).queue,
  "direct reply-to": async () => "amq.rabbitmq.reply-to",
};
for (const [route, replyQueue] of Object.entries(replyQueues)) {
  test(`a call is answered through ${route}`, patience, async (t) => {
    const [server, client] = await Promise.all([open(t), open(t)]);
    const { queue } = await server.assertQueue(randomUUID(), { exclusive: true });
    await server.consume(queue, (request) => {
      const { replyTo, correlationId } = request.properties;
      server.sendToQueue(replyTo, Buffer.from(request.content.toString().toUpperCase()), { correlationId });
      server.ack(request);
    });

    const replyTo = await replyQueue(client);
    const next = await listen(client, replyTo, { noAck: true });
    client.sendToQueue(queue, Buffer.from("hare"), { replyTo, correlationId: "call-1" });
    const reply = await next();
    assert.deepEqual([reply.properties.correlationId, reply.content.toString()], ["call-1", "HARE"]);
    await server.waitForConfirms();
  });
}

test("the frame size of older amqplib releases carries a large message", patience, async (t) => {
  const channel = await open(t, `${url}?frameMax=4096`);
  const { queue } = await channel.assertQueue("", { exclusive: true });
  const body = Buffer.alloc(100_000, "leveret");
  channel.sendToQueue(queue, body);
  const next = await listen(channel, queue, { noAck: true });
  assert.deepEqual((await next()).content, body);
  await channel.waitForConfirms();
});
