import assert from "node:assert/strict";
import { visit } from "./browser.js";
import { card, consoleTest, press, sees, shows } from "./harness.js";

const TIME = /^[\d.]+ (µs|ms|s)$/;

consoleTest(
  "a backlog and a stuck consumer come first, and peek names the holder",
  async ({ page, vhost, channel }) => {
    const names = ["abandoned", "hung", "healthy"];
    for (const name of names) await channel.assertQueue(name);
    await channel.consume("hung", () => {}, { consumerTag: "stuck-worker" });
    await channel.consume("healthy", (message) => channel.ack(message), { consumerTag: "fast-worker" });
    for (const name of names) {
      channel.sendToQueue(name, Buffer.from("m"));
      await channel.waitForConfirms();
    }

    await visit(page, ["latency"], { vhost });
    await shows(card(page, "Slowest queues").locator("tbody .name"), names);
    await shows(card(page, "Slowest consumers").locator("tbody code"), ["stuck-worker"]);

    await visit(page, ["consumers"], { vhost });
    const times = (tag) => page.getByRole("row").filter({ hasText: tag }).locator("td:nth-last-child(-n + 2)");
    const [fast, stuck] = [await times("fast-worker").allTextContents(), await times("stuck-worker").allTextContents()];
    assert.deepEqual(
      [...fast, ...stuck].map((text) => TIME.test(text)),
      [true, false, false, true],
    );
    const feeder = setInterval(() => channel.sendToQueue("healthy", Buffer.from("m")), 100);
    const rate = (tag) => page.getByRole("row").filter({ hasText: tag }).locator("td[data-title=Rate]");
    await sees(rate("fast-worker"), /[1-9]/).finally(() => clearInterval(feeder));
    await shows(rate("stuck-worker"), ["0/s"]);

    await visit(page, ["queues", vhost, "hung"]);
    await sees(page, /^Percentiles cover the last \d+ s\.$/);
    await press(card(page, "Messages"), "Unacked");
    await sees(card(page, "Messages"), "stuck-worker");
  },
);

consoleTest("the history shows an incident that is over, at any span and time", async ({ page, vhost, channel }) => {
  await channel.assertQueue("orders");
  channel.sendToQueue("orders", Buffer.from("m"));
  await visit(page, ["latency"], { vhost });
  const worst = card(page, "Furthest behind");
  await sees(worst, "orders");
  const minute = (await worst.locator("td").last().innerText()).slice(0, 16).replace(" ", "T");
  await channel.purgeQueue("orders");
  await sees(page, "No queue is behind");

  for (const span of ["1 h", "1 day"]) {
    await press(page, span);
    await page.getByRole("button", { name: span, pressed: true }).waitFor();
    await sees(worst, "orders");
  }
  await press(page, "5 min");
  await page.getByLabel("Around").fill("2020-01-01T14:03");
  await sees(worst, "No queue was behind in this time.");
  await page.getByLabel("Around").fill(minute);
  await sees(worst, "orders");
});
