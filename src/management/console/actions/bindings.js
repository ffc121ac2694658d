// Adding, listing and removing bindings.

import { firstPage, named, post, remove, suggestions } from "../common/api.js";
import { choiceField, fieldRow, nameField, tableField, textField } from "../common/fields.js";
import { confirm, openForm, recounted } from "../common/form.js";
import { quoted, visible } from "../common/format.js";
import { exchangeLink, queueLink } from "../common/links.js";
import { badge, button, code, entries, muted } from "../common/parts.js";
import { table } from "../common/table.js";
import { exchangeField } from "./declare.js";

/** @import { Binding, Exchange } from "../common/types.js" */

/** @param {string} vhost @param {Partial<Binding>} [given] */
export function bind(vhost, { source: from, destination: to, destination_type: kind = "queue" } = {}) {
  const source = exchangeField("From exchange", () => vhost, { required: true, value: from, autofocus: !from });
  const type = choiceField("To a", ["queue", "exchange"], { value: kind });
  const suggest = (/** @type {string} */ typed) => suggestions([`${type.read()}s`, vhost], typed);
  const destination = nameField("Destination", suggest, { required: true, value: to, autofocus: !to });
  const key = textField("Binding key", { hint: "On a topic exchange, * stands for one word and # for any number." });
  const args = tableField("Arguments", "argument");
  openForm("Add a binding", {
    fields: [source, fieldRow(type, destination), key, args],
    submit: "Bind",
    async run() {
      const path = ["bindings", vhost, "e", source.read(), type.read()[0], destination.read()];
      const total = async () => (await firstPage(path, 1)).total_count;
      const before = await total();
      await post(path, { routing_key: key.read(), arguments: args.read() });
      if ((await total()) === before) return "That binding already exists, so nothing was changed.";
      return `Bound ${quoted(destination.read())} to ${quoted(source.read())}`;
    },
  });
}

/** @param {Binding} binding */
function unbind({ vhost, source, destination, destination_type: type, routing_key: key, properties_key: id }) {
  const describe = (/** @type {Exchange[] | undefined} */ found) =>
    `Messages will no longer go this way${key && ` with the key ${quoted(key)}`}.` +
    (found?.[0]?.auto_delete ? ` ${quoted(source)} is auto-delete, so it is deleted with its last binding.` : "");
  /** @type {() => Promise<Exchange[]>} */
  const load = () => named(["exchanges", vhost], [source]);
  const consequence = recounted(load, describe);
  confirm("Remove", "binding", `${visible(source)} → ${visible(destination)}`, consequence, async () => {
    await remove(["bindings", vhost, "e", source, type[0], destination, id]);
    return "Removed the binding";
  });
}

/** @param {Binding} binding */
const destinationOf = ({ vhost, destination, destination_type: type }) =>
  type === "queue" ? queueLink(vhost, destination) : [exchangeLink(vhost, destination), " ", badge("exchange")];

/** @param {Binding[]} bindings @param {("source" | "destination")[]} ends The ones to show. */
export function bindingTable(bindings, ends) {
  return table(
    [
      ends.includes("source") && { title: "From", cell: (row) => exchangeLink(row.vhost, row.source) },
      ends.includes("destination") && { title: "To", cell: destinationOf },
      { title: "Key", cell: (row) => [row.routing_key && code(row.routing_key), " ", entries(row.arguments)] },
      {
        title: "Actions",
        control: true,
        cell: (row) => (row.source ? button("Unbind", () => unbind(row), "small quiet") : muted("built in")),
      },
    ],
    bindings,
    { key: (row) => [row.source, row.destination_type, row.destination, row.properties_key] },
  );
}
