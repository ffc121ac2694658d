// What surrounds every view: the menu, the choice of virtual host, and warnings about the broker.

import { MENU } from "./routes.js";
import { ApiError, abandonReads } from "./common/api.js";
import { h, patch, replace, svg } from "./common/dom.js";
import { select } from "./common/fields.js";
import { visible } from "./common/format.js";
import { go, href } from "./common/links.js";
import { Page } from "./common/page.js";
import { button, empty, heading } from "./common/parts.js";
import { may, refreshSession, session, vhostsWith } from "./common/session.js";

/** @import { Route } from "./routes.js" */

const CHECK_MILLIS = 5000;

export const brand = () => [h("img", { src: "console/icon.svg", alt: "", width: 26, height: 26 }), "Leveret"];

/** @param {Route} route */
const isAllowed = (route) => !route.tag || may(route.tag) || (route.otherTag && may(route.otherTag));

/** @param {Page} page */
function viewOf(page) {
  const [path = "", ...names] = page.segments;
  const route = Object.values(MENU)
    .flat()
    .find((candidate) => candidate.path === path);
  const view = route?.views[names.length];
  if (!route || !view) return [heading("Not found"), empty("There is no such view", "Choose one from the menu.")];
  if (!isAllowed(route)) return [heading(route.title), empty("Not allowed", `This view needs the ${route.tag} tag.`)];
  return view(page, ...names);
}

/** @param {string} view The path of the one on show. @param {string} vhost */
function menu(view, vhost) {
  return Object.entries(MENU).map(([group, routes]) => [
    h("p", {}, group),
    routes.filter(isAllowed).map(({ path, title, icon }) => {
      const attributes = { href: href([path], { vhost }), "aria-current": path === view && "page" };
      return h(
        "a",
        attributes,
        svg("svg", { viewBox: "0 0 16 16", "aria-hidden": "true" }, svg("path", { d: icon })),
        title,
      );
    }),
  ]);
}

function themeChoice() {
  const { dataset } = document.documentElement;
  const choice = select(
    [
      ["", "System theme"],
      ["light", "Light"],
      ["dark", "Dark"],
    ],
    dataset.theme,
    { "aria-label": "Theme" },
  );
  choice.addEventListener("change", () => localStorage.setItem("leveret.theme", (dataset.theme = choice.value)));
  return choice;
}

/** @param {string} trouble @param {string} effect */
const warning = (trouble, effect) => h("p", {}, h("strong", {}, `${trouble} `), effect);

function warnings() {
  const { alarms: ownAlarms, nodes, has_majority: hasMajority } = session.health;
  if (!nodes)
    return ownAlarms.map((alarm) => warning(`The ${alarm} alarm is on.`, "Publishers are blocked until it clears."));
  return [
    !hasMajority &&
      warning(`${session.node} has no majority.`, "Definitions cannot be changed, and only its own figures are shown."),
    nodes.map(({ name, running, alarms }) => [
      !running && warning(`${name} is down.`, "Its queues cannot be used, and totals leave it out."),
      alarms.map((alarm) =>
        warning(`The ${alarm} alarm is on at ${name}.`, "Its publishers are blocked until it clears."),
      ),
    ]),
  ];
}

export class Shell {
  /** Whom it was made for. */
  user = session.user.name;
  /** Aborted when it is hidden. @type {AbortController | undefined} */
  #showing;
  /** The whole page while it is hidden, open dialogs included. @type {Element[]} */
  #parts;
  /** @type {Page | undefined} */
  #page;
  /** The virtual host that the menu's links are confined to. It outlasts visits to single objects. */
  #vhost = "";
  #isLost = false;

  #main = h("main", { class: "stack", tabindex: -1 });
  #nav = h("nav", { "aria-label": "Views" });
  #scope = h("div", { class: "scope" });
  #warnings = h("div", { class: "warnings", role: "alert" });
  #toggle = h(
    "button",
    { type: "button", class: "menu-toggle", onclick: () => this.#unfold(this.#toggle.ariaExpanded !== "true") },
    "Menu",
  );

