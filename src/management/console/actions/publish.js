// Publishing a message.

import { post } from "../common/api.js";
import {
  areaField,
  checkField,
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

/** @import { Table } from "../common/types.js" */

/** @param {string} vhost @param {string} exchange @param {{ key?: string, headers?: Table }} [given] */
export function publish(vhost, exchange, given = {}) {
  const key = textField("Routing key", { value: given.key, autofocus: !given.key });
  const body = areaField("Body", { autofocus: Boolean(given.key) });
  const persistent = checkField("Persistent", { checked: true });
  const base64 = checkField("The body is in Base64");
  const headers = tableField("Headers", "header", given.headers);
  const expiration = numberField("Expiration (ms)");
  const properties = {
    content_type: textField("Content type"),
    content_encoding: textField("Content encoding"),
    message_id: textField("Message ID"),
    correlation_id: textField("Correlation ID"),
    reply_to: textField("Reply to"),
    type: textField("Type"),
    expiration: { node: expiration.node, read: () => expiration.read()?.toString() },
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
