// A small shop's messaging, with traffic: something to show in every view.

const TICK_MILLIS = 50;
const TO_DEAD_LETTERS = { deadLetterExchange: "dead-letters" };

const QUEUES = [
  ["billing", "events", ["*.order.paid", "*.refund.#"], TO_DEAD_LETTERS],
  ["shipping.eu", "events", ["eu.order.*"], { arguments: { "x-queue-type": "quorum" } }],
  ["shipping.us", "events", ["us.order.*"], { arguments: { "x-queue-type": "quorum" } }],
  ["search-index", "events", ["*.product.#"], { maxLength: 100_000 }],
  ["email", "notifications", [""], {}],
  ["push", "notifications", [""], { messageTtl: 60_000 }],
  ["unrouted", "fallback", [""], { maxLength: 1000 }],
  ["parked", "dead-letters", [""], {}],
];
const CONSUMERS = { billing: 3, "shipping.eu": 2, "shipping.us": 1, "search-index": 1, email: 2, push: 1 };
const KEYS = ["eu.order.paid", "us.order.created", "eu.product.changed", "eu.order.created", "us.order.paid"];

/** Declares the shop in a vhost and sets it going. Returns a function that stops it. */
export async function openShop(broker, vhost) {
  const storefront = await broker.connect(vhost, "storefront");
  const channel = await storefront.createConfirmChannel();
  await channel.assertExchange("events", "topic", { alternateExchange: "fallback" });
  await Promise.all(
    ["notifications", "fallback", "dead-letters"].map((name) => channel.assertExchange(name, "fanout")),
  );
  await channel.bindExchange("notifications", "events", "*.order.paid");
  for (const [queue, exchange, keys, options] of QUEUES) {
    await channel.assertQueue(queue, options);
    await Promise.all(keys.map((key) => channel.bindQueue(queue, exchange, key)));
  }
  const policy = { pattern: "^shipping\\.", "apply-to": "queues", definition: { "max-length": 50_000 } };
  await broker.api("PUT", ["policies", vhost, "bounded-shipping"], policy);

  const workers = await Promise.all(
    Object.entries(CONSUMERS).map(([queue, count]) => work(broker, vhost, queue, count)),
  );

  let [tick, order] = [0, 0];
  const send = (exchange, key) => {
    const body = Buffer.from(JSON.stringify({ order: ++order, total: 49.9, items: [{ sku: "A-17", quantity: 2 }] }));
    channel.publish(exchange, key, body, {
      contentType: "application/json",
      persistent: order % 50 === 0,
      headers: { source: "web" },
    });
  };
  const timer = setInterval(() => {
    const burst = 12 + 5 * Math.sin(tick / 90) + 2 * Math.sin(tick / 23);
    for (let sent = 0; sent < burst; sent++) send("events", KEYS[order % KEYS.length]);
    if (tick % 20 === 0) send("events", "eu.odrer.paid");
    if (tick++ % 100 === 0) send("amq.direct", "nobody");
  }, TICK_MILLIS);

  return async () => {
    clearInterval(timer);
    await Promise.all([storefront, ...workers].map((connection) => connection.close()));
  };
}

async function work(broker, vhost, queue, count) {
  const connection = await broker.connect(vhost, `${queue}-worker`);
  const channel = await connection.createChannel();
  await channel.prefetch(50);
  let [seen, isOpen] = [0, true];
  const settle = (message) =>
    queue === "billing" && seen++ % 200 === 0 ? channel.reject(message, false) : channel.ack(message);
  await Promise.all(
    Array.from({ length: count }, () => channel.consume(queue, (message) => message && isOpen && settle(message))),
  );
  return {
    close() {
      isOpen = false;
      return connection.close();
    },
  };
}

/** The address of every view, once the shop is open. */
export async function everyView(broker, vhost) {
  const [channel] = await broker.get("vhosts", vhost, "channels");
  const lists = ["map", "latency", "nodes", "queues", "exchanges", "connections", "channels", "consumers"];
  return [
    [],
    ...[...lists, "policies", "links", "users", "vhosts", "limits", "definitions"].map((name) => [name]),
    ["queues", vhost, "billing"],
    ["exchanges", vhost, "events"],
    ["exchanges", vhost, "amq.default"],
    ["connections", channel.connection_details.name],
    ["channels", channel.name],
    ["nodes", channel.node],
    ["users", broker.username],
    ["vhosts", vhost],
  ];
}
