// Who is logged in, and what they may do. The login itself is a cookie that scripts cannot read.

import { get } from "./api.js";

/** @import { Page } from "./page.js" */
/** @import { User } from "./types.js" */

export const session = {
  /** @type {User} */
  user: { name: "", tags: [] },
  /** The virtual hosts that the user can see. @type {string[]} */
  vhosts: [],
};

/** @param {"administrator" | "monitoring" | "policymaker"} tag */
export const may = (tag) => session.user.tags.includes(tag) || session.user.tags.includes("administrator");

export async function refreshSession() {
  session.user = await get(["whoami"]);
  /** @type {{ name: string }[]} */
  const vhosts = await get(["vhosts"], { columns: "name", sort: "name" });
  session.vhosts = vhosts.map(({ name }) => name);
}

/** Where a view works that needs one virtual host. @param {Page} page */
export const homeVhost = (page) => page.vhost || (session.vhosts.includes("/") ? "/" : (session.vhosts[0] ?? ""));

/** Whether a list's rows can be in different virtual hosts. @param {Page} page */
export const spansVhosts = (page) => !page.vhost && session.vhosts.length > 1;
