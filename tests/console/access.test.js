// Getting in, and back in: after a restart, a long absence or a lock-out, with a certificate, and through a proxy.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { once } from "node:events";
import { existsSync, readFileSync, readdirSync, renameSync, rmSync, writeFileSync } from "node:fs";
import { createServer, request } from "node:http";
import { join } from "node:path";
import { test } from "node:test";
import amqp from "amqplib";
import { logIn, visit } from "./browser.js";
import {
  addUser,
  broker,
  card,
  consoleTest,
  fill,
  follow,
  openConsole,
  press,
  sees,
  shows,
  submit,
} from "./harness.js";
import { OwnBroker, freePorts, startBroker, startNodes } from "./processes.js";

/** Writes a file into the broker's folder, so that a reader never sees a part of it. */
function write(own, name, text) {
  const path = join(own.folder, name);
  writeFileSync(`${path}.new`, text);
  renameSync(`${path}.new`, path);
  return path;
}

test("a typed form outlasts a restart, for the same user only", async (context) => {
  const own = await startBroker(context);
  await own.api("PUT", ["users", "ada"], { password: "secret", tags: "administrator" });
  const page = await openConsole(context, own);
  const interrupt = async (name) => {
    await press(page, "Add queue");
    await fill(page.getByRole("dialog"), { Name: name });
    await own.start();
    await sees(page, "Your login has ended");
  };
  await visit(page, ["queues"]);
  await interrupt("typed");
  await logIn(page, own.username, own.password);
  await submit(page);
  await shows(page.locator("tbody .name"), ["typed"]);
  await interrupt("private");
  await logIn(page, "ada", "secret");
  assert.equal(await page.getByRole("dialog").count(), 0);
});

test("a session ends after eight hours without use, and not while it is used", async (context) => {
  const own = new OwnBroker(context, await freePorts(2));
  const library = readdirSync("/usr/lib")
    .map((name) => `/usr/lib/${name}/faketime/libfaketimeMT.so.1`)
    .find(existsSync);
  assert.ok(library, "install the package libfaketime");
  const setClock = (hours) => write(own, "clock", `+${hours}h`);
  await own.start({ env: { LD_PRELOAD: library, FAKETIME_TIMESTAMP_FILE: setClock(0), FAKETIME_NO_CACHE: "1" } });
  // libfaketime has these open by now, and would leave them behind when the broker is killed.
  const [{ os_pid: pid }] = await own.get("nodes");
  for (const name of [`faketime_shm_${pid}`, `sem.faketime_sem_${pid}`]) rmSync(`/dev/shm/${name}`, { force: true });
  const page = await openConsole(context, own);
  await visit(page, ["users"]);
  const nextAnswer = async () => (await (await page.waitForRequest(/api\/users/)).response())?.status();
  for (const hours of [7, 14]) {
    setClock(hours);
    while ((await nextAnswer()) !== 200) assert.equal(await page.getByLabel("Username").count(), 0);
  }
  setClock(22.1);
  await sees(page, "Your login has ended");
  await logIn(page, own.username, own.password);
  await shows(page.locator("tbody .name"), ["guest"]);
});

for (const [where, start] of [
  ["a single broker", startBroker],
  ["a cluster", startNodes],
]) {
  test(`the last administrator of ${where} is warned, and the documented way leads back`, async (context) => {
    const nodes = [await start(context)].flat();
    const [own, dialog] = [nodes[0], () => page.getByRole("dialog")];
    const page = await openConsole(context, own);
    await visit(page, ["users", "guest"]);
    await press(page, "Delete");
    await sees(dialog(), "is the only administrator");
    await press(page, "Cancel");
    await press(card(page, "Account"), "Edit");
    await fill(dialog(), { administrator: false });
    await sees(dialog(), "is the only administrator");
    await press(dialog(), "Save");
    assert.deepEqual((await own.get("whoami")).tags, ["administrator"]);
    await submit(page, { "Lock everybody out": true });
    await sees(page, "Your login has ended");

    const manual = readFileSync(new URL("../../docs/console.md", import.meta.url), "utf8").split("## Locked out")[1];
    const [file, setting] = ["json", "toml"].map((kind) => manual.match(new RegExp("```" + kind + "\n([^`]*)"))[1]);
    write(own, "rescue.json", file);
    const [{ name, password }] = JSON.parse(file).users;
    Object.assign(own, { username: name, password });
    await own.start({ flags: ["--config", write(own, "leveret.toml", setting)] });
    const rescuer = await openConsole(context, { ...nodes.at(-1), username: name, password });
    await visit(rescuer, ["users", "guest"]);
    await press(card(rescuer, "Account"), "Edit");
    await submit(rescuer, { administrator: true });
    assert.ok(await own.accepts("guest", "guest"));
  });
}

