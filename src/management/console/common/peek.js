// Pages through the messages that wait somewhere. It holds still while the user reads, and loads only when asked,
// or when what it shows is known to be gone.

import { get, reasonOf } from "./api.js";
import { h, patch, replace } from "./dom.js";
import { pager } from "./list.js";
import { messageView } from "./message.js";
import { button, card, caution, empty, note, segments } from "./parts.js";

/** @import { Page } from "./page.js" */
/** @import { Peek } from "./types.js" */

export const PAGE_SIZE = 10;
export const BODY_BYTES_MAX = 50_000;

/** @param {Page} page @param {string} vhost @param {string[]} path @param {Record<string, string>} states The first is shown first. */
export function peekCard(page, vhost, path, states) {
  let [state] = Object.keys(states);
  /** @type {Peek | undefined} */
  let shown;
  let latest = 0;
  const outdated = caution();
  const choice = h("div");
  const content = h("div", {}, note("Peeking shows messages without taking them or changing their order."));

  /** @param {Peek} peek */
  const draw = ({ items, total, offset }) => [
    total === 0 && empty(`No ${state} messages`, "Publish one, or peek again later."),
    items.map((message, index) => messageView(vhost, message, offset + index + 1, index === 0)),
    items.length > 0 && pager(offset, items.length, total, (step) => load(offset + step * PAGE_SIZE)),
  ];

  /** @param {number} offset @returns {Promise<void>} */
  const load = async (offset) => {
    const turn = ++latest;
    try {
      /** @type {Peek} */
      const peek = await get([...path, "peek"], { state, offset, count: PAGE_SIZE, truncate: BODY_BYTES_MAX });
      if (turn !== latest) return;
      if (offset > 0 && offset >= peek.total) return await load(0);
      shown = peek;
      outdated.textContent = "";
      replace(content, outdated, draw(peek));
    } catch (error) {
      if (turn !== latest) return;
      shown = undefined;
      replace(content, h("p", { class: "problem", role: "alert" }, reasonOf(error)));
    }
  };
  page.whenChanged(() => shown && load(shown.offset));

  /** Takes the counts of each state. Where consumers are at work, the user may still be reading what they took.
   * @param {Record<string, number>} totals @param {boolean} hasConsumers */
  const follow = (totals, hasConsumers) => {
    if (!shown || (totals[state] ?? shown.total) === shown.total) return;
    if (totals[state] === 0 && !hasConsumers) void load(0);
    else outdated.textContent = "The queue has changed since this peek. Peek again to see what it holds now.";
  };

  const drawChoice = () =>
    patch(
      choice,
      segments("State", states, state, (chosen) => {
        state = chosen;
        drawChoice();
        return load(0);
      }),
    );

  if (Object.keys(states).length > 1) drawChoice();
  return { node: card("Messages", content, [choice, button("Peek", () => load(0), "small")]), follow };
}