  /** @param {() => unknown} logOut */
  constructor(logOut) {
    const account = h(
      "footer",
      {},
      h("div", {}, h("span", { class: "name" }, visible(this.user)), button("Log out", logOut, "small quiet")),
      themeChoice(),
    );
    const top = h("header", {}, h("a", { class: "brand", href: "#/" }, brand()), this.#toggle);
    this.#parts = [
      button("Skip to the content", () => this.#main.focus(), "skip"),
      h(
        "div",
        { class: "shell" },
        h("aside", {}, top, this.#scope, this.#nav, account),
        h("div", {}, this.#warnings, this.#main),
      ),
      h("div", { class: "toasts", role: "status" }),
    ];
  }

  get isShown() {
    return this.#showing !== undefined;
  }

  /** Takes over the page. */
  show() {
    const { signal } = (this.#showing = new AbortController());
    replace(document.body, this.#parts);
    addEventListener("hashchange", () => this.#navigate(), { signal });
    addEventListener("broker-lost", () => this.#setLost(true), { signal });
    addEventListener("broker-reached", () => this.#setLost(false), { signal });
    addEventListener("broker-changed", () => Promise.all([this.#page?.changed(), this.#check()]), { signal });
    addEventListener("visibilitychange", () => document.hidden || this.#page?.refresh(), { signal });
    addEventListener("keydown", focusFilter, { signal });
    const timer = setInterval(() => document.hidden || this.#check(), CHECK_MILLIS);
    signal.addEventListener("abort", () => clearInterval(timer));
    // A dialog stops being modal when it leaves the page.
    for (const dialog of document.querySelectorAll("dialog")) {
      const wasOpen = dialog.open;
      dialog.removeAttribute("open");
      if (wasOpen) dialog.showModal();
    }
    if (!this.#page?.resume()) this.#navigate();
    void this.#check();
  }

  hide() {
    this.#showing?.abort();
    this.#showing = undefined;
    this.#parts = [...document.body.children];
    abandonReads();
    this.#page?.leave();
  }

  #navigate() {
    this.#page?.leave();
    this.#page = new Page(location.hash);
    if (this.#page.segments.length <= 1) this.#vhost = this.#page.vhost;
    for (const dialog of document.querySelectorAll("dialog")) dialog.close();
    this.#unfold(false);
    replace(this.#main, viewOf(this.#page));
    this.#drawMenu();
    this.#main.focus({ preventScroll: true });
    scrollTo(0, 0);
  }

  /** On a phone, the menu folds away. @param {boolean} open */
  #unfold(open) {
    this.#toggle.ariaExpanded = String(open);
  }

  #drawMenu() {
    const view = this.#page?.segments[0] ?? "";
    patch(this.#nav, menu(view, this.#vhost));
    const names = vhostsWith(this.#vhost);
    const choice = select([["", "All virtual hosts"], ...names], this.#vhost, {
      "aria-label": "Show virtual host",
      "data-key": JSON.stringify([this.#vhost, names]),
      onchange: (/** @type {{ target: HTMLSelectElement }} */ { target }) => go([view], { vhost: target.value }),
    });
    patch(this.#scope, choice);
  }

  /** @param {boolean} isLost */
  #setLost(isLost) {
    this.#isLost = isLost;
    this.#main.classList.toggle("stale", isLost);
    this.#drawWarnings();
  }

  #drawWarnings() {
    patch(this.#warnings, this.#isLost ? warning("The broker cannot be reached.", "Trying again…") : warnings());
  }

  async #check() {
    try {
      await refreshSession();
    } catch (error) {
      // The API client has announced an outage or an ended login.
      if (!(error instanceof ApiError)) throw error;
    }
    this.#drawMenu();
    this.#drawWarnings();
  }
}

/** The slash key goes to the view's filter. @param {KeyboardEvent} event */
function focusFilter(event) {
  const filter = document.querySelector("main input[type=search]");
  const isTyping = event.target instanceof Element && event.target.closest("input, textarea, select, dialog");
  if (event.key !== "/" || isTyping || !(filter instanceof HTMLElement)) return;
  event.preventDefault();
  filter.focus();
}
