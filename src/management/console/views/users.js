import { permissionCards } from "../actions/permissions.js";
import { addUser, deleteUser, editUser } from "../actions/users.js";
import { get } from "../common/api.js";
import { visible } from "../common/format.js";
import { userLink } from "../common/links.js";
import { pagedList } from "../common/list.js";
import { badge, badges, button, card, crumbs, empty, facts, heading, muted } from "../common/parts.js";

/** @import { Page } from "../common/page.js" */
/** @import { Permission, User } from "../common/types.js" */

const VHOSTS_NAMED = 4;

/** @param {User} user */
const tagBadges = ({ tags }) => (tags.length > 0 ? badges(tags.map((tag) => badge(tag))) : muted("none, so AMQP only"));

/** @param {Permission[]} [permissions] */
function vhostNames(permissions = []) {
  const names = permissions.slice(0, VHOSTS_NAMED).map(({ vhost }) => visible(vhost));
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
  const load = async () => ({
    user: /** @type {User} */ (await get(["users", name])),
    permissions: await permissionCards(page, "users", name),
  });
  return [
    heading(name, { above: crumbs("Users"), actions: button("Delete", () => deleteUser(name), "danger") }),
    page.live(load, ({ user, permissions }) => [
      card(
        "Account",
        facts([
          ["Tags", tagBadges(user)],
          ["Password", user.password_hash ? "set" : "none"],
        ]),
        button("Edit", () => editUser(name), "small"),
      ),
      permissions,
    ]),
  ];
}
