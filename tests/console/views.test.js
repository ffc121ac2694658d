import assert from "node:assert/strict";
import { logIn, visit } from "./browser.js";
import { addUser, broker, card, consoleTest, figure, fill, fillQueue, follow, press, sees, shows } from "./harness.js";
import { everyView, openShop } from "./shop.js";

/** What is wrong with the view on show. It runs in the browser. */
function flaws() {
  const controls = [...document.querySelectorAll("input, select, textarea")];
  return {
    unlabelled: controls.filter((control) => control.labels.length === 0 && !control.ariaLabel).length,
    overflow: Math.max(0, document.documentElement.scrollWidth - innerWidth),
    leaked: document
      .querySelector("main")
      .innerText.match(/undefined|NaN|\[object|Not found|Not allowed|cannot be shown/g),
  };
}

consoleTest("every view loads under traffic, labelled, and fits a phone", async ({ page, vhost }) => {
  const closeShop = await openShop(broker, vhost);
  try {
    await sees(card(page, "Message rates"), /^[1-9][\d,.]*\/s$/);
    await visit(page, ["latency"], { vhost });
    await sees(card(page, "Slowest queues"), "billing");
    for (const width of [1280, 375]) {
      await page.setViewportSize({ width, height: 800 });
      for (const view of await everyView(broker, vhost)) {
        await visit(page, view, { vhost });
        assert.deepEqual(
          await page.evaluate(flaws),
          { unlabelled: 0, overflow: 0, leaked: null },
          `${view} at ${width}`,
        );
      }
    }
    await visit(page, ["queues"]);
  } finally {
    await closeShop();
  }
});

consoleTest("a refresh disturbs neither typing, focus nor a selection", async ({ page, vhost, channel }) => {
  const rows = page.locator("tbody .name");
  await channel.assertQueue("job-b");
  await visit(page, ["queues"], { vhost });
  await page.getByLabel("Filter queues").pressSequentially("job");
  await page.waitForURL(/name=job/);
  await channel.assertQueue("job-c");
  await shows(rows, ["job-b", "job-c"]);
  await page.keyboard.type("-");
  await page.waitForURL(/name=job-/);

  await rows.last().focus();
  await channel.assertQueue("job-a");
  await shows(rows, ["job-a", "job-b", "job-c"]);
  await shows(page.locator(":focus"), ["job-c"]);

  await rows.first().selectText();
  await channel.deleteQueue("job-a");
  // The second request is made only once the first has been dealt with.
  await page.waitForRequest(/api\/queues/);
  await page.waitForRequest(/api\/queues/);
  assert.equal(await page.evaluate(() => String(getSelection())), "job-a");
  await page.evaluate(() => getSelection().removeAllRanges());
  await shows(rows, ["job-b", "job-c"]);
});

consoleTest("a lost connection is shown, and recovers", async ({ page, vhost, channel, expectError }) => {
  expectError(/ERR_INTERNET_DISCONNECTED/);
  await channel.assertQueue("before");
  await visit(page, ["queues"], { vhost });
  await page.context().setOffline(true);
  await sees(page.getByRole("alert"), "cannot be reached");
  await channel.assertQueue("meanwhile");
  await shows(page.locator("tbody .name"), ["before"]);
  await page.context().setOffline(false);
  await shows(page.locator("tbody .name"), ["before", "meanwhile"]);
  await shows(page.getByRole("alert"), [""]);
});

consoleTest("the theme follows the system until one is chosen", async ({ page }) => {
  const background = () => page.evaluate(() => getComputedStyle(document.body).backgroundColor);
  const light = await background();
  await page.emulateMedia({ colorScheme: "dark" });
  assert.notEqual(await background(), light);
  await fill(page, { Theme: "light" });
  await page.reload();
  await sees(page, "Overview");
  assert.equal(await background(), light);
});

consoleTest("the overview says who holds the memory", async ({ page, channel }) => {
  await channel.assertQueue("<b>large</b>");
  channel.sendToQueue("<b>large</b>", Buffer.alloc(500_000));
  await sees(card(page, "Memory in use"), "ready");
  await sees(card(page, "Largest holders of memory"), /<b>large<\/b>/);
});

consoleTest("the overview's totals are those of the chosen vhost", async ({ page, vhost, channel, context }) => {
  await broker.addVhost(`${vhost}-other`);
  context.after(() => broker.api("DELETE", ["vhosts", `${vhost}-other`]));
  await channel.assertQueue("jobs");
  await fillQueue(channel, "jobs", 2);
  await visit(page, [], { vhost: `${vhost}-other` });
  await shows(figure(page, /Connections|Queues|Ready/), ["0", "0", "0"]);
  await visit(page, [], { vhost });
  await shows(figure(page, /Connections|Queues|Ready/), ["1", "1", "2"]);
  await figure(page, "Queues").click();
  await page.waitForURL(new RegExp(`queues.vhost=${vhost}`));
});

consoleTest("connections are filtered by the client's name, or else its library's", async ({ page, vhost }) => {
  const others = await Promise.all([broker.connect(vhost, "billing-worker"), broker.connect(vhost, null)]);
  await visit(page, ["connections"], { vhost });
  for (const name of ["billing-worker", "amqplib"]) {
    await fill(page, { "Filter connections": name });
    await shows(page.locator("td[data-title=Client]"), [name]);
  }
  await visit(page, []);
  await Promise.all(others.map((connection) => connection.close()));
});

/** As the accessibility guidelines define it, against the card behind. It runs in the browser. */
function contrast(element) {
  const colours = [getComputedStyle(element).color, getComputedStyle(element.closest(".card")).backgroundColor];
  const luminances = colours.map((colour) => {
    const shares = colour.match(/[\d.]+/g).map((part) => part / 255);
    const [red, green, blue] = shares.map((it) => (it <= 0.04045 ? it / 12.92 : ((it + 0.055) / 1.055) ** 2.4));
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05;
  });
  return Math.max(...luminances) / Math.min(...luminances);
}

consoleTest("a zero can be read in both themes", async ({ page, vhost, channel }) => {
  await channel.assertQueue("empty");
  await visit(page, ["queues"], { vhost });
  for (const colorScheme of ["light", "dark"]) {
    await page.emulateMedia({ colorScheme });
    assert.ok((await page.locator("td[data-title=Ready]").evaluate(contrast)) >= 4.5, colorScheme);
  }
});

consoleTest("a policymaker can read the operator policy of a queue", async ({ page, vhost, channel, context }) => {
  const name = await addUser(context, "policymaker");
  await broker.grant(vhost, name);
  await channel.assertQueue("jobs");
  await broker.api("PUT", ["operator-policies", vhost, "cap"], { pattern: ".", definition: { "max-length": 9 } });
  await press(page, "Log out");
  await logIn(page, name, "secret");
  await visit(page, ["queues", vhost, "jobs"]);
  await follow(card(page, "Settings"), "cap");
  await sees(card(page, "Operator policies"), "max-length: 9");
  assert.equal(await card(page, "Operator policies").getByRole("button").count(), 0);
});
