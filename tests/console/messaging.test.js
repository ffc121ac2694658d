import assert from "node:assert/strict";
import { visit } from "./browser.js";
import { broker, card, consoleTest, figure, fill, follow, press, sees, shows, submit } from "./harness.js";

const lit = (page) => page.locator(".box.lit strong");

consoleTest("a topic topology is built on the map, traced and used", async ({ page, vhost, channel }) => {
  await visit(page, ["map"], { vhost });
  await sees(page, "Nothing is routed here yet");
  await press(page, "Add exchange");
  await submit(page, { Name: "events", Type: "topic" });
  for (const [queue, key] of [
    ["europe", "eu.#"],
    ["orders", "*.order"],
  ]) {
    await press(page, "Add queue");
    await submit(page, { Name: queue });
    await press(page, "Add binding");
    await submit(page, { "Binding key": key });
  }

  await fill(page, { "Routing key": "eu.order" });
  await shows(lit(page), ["events", "europe", "orders"]);
  await fill(page, { "Routing key": "us.refund" });
  await sees(page, "Reaches no queue");
  await shows(page.locator(".box.stuck strong"), ["events"]);
  await fill(page, { "Routing key": "us.order" });
  await shows(page.locator(".edge-label.lit"), ["*.order"]);
  await page.waitForURL(/key=us.order/);
  await page.reload();
  await shows(lit(page), ["events", "orders"]);

  await press(page, "Send a message");
  await fill(page.getByRole("dialog"), { Body: "hello" });
  await press(page, "Publish");
  await sees(page, "Published 1 message");
  assert.equal(String((await channel.get("orders")).content), "hello");
  assert.equal(await channel.get("europe"), false);

  await press(page, "Close");
  await press(card(page, "Bindings of orders").getByRole("row", { name: "*.order" }), "Unbind");
  await submit(page);
  await sees(page, "Reaches no queue");
});

consoleTest("the map follows headers, alternate exchanges and cycles", async ({ page, vhost, channel }) => {
  await channel.assertExchange("documents", "headers", { alternateExchange: "rest" });
  await channel.assertExchange("rest", "fanout");
  await channel.assertQueue("large", { deadLetterExchange: "rest" });
  await channel.assertQueue("other");
  await channel.bindQueue("large", "documents", "", { pages: 100 });
  await channel.bindQueue("other", "rest", "");
  await channel.bindExchange("documents", "rest", "");
  await visit(page, ["map"], { vhost, exchange: "documents" });
  await shows(lit(page), ["documents", "rest", "other"]);
  await shows(page.locator(".edge-label.lit"), ["if unmatched"]);
  await shows(page.locator(".edge-label.dead-letter"), ["dead letters"]);
  await press(page, "Add header");
  await fill(page, { "Name of header": "pages", "Value of header": "100", "Type of header": "number" });
  await shows(lit(page), ["documents", "large"]);
});

consoleTest("a large vhost is paged, filtered, sorted, and mapped in part", async ({ page, vhost, channel }) => {
  const names = Array.from({ length: 120 }, (_, index) => `q${String(index).padStart(3, "0")}`);
  const queues = names.map((name) => ({ name, durable: true, auto_delete: false, arguments: {} }));
  await broker.api("POST", ["definitions", vhost], { queues });
  await channel.bindQueue("q077", "amq.topic", "#");
  channel.sendToQueue("q113", Buffer.from("deepest"));
  await channel.waitForConfirms();

  const rows = page.locator("tbody .name");
  await visit(page, ["queues"], { vhost });
  await press(page, "Next");
  await shows(rows, names.slice(50, 100));
  await page.keyboard.press("/");
  await page.keyboard.type("q11");
  await shows(rows, names.slice(110));
  await press(page, "Ready");
  await shows(rows.first(), ["q113"]);
  await page.reload();
  await sees(page, "1–10 of 10");
  await shows(rows.first(), ["q113"]);

  await follow(page, "Routing map");
  await press(page, "Find");
  await submit(page, { Name: "q077" });
  await sees(page, "what lies around q077");
  await shows(page.locator(".box strong"), ["amq.topic", "q077"]);
});

consoleTest("a message is published, peeked at, got and purged", async ({ page, vhost, channel }) => {
  await channel.assertQueue("jobs");
  await visit(page, ["queues", vhost, "jobs"]);
  await press(page, "Publish");
  const dialog = page.getByRole("dialog");
  await press(dialog, "Add header");
  await dialog.getByText("Properties").click();
  await fill(dialog, {
    Body: '{"id":12345678901234567890,"tags":[]}',
    "Name of header": "attempt",
    "Value of header": "3",
    "Type of header": "number",
    "Correlation ID": "c-1",
  });
  for (const outcome of ["Published 1 message.", "Published 2 messages."]) {
    await press(dialog, "Publish");
    await sees(dialog, outcome);
  }
  await page.keyboard.press("Escape");
  await shows(figure(page, "Ready"), ["2"]);

  await press(page, "Peek");
  await shows(page.locator("details[open] pre"), ['{\n  "id": 12345678901234567890,\n  "tags": []\n}']);
  await sees(page, "attempt: 3");
  const { fields, properties } = await channel.get("jobs", { noAck: true });
  assert.deepEqual([fields.redelivered, properties.headers, properties.correlationId], [false, { attempt: 3 }, "c-1"]);

  await press(page, "Get");
  await press(dialog, "Get");
  await sees(dialog, "correlation_id: c-1");
  await press(dialog, "Close");

  await press(page, "Purge");
  await page.keyboard.press("Enter");
  await dialog.waitFor({ state: "detached" });
  assert.equal((await channel.checkQueue("jobs")).messageCount, 1, "Enter alone cancels");
  await press(page, "Purge");
  await submit(page);
  await shows(figure(page, "Ready"), ["0"]);
});

