// No action does more than its words say, and none runs twice.

import assert from "node:assert/strict";
import { logIn, visit } from "./browser.js";
import {
  broker,
  card,
  consoleTest,
  depth,
  figure,
  fill,
  fillQueue,
  isRefused,
  press,
  sees,
  shows,
  submit,
} from "./harness.js";

const RETRIES = { "x-delayed-retry-min": 3_600_000 };
const REJECT = { Afterwards: "Reject them, as dead letters" };

consoleTest(
  "delayed messages are counted in the lists, the overview and the dialogs",
  async ({ page, vhost, channel }) => {
    await channel.assertQueue("jobs", { arguments: RETRIES });
    await fillQueue(channel, "jobs", 6);
    await broker.api("POST", ["queues", vhost, "jobs", "get"], { count: 3, ackmode: "ack_requeue_true" });
    await channel.get("jobs");
    await visit(page, ["queues"], { vhost });
    await shows(page.locator("td[data-title=Delayed]"), ["3"]);
    await visit(page, ["vhosts"], { name: vhost });
    await shows(page.locator("td[data-title=Delayed]"), ["3"]);
    await visit(page, ["map"], { vhost });
    await sees(page, "2 ready, 3 delayed");
    await visit(page, [], { vhost });
    await shows(figure(page, "Delayed"), ["3"]);

    await visit(page, ["queues", vhost, "jobs"]);
    const dialog = page.getByRole("dialog");
    await press(page, "Delete");
    await sees(dialog, "6 messages: 2 ready, 1 unacked and 3 delayed");
    await press(dialog, "Cancel");
    await press(page, "Purge");
    await sees(dialog, "5 messages: 2 ready, and 3 delayed for a retry. Consumers keep the 1 that they hold.");
    await fillQueue(channel, "jobs", 2);
    await sees(dialog, "7 messages: 4 ready");
    await submit(page);
    assert.equal((await broker.get("queues", vhost, "jobs")).messages, 1);
  },
);

consoleTest("deleting an exchange counts what waits in it and what relies on it", async ({ page, vhost, channel }) => {
  await channel.assertExchange("later", "x-delayed-message", { arguments: { "x-delayed-type": "fanout" } });
  await channel.assertQueue("jobs", { deadLetterExchange: "later" });
  channel.publish("later", "", Buffer.from(""), { headers: { "x-delay": 3_600_000 } });
  await channel.waitForConfirms();
  await visit(page, ["exchanges", vhost, "later"]);
  await sees(card(page, "Fed by"), "jobs");
  await press(page, "Delete");
  await sees(page.getByRole("dialog"), /throws away 1 message waiting in it.*alternate exchange of 1 object/);
});

for (const type of ["classic", "quorum"]) {
  consoleTest(`what is put back in a ${type} queue neither dies nor waits`, async ({ page, vhost, channel }) => {
    await channel.assertQueue("jobs", { arguments: { "x-queue-type": type, "x-delivery-limit": 2, ...RETRIES } });
    await fillQueue(channel, "jobs", 2);
    await visit(page, ["queues", vhost, "jobs"]);
    await press(page, "Get");
    const dialog = page.getByRole("dialog");
    for (let round = 0; round < 4; round++) {
      await Promise.all([page.waitForResponse(/\/get$/), press(dialog, "Get")]);
      await sees(dialog, "Got 1 message.");
      await shows(dialog.locator("pre"), ["body 1"]);
    }
    assert.equal(await depth(channel, "jobs"), 2);
  });
}

consoleTest("a message is rejected only if its dead letter reaches a queue", async ({ page, vhost, channel }) => {
  await Promise.all(["jobs", "parked"].map((name) => channel.assertQueue(name)));
  await fillQueue(channel, "jobs", 1);
  await visit(page, ["queues", vhost, "jobs"]);
  await press(page, "Get");
  await isRefused(page, REJECT, "has no dead-letter exchange");
  await broker.api("PUT", ["policies", vhost, "p"], {
    pattern: "jobs",
    definition: { "dead-letter-exchange": "dead" },
  });
  await isRefused(page, REJECT, "“dead” does not exist");
  await channel.assertExchange("dead", "direct");
  await isRefused(page, REJECT, "would reach no queue");
  assert.equal(await depth(channel, "jobs"), 1);
  await channel.bindQueue("parked", "dead", "jobs");
  await press(page.getByRole("dialog"), "Get");
  await sees(page, "Got 1 message.");
  await visit(page, ["queues", vhost, "parked"]);
  await shows(figure(page, "Ready"), ["1"]);
});

