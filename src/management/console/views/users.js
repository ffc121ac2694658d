import { permissionCards } from "../actions/permissions.js";
import { get, put, refuseIfTaken, remove } from "../common/api.js";
import { checkField, choiceField, fieldRow, textField } from "../common/fields.js";
import { confirm, openForm } from "../common/form.js";
import { go, userLink } from "../common/links.js";
import { pagedList } from "../common/list.js";
import { badge, badges, button, card, crumbs, empty, facts, heading, muted } from "../common/parts.js";
import { session } from "../common/session.js";

/** @import { Page } from "../common/page.js" */
/** @import { Permission, User } from "../common/types.js" */

const VHOSTS_NAMED = 4;
const TAGS = {
  management: "Uses this console in their own vhosts.",
  policymaker: "Also sets policies there.",
  monitoring: "Sees the whole broker.",
  administrator: "Manages everything.",
  impersonator: "Publishes under any user ID.",
};

/** @param {User} user */
const tagBadges = ({ tags }) => (tags.length > 0 ? badges(tags.map((tag) => badge(tag))) : muted("none, so AMQP only"));

/** @param {Permission[]} [permissions] */
function vhostNames(permissions = []) {
  const names = permissions.slice(0, VHOSTS_NAMED).map(({ vhost }) => vhost);
  const others = permissions.length - names.length;
  return [names.join(", ") || muted("none"), others > 0 && muted(` and ${others} more`)];
}

/** @param {Page} page */
export function userList(page) {
  /** @type {Map<string, Permission[]>} */
  let access = new Map();
  const prepare = async () => {
    /** @type {Permission[]} */
    const permissions = await get(["permissions"], { columns: "user,vhost", sort: "vhost" });
    access = Map.groupBy(permissions, ({ user }) => user);
  };
  return [
    heading("Users", { actions: button("Add user", addUser, "primary") }),
    pagedList(page, {
      noun: "users",
      path: ["users"],
      prepare,
      key: (/** @type {User} */ user) => user.name,
      columns: [
        { title: "Name", sort: "name", cell: (user) => userLink(user.name) },
        { title: "Tags", cell: tagBadges },
        { title: "Virtual hosts", minor: true, cell: (user) => vhostNames(access.get(user.name)) },
        { title: "Password", minor: true, cell: (user) => (user.password_hash ? "set" : muted("none")) },
      ],
      whenEmpty: () => empty("No users", "Add one."),
    }),
  ];
}

/** @param {Page} page @param {string} name */
export function userPage(page, name) {
  const destroy = () =>
    confirm("Delete", "user", name, "Their permissions go too, and their connections are closed.", async () => {
      await remove(["users", name]);
      go(["users"]);
      return `Deleted ${name}`;
    });
  const load = async () => ({
    user: /** @type {User} */ (await get(["users", name])),
    permissions: await permissionCards(page, "users", name),
  });
  return [
    heading(name, { above: crumbs("Users"), actions: button("Delete", destroy, "danger") }),
    page.live(load, ({ user, permissions }) => [
      card(
        "Account",
        facts([
          ["Tags", tagBadges(user)],
          ["Password", user.password_hash ? "set" : "none"],
        ]),
        button("Edit", () => editUser(user), "small"),
      ),
      permissions,
    ]),
  ];
}

/** Tags that mean nothing to the broker are kept. @param {string[]} current */
function tagsField(current) {
  const boxes = Object.entries(TAGS).map(([tag, hint]) => ({
    tag,
    field: checkField(tag, { hint, checked: current.includes(tag) }),
  }));
  return {
    node: fieldRow(...boxes.map(({ field }) => field)).node,
    read: () => [
      ...boxes.filter(({ field }) => field.read()).map(({ tag }) => tag),
      ...current.filter((tag) => !Object.hasOwn(TAGS, tag)),
    ],
  };
}

const NEW_PASSWORD = { type: "password", autocomplete: "new-password" };

function addUser() {
  const name = textField("Username", { required: true });
  const password = textField("Password", {
    ...NEW_PASSWORD,
    hint: "Without one, the user needs a client certificate.",
  });
  const tags = tagsField([]);
  const access = choiceField("Full access to", [["", "No virtual host yet"], ...session.vhosts]);
  openForm("Add a user", {
    fields: [fieldRow(name, password), tags, access],
    submit: "Add user",
    async run() {
      await refuseIfTaken(["users"], name.read());
      const secret = password.read() ? { password: password.read() } : { password_hash: "" };
      await put(["users", name.read()], { ...secret, tags: tags.read() });
      if (access.read())
        await put(["permissions", access.read(), name.read()], { configure: ".*", write: ".*", read: ".*" });
      return `Added ${name.read()}`;
    },
  });
}

/** @param {User} user */
function editUser({ name, tags: current, password_hash, hashing_algorithm }) {
  const password = textField("New password", { ...NEW_PASSWORD, hint: "Leave it empty to keep the old one." });
  const tags = tagsField(current);
  openForm(`Edit ${name}`, {
    fields: [password, tags],
    submit: "Save",
    async run() {
      const secret = password.read() ? { password: password.read() } : { password_hash, hashing_algorithm };
      await put(["users", name], { ...secret, tags: tags.read() });
      return `Saved ${name}`;
    },
  });
}
