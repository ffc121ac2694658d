import assert from "node:assert/strict";
import { readFile } from "node:fs/promises";
import { visit } from "./browser.js";
import { broker, card, consoleTest, fill, follow, press, sees, shows, submit, unique, upload } from "./harness.js";

consoleTest("definitions are imported and exported", async ({ page, vhost }) => {
  const queue = { name: "imported", durable: true, auto_delete: false, arguments: { "x-max-length": 7 } };
  await visit(page, ["definitions"], { vhost });

  await upload(page, { queues: [{ ...queue, name: "faulty", arguments: { "x-max-length": "many" } }] });
  await press(page.getByRole("dialog"), "Import");
  await sees(page.getByRole("alert"), "faulty");
  await press(page, "Cancel");

  await upload(page, { queues: [queue] });
  await submit(page);
  const [download] = await Promise.all([page.waitForEvent("download"), press(page, "Download")]);
  const { queues } = JSON.parse(await readFile(await download.path(), "utf8"));
  assert.deepEqual(
    queues.map((it) => [it.name, it.arguments["x-max-length"]]),
    [["imported", 7]],
  );
  await follow(page, "Queues");
  await shows(page.locator("tbody .name"), ["imported"]);
});

consoleTest("a dry run lists every error, and an import its warnings", async ({ page, vhost }) => {
  const queues = [{ name: "jobs" }, { name: "<b>log</b>", durable: false, arguments: { "x-queue-type": "stream" } }];
  await visit(page, ["definitions"], { vhost });

  await page.getByRole("checkbox", { name: "Dry run" }).check();
  await upload(page, { queues, exchanges: ["one", "two"].map((name) => ({ name, type: "tropic" })) });
  await shows(card(page, "What the dry run found").locator("tbody td:nth-child(4)"), ["one", "two", "<b>log</b>"]);
  await upload(page, { queues });
  await sees(page, "would load, with 1 warning");
  assert.deepEqual(await broker.get("queues", vhost), []);

  await page.getByRole("checkbox", { name: "Dry run" }).uncheck();
  await upload(page, { queues });
  await submit(page);
  await sees(card(page, "Warnings"), "a stream must be durable");
  assert.equal((await broker.get("queues", vhost)).length, 1);
});

consoleTest("a policy is added, shown on its queue, edited and deleted", async ({ page, vhost, channel }) => {
  await channel.assertQueue("jobs");
  await visit(page, ["policies"], { vhost });
  await press(page, "Add policy");
  await press(page, "Add setting");
  await submit(page, {
    Name: "short",
    Pattern: "^jo",
    "Max length": "5",
    "Name of setting": "ha-mode",
    "Value of setting": "all",
  });
  await sees(page, "ha-mode has no effect");
  await visit(page, ["queues", vhost, "jobs"]);
  await sees(card(page, "Settings"), "max-length: 5");
  await follow(card(page, "Settings").locator("dd"), "short");
  await press(page, "Edit");
  await submit(page, { "Max length": "6" });
  assert.deepEqual((await broker.get("policies", vhost, "short")).definition, { "max-length": 6, "ha-mode": "all" });
  await press(page, "Delete");
  await submit(page);
  await sees(page, "No policies");
});

consoleTest("a shovel is added, shows why it is down, and is edited and deleted", async ({ page, vhost }) => {
  const uri = `amqp:///${vhost}`;
  await visit(page, ["links"], { vhost });
  await press(page, "Add shovel");
  const ends = { "Source URI": uri, "Source queue": "in", "Destination URI": uri };
  await submit(page, { Name: "mover", ...ends, "Or destination exchange": "lost" });
  await sees(card(page, "Shovels"), "no exchange 'lost'");
  await press(page, "Edit");
  await submit(page, { "Or destination exchange": "amq.topic" });
  await sees(card(page, "Shovels"), "running");
  await press(page, "Delete");
  await submit(page);
  await sees(page, "No shovels");
});

consoleTest("a user's tags, permissions and limits are edited", async ({ page, vhost, expectError }) => {
  const name = unique("grace");
  await broker.api("PUT", ["users", name], { password: "secret", tags: "management,team-a" });
  await visit(page, ["users"]);
  await press(page, "Add user");
  await fill(page, { Username: name });
  await press(page.getByRole("dialog"), "Add user");
  await sees(page.getByRole("alert"), "is taken");
  await press(page, "Cancel");

  await follow(page, name);
  await press(card(page, "Account"), "Edit");
  await submit(page, { monitoring: true });
  const whoami = await fetch(`${broker.origin}/api/whoami`, {
    headers: { Authorization: `Basic ${btoa(`${name}:secret`)}` },
  });
  assert.deepEqual((await whoami.json()).tags.toSorted(), ["management", "monitoring", "team-a"]);

  await press(page, "Set permissions");
  await submit(page, { "Virtual host": vhost, Configure: "", Write: "^out" });
  await shows(card(page, "Permissions").locator("td:not(.control)"), [vhost, "nothing", "^out", ".*"]);
  await press(page, "Set topic permissions");
  await submit(page, { "Virtual host": vhost, "Topic exchange": "amq.topic", Write: "^eu" });
  await sees(card(page, "Topic permissions"), "^eu");
  await press(card(page, "Permissions"), "Clear");
  await submit(page);
  await sees(page, "No permissions");

  await follow(page, "Limits");
  await press(card(page, "User limits"), "Set limit");
  await submit(page, { User: name, Limit: "max-channels", Value: "9" });
  await shows(page.getByRole("row", { name }).locator("td:not(.control)"), [name, "max-channels", "9"]);

  // A refresh can be under way while the user goes.
  expectError(/404.*api\/users/);
  await visit(page, ["users", name]);
  await press(page, "Delete");
  await submit(page);
  await assert.rejects(broker.get("users", name), /404/);
});

consoleTest("a connection is closed with a reason", async ({ page, vhost, expectError }) => {
  const connection = await broker.connect(vhost, "unwanted");
  const closed = new Promise((resolve) => connection.on("close", resolve));
  await visit(page, ["connections"], { vhost });
  await page.getByRole("row", { name: "unwanted" }).getByRole("link").click();
  // A refresh can be under way while the connection goes.
  expectError(/404.*api\/connections/);
  await press(page, "Close connection");
  await submit(page, { Reason: "maintenance" });
  assert.match((await closed).message, /maintenance/);
});
