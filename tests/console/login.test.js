import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer } from "node:http";
import { logIn, visit } from "./browser.js";
import { broker, consoleTest, fill, press, sees, shows, submit, unique } from "./harness.js";

consoleTest("a login outlasts a reload, and ends with logging out", async ({ page }) => {
  await page.reload();
  await page.getByRole("heading", { name: "Overview" }).waitFor();
  const [cookie] = await page.context().cookies();
  const stored = await page.evaluate(() => JSON.stringify([localStorage, sessionStorage, document.cookie]));
  assert.ok(!stored.includes(broker.password) && !stored.includes(cookie.value), stored);

  await press(page, "Log out");
  await page.getByLabel("Password").waitFor();
  const headers = { Cookie: `${cookie.name}=${cookie.value}`, "X-Requested-With": "test" };
  assert.equal((await fetch(`${broker.origin}/api/whoami`, { headers })).status, 401);
  await page.reload();
  await page.getByLabel("Password").waitFor();
});

consoleTest("a login that ends is asked for again, and the view is kept", async ({ page, vhost, expectError }) => {
  expectError(/401/);
  await visit(page, ["queues"], { vhost });
  await page.context().clearCookies();
  await sees(page, "Your login has ended");
  await fill(page, { Username: broker.username, Password: "wrong" });
  await press(page, "Log in");
  await sees(page.getByRole("alert"), /\w/);
  await logIn(page, broker.username, broker.password);
  await sees(page, "No queues");
});

consoleTest("a new user sees only their vhost, and no admin views", async ({ page, vhost, channel, context }) => {
  const [name, theirs] = [unique("ada"), unique("theirs")];
  await channel.assertQueue("not-theirs");
  await visit(page, ["vhosts"]);
  await press(page, "Add virtual host");
  await submit(page, { Name: theirs });
  context.after(() => broker.api("DELETE", ["vhosts", theirs]));
  await page.getByLabel("Show virtual host").getByText(theirs).waitFor({ state: "attached" });
  await visit(page, ["users"]);
  await press(page, "Add user");
  await submit(page, { Username: name, Password: "secret", management: true, "Full access to": theirs });
  context.after(() => broker.api("DELETE", ["users", name]));
  await broker.api("PUT", ["queues", theirs, "their-own"], { durable: true });
  await sees(page.getByRole("table"), name);

  await press(page, "Log out");
  await logIn(page, name, "secret");
  await shows(page.getByLabel("Show virtual host").locator("option"), ["All virtual hosts", theirs]);
  const views = await page.getByRole("navigation").getByRole("link").allTextContents();
  assert.deepEqual(views.slice(-2), ["Consumers", "Policies"]);
  for (const view of ["map", "latency", "exchanges", "connections", "channels", "consumers", "policies", "queues"]) {
    await visit(page, [view]);
    assert.ok(!(await page.getByRole("main").innerText()).includes(vhost), view);
  }
  await shows(page.locator("tbody .name"), ["their-own"]);
  await visit(page, ["users"]);
  await sees(page, "needs the administrator tag");
});

consoleTest("a page of another origin cannot act with the login", async ({ page, vhost, channel, context }) => {
  await channel.assertQueue("kept");
  const other = createServer((_, response) => response.end("another site")).listen(0, "127.0.0.1");
  await once(other, "listening");
  context.after(() => other.close().closeAllConnections());
  const stranger = await page.context().newPage();
  await stranger.goto(`http://127.0.0.1:${other.address().port}/`);
  await stranger.evaluate(async (url) => {
    const body = JSON.stringify({ routing_key: "kept", payload: "", payload_encoding: "string", properties: {} });
    const request = { method: "POST", credentials: "include", body };
    await Promise.allSettled([
      fetch(url, { ...request, mode: "no-cors" }),
      fetch(url, { ...request, headers: { "X-Requested-With": "console" } }),
    ]);
  }, `${broker.origin}/api/exchanges/${vhost}/amq.default/publish`);
  assert.equal((await channel.checkQueue("kept")).messageCount, 0);
});

consoleTest("the files come with a strict policy, and are cached by their content", async ({ page }) => {
  const { headers } = await fetch(broker.origin);
  assert.match(
    headers.get("content-security-policy"),
    /^default-src 'none'; script-src 'self';.*frame-ancestors 'none'/,
  );
  assert.equal(headers.get("x-content-type-options"), "nosniff");
  const again = await page.request.get(broker.origin, { headers: { "If-None-Match": headers.get("etag") } });
  assert.equal(again.status(), 304);
});
