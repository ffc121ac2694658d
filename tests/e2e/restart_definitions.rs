//! Which exchanges, queues and bindings a restart keeps.

use lapin::options::QueueDeclareOptions;

use crate::broker::{Broker, Restart, on_each_restart};
use crate::client::{Client, number, persistent, reply_code, string, table};
use crate::patience::{in_time, succeeds};

on_each_restart!(routes_survive, arguments_survive, only_durable_things_survive, removed_things_stay_removed);

async fn link(client: &Client, source: &str, destination: &str, key: &str) {
    let (destination, source) = (destination.into(), source.into());
    succeeds(client.channel.exchange_bind(destination, source, key.into(), <_>::default(), <_>::default())).await;
}

async fn routes_survive(restart: Restart) {
    let mut broker = Broker::start(restart.before).await;
    let client = broker.client().await;
    client.exchange("front", "topic", true, &[("alternate-exchange", string("amq.fanout"))]).await;
    client.exchange("back", "headers", true, &[]).await;
    link(&client, "front", "back", "report.#").await;
    for queue in ["orders", "pdfs", "strays"] {
        client.durable_queue(queue, &[]).await;
    }
    client.bind("orders", "front", "order.*", &[]).await;
    client.bind("pdfs", "back", "", &[("format", string("pdf"))]).await;
    client.bind("strays", "amq.fanout", "", &[]).await;

    let client = broker.restart(restart.stop, restart.after).await;
    for (key, format) in [("order.new", "pdf"), ("report.q1", "pdf"), ("report.q2", "csv"), ("other", "pdf")] {
        client.publish("front", key, key, persistent().with_headers(table(&[("format", string(format))]))).await;
    }
    assert_eq!(client.drain("orders").await, ["order.new"]);
    assert_eq!(client.drain("pdfs").await, ["report.q1"]);
    assert_eq!(client.drain("strays").await, ["other"]);
}

async fn arguments_survive(restart: Restart) {
    let mut broker = Broker::start(restart.before).await;
    let client = broker.client().await;
    let limit = [("x-max-length-bytes", number(2))];
    client.durable_queue("dead", &[]).await;
    client.dead_lettering_queue("short", "dead", &limit).await;
    client.put("short", &["a", "b"]).await;

    let client = broker.restart(restart.stop, restart.after).await;
    client.dead_lettering_queue("short", "dead", &limit).await;
    client.put("short", &["c"]).await;
    assert_eq!(client.drain("short").await, ["b", "c"]);
    assert_eq!(client.take("dead").await.data, b"a");
    let plain = client.channel.queue_declare("short".into(), QueueDeclareOptions::durable(), <_>::default());
    assert_eq!(reply_code(&in_time(plain).await.unwrap_err()), 406);
}

async fn only_durable_things_survive(restart: Restart) {
    let mut broker = Broker::start(restart.before).await;
    let client = broker.client().await;
    let durable = QueueDeclareOptions::durable();
    client.declare("transient", QueueDeclareOptions::default(), &[]).await;
    client.declare("exclusive", QueueDeclareOptions { exclusive: true, ..durable }, &[]).await;
    client.declare("auto-delete", durable.auto_delete(), &[]).await;
    client.exchange("fleeting", "fanout", false, &[]).await;
    client.exchange("lasting", "fanout", true, &[]).await;
    for queue in ["transient", "exclusive", "auto-delete"] {
        client.bind(queue, "fleeting", "", &[]).await;
        client.bind(queue, "lasting", "", &[]).await;
    }
    client.publish("lasting", "", "before", persistent()).await;
    // The shutdown ends this consumer, and that must not count as the last one leaving.
    let _consumer = client.consume("auto-delete", 0).await;

    let client = broker.restart(restart.stop, restart.after).await;
    assert!(!client.has_queue("transient").await);
    assert!(!client.has_queue("exclusive").await);
    assert!(!client.has_exchange("fleeting").await);
    client.durable_queue("transient", &[]).await;
    client.exchange("fleeting", "fanout", false, &[]).await;
    client.publish("fleeting", "", "unbound", persistent()).await;
    client.publish("lasting", "", "after", persistent()).await;
    assert_eq!(client.drain("auto-delete").await, ["before", "after"]);
    assert_eq!(client.depth("transient").await, 0);
}

async fn removed_things_stay_removed(restart: Restart) {
    let mut broker = Broker::start(restart.before).await;
    let client = broker.client().await;
    client.exchange("kept", "fanout", true, &[]).await;
    client.exchange("deleted", "fanout", true, &[]).await;
    for queue in ["deleted", "reborn", "unbound"] {
        client.durable_queue(queue, &[]).await;
        client.bind(queue, "kept", "", &[]).await;
    }
    client.put("reborn", &["old 1", "old 2"]).await;
    client.delete("deleted").await;
    client.delete("reborn").await;
    client.durable_queue("reborn", &[]).await;
    client.put("reborn", &["new"]).await;
    succeeds(client.channel.queue_unbind("unbound".into(), "kept".into(), "".into(), <_>::default())).await;
    succeeds(client.channel.exchange_delete("deleted".into(), <_>::default())).await;

    let client = broker.restart(restart.stop, restart.after).await;
    assert!(!client.has_queue("deleted").await);
    assert!(!client.has_exchange("deleted").await);
    client.publish("kept", "", "unroutable", persistent()).await;
    assert_eq!(client.drain("reborn").await, ["new"]);
    assert_eq!(client.depth("unbound").await, 0);

    // The newest queue is deleted, so an id taken from the highest one in use would be given out again.
    client.put("reborn", &["old 3"]).await;
    client.delete("reborn").await;
    broker.restart(restart.stop, restart.before).await.durable_queue("reborn", &[]).await;
    assert_eq!(broker.restart(restart.stop, restart.after).await.depth("reborn").await, 0);
}
