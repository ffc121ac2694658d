import { request, within } from "../common/api.js";
import { h } from "../common/dom.js";
import { choiceField, textField } from "../common/fields.js";
import { confirm, form } from "../common/form.js";
import { card, columns, heading } from "../common/parts.js";
import { session } from "../common/session.js";

/** @import { Page } from "../common/page.js" */

/** @param {string} label @param {string} value */
const scopeField = (label, value) => choiceField(label, [["", "The whole broker"], ...session.vhosts], { value });

/** @param {string} text */
const advice = (text) => ({ node: h("p", { class: "muted" }, text) });

/** @param {Page} page */
export function definitions({ vhost }) {
  return [heading("Definitions"), columns(card("Export", exportForm(vhost)), card("Import", importForm(vhost)))];
}

/** @param {string} vhost */
function exportForm(vhost) {
  const scope = scopeField("Export from", vhost);
  return form({
    fields: [
      advice(
        "A JSON file of exchanges, queues, bindings and policies, without messages. That of the whole broker also has the users, with their password hashes.",
      ),
      scope,
    ],
    submit: "Download",
    async run() {
      const text = await request("GET", within("definitions", scope.read()));
      const href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
      h("a", { href, download: `leveret-definitions-${new Date().toLocaleDateString("sv")}.json` }).click();
      URL.revokeObjectURL(href);
    },
  });
}

/** @param {string} vhost */
function importForm(vhost) {
  const picker = textField("Definitions file", { type: "file", accept: ".json,application/json", required: true });
  const scope = scopeField("Import into", vhost);
  return form({
    fields: [
      advice("Takes an export of Leveret, or of RabbitMQ 3.8 or later. A file with a mistake changes nothing."),
      picker,
      scope,
    ],
    submit: "Import",
    async run() {
      const [file] = picker.input.files ?? [];
      confirm(
        "Import",
        "file",
        file.name,
        "Users, permissions and policies of the same names are replaced. Nothing is deleted.",
        async () => {
          await request("POST", within("definitions", scope.read()), { body: await file.text() });
          return `Imported ${file.name}`;
        },
      );
    },
  });
}
