// The console of one node of three. The test starts the nodes itself, from LEVERET_BIN.

import assert from "node:assert/strict";
import { test } from "node:test";
import { visit } from "./browser.js";
import { card, follow, openConsole, sees, shows } from "./harness.js";
import { startNodes } from "./processes.js";

test("one node's console shows the others, and says when one is down", async (context) => {
  const [a, , c] = await startNodes(context);
  const channel = await (await c.connect("/", "far away")).createConfirmChannel();
  await channel.assertQueue("orders");
  channel.sendToQueue("orders", Buffer.from("first order"));
  await channel.waitForConfirms();

  const page = await openConsole(context, a);
  await sees(page, "The rest is of leveret@a.");

  const column = (number) => page.locator(`tbody td:nth-child(${number})`);
  await visit(page, ["queues"]);
  await shows(column(2), ["c"]);
  await visit(page, ["connections"]);
  await shows(column(2), ["far away"]);
  await shows(column(3), ["c"]);
  await visit(page, ["nodes"]);
  await shows(page.locator("tbody .state"), ["running", "running", "running"]);
  await follow(page, "leveret@c");
  await sees(card(page, "Largest holders of memory"), "orders");

  await c.kill();
  await sees(page.getByRole("alert"), "leveret@c is down.");
  await sees(page, "This node does not answer");
  await visit(page, ["nodes"]);
  await shows(page.locator("tbody .state"), ["running", "running", "down"]);
  await visit(page, ["queues"]);
  await shows(column(2), ["c down"]);
  await follow(page, "orders");
  await sees(page, "Its node, leveret@c, does not answer.");
  assert.doesNotMatch(await page.locator("main").innerText(), /undefined|NaN/);

  const near = await (await a.connect("/", "near")).createConfirmChannel();
  await near.assertQueue("payments", { arguments: { "x-queue-type": "quorum" } });
  await visit(page, ["queues", "/", "payments"]);
  await sees(card(page, "Members"), "leader");
  await sees(card(page, "Members"), "offline");
  assert.doesNotMatch(await page.locator("main").innerText(), /undefined|NaN/);
});
