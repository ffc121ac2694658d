// Dead-letter and alternate exchanges, which may be named without existing.

import assert from "node:assert/strict";
import { visit } from "./browser.js";
import {
  broker,
  card,
  consoleTest,
  figure,
  fill,
  fillQueue,
  follow,
  isRefused,
  press,
  sees,
  shows,
  submit,
} from "./harness.js";

consoleTest(
  "a missing one is warned of on the form, the list, the page and the map",
  async ({ page, vhost, channel }) => {
    const dialog = page.getByRole("dialog");
    await visit(page, ["queues"], { vhost });
    await press(page, "Add queue");
    await page.getByText("Dead letters and retries").click();
    await fill(dialog, { Name: "jobs", "Dead-letter exchange": "amq.default" });
    await sees(dialog, "“amq.default” does not exist");
    await submit(page);
    await sees(page.getByRole("row", { name: "jobs" }), "DLX missing");
    await follow(page, "jobs");
    await sees(page.getByRole("main"), "“amq.default” does not exist, so dead letters go nowhere");
    assert.equal(await page.getByRole("link", { name: "amq.default" }).count(), 0);

    await visit(page, ["exchanges"], { vhost });
    await press(page, "Add exchange");
    await fill(dialog, { Name: "events", "Alternate exchange": "rest" });
    await sees(dialog, "“rest” does not exist");
    await submit(page);
    await follow(page, "events");
    await sees(page.getByRole("main"), "“rest” does not exist");
    await press(page, "Show on map");
    await shows(page.locator(".box.missing strong"), ["rest", "amq.default"]);
    await sees(page.locator(".verdict"), "“rest” does not exist");
    await channel.assertExchange("rest", "fanout");
    await shows(page.locator(".box.missing strong"), ["amq.default"]);
  },
);

consoleTest("the default exchange can be chosen for dead letters", async ({ page, vhost, channel }) => {
  await channel.assertQueue("parked");
  const toParked = { "Use the default exchange": true, "Dead-letter routing key": "parked" };
  await visit(page, ["queues"], { vhost });
  await press(page, "Add queue");
  await page.getByText("Dead letters and retries").click();
  await submit(page, { Name: "jobs", ...toParked });
  await fillQueue(channel, "jobs", 1, { expiration: "0" });
  await follow(page, "parked");
  await shows(figure(page, "Ready"), ["1"]);

  await visit(page, ["policies"], { vhost });
  await press(page, "Add policy");
  await submit(page, { Name: "p", Pattern: "none", "Dead-letter exchange": "lost" });
  await sees(card(page, "Policies"), "“lost” does not exist");
  await press(page, "Edit");
  await submit(page, toParked);
  await press(page, "Edit");
  await submit(page, { Priority: "2" });
  const { definition } = await broker.get("policies", vhost, "p");
  assert.deepEqual(definition, { "dead-letter-exchange": "", "dead-letter-routing-key": "parked" });
});

consoleTest("a policy for an alternate exchange applies to exchanges", async ({ page, vhost, channel }) => {
  await channel.assertExchange("events", "topic");
  await visit(page, ["policies"], { vhost });
  await press(page, "Add policy");
  await submit(page, { Name: "rest", Pattern: "^events$", "Alternate exchange": "amq.fanout" });
  assert.equal((await broker.get("exchanges", vhost, "events")).alternate_exchange, "amq.fanout");
  await press(page, "Edit");
  await isRefused(page, { "Applies to": "queues" }, "alternate-exchange has no effect on queues");
  const definition = { "alternate-exchange": "amq.fanout" };
  await broker.api("PUT", ["policies", vhost, "rest"], { pattern: "x", "apply-to": "queues", definition });
  await sees(card(page, "Policies"), "alternate-exchange has no effect");
});
