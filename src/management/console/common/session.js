// Who is logged in, and what they may do. The login itself is a cookie that scripts cannot read.

import { get } from "./api.js";

/** @import { Page } from "./page.js" */
/** @import { Overview, User } from "./types.js" */

export const session = {
  /** @type {User} */
  user: { name: "", tags: [] },
  /** The virtual hosts that the user can see. @type {string[]} */
  vhosts: [],
  /** The node that serves the console. */
  node: "",
  isCluster: false,
  /** What the shell warns of. @type {Pick<Overview, "alarms" | "nodes" | "has_majority">} */
  health: { alarms: [] },
};

/** @param {"administrator" | "monitoring" | "policymaker"} tag */
export const may = (tag) => session.user.tags.includes(tag) || session.user.tags.includes("administrator");

export async function refreshSession() {
  session.user = await get(["whoami"]);
  /** @type {{ name: string }[]} */
  const vhosts = await get(["vhosts"], { columns: "name", sort: "name" });
  session.vhosts = vhosts.map(({ name }) => name);
  /** @type {Overview} */
  const { node, ...health } = await get(["overview"], { columns: "node,alarms,nodes,has_majority" });
  Object.assign(session, { node, health, isCluster: Boolean(health.nodes) });
}

/** For a choice, which would fall back on its first entry if the chosen one were new or gone. @param {string} chosen */
export const vhostsWith = (chosen) => [...new Set([...session.vhosts, chosen])].filter(Boolean);

/** Whether it belongs to the node that serves the console. @param {{ node?: string }} object */
export const isOwn = ({ node = session.node }) => node === session.node;

/** Where a view works that needs one virtual host. @param {Page} page */
export const homeVhost = (page) => page.vhost || (session.vhosts.includes("/") ? "/" : (session.vhosts[0] ?? ""));

/** Whether a list's rows can be in different virtual hosts. @param {Page} page */
export const spansVhosts = (page) => !page.vhost && session.vhosts.length > 1;
