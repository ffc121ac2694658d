// Publishing messages, and getting them from a queue.

import { post } from "../common/api.js";
import { h, replace } from "../common/dom.js";
import {
  areaField,
  checkField,
  choiceField,
  fieldRow,
  filledIn,
  folded,
  numberField,
  tableField,
  textField,
} from "../common/fields.js";
import { openForm } from "../common/form.js";
import { exchangeName, plural } from "../common/format.js";
import { exchangeSegment } from "../common/links.js";
import { messageView } from "../common/message.js";

/** @import { Message, Table } from "../common/types.js" */

/** @param {string} vhost @param {string} exchange @param {{ key?: string, headers?: Table }} [given] */
export function publish(vhost, exchange, given = {}) {
  const key = textField("Routing key", { value: given.key, autofocus: !given.key });
  const body = areaField("Body", { autofocus: Boolean(given.key) });
  const persistent = checkField("Persistent", { checked: true });
  const base64 = checkField("The body is in Base64");
  const headers = tableField("Headers", "header", given.headers);
  const properties = {
    content_type: textField("Content type"),
    content_encoding: textField("Content encoding"),
    message_id: textField("Message ID"),
    correlation_id: textField("Correlation ID"),
    reply_to: textField("Reply to"),
    type: textField("Type"),
    expiration: textField("Expiration (ms)", { inputmode: "numeric" }),
    priority: numberField("Priority"),
    app_id: textField("App ID"),
    user_id: textField("User ID"),
    timestamp: numberField("Timestamp (s)"),
  };
  let sent = 0;
  openForm(`Publish to ${exchangeName(exchange)}`, {
    fields: [key, body, fieldRow(persistent, base64), headers, folded("Properties", Object.values(properties))],
    submit: "Publish",
    repeats: true,
    async run() {
      /** @type {{ routed: boolean }} */
      const { routed } = await post(["exchanges", vhost, exchangeSegment(exchange), "publish"], {
        routing_key: key.read(),
        payload: body.read(),
        payload_encoding: base64.read() ? "base64" : "string",
        properties: { ...filledIn(properties), delivery_mode: persistent.read() ? 2 : 1, headers: headers.read() },
      });
      if (!routed) throw new Error("It was published, but reached no queue. The routing map shows why.");
      return `Published ${plural(++sent, "message")}.`;
    },
  });
}

/** @param {string} vhost @param {string} queue */
export function getMessages(vhost, queue) {
  const number = numberField("How many", { value: 1, min: 1, required: true });
  const mode = choiceField("Afterwards", [
    ["ack_requeue_true", "Put them back"],
    ["ack_requeue_false", "Remove them for good"],
    ["reject_requeue_false", "Reject them, as dead letters"],
  ]);
  const warning = h(
    "p",
    { class: "muted" },
    "Getting is a real delivery: what goes back is marked as redelivered. To only look, peek.",
  );
  const results = h("div", { class: "card results" });
  openForm("Get messages", {
    fields: [{ node: warning }, fieldRow(number, mode), { node: results }],
    submit: "Get",
    repeats: true,
    async run() {
      /** @type {Message[]} */
      const messages = await post(["queues", vhost, queue, "get"], {
        count: number.read(),
        ackmode: mode.read(),
        encoding: "auto",
      });
      replace(
        results,
        messages.map((message, index) => messageView(vhost, message, index + 1, index === 0)),
      );
      return messages.length > 0 ? `Got ${plural(messages.length, "message")}.` : "No message is ready.";
    },
  });
}
