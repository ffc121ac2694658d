// The client of the HTTP API. It tells the page when the broker goes out of reach, and when the login has ended.

import { parseExactly } from "./json.js";
import { queryString } from "./links.js";

/** @import { Query } from "./links.js" */
/** @import { Paged } from "./types.js" */

/** A broker that has hung or been cut off never refuses, so reads give up. */
const READ_TIMEOUT_MILLIS = 15_000;
/** Names travel in the address, and proxies refuse a long one. */
const NAMES_PER_REQUEST = 20;

let reading = new AbortController();

/** Gives up the reads under way, which would otherwise go on after the login has ended. */
export function abandonReads() {
  reading.abort();
  reading = new AbortController();
}

export class ApiError extends Error {
  /** @param {number} status Zero if there was no answer. @param {string} reason */
  constructor(status, reason) {
    super(reason);
    this.status = status;
  }

  /** No answer came, or one from a proxy that got none. */
  get isOutage() {
    return [0, 502, 504].includes(this.status);
  }
}

/** @param {unknown} error */
export const reasonOf = (error) => (error instanceof Error ? error.message : String(error));

/** @param {string} segment */
function encodeSegment(segment) {
  // A browser resolves these however they are encoded, and the request would reach some other object.
  if (segment === "." || segment === "..") throw new ApiError(400, `A browser cannot address the name “${segment}”.`);
  return encodeURIComponent(segment);
}

/**
 * @param {string} method @param {string[]} path
 * @param {{ query?: Query, body?: string, headers?: Record<string, string> }} [parts]
 */
async function send(method, path, { query = {}, body, headers } = {}) {
  const url = `api/${path.map(encodeSegment).join("/")}${queryString(query)}`;
  const sent = new Request(url, {
    method,
    body,
    cache: "no-store",
    headers: { "X-Requested-With": "console", ...(body && { "Content-Type": "application/json" }), ...headers },
    signal: method === "GET" ? AbortSignal.any([reading.signal, AbortSignal.timeout(READ_TIMEOUT_MILLIS)]) : null,
  });
  const [status, text] = await fetch(sent)
    .then(async (response) => /** @type {const} */ ([response.status, await response.text()]))
    .catch(() => /** @type {const} */ ([0, ""]));
  const error = status < 200 || status > 299 ? new ApiError(status, refusal(status, text)) : undefined;
  if (error?.isOutage && method !== "GET") error.message += " The request may have taken effect all the same.";
  dispatchEvent(new Event(error?.isOutage ? "broker-lost" : "broker-reached"));
  if (status === 401 && path[0] === "whoami") {
    dispatchEvent(new Event("login-ended"));
    // A form shows this once the user has logged in again.
    throw new ApiError(status, "Your login had ended. Try again.");
  }
  // A missing right and an ended login look alike, and only the second is refused here too.
  if (status === 401 && path[0] !== "login") await get(["whoami"]);
  if (error) throw error;
  return { status, text };
}

/** @param {Parameters<typeof send>} parts */
export const request = async (...parts) => (await send(...parts)).text;

/** @param {number} status @param {string} text */
function refusal(status, text) {
  if (status === 0) return "The broker cannot be reached.";
  try {
    return String(JSON.parse(text).reason ?? text);
  } catch {
    return `The answer was HTTP status ${status}.`;
  }
}

/** @param {string} text */
const parse = (text) => (text ? parseExactly(text) : undefined);

/** @template T @param {string[]} path @param {Query} [query] @returns {Promise<T>} */
export const get = async (path, query) => parse(await request("GET", path, { query }));

/** @template T @param {string[]} path @param {unknown} [body] @returns {Promise<T>} */
export const post = async (path, body) => parse(await request("POST", path, { body: JSON.stringify(body) }));

/** @param {string[]} path @param {unknown} body @returns {Promise<boolean>} Whether it made something new. */
export const put = async (path, body) => (await send("PUT", path, { body: JSON.stringify(body) })).status === 201;

/** @param {string[]} path */
export const remove = (path) => request("DELETE", path);

/** @template Row @param {string[]} path @param {number} size @param {Query} [query] @returns {Promise<Paged<Row>>} */
export const firstPage = (path, size, query) => get(path, { ...query, page: 1, page_size: size });

/** The path of a list, in one virtual host or in all. @param {string} list @param {string} vhost */
export const within = (list, vhost) => (vhost ? [list, vhost] : [list]);

/** Names to offer for what has been typed. @param {string[]} path @param {string} typed */
export async function suggestions(path, typed) {
  /** @type {Paged<{ name: string }>} */
  const { items } = await firstPage(path, 30, { name: typed, columns: "name", sort: "name" });
  return items.map(({ name }) => name).filter(Boolean);
}

/**
 * The rows of a list that have exactly these names.
 * @template {{ name: string }} Row
 * @param {string[]} path @param {string[]} names @returns {Promise<Row[]>}
 */
export async function named(path, names) {
  const patterns = [...new Set(names)].map((name) => name.replaceAll(/[\\.+*?()|[\]{}^$]/g, "\\$&"));
  const groups = Map.groupBy(patterns, (_, index) => Math.floor(index / NAMES_PER_REQUEST)).values();
  /** @type {Row[][]} */
  const answers = await Promise.all(
    [...groups].map((group) => get(path, { name: `^(${group.join("|")})$`, use_regex: true })),
  );
  // The filter ignores case, so it may find more, and one row for two groups.
  const rows = new Map(answers.flat().map((row) => [row.name, row]));
  return [...rows.values()].filter(({ name }) => names.includes(name));
}

/** @param {string[]} path A list's. @param {string} name */
export const exists = async (path, name) => (await named(path, [name])).length > 0;

/** The API adds and replaces with the same request, and adding must not replace. @param {string[]} path @param {string} name */
export async function refuseIfTaken(path, name) {
  if (await exists(path, name)) throw new Error(`The name “${name}” is taken.`);
}
