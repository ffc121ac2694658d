// The views, by the first part of their address.

import { channelList, channelPage } from "./views/channels.js";
import { connectionList, connectionPage } from "./views/connections.js";
import { consumerList } from "./views/consumers.js";
import { definitions } from "./views/definitions.js";
import { exchangeList, exchangePage } from "./views/exchanges.js";
import { latency } from "./views/latency.js";
import { limits } from "./views/limits.js";
import { links } from "./views/links.js";
import { routingMap } from "./views/map.js";
import { nodeList, nodePage } from "./views/nodes.js";
import { overview } from "./views/overview.js";
import { policies } from "./views/policies.js";
import { queuePage } from "./views/queue.js";
import { queueList } from "./views/queues.js";
import { userList, userPage } from "./views/users.js";
import { vhostList, vhostPage } from "./views/vhosts.js";

/** @typedef {(page: import("./common/page.js").Page, ...names: string[]) => import("./common/dom.js").Child} View */

/**
 * @typedef {object} Route
 * @property {string} path
 * @property {string} title
 * @property {string} icon An SVG path, 16 units square.
 * @property {Record<number, View>} views By the number of names that follow in the address.
 * @property {"administrator" | "monitoring"} [tag] What the user needs.
 * @property {"policymaker"} [otherTag] This one will do too.
 */

/** The menu, in groups. @type {Record<string, Route[]>} */
export const MENU = {
  Watch: [
    { path: "", title: "Overview", icon: "M1.5 8h3l2-5.5 3 11 2-5.5h3", views: { 0: overview } },
    {
      path: "map",
      title: "Routing map",
      icon: "M1.5 6.5h3v3h-3zM11.5 2h3v3h-3zM11.5 11h3v3h-3zM4.5 8c4 0 3-4.5 7-4.5M4.5 8c4 0 3 4.5 7 4.5",
      views: { 0: routingMap },
    },
    {
      path: "latency",
      title: "Latency",
      icon: "M8 3.5a5.5 5.5 0 1 0 .01 0M8 6v3l2 1.5M6.5 1.5h3",
      views: { 0: latency },
    },
    {
      path: "nodes",
      title: "Nodes",
      icon: "M2 2.5h12v4.5H2zM2 9h12v4.5H2zM4.5 4.75h1M4.5 11.25h1",
      views: { 0: nodeList, 1: nodePage },
      tag: "monitoring",
    },
  ],
  Messaging: [
    {
      path: "queues",
      title: "Queues",
      icon: "M1.5 4.5h13v7h-13zM8.5 4.5v7M11.5 4.5v7",
      views: { 0: queueList, 2: queuePage },
    },
    {
      path: "exchanges",
      title: "Exchanges",
      icon: "M8 1.5 14.5 8 8 14.5 1.5 8zM6 6l4 4M10 6l-4 4",
      views: { 0: exchangeList, 2: exchangePage },
    },
    {
      path: "connections",
      title: "Connections",
      icon: "M5.5 1.5v3M10.5 1.5v3M3.5 4.5h9v2a4.5 4.5 0 0 1-9 0zM8 11v3.5",
      views: { 0: connectionList, 1: connectionPage },
    },
    {
      path: "channels",
      title: "Channels",
      icon: "M2 5h12l-2.5-2.5M14 11H2l2.5 2.5",
      views: { 0: channelList, 1: channelPage },
    },
    { path: "consumers", title: "Consumers", icon: "M8 2v8M5 7l3 3 3-3M2 10v3.5h12V10", views: { 0: consumerList } },
  ],
  Admin: [
    { path: "policies", title: "Policies", icon: "M2 4.5h12M2 11.5h12M5.5 2.5v4M10.5 9.5v4", views: { 0: policies } },
    {
      path: "links",
      title: "Links",
      icon: "M1.5 5.5h4v5h-4zM10.5 5.5h4v5h-4zM5.5 8h5M8.5 6.5 10 8 8.5 9.5",
      views: { 0: links },
      tag: "monitoring",
      otherTag: "policymaker",
    },
    {
      path: "users",
      title: "Users",
      icon: "M8 2a3 3 0 1 0 .01 0M2.5 14c.5-5 10.5-5 11 0",
      views: { 0: userList, 1: userPage },
      tag: "administrator",
    },
    {
      path: "vhosts",
      title: "Virtual hosts",
      icon: "M8 2l6.5 3.5L8 9 1.5 5.5zM1.5 10 8 13.5l6.5-3.5",
      views: { 0: vhostList, 1: vhostPage },
      tag: "administrator",
    },
    {
      path: "limits",
      title: "Limits",
      icon: "M2.5 2.5h11M8 14V6M5 9l3-3 3 3",
      views: { 0: limits },
      tag: "administrator",
    },
    {
      path: "definitions",
      title: "Definitions",
      icon: "M3.5 1.5h6l3 3v10h-9zM6 8h4M6 11h4",
      views: { 0: definitions },
      tag: "administrator",
    },
  ],
};
