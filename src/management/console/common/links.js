// The address of every view. Those of objects are the same as in RabbitMQ's console, so bookmarks keep working.

import { h } from "./dom.js";
import { exchangeName, visible } from "./format.js";

/** @typedef {Record<string, string | number | boolean | null | undefined>} Query */

/** A query string with its question mark, without the empty values. @param {Query} query */
export function queryString(query) {
  const given = Object.entries(query).filter(([, value]) => value || value === 0);
  return given.length > 0 ? `?${new URLSearchParams(given.map(([name, value]) => [name, String(value)]))}` : "";
}

/** @param {string[]} segments @param {Query} [query] */
export const href = (segments, query = {}) => `#/${segments.map(encodeURIComponent).join("/")}${queryString(query)}`;

/** @param {string[]} segments @param {Query} [query] */
export function go(segments, query) {
  location.hash = href(segments, query);
}

/** The default exchange has no name, so addresses give it one. @param {string} name */
export const exchangeSegment = (name) => name || "amq.default";

/** @param {string[]} segments @param {string} text */
const link = (segments, text) => h("a", { class: "name", href: href(segments) }, visible(text));

/** @param {string} vhost @param {string} name */
export const queueLink = (vhost, name) => link(["queues", vhost, name], name);
/** @param {string} vhost @param {string} name */
export const exchangeLink = (vhost, name) => link(["exchanges", vhost, exchangeSegment(name)], exchangeName(name));
/** @param {string} name @param {string} [text] */
export const connectionLink = (name, text = name) => link(["connections", name], text);
/** @param {string} name @param {string} [text] */
export const channelLink = (name, text = name) => link(["channels", name], text);
/** @param {string} name */
export const nodeLink = (name) => link(["nodes", name], name);
/** @param {string} name */
export const userLink = (name) => link(["users", name], name);
/** @param {string} name */
export const vhostLink = (name) => link(["vhosts", name], name);
/** @param {string} vhost @param {string} name */
export const policyLink = (vhost, name) =>
  h("a", { class: "name", href: href(["policies"], { vhost }) }, visible(name));
