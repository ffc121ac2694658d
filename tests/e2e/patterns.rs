//! The five messaging patterns that applications are built from.

use lapin::BasicProperties;

use crate::broker::{Broker, Layout, on_each_layout};
use crate::client::{Client, ack, next, text};

on_each_layout!(work_queue, publish_subscribe, routing, topics, rpc);

async fn subscribe(client: &Client, exchange: &str, keys: &[&str]) -> String {
    let queue = client.temporary_queue().await;
    for key in keys {
        client.bind(&queue, exchange, key, &[]).await;
    }
    queue
}

async fn publish_keys(client: &Client, exchange: &str, keys: &[&str]) {
    for key in keys {
        client.publish(exchange, key, key, BasicProperties::default()).await;
    }
}

async fn work_queue(layout: Layout) {
    let broker = Broker::start(layout).await;
    let (producer, stuck, diligent) = (broker.client().await, broker.client().await, broker.client().await);
    producer.durable_queue("jobs", &[]).await;
    producer.put("jobs", &["hard", "easy 1", "easy 2", "easy 3"]).await;

    let mut stuck_jobs = stuck.consume("jobs", 1).await;
    assert_eq!(text(&next(&mut stuck_jobs).await), "hard");
    let mut jobs = diligent.consume("jobs", 1).await;
    for expected in ["easy 1", "easy 2", "easy 3"] {
        let job = next(&mut jobs).await;
        assert_eq!((text(&job).as_str(), job.redelivered), (expected, false));
        ack(&job).await;
    }

    stuck.close().await;
    let job = next(&mut jobs).await;
    assert_eq!((text(&job).as_str(), job.redelivered), ("hard", true));
}

async fn publish_subscribe(layout: Layout) {
    let broker = Broker::start(layout).await;
    let (publisher, early, late) = (broker.client().await, broker.client().await, broker.client().await);
    publisher.exchange("news", "fanout", false, &[]).await;

    let early_queue = subscribe(&early, "news", &[""]).await;
    publish_keys(&publisher, "news", &["morning"]).await;
    let late_queue = subscribe(&late, "news", &[""]).await;
    publish_keys(&publisher, "news", &["evening"]).await;

    assert_eq!(early.drain(&early_queue).await, ["morning", "evening"]);
    assert_eq!(late.drain(&late_queue).await, ["evening"]);
    late.close().await;
    assert!(!publisher.has_queue(&late_queue).await);
}

async fn routing(layout: Layout) {
    let broker = Broker::start(layout).await;
    let (publisher, subscriber) = (broker.client().await, broker.client().await);
    publisher.exchange("logs", "direct", false, &[]).await;
    let pager = subscribe(&subscriber, "logs", &["error"]).await;
    let archive = subscribe(&subscriber, "logs", &["warning", "error"]).await;

    publish_keys(&publisher, "logs", &["warning", "debug", "error"]).await;

    assert_eq!(subscriber.drain(&pager).await, ["error"]);
    assert_eq!(subscriber.drain(&archive).await, ["warning", "error"]);
}

async fn topics(layout: Layout) {
    let broker = Broker::start(layout).await;
    let (publisher, subscriber) = (broker.client().await, broker.client().await);
    publisher.exchange("events", "topic", false, &[]).await;
    let failures = subscribe(&subscriber, "events", &["*.failed"]).await;
    let orders = subscribe(&subscriber, "events", &["order.#", "*.*.refunded"]).await;

    publish_keys(&publisher, "events", &["order", "order.failed", "login.failed", "order.eu.refunded", "login"]).await;

    assert_eq!(subscriber.drain(&failures).await, ["order.failed", "login.failed"]);
    assert_eq!(subscriber.drain(&orders).await, ["order", "order.failed", "order.eu.refunded"]);
}

async fn rpc(layout: Layout) {
    let broker = Broker::start(layout).await;
    let (server, caller) = (broker.client().await, broker.client().await);
    server.durable_queue("shout", &[]).await;
    let mut requests = server.consume("shout", 1).await;
    let reply_queue = caller.temporary_queue().await;
    let mut replies = caller.consume(&reply_queue, 0).await;

    for (id, word) in [("1", "hare"), ("2", "leveret")] {
        let addressed = BasicProperties::default().with_reply_to(reply_queue.as_str().into());
        caller.publish("", "shout", word, addressed.with_correlation_id(id.into())).await;

        let request = next(&mut requests).await;
        let (address, correlation) = (request.properties.reply_to(), request.properties.correlation_id());
        let properties = BasicProperties::default().with_correlation_id(correlation.clone().unwrap());
        server.publish("", address.as_ref().unwrap().as_str(), &text(&request).to_uppercase(), properties).await;
        ack(&request).await;

        let reply = next(&mut replies).await;
        assert_eq!((text(&reply), reply.properties.correlation_id()), (word.to_uppercase(), &Some(id.into())));
    }
}
