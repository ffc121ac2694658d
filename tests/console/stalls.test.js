import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { visit } from "./browser.js";
import { card, openConsole, press, sees } from "./harness.js";
import { freePorts, OwnBroker } from "./processes.js";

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
  for (const text of ["descheduled", /^[\d.]+ s$/, "Reactor 0"]) await sees(rows.nth(1), text);
});