consoleTest("a dead letter shows its history, and a drop why it was lost", async ({ page, vhost, channel }) => {
  await channel.assertQueue("parked");
  await channel.bindQueue("parked", "amq.fanout", "");
  await visit(page, ["queues"], { vhost });
  await press(page, "Add queue");
  await page.getByText("Expiry and length").click();
  await page.getByText("Dead letters and retries").click();
  await submit(page, { Name: "full", "Max length": "0", "Dead-letter exchange": "amq.fanout" });
  channel.sendToQueue("full", Buffer.from([0xff, 0x00]));
  channel.publish("amq.topic", "lost.key", Buffer.from(""));
  await channel.waitForConfirms();

  await follow(page, "parked");
  await shows(figure(page, "Ready"), ["1"]);
  await press(page, "Peek");
  await shows(card(page, "Messages").locator("td:nth-child(-n+3), pre"), ["full", "maxlen", "1", "/wA="]);

  await follow(page, "Latency");
  await follow(card(page, "Recent drops").getByRole("row", { name: "lost.key" }), "See why");
  await sees(page, "Reaches no queue");
});

consoleTest(
  "a refusal shows the broker's reason, and keeps the form",
  async ({ page, vhost, channel, expectError }) => {
    expectError(/400.*api\/queues/);
    await channel.assertQueue("jobs", { maxLength: 5 });
    await visit(page, ["queues"], { vhost });
    await press(page, "Add queue");
    const dialog = page.getByRole("dialog");
    await fill(dialog, { Name: "jobs" });
    await press(dialog, "Add queue");
    await sees(dialog.getByRole("alert"), "x-max-length");
    assert.equal(await dialog.getByLabel("Name").inputValue(), "jobs");
  },
);

consoleTest(
  "a queue with markup for a name works everywhere and stays text",
  async ({ page, vhost, channel, expectError }) => {
    const name = "<img src=x onerror=alert(1)>/%ü";
    const staysText = async (scope) => {
      await sees(scope, name);
      assert.equal(await page.locator("img:not([src$='icon.svg'])").count(), 0);
    };
    await visit(page, ["queues"], { vhost });
    await press(page, "Add queue");
    await submit(page, { Name: name });
    await fill(page, { "Filter queues": name });
    await staysText(page.getByRole("table"));
    await follow(page, name);
    await page.reload();
    await staysText(page.getByRole("heading", { level: 1 }));

    await press(page, "Add binding");
    await submit(page, { "From exchange": "amq.direct", "Binding key": name });
    await press(page, "Publish");
    await press(page, "Add header");
    await fill(page.getByRole("dialog"), { Body: name, "Name of header": name, "Value of header": name });
    await press(page.getByRole("dialog"), "Publish");
    await sees(page, "Published 1 message");
    await press(page, "Close");
    await press(page, "Peek");
    await staysText(page.getByLabel("Body"));

    await press(page, "Show on map");
    await fill(page, { Exchange: "amq.direct", "Routing key": name });
    await shows(lit(page), ["amq.direct", name]);
    await staysText(page.locator(".edge-label"));

    await new Promise((resolve) => channel.consume(name, resolve, { consumerTag: name, noAck: true }));
    for (const view of [["consumers"], ["latency"], ["exchanges", vhost, "amq.direct"]]) {
      await visit(page, view, { vhost });
      await staysText(page.getByRole("main"));
    }
    await press(page, "Unbind");
    await submit(page);
    await sees(page, "No bindings");

    // A refresh can be under way while the queue goes.
    expectError(/404.*api\/queues/);
    await visit(page, ["queues", vhost, name]);
    for (const action of ["Purge", "Delete"]) {
      await press(page, action);
      await staysText(page.getByRole("dialog"));
      await submit(page);
    }
    await sees(page, "No queues");
  },
);

consoleTest("a name that the browser would resolve deletes nothing else", async ({ page, vhost, channel }) => {
  await channel.assertQueue(".");
  await channel.assertQueue("contents");
  await visit(page, ["queues", vhost, "."]);
  await press(page, "Purge");
  await press(page.getByRole("dialog"), "Purge");
  await sees(page.getByRole("dialog"), "cannot address");
  assert.equal((await channel.checkQueue("contents")).queue, "contents");
});

consoleTest("an x-death that a client made up is shown as a plain header", async ({ page, vhost, channel }) => {
  await channel.assertQueue("q");
  channel.sendToQueue("q", Buffer.from("body"), { headers: { "x-death": [{ queue: "q", count: { toString: 1 } }] } });
  await channel.waitForConfirms();
  await visit(page, ["queues"], { vhost });
  await follow(page, "q");
  await press(page, "Peek");
  await shows(card(page, "Messages").locator("pre"), ["body"]);
});
