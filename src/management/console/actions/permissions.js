// The permissions of one user, or in one virtual host.

import { get, put, remove, suggestions } from "../common/api.js";
import { unlessDeleted } from "../common/edit.js";
import { fieldRow, nameField, textField } from "../common/fields.js";
import { confirm, openForm } from "../common/form.js";
import { quoted, visible } from "../common/format.js";
import { exchangeSegment, userLink, vhostLink } from "../common/links.js";
import { shortList } from "../common/list.js";
import { button, card, caution, code, empty, muted, note } from "../common/parts.js";
import { table } from "../common/table.js";
import { exchangeField, vhostField } from "./declare.js";

/** @import { Page } from "../common/page.js" */
/** @import { Column } from "../common/table.js" */
/** @import { Permission, TopicPermission } from "../common/types.js" */

/** Whose permission it is. Only a topic permission has an exchange. @typedef {{ user: string, vhost: string, exchange?: string }} Holder */
/** @typedef {{ list: string, noun: string, patterns: Record<string, [label: string, hint: string]>, cleared: string }} Kind */

/** @type {Kind} */
const ORDINARY = {
  list: "permissions",
  noun: "permissions",
  patterns: {
    configure: ["Configure", "A regular expression for the names that the user may declare and delete."],
    write: ["Write", "The exchanges that they may publish to."],
    read: ["Read", "The queues that they may consume from."],
  },
  cleared: "The user loses all access to this virtual host.",
};
/** @type {Kind} */
const TOPIC = {
  list: "topic-permissions",
  noun: "topic permissions",
  patterns: {
    write: ["Write", "A regular expression for the keys that the user may publish with."],
    read: ["Read", "The keys that they may bind with."],
  },
  cleared: "The user may then use every routing key with this exchange. Their other topic permissions stay.",
};

/** @param {Holder} holder */
const describe = ({ user, vhost, exchange }) =>
  `${visible(user)} in ${visible(vhost)}${exchange === undefined ? "" : `, for ${visible(exchange)}`}`;

/** @param {Kind} kind @param {Holder} holder */
async function grantOf(kind, { user, vhost, exchange }) {
  /** @type {Record<string, string>[]} */
  const rows = user ? await get(["vhosts", vhost, kind.list], { name: user }) : [];
  return rows.find((row) => row.user === user && row.exchange === exchange);
}

/** The patterns start as those of the grant. Only those that the user has typed in are saved over it. @param {Kind} kind */
function patternFields(kind) {
  const fields = Object.entries(kind.patterns).map(([key, [label, hint]]) => {
    const field = { key, isEdited: false, ...textField(label, { value: ".*", hint }) };
    field.input.addEventListener("input", () => (field.isEdited = true));
    return field;
  });
  return {
    fields,
    /** @param {Record<string, string> | undefined} grant */
    show(grant) {
      for (const { key, input, isEdited } of fields) if (!isEdited) input.value = grant?.[key] ?? ".*";
    },
    /** @param {Holder} holder @param {Record<string, string> | undefined} grant */
    async save(holder, grant) {
      const values = fields.map(({ key, read, isEdited }) => [key, grant && !isEdited ? grant[key] : read()]);
      await put([kind.list, holder.vhost, holder.user], { exchange: holder.exchange, ...Object.fromEntries(values) });
      return `Set the ${kind.noun} of ${quoted(holder.user)}`;
    },
  };
}

/** @param {Kind} kind @param {Holder} holder */
async function editPermission(kind, holder) {
  const latest = async () => unlessDeleted(await grantOf(kind, holder), describe(holder));
  const patterns = patternFields(kind);
  patterns.show(await latest());
  openForm(`Edit the ${kind.noun} of ${describe(holder)}`, {
    fields: patterns.fields,
    submit: "Save",
    run: async () => patterns.save(holder, await latest()),
  });
}

