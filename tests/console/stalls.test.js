import assert from "node:assert/strict";
import { visit } from "./browser.js";
import { card, consoleTest, press, sees } from "./harness.js";

// The broker is shared, so its stalls are made up here. tests/ops causes real ones.
const STALLS = [
  { length: 61_000_000, cause: "alarm", detail: "publishers were blocked: low on disk", ongoing: true },
  { length: 298_000, cause: "descheduled", detail: "paused, or waiting for a core", reactor: 0 },
  { length: 45_000, cause: "slow_follower", detail: "a commit waited for node b", vhost: "/", queue: "<b>orders" },
].map((stall) => Object.assign({ timestamp: Date.now(), ongoing: false, reactor: null, queue: null }, stall));

consoleTest("stalls are listed with their lengths and causes, and can be sorted", async ({ page }) => {
  await page.route("**/api/stalls?*", async (route) => {
    const real = await (await route.fetch()).json();
    await route.fulfill({ json: { ...real, items: STALLS, filtered_count: STALLS.length } });
  });
  await visit(page, ["latency"]);
  const stalls = card(page, "Recent stalls");
  for (const text of ["298 ms", "descheduled", "Reactor 0", "ongoing", "slow follower", "<b>orders"]) {
    await sees(stalls, text);
  }
  const asked = page.waitForRequest(/api\/stalls\?.*sort=length/);
  await press(stalls, "Longest");
  assert.match((await asked).url(), /sort_reverse=true/);
  await page.unrouteAll({ behavior: "ignoreErrors" });
});
