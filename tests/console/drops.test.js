import { visit } from "./browser.js";
import { broker, card, consoleTest, follow, sees, shows } from "./harness.js";

const shown = (row) => row.locator(".badge, .numeric, code");

consoleTest("drops are counted, name a message, and outlast a flood", async ({ page, vhost, channel }) => {
  await channel.assertQueue("full", { maxLength: 0 });
  channel.publish("amq.headers", "typo", Buffer.from(""), { mandatory: true, messageId: "m-1", headers: { a: "b" } });
  await channel.waitForConfirms();
  const overHttp = { routing_key: "by-http", payload: "", properties: { message_id: "h-1" } };
  await broker.api("POST", ["exchanges", vhost, "amq.direct", "publish"], overHttp);
  for (let number = 1; number <= 300; number++)
    channel.sendToQueue("full", Buffer.from(""), { messageId: `n-${number}` });
  await channel.waitForConfirms();

  await visit(page, ["latency"], { vhost });
  const rows = card(page, "Recent drops").locator("tbody tr");
  await shows(shown(rows.first()), ["maxlen", "300", "full", "n-300"]);
  await shows(rows.nth(1).locator("code"), ["by-http", "h-1"]);
  await shows(shown(rows.last()), ["unroutable", "returned", "1", "typo", "m-1"]);

  await page.setViewportSize({ width: 375, height: 700 });
  await sees(rows.last(), "guest on 127.0.0.1");

  await channel.assertQueue("late");
  await channel.bindQueue("late", "amq.headers", "", { a: "b" });
  await follow(rows.last(), "See why");
  await sees(page, "Reaches 1 queue");
});
