// One message: where it came from, its properties, how it died if it did, and its body.

import { h } from "./dom.js";
import { bytes, count, exchangeName, literal, micros, moment, visible } from "./format.js";
import { channelLink, queueLink } from "./links.js";
import { badge, code, entries, facts, muted, note } from "./parts.js";
import { table } from "./table.js";

/** @import { Message, Table } from "./types.js" */

const JSON_TOKEN = /"(?:[^"\\]|\\.)*"|\{\s*\}|\[\s*\]|[{}[\],:]|[^\s{}[\],:"]+/g;
/** Deeper levels are not indented further, or a body of brackets would grow with the square of its size. */
const INDENT_MAX = 20;
/** Each token becomes an element, and a browser cannot lay out millions. A longer body is shown as it is. */
const INDENTED_LENGTH_MAX = 200_000;

/** Indents JSON without reading its values, which would round long numbers. @param {string} text */
function indentJson(text) {
  if (text.length > INDENTED_LENGTH_MAX) return undefined;
  try {
    if (typeof JSON.parse(text) !== "object") return undefined;
  } catch {
    return undefined;
  }
  const tokens = text.match(JSON_TOKEN) ?? [];
  let depth = 0;
  const newLine = () => `\n${"  ".repeat(Math.min(depth, INDENT_MAX))}`;
  return tokens.map((token, index) => {
    if (token === "{" || token === "[") return ++depth && token + newLine();
    if (token === "}" || token === "]") {
      depth -= 1;
      return newLine() + token;
    }
    if (token === ",") return token + newLine();
    if (token === ":") return ": ";
    return h("span", { class: tokens[index + 1] === ":" ? "json-key" : "json-value" }, token);
  });
}

/** @param {Message} message */
function body({ payload, payload_encoding: encoding, payload_bytes: size }) {
  if (size === 0) return note("The body is empty.");
  const isBinary = encoding === "base64";
  const shown = isBinary ? atob(payload).length : new TextEncoder().encode(payload).length;
  return [
    h("pre", { tabindex: 0, "aria-label": "Body" }, (!isBinary && indentJson(payload)) || payload),
    isBinary && note("The body is not text, so it is shown in Base64."),
    shown < size && note(`These are the first ${bytes(shown)} of ${bytes(size)}.`),
  ];
}

/** @param {Message} message */
const holder = ({ holder: it }) =>
  it
    ? [it.consumer_tag !== null && [code(it.consumer_tag), " of "], `${visible(it.user)} on `, channelLink(it.channel)]
    : null;

/** A client can put anything in the header, and converting an object can throw. @param {Table | null} death */
const isDeath = (death) =>
  [death?.queue, death?.reason, death?.exchange].every((field) => typeof field === "string") &&
  [death?.count, death?.time].every((field) => typeof field === "number") &&
  Array.isArray(death?.["routing-keys"]) &&
  death["routing-keys"].every((key) => typeof key === "string");

/** The `x-death` header, if it has the shape that the broker gives it. @param {unknown} header @returns {Table[] | undefined} */
const deathsIn = (header) => (Array.isArray(header) && header.length > 0 && header.every(isDeath) ? header : undefined);

/** @param {string} vhost @param {Table[]} deaths */
function deathHistory(vhost, deaths) {
  return table(
    [
      { title: "Died in", cell: (death) => queueLink(vhost, String(death.queue)) },
      { title: "Reason", cell: (death) => badge(literal(death.reason), "warn") },
      { title: "Times", numeric: true, cell: (death) => count(Number(death.count)) },
      { title: "First at", minor: true, cell: (death) => moment(Number(death.time) * 1000) },
      { title: "Sent to", minor: true, cell: (death) => exchangeName(String(death.exchange)) },
      { title: "With key", minor: true, cell: (death) => code([death["routing-keys"]].flat().map(literal).join(", ")) },
    ],
    deaths,
  );
}

/** @param {string} vhost @param {Message} message @param {number} position Or an offset. @param {boolean} open */
export function messageView(vhost, message, position, open) {
  const { headers = {}, ...properties } = message.properties;
  const deaths = deathsIn(headers["x-death"]);
  const others = Object.entries(headers).filter(([name]) => !deaths || !/^x-(death$|(first|last)-death-)/.test(name));
  const summary = h(
    "summary",
    {},
    muted(count(position)),
    code(message.routing_key || '""'),
    h("span", { class: "preview" }, message.payload_encoding === "string" && message.payload.slice(0, 200)),
    deaths && badge("dead letter", "warn"),
    message.state !== undefined && message.state !== "ready" && badge(message.state),
    message.redelivered && badge("redelivered"),
    muted(bytes(message.payload_bytes)),
  );
  const details = facts([
    ["Exchange", exchangeName(message.exchange)],
    ["In the queue for", message.age !== undefined && micros(message.age)],
    ["Held by", message.holder !== undefined && holder(message)],
    ["Held for", message.held_for !== undefined && micros(message.held_for)],
    ["Arrived", message.arrived !== undefined && moment(message.arrived)],
    ["Due", typeof message.due === "number" && moment(message.due)],
    ["Properties", entries(properties) ?? false],
    ["Headers", entries(Object.fromEntries(others)) ?? false],
  ]);
  return h(
    "details",
    { class: "message", open },
    summary,
    details,
    deaths && deathHistory(vhost, deaths),
    body(message),
  );
}
