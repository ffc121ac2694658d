// An import says first where it goes and what it would do.

import assert from "node:assert/strict";
import { test } from "node:test";
import { logIn, visit } from "./browser.js";
import {
  broker,
  card,
  consoleTest,
  depth,
  fillQueue,
  isRefused,
  openConsole,
  press,
  sees,
  submit,
  upload,
} from "./harness.js";
import { startBroker } from "./processes.js";

const SHORT = { name: "short", pattern: ".*", "apply-to": "queues", definition: { "max-length": 10 } };

test("one vhost's export, sent to the whole broker, names “/” and the messages that it would drop", async (context) => {
  const own = await startBroker(context);
  await own.addVhost("shop");
  await own.api("PUT", ["policies", "shop", "short"], SHORT);
  const channel = await (await own.connect("/")).createConfirmChannel();
  await channel.assertQueue("orders");
  await fillQueue(channel, "orders", 50);
  const page = await openConsole(context, own);
  await visit(page, ["definitions"]);

  const dialog = await upload(page, await own.get("definitions", "shop"));
  await sees(dialog, "name no virtual host, as the export of a single one does. They go into “/”.");
  await sees(dialog, "“orders” in “/”: max-length: none → 10");
  await sees(dialog, "40 of its 50 messages will be dropped at once.");
  await press(dialog, "Cancel");
  assert.deepEqual([await depth(channel, "orders"), await own.get("policies", "/")], [50, []]);
});

consoleTest("a whole broker's file, sent to one vhost, says what is merged and left out", async ({ page, vhost }) => {
  const queues = ["eu", "us"].map((name) => ({ vhost: name, name: `orders-${name}` }));
  await visit(page, ["definitions"], { vhost });
  const dialog = await upload(page, { vhosts: [{ name: "eu" }, { name: "us" }], users: [{ name: "ada" }], queues });
  await sees(dialog, `What it has for “eu”, “us” is all put into “${vhost}”.`);
  await sees(dialog, "its users, vhosts are left out");
  await submit(page);
  await sees(card(page, "Result"), `into the virtual host “${vhost}”, with 2 warnings. It loaded queues: 2.`);
  await sees(card(page, "Warnings").getByRole("row", { name: "users" }), "passes over this list");
});

consoleTest("a preview that is out of date is shown again before the import", async ({ page, vhost, channel }) => {
  await visit(page, ["definitions"], { vhost });
  const dialog = await upload(page, { policies: [SHORT] });
  await sees(dialog, "It loads policies: 1.");
  await channel.assertQueue("late");
  await isRefused(page, {}, "has changed since the preview");
  await sees(dialog, "“late” in");
  await fillQueue(channel, "late", 12);
  await isRefused(page, {}, "has changed since the preview");
  await sees(dialog, "2 of its 12 messages will be dropped");
  assert.deepEqual(await broker.get("policies", vhost), []);
  // A count that only moves asks for no second look, or a busy broker would take no import.
  await fillQueue(channel, "late", 1);
  await submit(page);
  assert.equal(await depth(channel, "late"), 10);
});

consoleTest("a preview says that a shovel starts to take messages", async ({ page, vhost }) => {
  const uri = `amqp:///${vhost}`;
  const value = { "src-uri": uri, "src-queue": "in", "dest-uri": uri, "dest-queue": "out" };
  await visit(page, ["definitions"], { vhost });
  await sees(await upload(page, { parameters: [{ component: "shovel", name: "mover", value }] }), "It has 1 shovel.");
});

consoleTest("a chosen vhost that the console does not know stays the target", async ({ page, vhost }) => {
  await visit(page, ["definitions"], { vhost: `${vhost}-new` });
  assert.equal(await page.getByLabel("Import into").inputValue(), `${vhost}-new`);
});

test("an import that ends one's own login warns of it, and still shows its result", async (context) => {
  const page = await openConsole(context, await startBroker(context));
  await visit(page, ["definitions"]);
  const users = [{ name: "guest", password: "another", tags: ["administrator"] }];
  await sees(await upload(page, { users, queues: [{ vhost: "/", name: "amq.mine" }] }), "It replaces your own user");
  await submit(page);
  await sees(page, "Your login has ended");
  await sees(card(page, "Result"), "Imported shop.json");
  await sees(card(page, "Warnings"), "amq.mine");
  await logIn(page, "guest", "another");
  await sees(card(page, "Warnings"), "amq.mine");
  assert.equal(await page.getByRole("dialog").count(), 0);
});
