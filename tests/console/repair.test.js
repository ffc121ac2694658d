import assert from "node:assert/strict";
import { visit } from "./browser.js";
import { consoleTest, depth, fill, press, sees, shows } from "./harness.js";

const MATCH = "Only those that match";

async function openRepair(page, vhost, queue) {
  await visit(page, ["queues", vhost, queue]);
  await press(page, "Find and repair");
  return page.getByRole("dialog");
}

async function start(dialog, values, outcome) {
  await fill(dialog, values);
  await press(dialog, "Start");
  await sees(dialog, outcome);
}

consoleTest("dead letters are found, discarded, moved and sent back", async ({ page, vhost, channel, expectError }) => {
  await channel.assertQueue("dead");
  await channel.assertQueue("small", { maxLength: 1, overflow: "reject-publish" });
  await channel.assertQueue("work", { deadLetterExchange: "", deadLetterRoutingKey: "dead" });
  for (const [id, body] of ["<b>poison</b>", "odd one", "odd two", "good"].entries()) {
    channel.sendToQueue("work", Buffer.from(body), { messageId: String(id) });
    await channel.waitForConfirms();
    channel.reject(await channel.get("work"), false);
  }
  while ((await depth(channel, "dead")) < 4);

  const dialog = await openRepair(page, vhost, "dead");
  await start(dialog, { [MATCH]: "body=poison\nmessage_id=0" }, "Found 1 message.");
  await shows(dialog.locator("pre"), ["<b>poison</b>"]);
  await start(dialog, { "What to do": "discard" }, "Discarded 1 message.");
  expectError(/400/);
  await start(dialog, { [MATCH]: "" }, "a discard needs a match");
  const move = { "What to do": "move", "To queue": "small", [MATCH]: "body=odd" };
  await start(dialog, move, /Moved 1 message\. Then it stopped: queue 'small'.* is full/);
  await start(dialog, { "What to do": "redrive", [MATCH]: "" }, "Sent back 2 messages.");
  assert.deepEqual(await Promise.all(["dead", "small", "work"].map((queue) => depth(channel, queue))), [0, 1, 2]);
});

consoleTest("a long repair shows its progress, and stops when asked", async ({ page, vhost, channel }) => {
  await channel.assertQueue("deep");
  // The answers are made up, since a real queue would have to be very deep to last.
  let requests = 0;
  const stretch = { total: 1_000_000, examined: 10, count: 1, next: "on", stopped: null, unacked: 0 };
  await page.route("**/deep/redrive", (route) => ++requests && route.fulfill({ json: stretch }));
  const dialog = await openRepair(page, vhost, "deep");
  await start(dialog, { "What to do": "redrive" }, /Looked at [\d,]+ of 1,000,000/);
  await dialog.getByRole("button", { name: "Stop" }).dispatchEvent("click");
  await sees(dialog, "Stopped.");
  await sees(dialog, `Sent back ${requests.toLocaleString("en")} message`);
});

consoleTest("a stream can only be searched", async ({ page, vhost, channel }) => {
  await channel.assertQueue("events", { arguments: { "x-queue-type": "stream" } });
  for (const body of ["one", "two"]) channel.sendToQueue("events", Buffer.from(body));
  await channel.waitForConfirms();
  await visit(page, ["queues", vhost, "events"]);
  await press(page, "Find");
  const dialog = page.getByRole("dialog");
  await shows(dialog.getByLabel("What to do").locator("option"), ["Find messages"]);
  await start(dialog, { [MATCH]: "body=two" }, "Found 1 message.");
});
