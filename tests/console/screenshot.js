// Makes docs/console.png: node tests/console/screenshot.js target/debug/leveret

import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtemp, rm } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import { Broker } from "./broker.js";
import { launch, logIn, visit } from "./browser.js";
import { openShop } from "./shop.js";

/** Long enough for the rates to settle. */
const WARM_UP_MILLIS = 8000;

async function addressesOf(server) {
  let said = "";
  for await (const chunk of server.stdout.iterator({ destroyOnReturn: false })) {
    said += chunk;
    const [amqp, http] = ["amqp", "http"].map(
      (scheme) => said.match(new RegExp(`${scheme}://(127[\\d.]+:\\d+)\\D`))?.[1],
    );
    if (amqp && http) return [`amqp://guest:guest@${amqp}`, `http://guest:guest@${http}`];
  }
  throw new Error("The broker did not start.");
}

async function photograph(broker, browser) {
  const closeShop = await openShop(broker, "/");
  try {
    const page = await browser.newPage({ viewport: { width: 1360, height: 770 }, deviceScaleFactor: 1.5 });
    await page.goto(broker.origin);
    await logIn(page, broker.username, broker.password);
    await visit(page, ["map"], { exchange: "events", key: "eu.order.paid" });
    await sleep(WARM_UP_MILLIS);
    await page.screenshot({ path: fileURLToPath(new URL("../../docs/console.png", import.meta.url)) });
  } finally {
    await closeShop();
  }
}

const [binary] = process.argv.slice(2);
if (!binary) throw new Error("usage: node tests/console/screenshot.js PATH_TO_LEVERET");
const browser = await launch();
const data = await mkdtemp(join(tmpdir(), "leveret-"));
const server = spawn(binary, ["--amqp", "127.0.0.1:0", "--data-dir", data], { stdio: ["ignore", "pipe", "inherit"] });
const exit = once(server, "exit");
try {
  await photograph(new Broker(...(await addressesOf(server))), browser);
} finally {
  await browser.close();
  server.kill();
  await exit;
  await rm(data, { recursive: true });
}
