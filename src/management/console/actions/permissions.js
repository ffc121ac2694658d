// The permissions of one user, or in one virtual host.

import { put, remove, suggestions } from "../common/api.js";
import { fieldRow, nameField, textField } from "../common/fields.js";
import { confirm, openForm } from "../common/form.js";
import { userLink, vhostLink } from "../common/links.js";
import { shortList } from "../common/list.js";
import { button, card, code, empty, muted, note } from "../common/parts.js";
import { table } from "../common/table.js";
import { exchangeField, vhostField } from "./declare.js";

/** @import { Page } from "../common/page.js" */
/** @import { Column } from "../common/table.js" */
/** @import { Permission, TopicPermission } from "../common/types.js" */

/** @param {{ user?: string, vhost?: string }} given */
function grantee(given) {
  const user = nameField("User", (typed) => suggestions(["users"], typed), { required: true, value: given.user });
  return { user, vhost: vhostField(given.vhost ?? "") };
}

/** @param {Partial<Permission>} given */
function setPermission(given) {
  const { user, vhost } = grantee(given);
  const configure = textField("Configure", {
    value: given.configure ?? ".*",
    hint: "A regular expression for the names that the user may declare and delete.",
  });
  const write = textField("Write", { value: given.write ?? ".*", hint: "The exchanges that they may publish to." });
  const read = textField("Read", { value: given.read ?? ".*", hint: "The queues that they may consume from." });
  openForm("Set permissions", {
    fields: [fieldRow(user, vhost), configure, write, read],
    submit: "Save",
    async run() {
      await put(["permissions", vhost.read(), user.read()], {
        configure: configure.read(),
        write: write.read(),
        read: read.read(),
      });
      return `Set the permissions of ${user.read()}`;
    },
  });
}

/** @param {Partial<TopicPermission>} given */
function setTopicPermission(given) {
  const { user, vhost } = grantee(given);
  const exchange = exchangeField("Topic exchange", vhost.read, { required: true, value: given.exchange });
  const write = textField("Write", {
    value: given.write ?? ".*",
    hint: "A regular expression for the keys that the user may publish with.",
  });
  const read = textField("Read", { value: given.read ?? ".*", hint: "The keys that they may bind with." });
  openForm("Set topic permissions", {
    fields: [fieldRow(user, vhost), exchange, write, read],
    submit: "Save",
    async run() {
      await put(["topic-permissions", vhost.read(), user.read()], {
        exchange: exchange.read(),
        write: write.read(),
        read: read.read(),
      });
      return `Set the topic permissions of ${user.read()}`;
    },
  });
}

/** @param {string} list @param {{ user: string, vhost: string }} permission @param {string} consequence */
function clear(list, { user, vhost }, consequence) {
  confirm("Clear", "permission", `${user} in ${vhost}`, consequence, async () => {
    await remove([list, vhost, user]);
    return "Cleared the permission";
  });
}

/** @param {string} pattern */
const patternCell = (pattern) => (pattern ? code(pattern) : muted("nothing"));

/** @param {Permission} row */
const controls = (row) => [
  button("Edit", () => setPermission(row), "small quiet"),
  button("Clear", () => clear("permissions", row, "The user loses all access to this virtual host."), "small quiet"),
];
/** @param {TopicPermission} row */
const topicControls = (row) => [
  button("Edit", () => setTopicPermission(row), "small quiet"),
  button(
    "Clear",
    () =>
      clear(
        "topic-permissions",
        row,
        "This lifts all the user's topic permissions in this virtual host, for every exchange.",
      ),
    "small quiet",
  ),
];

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
        [
          other,
          { title: "Configure", cell: (row) => patternCell(row.configure) },
          ...patterns,
          { title: "Actions", control: true, cell: controls },
        ],
        rows,
      ),
    ),
    shortList(page, "topics", [list, name, "topic-permissions"], (/** @type {TopicPermission[]} */ rows) =>
      table(
        [
          other,
          { title: "Exchange", cell: (row) => row.exchange },
          ...patterns,
          { title: "Actions", control: true, cell: topicControls },
        ],
        rows,
      ),
    ),
  ]);
  return [
    card(
      "Permissions",
      permissions || empty("No permissions", "A user can connect to a virtual host only with permissions in it."),
      button("Set permissions", () => setPermission(given), "small"),
    ),
    card(
      "Topic permissions",
      topics || note("None, so every routing key is allowed."),
      button("Set topic permissions", () => setTopicPermission(given), "small"),
    ),
  ];
}
