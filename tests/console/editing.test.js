// A form starts from the current values, and changes only what was edited.

import assert from "node:assert/strict";
import { logIn, visit } from "./browser.js";
import { addUser, broker, card, consoleTest, fill, isRefused, press, sees, shows, submit } from "./harness.js";

async function edit(page, scope) {
  await press(scope, "Edit");
  await page.getByRole("dialog").waitFor();
}

consoleTest("saving a user brings back neither a password nor the user", async ({ page, context, expectError }) => {
  const name = await addUser(context, "management");
  await visit(page, ["users", name]);
  await edit(page, card(page, "Account"));
  await broker.api("PUT", ["users", name], { password: "reset", tags: "policymaker" });
  await submit(page, { monitoring: true });
  assert.deepEqual([await broker.accepts(name, "reset"), await broker.accepts(name, "secret")], [true, false]);
  assert.deepEqual((await broker.get("users", name)).tags, ["policymaker", "monitoring"]);

  expectError(/404.*api\/users/);
  await edit(page, card(page, "Account"));
  await broker.api("DELETE", ["users", name]);
  await isRefused(page, { impersonator: true }, "no longer exists");
  await assert.rejects(broker.get("users", name), /404/);
});

consoleTest("permissions start from the grant, and keep their vhost", async ({ page, vhost, context }) => {
  const [name, dialog] = [await addUser(context, ""), page.getByRole("dialog")];
  const [path, patterns] = [["permissions", vhost, name], card(page, "Permissions").locator("td code")];
  await broker.api("PUT", path, { configure: "^c", write: "^w", read: "^r" });
  await visit(page, ["users", name]);
  await press(page, "Set permissions");
  await fill(dialog, { "Virtual host": vhost });
  await sees(dialog, "has permissions here already");
  assert.equal(await dialog.getByLabel("Configure").inputValue(), "^c");
  await submit(page, { Read: "^in" });
  await shows(patterns, ["^c", "^w", "^in"]);

  await edit(page, card(page, "Permissions"));
  assert.equal(await dialog.getByRole("combobox").count(), 0);
  await broker.api("PUT", path, { configure: "^none$", write: "^w", read: "^in" });
  await submit(page, { Write: "^out" });
  await shows(patterns, ["^none$", "^out", "^in"]);
  await edit(page, card(page, "Permissions"));
  await broker.api("DELETE", path);
  await isRefused(page, {}, "no longer exists");
  assert.deepEqual(await broker.get("users", name, "permissions"), []);
});

consoleTest("one topic permission is cleared alone, and all fit a phone", async ({ page, vhost, context }) => {
  const [name, long] = [await addUser(context, ""), "^(orders|payments|refunds|shipping)-[a-z]+$"];
  await broker.api("PUT", ["permissions", vhost, name], { configure: long, write: long, read: long });
  await Promise.all(
    ["one", "two"].map((exchange) =>
      broker.api("PUT", ["topic-permissions", vhost, name], { exchange, write: long, read: long }),
    ),
  );
  await page.setViewportSize({ width: 375, height: 800 });
  await visit(page, ["users", name]);
  const cutOff = await page.locator(".scroller").evaluateAll((all) => all.map((it) => it.scrollWidth - it.clientWidth));
  assert.deepEqual(cutOff, [0, 0]);
  await press(card(page, "Topic permissions").getByRole("row").filter({ hasText: /one\^/ }), "Clear");
  await submit(page);
  assert.deepEqual(
    (await broker.get("topic-permissions", vhost, name)).map((it) => it.exchange),
    ["two"],
  );
});

consoleTest("a limit is edited in place, unless it has been cleared", async ({ page, vhost }) => {
  const path = ["vhost-limits", vhost, "max-queues"];
  await broker.api("PUT", path, { value: 5 });
  await visit(page, ["limits"], { vhost });
  await edit(page, card(page, "Virtual host limits"));
  assert.equal(await page.getByRole("dialog").getByRole("combobox").count(), 0);
  await submit(page, { Value: "6" });
  await shows(card(page, "Virtual host limits").locator("td:not(.control)"), [vhost, "max-queues", "6"]);
  await edit(page, card(page, "Virtual host limits"));
  await broker.api("DELETE", path);
  await isRefused(page, { Value: "7" }, "no longer exists");
});

consoleTest("a policy, a vhost and an upstream keep what others changed meanwhile", async ({ page, vhost }) => {
  const policy = ["policies", vhost, "p"];
  await broker.api("PUT", policy, { pattern: "a", definition: { "max-length": 1, expires: 9000 } });
  await visit(page, ["policies"], { vhost });
  await edit(page, page);
  await broker.api("PUT", policy, { pattern: "b", definition: { "max-length": 2, expires: 9000, "message-ttl": 3 } });
  await submit(page, { "Delete when unused for (ms)": "", Priority: "4" });
  const { pattern, priority, definition } = await broker.get(...policy);
  assert.deepEqual([pattern, priority, definition], ["b", 4, { "max-length": 2, "message-ttl": 3 }]);
  await edit(page, page);
  await broker.api("DELETE", policy);
  await isRefused(page, {}, "no longer exists");

  await visit(page, ["vhosts", vhost]);
  await edit(page, card(page, "Settings"));
  await broker.api("PUT", ["vhosts", vhost], { default_queue_type: "quorum", tags: "eu" });
  await submit(page, { Description: "shop" });
  const saved = await broker.get("vhosts", vhost);
  assert.deepEqual([saved.description, saved.tags, saved.default_queue_type], ["shop", ["eu"], "quorum"]);

  const upstream = ["parameters", "federation-upstream", vhost, "up"];
  await broker.api("PUT", upstream, { value: { uri: `amqp:///${vhost}`, exchange: "a" } });
  await visit(page, ["links"], { vhost });
  await edit(page, card(page, "Upstreams"));
  await broker.api("PUT", upstream, { value: { uri: `amqp:///${vhost}`, exchange: "b" } });
  await submit(page, { "Queue there, if its name differs": "q" });
  assert.deepEqual((await broker.get(...upstream)).value, { uri: `amqp:///${vhost}`, exchange: "b", queue: "q" });
  await edit(page, card(page, "Upstreams"));
  await broker.api("DELETE", upstream);
  await isRefused(page, {}, "no longer exists");
});

consoleTest(
  "a shovel's form says what it replaces, and drops nothing typed",
  async ({ page, vhost, context, expectError }) => {
    const [name, uri] = [await addUser(context, "policymaker"), `amqp:///${vhost}`];
    await broker.grant(vhost, name);
    const value = { "src-uri": uri, "src-queue": "in", "dest-uri": uri, "dest-queue": "out" };
    await broker.api("PUT", ["parameters", "shovel", vhost, "mover"], { value });
    await press(page, "Log out");
    await logIn(page, name, "secret");
    await visit(page, ["links"], { vhost });
    expectError(/404.*api\/parameters/);
    await edit(page, card(page, "Shovels"));
    await sees(page.getByRole("dialog"), "saving replaces all of them");
    await press(page, "Add setting");
    const twice = { "Name of setting": "ack-mode", "Value of setting": "no-ack" };
    await isRefused(page, { "Source URI": uri, "Destination URI": uri, ...twice }, "“ack-mode” is given twice");
  },
);
