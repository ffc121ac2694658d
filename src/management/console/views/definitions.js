import { confirmImport, dryRun, findings, preview, withWarnings } from "../actions/import.js";
import { request, within } from "../common/api.js";
import { h, replace } from "../common/dom.js";
import { checkField, choiceField, textField } from "../common/fields.js";
import { form } from "../common/form.js";
import { card, columns, heading } from "../common/parts.js";
import { vhostsWith } from "../common/session.js";

/** @import { Page } from "../common/page.js" */

/** @param {string} label @param {string} value */
const scopeField = (label, value) => choiceField(label, [["", "The whole broker"], ...vhostsWith(value)], { value });

/** @param {string} text */
const advice = (text) => ({ node: h("p", { class: "muted" }, text) });

/** @param {Page} page */
export function definitions({ vhost }) {
  const reportArea = h("div", { class: "stack" });
  const forms = columns(card("Export", exportForm(vhost)), card("Import", importForm(vhost, reportArea)));
  return [heading("Definitions"), forms, reportArea];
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

/** @param {string} vhost @param {HTMLElement} reportArea */
function importForm(vhost, reportArea) {
  const picker = textField("Definitions file", { type: "file", accept: ".json,application/json", required: true });
  const scope = scopeField("Import into", vhost);
  const onlyLook = checkField("Dry run: only list the errors and warnings");

  return form({
    fields: [
      advice(
        "Takes an export of Leveret or RabbitMQ, and first shows what it would do. A file with a mistake changes nothing.",
      ),
      picker,
      scope,
      onlyLook,
    ],
    submit: "Import",
    async run() {
      const [file] = picker.input.files ?? [];
      const upload = { name: file.name, text: await file.text(), target: scope.read() };
      replace(reportArea);
      if (!onlyLook.read()) return confirmImport(upload, reportArea);
      const report = await dryRun(upload);
      replace(reportArea, card("What the dry run found", [preview(upload, report), findings(report)]));
      if (report.error_count > 0) throw new Error(`${file.name} would be refused for the errors below.`);
      return `${file.name} would load${withWarnings(report)}. Nothing was changed.`;
    },
  });
}
