// The broker under test, as its HTTP API and an AMQP client see it.

import amqp from "amqplib";

export class Broker {
  constructor(amqpUrl, managementUrl) {
    this.amqpUrl = amqpUrl;
    const { origin, username, password } = new URL(managementUrl);
    Object.assign(this, { origin, username, password });
  }

  async api(method, path, body) {
    const response = await fetch(`${this.origin}/api/${path.map(encodeURIComponent).join("/")}`, {
      method,
      body: JSON.stringify(body),
      headers: {
        Authorization: `Basic ${btoa(`${this.username}:${this.password}`)}`,
        "Content-Type": "application/json",
      },
    });
    const text = await response.text();
    if (!response.ok) throw new Error(`${method} ${path.join("/")}: ${response.status} ${text}`);
    return text ? JSON.parse(text) : undefined;
  }

  get = (...path) => this.api("GET", path);

  async addVhost(name) {
    await this.api("PUT", ["vhosts", name], {});
    await this.grant(name, this.username);
  }

  /** Whether the user can log in to the API. */
  async accepts(username, password) {
    const headers = { Authorization: `Basic ${btoa(`${username}:${password}`)}` };
    return (await fetch(`${this.origin}/api/whoami`, { headers })).ok;
  }

  grant = (vhost, user) => this.api("PUT", ["permissions", vhost, user], { configure: ".*", write: ".*", read: ".*" });

  async connect(vhost, name = "test") {
    const url = new URL(`/${encodeURIComponent(vhost)}`, this.amqpUrl);
    const connection = await amqp.connect(url.href, { noDelay: true, clientProperties: { connection_name: name } });
    // Tests close connections from the broker's side, and listen for "close" where it matters.
    connection.on("error", () => {});
    return connection;
  }
}
