// Gives each test a vhost and a browser window of its own, and fails it on any error in the browser's console.

import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { after, before, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { Broker } from "./broker.js";
import { launch, logIn } from "./browser.js";

export const broker = new Broker(
  process.env.AMQP_URL ?? "amqp://guest:guest@127.0.0.1:5672",
  process.env.MANAGEMENT_URL ?? "http://guest:guest@127.0.0.1:15672",
);

let browser;
before(async () => (browser = await launch()));
after(() => browser.close());

export const unique = (prefix) => `${prefix}-${randomUUID().slice(0, 8)}`;

/**
 * The body gets `page`, logged in; `vhost`; an AMQP `channel` in it; and `expectError(pattern)`, which excuses the
 * browser's own line about a request that the test means to fail.
 */
export function consoleTest(name, body) {
  test(name, async (context) => {
    const vhost = unique("console");
    await broker.addVhost(vhost);
    const connection = await broker.connect(vhost);
    const page = await (await browser.newContext()).newPage();
    const [errors, expected] = [[], []];
    page.on("console", (line) => line.type() === "error" && errors.push(`${line.text()} at ${line.location().url}`));
    page.on("pageerror", (error) => errors.push(error.stack));
    page.on("dialog", (dialog) => errors.push(`a script opened a dialog: ${dialog.message()}`) && dialog.dismiss());
    try {
      await page.goto(broker.origin);
      await logIn(page, broker.username, broker.password);
      const channel = await connection.createConfirmChannel();
      await body({ page, vhost, channel, context, expectError: (pattern) => expected.push(pattern) });
      assert.deepEqual(
        errors.filter((error) => !expected.some((pattern) => pattern.test(error))),
        [],
      );
    } catch (error) {
      context.diagnostic(`${errors.join("\n")}\nThe page said: ${await page.locator("body").innerText()}`);
      throw error;
    } finally {
      await page.context().close();
      await connection.close();
      await broker.api("DELETE", ["vhosts", vhost]);
    }
  });
}

/** A window of its own, logged in to a broker that the test has started. A script's error fails the test. */
export async function openConsole(context, { origin, username, password }, options) {
  const [page, errors] = [await (await browser.newContext(options)).newPage(), []];
  page.on("pageerror", (error) => errors.push(error.stack));
  context.after(async () => {
    await page.context().close();
    assert.deepEqual(errors, []);
  });
  await page.goto(origin);
  await logIn(page, username, password);
  return page;
}

export const press = (scope, name) => scope.getByRole("button", { name, exact: true }).click();
export const follow = (scope, name) => scope.getByRole("link", { name, exact: true }).first().click();
export const sees = (scope, text) => scope.getByText(text).filter({ visible: true }).first().waitFor();
export const card = (page, name) => page.getByRole("region", { name, exact: true });
export const figure = (page, label) => page.locator(".stats > *", { hasText: label }).locator("strong");

/** Sets fields by their labels. */
export async function fill(scope, values) {
  for (const [label, value] of Object.entries(values)) {
    const field = scope.getByLabel(label, { exact: true }).last();
    if (typeof value === "boolean") await field.setChecked(value);
    else if (await field.evaluate((element) => element.tagName === "SELECT")) await field.selectOption(value);
    else await field.fill(value);
  }
}

/** Fills in the open dialog and submits it, and waits until it has closed. */
export async function submit(page, values = {}) {
  const dialog = page.getByRole("dialog");
  await fill(dialog, values);
  await dialog.locator("[type=submit]").click();
  await dialog.waitFor({ state: "detached" });
}

/** Fills in the open dialog and submits it, and waits until it has refused with this reason. */
export async function isRefused(page, values, reason) {
  const dialog = page.getByRole("dialog");
  await fill(dialog, values);
  await dialog.locator("[type=submit]").click();
  await sees(dialog.getByRole("alert"), reason);
}

/** Chooses a definitions file and presses Import. */
export async function upload(page, definitions) {
  const buffer = Buffer.from(JSON.stringify(definitions));
  await page.getByLabel("Definitions file").setInputFiles({ name: "shop.json", mimeType: "application/json", buffer });
  await press(card(page, "Import"), "Import");
  return page.getByRole("dialog");
}

export async function addUser(context, tags) {
  const name = unique("user");
  await broker.api("PUT", ["users", name], { password: "secret", tags });
  context.after(() => broker.api("POST", ["users", "bulk-delete"], { users: [name] }));
  return name;
}

/** Publishes numbered messages to a queue, and waits until it has them. */
export async function fillQueue(channel, queue, count, options) {
  for (let number = 1; number <= count; number++) channel.sendToQueue(queue, Buffer.from(`body ${number}`), options);
  await channel.waitForConfirms();
}

export const depth = async (channel, queue) => (await channel.checkQueue(queue)).messageCount;

/** Waits until the elements have exactly these texts. */
export async function shows(locator, texts) {
  const deadline = Date.now() + 30_000;
  let shown = await locator.allTextContents();
  while (JSON.stringify(shown) !== JSON.stringify(texts) && Date.now() < deadline) {
    await sleep(50);
    shown = await locator.allTextContents();
  }
  assert.deepEqual(shown, texts);
}
