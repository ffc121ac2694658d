// The small pieces that views are made of.

import { ApiError } from "./api.js";
import { h } from "./dom.js";
import { NONE, literal, quoted, visible } from "./format.js";
import { href } from "./links.js";

/** @import { Child } from "./dom.js" */
/** @typedef {"good" | "warn" | "bad" | "accent" | "plain"} Tone */

/**
 * A view's heading, which also names the browser's tab.
 * @param {string} title @param {{ above?: Child, actions?: Child }} [around]
 */
export function heading(title, { above, actions } = {}) {
  document.title = `${title} · Leveret`;
  return h(
    "header",
    { class: "heading" },
    h("div", {}, above && h("p", { class: "crumbs" }, above), h("h1", {}, visible(title))),
    h("div", { class: "actions" }, actions),
  );
}

/** The way back from an object to its list. @param {string} list @param {string} [vhost] @param {string} [path] */
export const crumbs = (list, vhost, path = list.toLowerCase()) => [
  h("a", { href: href([path], { vhost }) }, list),
  vhost && ` in ${quoted(vhost)}`,
];

/** @param {string} title @param {Child} content @param {Child} [actions] */
export function card(title, content, actions) {
  const head = h("header", {}, h("h2", {}, title), h("div", { class: "actions" }, actions));
  return h("section", { class: "card", "aria-label": title, "data-key": title }, head, content);
}

/** Cards side by side, as far as there is room. @param {Child[]} cards */
export const columns = (...cards) => h("div", { class: "columns" }, cards);

/** @param {string} label @param {() => unknown} act @param {string} [kind] Of primary, danger, quiet and small. */
export function button(label, act, kind = "") {
  const onclick = async () => {
    try {
      await act();
    } catch (error) {
      // A form that cannot load what it starts from does not open.
      if (!(error instanceof ApiError)) throw error;
      announce(error.message);
    }
  };
  return h("button", { type: "button", class: kind, onclick }, label);
}

/** @param {string} text @param {Tone} [tone] @param {string} [title] */
export const badge = (text, tone = "plain", title) => h("span", { class: `badge ${tone}`, title }, visible(text));

/** @param {Child[]} children */
export const badges = (...children) => h("span", { class: "badges" }, children);

/** @param {Child[]} children */
export const muted = (...children) => h("span", { class: "muted" }, children);

/** @param {Child[]} children */
export const note = (...children) => h("p", { class: "note" }, children);

/** A warning. It takes no room while it is empty. @param {Child[]} children */
export const caution = (...children) => h("p", { class: "caution", "aria-live": "polite" }, children);

/** @param {string} text */
export const code = (text) => h("code", {}, visible(text));

/** @param {string | undefined} name */
export function state(name = "running") {
  const tone = { running: "good", idle: "plain", blocked: "bad", down: "bad", minority: "bad" }[name] ?? "warn";
  return h("span", { class: `state ${tone}` }, name);
}

/** @param {string} title @param {Child} advice @param {Child} [action] */
export const empty = (title, advice, action) =>
  h("div", { class: "empty" }, h("strong", {}, title), h("p", {}, advice), action);

/** A row of headline figures. @param {[label: string, value: Child, href?: string][]} figures */
export function stats(figures) {
  const tiles = figures.map(([label, value, target]) =>
    h(target ? "a" : "div", { href: target }, h("span", {}, label), h("strong", {}, value)),
  );
  return h("div", { class: "stats" }, tiles);
}

/** Text that stands alone may be a name. @param {Child} content */
export const marked = (content) => (typeof content === "string" ? visible(content) : content);

/** Labelled values. One that is false is left out. @param {[label: string, value: Child][]} pairs */
export function facts(pairs) {
  const shown = pairs.filter(([, value]) => value !== false);
  const rows = shown.map(([label, value]) => [
    h("dt", {}, label),
    h("dd", {}, value || value === 0 ? marked(value) : muted(NONE)),
  ]);
  return h("dl", { class: "facts" }, rows);
}

/** Arguments, headers or a policy's definition. @param {Record<string, unknown> | undefined} table */
export function entries(table) {
  const pairs = Object.entries(table ?? {}).map(([name, value]) =>
    h("code", {}, muted(visible(name), ": "), literal(value)),
  );
  return pairs.length > 0 ? h("span", { class: "entries" }, pairs) : null;
}

/** @param {string} label @param {number} share From 0 to 1. @param {Tone} [tone] */
export function meter(label, share, tone = share > 0.9 ? "bad" : share > 0.7 ? "warn" : "accent") {
  const filled = Math.round(Math.min(share || 0, 1) * 100);
  const attributes = { class: `meter ${tone}`, role: "meter", "aria-label": label, "aria-valuenow": filled };
  return h("span", attributes, h("span", { style: `width: ${filled}%` }));
}

/**
 * A choice of a few, shown side by side.
 * @param {string} label @param {Record<string, string>} options @param {string} chosen @param {(value: string) => unknown} choose
 */
export function segments(label, options, chosen, choose) {
  const buttons = Object.entries(options).map(([value, text]) =>
    h("button", { type: "button", "aria-pressed": String(value === chosen), onclick: () => choose(value) }, text),
  );
  return h("div", { class: "segments", role: "group", "aria-label": label }, buttons);
}

/** Says for a few seconds that something was done. @param {string} text */
export function announce(text) {
  const toast = h("p", {}, text);
  document.querySelector(".toasts")?.replaceChildren(toast);
  setTimeout(() => toast.remove(), Math.max(5000, text.length * 80));
}