test("a certificate's user is added and edited over HTTPS, and never gets a password", async (context) => {
  const [plain, http, amqps, https] = await freePorts(4);
  const own = new OwnBroker(context, [plain, http]);
  const certify = (name, subject, ...options) => {
    const key = ["-nodes", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-keyout", `${name}.key`];
    const command = ["req", "-x509", ...key, "-out", `${name}.pem`, "-subj", subject, ...options];
    execFileSync("openssl", command, { cwd: own.folder, stdio: "ignore" });
  };
  const signed = ["-CA", "ca.pem", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"];
  certify("ca", "/CN=ca");
  certify("server", "/CN=server", ...signed, "-addext", "subjectAltName=IP:127.0.0.1");
  certify("alice", "/O=Example/CN=alice", ...signed);
  const tls = '[tls]\ncertificate = "server.pem"\nkey = "server.key"\nclient_ca = "ca.pem"';
  await own.start({
    flags: ["--config", write(own, "leveret.toml", `amqps = "${amqps}"\nhttps = "${https}"\n${tls}`)],
  });
  const [name, origin] = ["CN=alice,O=Example", `https://${https}`];
  const [ca, cert, key] = ["ca.pem", "alice.pem", "alice.key"].map((file) => readFileSync(join(own.folder, file)));

  const page = await openConsole(context, { ...own, origin }, { ignoreHTTPSErrors: true });
  assert.ok((await page.context().cookies())[0].secure);
  await visit(page, ["users"]);
  await press(page, "Add user");
  await submit(page, { Username: name, "Full access to": "/" });
  await follow(page, name);
  await press(card(page, "Account"), "Edit");
  await submit(page, { management: true });
  await shows(card(page, "Account").locator("dd"), ["management", "none"]);
  assert.equal(await own.accepts(name, ""), false);

  const connection = await amqp.connect(`amqps://${amqps}`, {
    ca,
    cert,
    key,
    credentials: amqp.credentials.external(),
  });
  await visit(page, ["connections"]);
  await page.getByRole("row", { name: "TLS" }).getByRole("link").click();
  await sees(card(page, "Details"), `${name} by EXTERNAL`);
  await connection.close();
});

/** Serves the broker under a path, and notes the requests that miss it. */
async function startProxy(context, prefix) {
  const strays = [];
  const server = createServer((incoming, outgoing) => {
    const { url, method, headers } = incoming;
    if (!url.startsWith(prefix)) return strays.push(url) && outgoing.writeHead(404).end();
    const forwarded = request(broker.origin, { path: `/${url.slice(prefix.length)}`, method, headers }, (answer) =>
      answer.pipe(outgoing.writeHead(answer.statusCode, answer.headers)),
    );
    return incoming.pipe(forwarded.on("error", () => outgoing.destroy()));
  }).listen(0, "127.0.0.1");
  await once(server, "listening");
  context.after(() => server.close().closeAllConnections());
  return { address: `http://127.0.0.1:${server.address().port}${prefix}`, strays };
}

for (const prefix of ["/", "/tools/leveret/"]) {
  consoleTest(`the console works behind a reverse proxy at ${prefix}`, async ({ page, vhost, channel, context }) => {
    const [{ address, strays }, name] = [await startProxy(context, prefix), await addUser(context, "management")];
    await broker.grant(vhost, name);
    await press(page, "Log out");
    await page.getByLabel("Password").waitFor();
    await page.goto(address);
    await logIn(page, name, "secret");
    assert.deepEqual(
      (await page.context().cookies()).map(({ path }) => path),
      [`${prefix}api`],
    );
    await follow(page, "Queues");
    await press(page, "Add queue");
    await submit(page, { Name: "eu/orders" });
    await follow(page, "eu/orders");
    await page.reload();
    await press(page, "Publish");
    await fill(page.getByRole("dialog"), { Body: "through" });
    await press(page.getByRole("dialog"), "Publish");
    await sees(page, "Published 1 message");
    assert.equal(String((await channel.get("eu/orders")).content), "through");
    await press(page, "Close");
    await press(page, "Log out");
    await page.getByLabel("Password").waitFor();
    assert.deepEqual([await page.context().cookies(), strays], [[], []]);
  });
}