consoleTest("a message that arrives after the check is not rejected", async ({ page, vhost, channel }) => {
  await channel.assertQueue("parked");
  await channel.assertQueue("jobs", { deadLetterExchange: "", deadLetterRoutingKey: "parked" });
  await fillQueue(channel, "jobs", 1);
  await visit(page, ["queues", vhost, "jobs"]);
  await page.route(/\/get$/, (route) => fillQueue(channel, "jobs", 1).then(() => route.continue()));
  await press(page, "Get");
  const dialog = page.getByRole("dialog");
  await fill(dialog, { "How many": "5", ...REJECT });
  await press(dialog, "Get");
  await sees(dialog, "Got 1 message.");
  assert.equal(await depth(channel, "jobs"), 1);
});

consoleTest("a large JSON body that was removed is shown whole", async ({ page, vhost, channel }) => {
  const body = JSON.stringify(Array.from({ length: 110_000 }, (_, index) => index % 10));
  await channel.assertQueue("jobs");
  channel.sendToQueue("jobs", Buffer.from(body));
  await channel.waitForConfirms();
  await visit(page, ["queues", vhost, "jobs"]);
  await press(page, "Get");
  const dialog = page.getByRole("dialog");
  await fill(dialog, { Afterwards: "Remove them for good" });
  await press(dialog, "Get");
  await shows(dialog.locator("pre"), [body]);
});

consoleTest("a dialog goes on counting after a new login", async ({ page, vhost, channel, expectError }) => {
  expectError(/401/);
  await channel.assertQueue("jobs");
  await page.clock.install();
  await visit(page, ["queues", vhost, "jobs"]);
  await press(page, "Purge");
  await page.context().clearCookies();
  await sees(page, "Your login has ended");
  await page.clock.fastForward(10_000);
  await fillQueue(channel, "jobs", 3);
  await logIn(page, broker.username, broker.password);
  await sees(page.getByRole("dialog"), "3 messages: 3 ready");
});

consoleTest(
  "a double click or a held key acts once, and what was removed stays on show",
  async ({ page, vhost, channel }) => {
    await channel.assertQueue("jobs");
    await fillQueue(channel, "jobs", 5);
    await visit(page, ["queues", vhost, "jobs"]);
    const [dialog, posts] = [page.getByRole("dialog"), []];
    page.on("request", (request) => request.method() === "POST" && posts.push(request.url().split("/").pop()));
    const submitter = dialog.locator("[type=submit]");
    // The second click comes after the answer, as it does with a quick broker.
    const clickTwice = async (outcome) => {
      await submitter.click();
      await sees(dialog, outcome);
      await submitter.hover();
      await page.mouse.down({ clickCount: 2 });
      await page.mouse.up({ clickCount: 2 });
    };

    await press(page, "Get");
    await fill(dialog, { Afterwards: "Remove them for good" });
    await clickTwice("Got 1 message.");
    await dialog.getByLabel("How many").focus();
    await page.keyboard.down("Enter");
    await shows(dialog.locator("pre"), ["body 2", "body 1"]);
    await page.keyboard.down("Enter");
    await page.keyboard.up("Enter");
    await press(dialog, "Close");
    await press(page, "Publish");
    await clickTwice("Published 1 message.");
    await shows(figure(page, "Ready"), ["4"]);
    assert.deepEqual(posts, ["get", "get", "publish"]);
  },
);

consoleTest("a purge that has been sent does not pretend to be cancelled", async ({ page, vhost, channel }) => {
  await channel.assertQueue("jobs");
  await visit(page, ["queues", vhost, "jobs"]);
  let hold;
  const held = new Promise((resolve) => (hold = resolve));
  await page.route(/contents$/, (route) => hold(route));
  await press(page, "Purge");
  const dialog = page.getByRole("dialog");
  await press(dialog, "Purge");
  const route = await held;
  assert.ok(await dialog.getByRole("button", { name: "Cancel" }).isDisabled());
  await page.keyboard.press("Escape");
  await page.keyboard.press("Escape");
  assert.ok(await dialog.isVisible());
  await route.continue();
  await sees(page, "Purged “jobs”");
});

consoleTest("a peek does not go on showing what was purged", async ({ page, vhost, channel }) => {
  await channel.assertQueue("jobs");
  await visit(page, ["queues", vhost, "jobs"]);
  const byConsole = () => press(page, "Purge").then(() => submit(page));
  for (const purge of [byConsole, () => channel.purgeQueue("jobs")]) {
    await fillQueue(channel, "jobs", 1);
    await shows(figure(page, "Ready"), ["1"]);
    await press(page, "Peek");
    await shows(page.locator("pre"), ["body 1"]);
    await fillQueue(channel, "jobs", 1);
    await sees(page, "has changed since this peek");
    await purge();
    await sees(page, "No ready messages");
  }
});
