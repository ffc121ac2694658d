// Adding, editing and deleting users.

import { get, put, refuseIfTaken, remove } from "../common/api.js";
import { h, replace } from "../common/dom.js";
import { latest, withEditedTags } from "../common/edit.js";
import { checkField, choiceField, fieldRow, newNameField, textField } from "../common/fields.js";
import { openForm, question } from "../common/form.js";
import { quoted, visible } from "../common/format.js";
import { go } from "../common/links.js";
import { caution } from "../common/parts.js";
import { session } from "../common/session.js";

/** @import { User } from "../common/types.js" */

const TAGS = {
  management: "Uses this console in their own vhosts.",
  policymaker: "Also sets policies there.",
  monitoring: "Sees the whole broker.",
  administrator: "Manages everything.",
  impersonator: "Publishes under any user ID.",
};
const NEW_PASSWORD = { type: "password", autocomplete: "new-password" };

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

/** A certificate is no login for the console. @param {string} name */
async function isOnlyAdministrator(name) {
  /** @type {User[]} */
  const users = await get(["users"], { columns: "name,tags,password_hash" });
  const able = users.filter((user) => user.tags.includes("administrator") && user.password_hash);
  return able.length === 1 && able[0].name === name;
}

/** Warns while the form would end a user's administration, and wants consent if they are the last. @param {string} name @param {() => boolean} endsIt */
function lockOutGuard(name, endsIt) {
  const node = h("div", { class: "field" });
  const consent = checkField("Lock everybody out", { required: true });
  const show = async () => {
    const isLast = endsIt() && (await isOnlyAdministrator(name));
    const warning = isLast
      ? `${quoted(name)} is the only administrator who can log in, so this locks everybody out of managing the broker. The way back in is to restart it with a definitions file that has an administrator: see “Locked out” in docs/console.md.`
      : name === session.user.name &&
        "You lose your own administrator rights. Only another administrator can give them back.";
    replace(node, endsIt() && warning && [caution(warning), isLast && consent.node]);
    return isLast;
  };
  return {
    node,
    // Saving looks again, and reports what is wrong.
    update: () => show().catch(() => false),
    async check() {
      if ((await show()) && !consent.read()) throw new Error("Nothing was changed. Read the warning first.");
    },
  };
}

export function addUser() {
  const name = newNameField("Username");
  const password = textField("Password", {
    ...NEW_PASSWORD,
    hint: "Without one, the user needs a client certificate, and cannot use this console.",
  });
  const tags = tagsField([]);
  const access = choiceField("Full access to", [["", "No virtual host yet"], ...session.vhosts]);
  openForm("Add a user", {
    fields: [fieldRow(name, password), tags, access],
    submit: "Add user",
    async run() {
      await refuseIfTaken(["users"], name.read());
      const permissions = access.read() ? { [access.read()]: { configure: ".*", write: ".*", read: ".*" } } : {};
      await put(["users", name.read()], { password: password.read() || undefined, tags: tags.read(), permissions });
      return `Added ${quoted(name.read())}`;
    },
  });
}

/** @param {string} name */
export async function editUser(name) {
  /** @returns {Promise<User>} */
  const load = () => latest(["users"], name);
  const opened = await load();
  const ownHint = name === session.user.name ? " A new one ends your login." : "";
  const password = textField("New password", {
    ...NEW_PASSWORD,
    hint: `Leave it empty to keep the old one.${ownHint}`,
  });
  const tags = tagsField(opened.tags);
  const guard = lockOutGuard(
    name,
    () => opened.tags.includes("administrator") && !tags.read().includes("administrator"),
  );
  tags.node.addEventListener("input", guard.update);
  openForm(`Edit ${visible(name)}`, {
    fields: [password, tags, guard],
    submit: "Save",
    async run() {
      await guard.check();
      const edited = withEditedTags((await load()).tags, opened.tags, tags.read());
      await put(["users", name], { password: password.read() || undefined, tags: edited });
      return `Saved ${quoted(name)}`;
    },
  });
}

/** @param {string} name */
export function deleteUser(name) {
  const guard = lockOutGuard(name, () => true);
  void guard.update();
  openForm("Delete this user?", {
    fields: [question(name, "Their permissions go too, and their connections are closed."), guard],
    submit: "Delete",
    danger: true,
    async run() {
      await guard.check();
      await remove(["users", name]);
      go(["users"]);
      return `Deleted ${quoted(name)}`;
    },
  });
}
