import assert from "node:assert/strict";
import { visit } from "./browser.js";
import { broker, card, consoleTest, figure, fill, follow, press, sees, shows, submit } from "./harness.js";

consoleTest(
  "a stream is declared, peeked at any offset, and shows each name's lag",
  async ({ page, vhost, channel }) => {
    await visit(page, ["queues"], { vhost });
    await press(page, "Add queue");
    await page.getByText("Expiry and length").click();
    await submit(page, { Name: "log", Type: "stream", "Max age": "7D" });
    await sees(page.getByRole("row", { name: "log" }), "stream");
    const declared = await broker.get("queues", vhost, "log");
    assert.deepEqual(declared.arguments, { "x-queue-type": "stream", "x-max-age": "7D" });

    for (let number = 0; number < 35; number += 1) channel.sendToQueue("log", Buffer.from(`event ${number}`));
    await channel.waitForConfirms();
    await channel.prefetch(1);
    const { consumerTag } = await channel.consume(
      "log",
      (message) => message.properties.headers["x-stream-offset"] < 5 && channel.ack(message),
      { arguments: { "x-stream-offset": "first", "x-stream-consumer-name": "<b>billing</b>" } },
    );

    await follow(page, "log");
    await shows(figure(page, "Next offset"), ["35"]);
    await shows(figure(page, "Largest lag"), ["30"]);
    await shows(card(page, "Stored offsets").locator("tbody td"), ["<b>billing</b>", "5", "30", "1", ""]);
    assert.equal(await page.getByRole("button", { name: /^(Get|Purge)$/ }).count(), 0);

    const messages = card(page, "Messages");
    await fill(messages, { Offset: "12" });
    await press(messages, "Peek");
    await sees(messages, "Offsets 12–21");
    await shows(messages.locator(".message[open] pre"), ["event 12"]);
    await press(messages, "Previous");
    await sees(messages, "Offsets 2–11");
    await press(messages, "Newest");
    await sees(messages, "Offsets 25–34");

    await channel.cancel(consumerTag);
    await channel.close();
    await press(card(page, "Stored offsets"), "Forget");
    await submit(page);
    await sees(card(page, "Stored offsets"), "None.");
  },
);
