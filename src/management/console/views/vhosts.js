import { QUEUE_TYPES } from "../actions/declare.js";
import { permissionCards } from "../actions/permissions.js";
import { get, put, refuseIfTaken, remove } from "../common/api.js";
import { countColumn, rateColumn } from "../common/columns.js";
import { latest, withEditedTags, withEdits } from "../common/edit.js";
import { choiceField, fieldRow, newNameField, textField } from "../common/fields.js";
import { confirm, openForm, recounted } from "../common/form.js";
import { plural, quoted, visible } from "../common/format.js";
import { go, vhostLink } from "../common/links.js";
import { pagedList } from "../common/list.js";
import { badge, badges, button, card, columns, crumbs, empty, facts, heading, muted } from "../common/parts.js";
import { BrokerHistory } from "../common/timeline.js";

/** @import { Page } from "../common/page.js" */
/** @import { Vhost } from "../common/types.js" */

/** @param {Vhost} vhost */
const tagBadges = ({ tags }) => (tags.length > 0 ? badges(tags.map((tag) => badge(tag))) : null);
/** @param {Vhost} [vhost] */
const queueType = (vhost) => QUEUE_TYPES.find((type) => type === vhost?.default_queue_type) ?? "classic";

/** @param {Page} page */
export function vhostList(page) {
  return [
    heading("Virtual hosts", { actions: button("Add virtual host", () => saveVhost(), "primary") }),
    pagedList(page, {
      noun: "virtual hosts",
      path: ["vhosts"],
      key: (/** @type {Vhost} */ vhost) => vhost.name,
      columns: [
        { title: "Name", sort: "name", cell: (vhost) => vhostLink(vhost.name) },
        { title: "Description", minor: true, cell: (vhost) => [muted(vhost.description), " ", tagBadges(vhost)] },
        countColumn("Ready", "messages_ready"),
        countColumn("Unacked", "messages_unacknowledged"),
        countColumn("Delayed", "messages_delayed"),
        rateColumn("Publish", "publish"),
        rateColumn("Deliver", "deliver_get"),
      ],
      whenEmpty: () => empty("No virtual hosts", "Add one, so that clients have somewhere to connect."),
    }),
  ];
}

/** @param {Vhost | undefined} vhost */
const lossText = (vhost) =>
  "All its queues, messages, exchanges, policies and permissions go with it, and its connections are closed." +
  (vhost?.messages === undefined ? "" : ` Its queues hold ${plural(vhost.messages, "message")}.`);

/** @param {Page} page @param {string} name */
export function vhostPage(page, name) {
  const history = new BrokerHistory(page);
  const destroy = () =>
    confirm(
      "Delete",
      "virtual host",
      name,
      recounted(() => get(["vhosts", name]), lossText),
      async () => {
        await remove(["vhosts", name]);
        go(["vhosts"]);
        return `Deleted ${quoted(name)}`;
      },
    );
  const load = async () => {
    /** @type {Vhost} */
    const vhost = await get(["vhosts", name]);
    const [permissions] = await Promise.all([permissionCards(page, "vhosts", name), history.load(name)]);
    return { vhost, permissions };
  };
  return [
    heading(name, {
      above: crumbs("Virtual hosts", undefined, "vhosts"),
      actions: button("Delete", destroy, "danger"),
    }),
    page.live(load, ({ vhost, permissions }) => [
      columns(
        card("Message rates", history.ratesChart()),
        card("Queued messages", history.depthChart(), history.spanChoice()),
      ),
      card(
        "Settings",
        facts([
          ["Description", vhost.description],
          ["Tags", tagBadges(vhost)],
          ["Default queue type", queueType(vhost)],
          ["Deletion", vhost.protected_from_deletion && "protected"],
        ]),
        button("Edit", async () => saveVhost(await latest(["vhosts"], name)), "small"),
      ),
      permissions,
    ]),
  ];
}

/** @param {Vhost} [old] */
function saveVhost(old) {
  const name = newNameField("Name", { value: old?.name });
  const description = textField("Description", { value: old?.description });
  const tags = textField("Tags", { value: old?.tags.join(", "), hint: "Separated by commas." });
  const type = choiceField("Default queue type", QUEUE_TYPES, { value: queueType(old) });
  const read = () => ({ description: description.read(), default_queue_type: type.read() });
  const readTags = () =>
    tags
      .read()
      .split(",")
      .map((tag) => tag.trim())
      .filter(Boolean);
  const [opened, openedTags] = [read(), readTags()];
  openForm(old ? `Edit ${visible(old.name)}` : "Add a virtual host", {
    fields: [!old && name, description, fieldRow(tags, type)],
    submit: old ? "Save" : "Add virtual host",
    async run() {
      if (old) {
        /** @type {Vhost} */
        const current = await latest(["vhosts"], old.name);
        // The broker keeps what is left out.
        const edits = withEdits({}, opened, read());
        await put(["vhosts", old.name], { ...edits, tags: withEditedTags(current.tags, openedTags, readTags()) });
      } else {
        await refuseIfTaken(["vhosts"], name.read());
        await put(["vhosts", name.read()], { ...read(), tags: readTags() });
      }
      return `Saved ${quoted(old?.name ?? name.read())}`;
    },
  });
}
