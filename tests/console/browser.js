// Headless Chromium, and the steps that every visit to the console takes.

import { existsSync } from "node:fs";
import { delimiter, join } from "node:path";
import { chromium } from "playwright-core";

export function launch() {
  const folders = process.env.PATH.split(delimiter);
  const found = ["chromium", "chromium-browser", "google-chrome"].flatMap((name) =>
    folders.map((folder) => join(folder, name)),
  );
  const executablePath = process.env.CHROMIUM ?? found.find(existsSync);
  if (!executablePath) throw new Error("Chromium is not on the PATH. Install it, or set CHROMIUM to its executable.");
  return chromium.launch({ executablePath, args: ["--disable-gpu", "--disable-quic"] });
}

export async function logIn(page, username, password) {
  await page.getByLabel("Username").fill(username);
  await page.getByLabel("Password").fill(password);
  await page.keyboard.press("Enter");
  await page
    .getByRole("main")
    .getByRole("heading", { level: 1, name: /^(?!Leveret$)/ })
    .waitFor();
}

/** Opens a view, and waits until it has loaded. */
export async function visit(page, segments, query = {}) {
  const hash = `#/${segments.map(encodeURIComponent).join("/")}?${new URLSearchParams(query)}`;
  await page.evaluate(async (target) => {
    if (location.hash === target) return;
    location.hash = target;
    await new Promise((resolve) => addEventListener("hashchange", resolve, { once: true }));
  }, hash);
  await page.locator("[aria-busy]").waitFor({ state: "detached" });
}