/** @param {Kind} kind @param {Partial<Holder>} given */
async function setPermission(kind, given) {
  const user = nameField("User", (typed) => suggestions(["users"], typed), { required: true, value: given.user });
  const vhost = vhostField(given.vhost ?? "");
  const exchange = kind === TOPIC ? exchangeField("Topic exchange", vhost.read, { required: true }) : undefined;
  const [patterns, notice] = [patternFields(kind), caution()];
  const holder = () => ({ user: user.read(), vhost: vhost.read(), exchange: exchange?.read() });
  /** The holder whose grant the form shows, if it shows one. */
  let shown = "";
  const showGrant = async () => {
    const wanted = describe(holder());
    // Saving looks again, and reports what is wrong.
    const grant = await grantOf(kind, holder()).catch(() => undefined);
    if (wanted !== describe(holder())) return;
    patterns.show(grant);
    shown = grant ? wanted : "";
    notice.textContent = grant ? `The user has ${kind.noun} here already. Saving changes those that you edit.` : "";
  };
  for (const field of [user, vhost, exchange]) field?.input.addEventListener("input", showGrant);
  await showGrant();
  openForm(`Set ${kind.noun}`, {
    fields: [fieldRow(user, vhost), exchange ?? false, { node: notice }, ...patterns.fields],
    submit: "Save",
    async run() {
      const chosen = holder();
      const grant = await grantOf(kind, chosen);
      if (shown === describe(chosen)) unlessDeleted(grant, shown);
      // The patterns may still be those of the holder who was chosen before.
      patterns.show(grant);
      return patterns.save(chosen, grant);
    },
  });
}

/** @param {Kind} kind @param {Holder} holder */
function clear(kind, holder) {
  const { vhost, user, exchange } = holder;
  confirm("Clear", "permission", describe(holder), kind.cleared, async () => {
    await remove([kind.list, vhost, user, ...(exchange === undefined ? [] : [exchangeSegment(exchange)])]);
    return "Cleared the permission";
  });
}

/** @param {string} pattern */
const patternCell = (pattern) => (pattern ? code(pattern) : muted("nothing"));

/** @param {Kind} kind @returns {Column<Holder>} */
const controls = (kind) => ({
  title: "Actions",
  control: true,
  cell: (row) => [
    button("Edit", () => editPermission(kind, row), "small quiet"),
    button("Clear", () => clear(kind, row), "small quiet"),
  ],
});

/** @param {Page} page @param {"users" | "vhosts"} list @param {string} name */
export async function permissionCards(page, list, name) {
  const given = list === "users" ? { user: name } : { vhost: name };
  /** @type {Column<{ user: string, vhost: string }>} */
  const other =
    list === "users"
      ? { title: "Virtual host", cell: (row) => vhostLink(row.vhost) }
      : { title: "User", cell: (row) => userLink(row.user) };
  /** @type {Column<{ write: string, read: string }>[]} */
  const patterns = [
    { title: "Write", cell: (row) => patternCell(row.write) },
    { title: "Read", cell: (row) => patternCell(row.read) },
  ];

  const [permissions, topics] = await Promise.all([
    shortList(page, "permissions", [list, name, "permissions"], (/** @type {Permission[]} */ rows) =>
      table(
        [other, { title: "Configure", cell: (row) => patternCell(row.configure) }, ...patterns, controls(ORDINARY)],
        rows,
        { stacked: true },
      ),
    ),
    shortList(page, "topics", [list, name, "topic-permissions"], (/** @type {TopicPermission[]} */ rows) =>
      table([other, { title: "Exchange", cell: (row) => row.exchange }, ...patterns, controls(TOPIC)], rows, {
        stacked: true,
      }),
    ),
  ]);
  return [
    card(
      "Permissions",
      permissions || empty("No permissions", "A user can connect to a virtual host only with permissions in it."),
      button("Set permissions", () => setPermission(ORDINARY, given), "small"),
    ),
    card(
      "Topic permissions",
      topics || note("None, so every routing key is allowed."),
      button("Set topic permissions", () => setPermission(TOPIC, given), "small"),
    ),
  ];
}
