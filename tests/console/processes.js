// Brokers that a test starts itself, from LEVERET_BIN. They end with the test.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { randomInt, randomUUID } from "node:crypto";
import { once } from "node:events";
import { mkdtempSync } from "node:fs";
import { rm } from "node:fs/promises";
import { createServer } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { Broker } from "./broker.js";

/**
 * They lie below those that the system hands out, so they stay free until a node listens. And they lie above 10080, the
 * last of those that browsers and `fetch` refuse.
 */
export async function freePorts(count) {
  const ports = new Set();
  while (ports.size < count) {
    const server = createServer().listen(randomInt(10_081, 20_000), "127.0.0.1");
    if (await once(server, "listening").catch(() => false)) ports.add(server.address().port);
    await new Promise((resolve) => server.close(resolve));
  }
  return [...ports].map((port) => `127.0.0.1:${port}`);
}

export class OwnBroker extends Broker {
  folder = mkdtempSync(join(tmpdir(), "leveret-console-"));
  #flags;
  #env;
  #child;
  #exited;

  constructor(context, [amqp, http], { flags = [], env = {} } = {}) {
    super(`amqp://guest:guest@${amqp}`, `http://guest:guest@${http}`);
    this.#flags = ["--amqp", amqp, "--http", http, "--data-dir", join(this.folder, "data"), ...flags];
    this.#env = { PATH: process.env.PATH, ...env };
    context.after(async () => {
      await this.kill();
      await rm(this.folder, { recursive: true });
    });
  }

  /** Starts it, or starts it again on the same data. */
  async start({ flags = [], env = {} } = {}) {
    await this.kill();
    const options = { env: { ...this.#env, ...env }, stdio: "ignore" };
    this.#child = spawn(process.env.LEVERET_BIN, [...this.#flags, ...flags], options);
    this.#exited = once(this.#child, "exit");
    const deadline = Date.now() + 120_000;
    while (!(await this.get("health", "checks", "ready-to-serve-clients").catch(() => false))) {
      assert.ok(Date.now() < deadline && this.#child.exitCode === null, "the broker did not become ready");
      await sleep(100);
    }
    return this;
  }

  async kill() {
    this.#child?.kill("SIGKILL");
    await this.#exited;
  }
}

export const startBroker = async (context) => new OwnBroker(context, await freePorts(2)).start();

export async function startNodes(context) {
  const [addresses, names] = [await freePorts(9), ["a", "b", "c"]];
  const peers = names.map((name) => `${name}=${addresses.pop()}`).join(",");
  const env = { LEVERET_CLUSTER_SECRET: randomUUID() };
  const start = (name) =>
    new OwnBroker(context, addresses.splice(0, 2), { flags: ["--node", name, "--peers", peers], env }).start();
  return Promise.all(names.map(start));
}
