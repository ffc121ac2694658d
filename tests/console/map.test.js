// The map of a large vhost, and what its labels and its verdict say.

import assert from "node:assert/strict";
import { visit } from "./browser.js";
import { broker, card, consoleTest, follow, press, sees, shows, submit } from "./harness.js";

const numbered = (prefix, count) =>
  Array.from({ length: count }, (_, index) => `${prefix}${String(index).padStart(2, "0")}`);
const queuesNamed = (names) => names.map((name) => ({ name }));
const binding = (source, destination, key) => ({ source, destination, destination_type: "queue", routing_key: key });
/** Enough to make the map show only a part. */
const FILLERS = queuesNamed(numbered("filler-", 50));
const titles = (page, kind) => page.locator(`.box.${kind} strong`);

consoleTest("a large map shows what feeds a dead-letter or alternate exchange", async ({ page, vhost }) => {
  await broker.api("POST", ["definitions", vhost], {
    queues: [
      ...FILLERS,
      { name: "by-argument", arguments: { "x-dead-letter-exchange": "rest" } },
      { name: "by-policy" },
    ],
    exchanges: [
      { name: "rest", type: "fanout" },
      { name: "events", type: "topic", arguments: { "alternate-exchange": "rest" } },
    ],
    policies: [{ name: "p", pattern: "by-policy", definition: { "dead-letter-exchange": "rest" } }],
  });
  await visit(page, ["map"], { vhost, selected: "exchange:rest" });
  await shows(titles(page, "queue"), ["by-argument", "by-policy"]);
  await shows(titles(page, "exchange"), ["events", "rest"]);
  await shows(page.locator(".edge-label"), ["if unmatched", "dead letters", "dead letters"]);
});

consoleTest("a source is not hidden behind another's bindings, and more can be shown", async ({ page, vhost }) => {
  await broker.api("POST", ["definitions", vhost], {
    queues: [...FILLERS, { name: "jobs" }],
    exchanges: ["busy", "quiet"].map((name) => ({ name, type: "direct" })),
    bindings: [
      ...numbered("key-", 250).map((key) => binding("busy", "jobs", key)),
      ...[{ name: "jobs" }, ...FILLERS.slice(0, 20)].map(({ name }) => binding("quiet", name, "one")),
    ],
  });
  await visit(page, ["map"], { vhost, selected: "queue:jobs" });
  await shows(titles(page, "exchange"), ["busy", "quiet"]);
  await page.getByTitle("quiet").click();
  await sees(page, "without 9 of its neighbours");
  await press(page, "Show more");
  await shows(titles(page, "queue"), [...numbered("filler-", 20), "jobs"]);
});

consoleTest("Find scrolls to its box, also away from a lit one", async ({ page, vhost }) => {
  const names = numbered("q", 38);
  const bindings = names.map((name) => binding("amq.direct", name, name));
  await broker.api("POST", ["definitions", vhost], { queues: queuesNamed(names), bindings });
  await visit(page, ["map"], { vhost, exchange: "amq.direct", key: "q00" });
  for (const name of ["q37", "q02"]) {
    await press(page, "Find");
    await submit(page, { Name: name });
    await page.waitForFunction((title) => {
      const box = document.querySelector(`.box[title=${title}]`);
      const { x, y, width, height } = box.getBoundingClientRect();
      return box.contains(document.elementFromPoint(x + width / 2, y + height / 2));
    }, name);
  }
});

consoleTest("long names can be told apart", async ({ page, vhost }) => {
  const long = numbered("company.orders.fulfilment.region-", 12);
  const longer = numbered("company.orders.fulfilment.warehouse.region-", 12).map(
    (name) => `${name}.${"tail.".repeat(12)}`,
  );
  await broker.api("POST", ["definitions", vhost], { queues: queuesNamed([...long, ...longer]) });
  await visit(page, ["map"], { vhost });
  const shown = await titles(page, "queue").evaluateAll((all) =>
    all.filter((it) => it.scrollWidth <= it.clientWidth).map((it) => it.textContent),
  );
  assert.deepEqual(shown.slice(0, 12), long);
  assert.equal(new Set(shown).size, 24);
});

consoleTest(
  "a label has what its exchange looks at, and an internal one takes nothing",
  async ({ page, vhost, channel }) => {
    await channel.assertExchange("inner", "headers", { internal: true });
    await channel.assertQueue("reports");
    await channel.bindQueue("reports", "inner", "ignored", { "x-match": "any", format: "pdf", pages: 3 });
    await channel.bindQueue("reports", "amq.fanout", "ignored");
    await visit(page, ["map"], { vhost, exchange: "inner", headers: '{"pages":3}' });
    await shows(page.locator(".edge-label"), ["format=pdf | pages=3"]);
    await sees(page, "Clients cannot publish here.");
    assert.doesNotMatch(await page.locator(".verdict").innerText(), /Reaches/);
  },
);

consoleTest("a drop names its sender on a phone, and “See why” keeps its headers", async ({ page, vhost, channel }) => {
  channel.publish("amq.headers", "lost", Buffer.from(""), { headers: { format: "doc" } });
  await channel.waitForConfirms();
  await page.setViewportSize({ width: 375, height: 800 });
  await visit(page, ["latency"], { vhost });
  const drops = card(page, "Recent drops");
  await sees(drops, `${broker.username} on`);
  assert.equal(await drops.locator(".scroller").evaluate((it) => it.scrollWidth - it.clientWidth), 0);
  await follow(drops, "See why");
  assert.equal(await page.getByLabel("Value of header").inputValue(), "doc");
});
