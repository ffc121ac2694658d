import { vhostField } from "../actions/declare.js";
import { get, put, remove, suggestions, within } from "../common/api.js";
import { unlessDeleted } from "../common/edit.js";
import { choiceField, fieldRow, nameField, numberField } from "../common/fields.js";
import { confirm, openForm } from "../common/form.js";
import { count, visible } from "../common/format.js";
import { userLink, vhostLink } from "../common/links.js";
import { button, card, columns, empty, heading } from "../common/parts.js";
import { homeVhost } from "../common/session.js";
import { table } from "../common/table.js";

/** @import { Page } from "../common/page.js" */
/** @import { Limits } from "../common/types.js" */

const KINDS = {
  vhost: {
    title: "Virtual host",
    link: vhostLink,
    names: ["max-connections", "max-queues"],
    advice: "Cap the connections or queues of a virtual host.",
  },
  user: {
    title: "User",
    link: userLink,
    names: ["max-connections", "max-channels"],
    advice: "Cap the connections or channels of a user.",
  },
};

/** @typedef {{ owner: string, name: string }} Limit */

/** @param {Limit} limit */
const describe = ({ name, owner }) => `${name} of ${visible(owner)}`;

/** @param {Page} page */
export function limits(page) {
  /** @returns {Promise<[Limits[], Limits[]]>} */
  const load = () => Promise.all([get(within("vhost-limits", page.vhost)), get(["user-limits"])]);
  return [
    heading("Limits"),
    page.live(load, ([vhosts, users]) =>
      columns(limitCard("vhost", vhosts, homeVhost(page)), limitCard("user", users, "")),
    ),
  ];
}

/** @param {keyof typeof KINDS} kind @param {Limits[]} all @param {string} suggested The owner to offer for a new limit. */
function limitCard(kind, all, suggested) {
  const { title, link, advice } = KINDS[kind];
  const rows = all.flatMap((own) =>
    Object.entries(own.value).map(([name, value]) => ({ owner: own[kind] ?? "", name, value })),
  );

  /** @param {Limit} limit */
  const controls = (limit) => {
    const clear = () =>
      confirm("Clear", "limit", describe(limit), "There will be no limit.", async () => {
        await remove([`${kind}-limits`, limit.owner, limit.name]);
        return "Cleared the limit";
      });
    return [button("Edit", () => editLimit(kind, limit), "small quiet"), button("Clear", clear, "small quiet")];
  };
  const list = table(
    [
      { title, cell: (row) => link(row.owner) },
      { title: "Limit", cell: (row) => row.name },
      { title: "Value", numeric: true, cell: (row) => (row.value < 0 ? "unlimited" : count(row.value)) },
      { title: "Actions", control: true, cell: controls },
    ],
    rows,
  );
  return card(
    `${title} limits`,
    rows.length > 0 ? list : empty("No limits", advice),
    button("Set limit", () => setLimit(kind, suggested), "small"),
  );
}

/** The API takes a negative value as no limit, which the form refuses. @param {number} [value] */
const valueField = (value) =>
  numberField("Value", { required: true, value, hint: "0 allows none at all. To have no limit, clear it." });

/** @param {keyof typeof KINDS} kind @param {string} suggested */
function setLimit(kind, suggested) {
  const owner =
    kind === "vhost"
      ? vhostField(suggested)
      : nameField("User", (typed) => suggestions(["users"], typed), { required: true });
  const [name, value] = [choiceField("Limit", KINDS[kind].names), valueField()];
  openForm("Set a limit", {
    fields: [owner, fieldRow(name, value)],
    submit: "Save",
    async run() {
      await put([`${kind}-limits`, owner.read(), name.read()], { value: value.read() });
      return "Set the limit";
    },
  });
}

/** @param {keyof typeof KINDS} kind @param {Limit} limit */
async function editLimit(kind, limit) {
  const load = async () => {
    /** @type {Limits[]} */
    const all = await get([`${kind}-limits`], { name: limit.owner });
    return unlessDeleted(all.find((own) => own[kind] === limit.owner)?.value[limit.name], describe(limit));
  };
  const opened = await load();
  const value = valueField(opened);
  openForm(`Edit ${describe(limit)}`, {
    fields: [value],
    submit: "Save",
    async run() {
      if (String(value.read()) === String(opened)) return "Nothing was changed.";
      await load();
      await put([`${kind}-limits`, limit.owner, limit.name], { value: value.read() });
      return "Set the limit";
    },
  });
}
