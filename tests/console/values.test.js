// What is typed and shown is exact, or refused.

import assert from "node:assert/strict";
import { visit } from "./browser.js";
import { broker, card, consoleTest, fill, follow, isRefused, press, sees, shows, submit } from "./harness.js";

const LONG = "1234567890123456789";
const header = (value, type = "number") => ({
  "Name of header": "id",
  "Value of header": value,
  "Type of header": type,
});

consoleTest("a long number is published, shown and traced exactly", async ({ page, vhost, channel }) => {
  await channel.assertQueue("jobs");
  await channel.bindQueue("jobs", "amq.headers", "", { id: { "!": "long", value: BigInt(LONG) } });
  await visit(page, ["map"], { vhost, exchange: "amq.headers" });
  await press(page, "Add header");
  await fill(page, header(LONG));
  await page.waitForURL((url) => decodeURIComponent(url.hash).includes(`{"id":${LONG}}`));
  await page.reload();
  await shows(page.locator(".edge-label.lit"), [`id=${LONG}`]);

  await press(page, "Send a message");
  await press(page, "Publish");
  await sees(page, "Published 1 message");
  await isRefused(page, header("9223372036854775808"), "too many digits");
  await isRefused(page, header("0.12345678901234567891"), "too many digits");
  await isRefused(page, header("[1e999]", "JSON"), "too many digits");
  await press(page.getByRole("dialog"), "Add header");
  await page.getByRole("dialog").getByLabel("Value of header").first().fill("1");
  await isRefused(page, header("2"), "“id” is given twice");
  await visit(page, ["queues", vhost, "jobs"]);
  await press(page, "Peek");
  await sees(card(page, "Messages"), `id: ${LONG}`);
});

consoleTest("a number field takes digits only, and keeps them all", async ({ page, vhost }) => {
  await visit(page, ["queues"], { vhost });
  await press(page, "Add queue");
  await page.getByText("Expiry and length").click();
  await page.getByLabel("Message TTL (ms)").pressSequentially("30s");
  await isRefused(page, { Name: "jobs" }, "“30s” is not");
  for (const typed of ["1.5", "1,000", "1e3"])
    await isRefused(page, { "Message TTL (ms)": typed }, `“${typed}” is not`);
  await submit(page, { "Message TTL (ms)": "30000", "Max bytes": LONG });
  await follow(page, "jobs");
  await sees(card(page, "Settings"), `x-max-length-bytes: ${LONG}`);
  await press(page, "Publish");
  await page.getByRole("dialog").getByText("Properties").click();
  await isRefused(page, { "Expiration (ms)": "30s" }, "“30s” is not");

  await visit(page, ["policies"], { vhost });
  await press(page, "Add policy");
  await submit(page, { Name: "p", Pattern: "none", "Max bytes": LONG });
  await press(page, "Edit");
  await submit(page, { "Max length": "7" });
  await shows(page.locator(".entries code"), ["max-length: 7", `max-length-bytes: ${LONG}`]);
});

consoleTest("a negative limit is refused", async ({ page, vhost }) => {
  await broker.api("PUT", ["vhost-limits", vhost, "max-queues"], { value: 5 });
  await visit(page, ["limits"], { vhost });
  await press(card(page, "Virtual host limits"), "Edit");
  await isRefused(page, { Value: "-5" }, "cannot be negative");
  assert.deepEqual((await broker.get("vhost-limits", vhost))[0].value, { "max-queues": 5 });
});

consoleTest("spaces at the ends of a name are seen", async ({ page, vhost, channel }) => {
  await channel.assertQueue("jobs");
  await channel.assertQueue(" jobs");
  await visit(page, ["queues"], { vhost });
  await press(page, "Add queue");
  await fill(page.getByRole("dialog"), { Name: "jobs " });
  await sees(page.getByRole("dialog"), "is part of it: jobs␣");
  await submit(page);
  await shows(page.locator("tbody .name"), ["␣jobs", "jobs", "jobs␣"]);
  await follow(page, "jobs␣");
  await shows(page.locator("h1"), ["jobs␣"]);
  await press(page, "Delete");
  await shows(page.getByRole("dialog").locator("code"), ["jobs␣"]);
  await visit(page, ["map"], { vhost });
  await sees(page.locator(".box"), "␣jobs");
});

consoleTest("what existed is not said to be declared", async ({ page, vhost, channel }) => {
  await channel.assertQueue("jobs");
  await channel.assertExchange("events", "direct");
  await channel.bindQueue("jobs", "events", "");
  await visit(page, ["map"], { vhost });
  await press(page, "Add queue");
  await submit(page, { Name: "jobs" });
  await sees(page, "The queue “jobs” already exists");
  await press(page, "Add exchange");
  await submit(page, { Name: "events" });
  await sees(page, "The exchange “events” already exists");
  await press(page, "Add binding");
  await submit(page, { "From exchange": "events", Destination: "jobs" });
  await sees(page, "That binding already exists");
  await press(page, "Add queue");
  await submit(page, { Name: "new" });
  await sees(page, "Declared the queue “new”");
});
