import assert from "node:assert/strict";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { visit } from "./browser.js";
import { card, openConsole, press, sees } from "./harness.js";
import { freePorts, OwnBroker } from "./processes.js";

const seconds = (text) => parseFloat(text) * { µs: 1e-6, ms: 1e-3, s: 1, min: 60 }[text.split(" ")[1]];

test("an alarm and a pause are listed as stalls, the latest or the longest first", async (context) => {
  const broker = new OwnBroker(context, await freePorts(2));
  await broker.start({ env: { LEVERET_DISK_FREE_LIMIT: "1000 TB" } });
  const pid = Number((await broker.get("nodes"))[0].os_pid);
  process.kill(pid, "SIGSTOP");
  await sleep(1500);
  process.kill(pid, "SIGCONT");

  const page = await openConsole(context, broker);
  await visit(page, ["latency"]);
  const rows = card(page, "Recent stalls").locator("tbody tr");
  await sees(rows.first(), "ongoing");
  await sees(rows.first(), "low on disk");
  await press(page, "Longest");
  await page.getByRole("button", { name: "Longest", pressed: true }).waitFor();
  // A busy host adds stalls of its own.
  const pause = rows.filter({ hasText: "descheduled" }).first();
  for (const text of [/^[\d.]+ s$/, /^Reactor \d+$/]) await sees(pause, text);
  const lengths = (await rows.locator("td[data-title=Length]").allTextContents()).map(seconds);
  assert.deepEqual(
    lengths,
    lengths.toSorted((a, b) => b - a),
  );
});
