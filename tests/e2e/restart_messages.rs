//! What a restart keeps of the messages, and of what had happened to them.

use std::time::{Duration, Instant};

use lapin::BasicProperties;

use crate::broker::{Broker, Restart, Stop, on_each_restart};
use crate::client::{Client, ack, header, next, number, persistent, reject, string, table, text};
use crate::patience::succeeds;

on_each_restart!(
    confirmed_messages_come_back_whole_and_in_order,
    settled_messages_stay_gone,
    unacked_messages_come_back_in_place_and_marked,
    order_holds_over_several_restarts,
    priorities_survive,
    deadlines_run_while_the_broker_is_down,
    delayed_messages_are_released_by_due_time,
    retry_delay_is_not_cut_short,
    delivery_counts_survive,
    only_committed_transactions_survive,
    dead_letters_on_their_way_are_not_lost,
    stop_in_mid_stream_loses_nothing_confirmed,
);

const HOUR_MS: i64 = 3_600_000;

/// Nothing confirms a settlement. It is on disk once a later message to the same queue is confirmed.
async fn put_marker(client: &Client, queue: &str) {
    client.put(queue, &["marker"]).await;
}

async fn confirmed_messages_come_back_whole_and_in_order(restart: Restart) {
    let mut broker = Broker::start(restart.before).await;
    let client = broker.client().await;
    for queue in ["left", "right"] {
        client.durable_queue(queue, &[]).await;
        client.bind(queue, "amq.fanout", "", &[]).await;
    }
    let bodies = ["first".to_owned(), String::new(), "large ".repeat(300_000), "last".to_owned()];
    let properties = persistent().with_message_id("id".into()).with_headers(table(&[("n", number(7))]));
    client.publish("amq.fanout", "key", "transient", BasicProperties::default()).await;
    client.publish_all("amq.fanout", "key", bodies.clone().map(|body| (body, properties.clone()))).await;

    let client = broker.restart(restart.stop, restart.after).await;
    for queue in ["left", "right"] {
        assert_eq!(client.depth(queue).await, 4);
        for body in &bodies {
            let message = client.get(queue).await.unwrap();
            assert!(text(&message) == *body, "another body where one of {} bytes was due", body.len());
            assert_eq!((message.exchange.as_str(), message.routing_key.as_str()), ("amq.fanout", "key"));
            assert_eq!(message.properties, properties);
        }
    }
}

async fn settled_messages_stay_gone(restart: Restart) {
    let mut broker = Broker::start(restart.before).await;
    let client = broker.client().await;
    client.durable_queue("settled", &[]).await;
    client.put("settled", &["no-ack", "held", "acked", "rejected", "ready"]).await;
    let no_ack = lapin::options::BasicGetOptions { no_ack: true };
    succeeds(client.channel.basic_get("settled".into(), no_ack)).await.unwrap();
    client.take("settled").await;
    ack(&client.take("settled").await).await;
    reject(&client.take("settled").await, false).await;
    put_marker(&client, "settled").await;

    client.durable_queue("purged", &[]).await;
    client.put("purged", &["held", "purged 1", "purged 2"]).await;
    client.take("purged").await;
    assert_eq!(client.purge("purged").await, 2);
    put_marker(&client, "purged").await;

    let client = broker.restart(restart.stop, restart.after).await;
    assert_eq!(client.drain("settled").await, ["held", "ready", "marker"]);
    assert_eq!(client.drain("purged").await, ["held", "marker"]);
}

async fn unacked_messages_come_back_in_place_and_marked(restart: Restart) {
    let mut broker = Broker::start(restart.before).await;
    let client = broker.client().await;
    client.durable_queue("work", &[]).await;
    client.put("work", &["unacked", "requeued", "untouched"]).await;
    client.take("work").await;
    reject(&client.take("work").await, true).await;
    put_marker(&client, "work").await;

    let client = broker.restart(restart.stop, restart.after).await;
    // Delivery does not wait for the disk, so after a crash any message may have been seen.
    for expected in [("unacked", true), ("requeued", true), ("untouched", restart.stop == Stop::Kill)] {
        let message = client.get("work").await.unwrap();
        assert_eq!((text(&message).as_str(), message.redelivered), expected);
    }
}

async fn order_holds_over_several_restarts(restart: Restart) {
    let mut broker = Broker::start(restart.before).await;
    let mut client = broker.client().await;
    client.durable_queue("work", &[]).await;
    let rounds =
        [(["a", "b"], "a", restart.after), (["c", "d"], "b", restart.before), (["e", "f"], "c", restart.after)];
    for ([first, second], head, layout) in rounds {
        client.put("work", &[first]).await;
        let message = client.get("work").await.unwrap();
        assert_eq!(text(&message), head);
        ack(&message).await;
        client.put("work", &[second]).await;
        client = broker.restart(restart.stop, layout).await;
    }
    assert_eq!(client.drain("work").await, ["d", "e", "f"]);
}

async fn priorities_survive(restart: Restart) {
    let mut broker = Broker::start(restart.before).await;
    let client = broker.client().await;
    client.durable_queue("ranked", &[("x-max-priority", number(5))]).await;
    for (body, priority) in [("low 1", 0), ("top 1", 5), ("mid 1", 3), ("top 2", 200), ("low 2", 0)] {
        client.publish("", "ranked", body, persistent().with_priority(priority)).await;
    }
    assert_eq!(text(&client.take("ranked").await), "top 1");

    let client = broker.restart(restart.stop, restart.after).await;
    client.publish("", "ranked", "mid 2", persistent().with_priority(3)).await;
    assert_eq!(client.drain("ranked").await, ["top 1", "top 2", "mid 1", "mid 2", "low 1", "low 2"]);
}

async fn deadlines_run_while_the_broker_is_down(restart: Restart) {
    let mut broker = Broker::start(restart.before).await;
    let client = broker.client().await;
    let route = ("x-dead-letter-exchange", string("graveyard"));
    client.durable_queue("by-queue", &[route.clone(), ("x-message-ttl", number(700))]).await;
    client.durable_queue("by-message", &[route]).await;
    // Declared last, so that expiry must wait for every definition to load.
    client.exchange("graveyard", "direct", true, &[]).await;
    for queue in ["by-queue", "by-message"] {
        client.durable_queue(&format!("dead {queue}"), &[]).await;
        client.bind(&format!("dead {queue}"), "graveyard", queue, &[]).await;
    }
    client.publish("", "by-message", "patient", persistent().with_expiration(HOUR_MS.to_string().into())).await;
    client.publish("", "by-message", "brief", persistent().with_expiration("700".into())).await;
    client.put("by-queue", &["brief"]).await;

    broker.stop(restart.stop).await;
    tokio::time::sleep(Duration::from_millis(750)).await;
    let client = broker.start_again(restart.after).await;
    assert!(client.drain("by-queue").await.is_empty());
    assert_eq!(client.drain("by-message").await, ["patient"]);
    for queue in ["dead by-queue", "dead by-message"] {
        let letter = client.take(queue).await;
        assert_eq!(text(&letter), "brief");
        assert_eq!(header(&letter, "x-first-death-reason"), Some(string("expired")));
    }
}

async fn delayed_messages_are_released_by_due_time(restart: Restart) {
    let mut broker = Broker::start(restart.before).await;
    let client = broker.client().await;
    client.exchange("later", "x-delayed-message", true, &[("x-delayed-type", string("direct"))]).await;
    client.durable_queue("due", &[]).await;
    client.bind("due", "later", "key", &[]).await;
    let delayed = |(body, ms): (&str, i64)| (body.into(), persistent().with_headers(table(&[("x-delay", number(ms))])));
    let published = Instant::now();
    // A stall between two of these publishes can only widen the gap between their due times.
    client.publish_all("later", "key", [("far", HOUR_MS), ("a", 900), ("b", 900), ("c", 1200)].map(delayed)).await;

    let client = broker.restart(restart.stop, restart.after).await;
    let mut due = client.consume("due", 0).await;
    let mut released = Vec::new();
    while released.last().is_none_or(|body| body != "c") {
        let message = next(&mut due).await;
        assert!(published.elapsed() >= Duration::from_millis(890));
        // A crash in the middle of a release may repeat it.
        if restart.stop == Stop::Clean || !released.contains(&text(&message)) {
            released.push(text(&message));
        }
    }
    assert_eq!(released, ["a", "b", "c"]);
}

async fn retry_delay_is_not_cut_short(restart: Restart) {
    let mut broker = Broker::start(restart.before).await;
    let client = broker.client().await;
    for (queue, delay_ms) in [("long", HOUR_MS), ("short", 500)] {
        client.durable_queue(queue, &[("x-delayed-retry-min", number(delay_ms))]).await;
        client.put(queue, &["failed"]).await;
        reject(&client.take(queue).await, true).await;
        put_marker(&client, queue).await;
    }

    let client = broker.restart(restart.stop, restart.after).await;
    assert_eq!(client.drain("long").await, ["marker"]);
    let mut retried = [text(&client.take("short").await), text(&client.take("short").await)];
    retried.sort();
    assert_eq!(retried, ["failed", "marker"]);
}

async fn delivery_counts_survive(restart: Restart) {
    let mut broker = Broker::start(restart.before).await;
    let client = broker.client().await;
    for kind in ["classic", "quorum"] {
        client.durable_queue(&format!("dead {kind}"), &[]).await;
        let arguments = [("x-queue-type", string(kind)), ("x-delivery-limit", number(3))];
        client.dead_lettering_queue(kind, &format!("dead {kind}"), &arguments).await;
        client.put(kind, &["poison"]).await;
        for _ in 0..2 {
            reject(&client.take(kind).await, true).await;
        }
        put_marker(&client, kind).await;
    }

    let client = broker.restart(restart.stop, restart.after).await;
    for kind in ["classic", "quorum"] {
        for count in [2, 3] {
            let message = client.take(kind).await;
            assert_eq!(text(&message), "poison");
            if kind == "quorum" {
                assert_eq!(header(&message, "x-delivery-count"), Some(number(count)));
            }
            reject(&message, true).await;
        }
        assert_eq!(client.drain(kind).await, ["marker"]);
        assert_eq!(text(&client.take(&format!("dead {kind}")).await), "poison");
    }
}

async fn only_committed_transactions_survive(restart: Restart) {
    let mut broker = Broker::start(restart.before).await;
    let client = broker.client().await;
    client.durable_queue("ledger", &[]).await;
    let channel = succeeds(client.connection.create_channel()).await;
    let publish = |body| channel.basic_publish("".into(), "ledger".into(), <_>::default(), body, persistent());
    succeeds(channel.tx_select()).await;
    succeeds(publish(b"committed")).await;
    succeeds(channel.tx_commit()).await;
    succeeds(publish(b"open")).await;
    let message = succeeds(channel.basic_get("ledger".into(), <_>::default())).await.unwrap();
    ack(&message.delivery).await;
    put_marker(&client, "ledger").await;

    let client = broker.restart(restart.stop, restart.after).await;
    assert_eq!(client.drain("ledger").await, ["committed", "marker"]);
}

async fn dead_letters_on_their_way_are_not_lost(restart: Restart) {
    let mut broker = Broker::start(restart.before).await;
    let (client, neighbour) = (broker.client().await, broker.client().await);
    // Connections are dealt to reactors in turn, so with two of them the letters cross from one to the other.
    neighbour.durable_queue("dead", &[]).await;
    client.dead_lettering_queue("dying", "dead", &[("x-message-ttl", number(1))]).await;
    let mut missing: std::collections::BTreeSet<_> = (0..300).map(|n| n.to_string()).collect();
    client.publish_all("", "dying", missing.iter().map(|body| (body.clone(), persistent()))).await;

    let client = broker.restart(restart.stop, restart.after).await;
    let mut letters = client.consume("dead", 0).await;
    while !missing.is_empty() {
        let is_new = missing.remove(&text(&next(&mut letters).await));
        assert!(is_new || restart.stop == Stop::Kill, "only a crash may repeat a message");
    }
}

async fn stop_in_mid_stream_loses_nothing_confirmed(restart: Restart) {
    let mut broker = Broker::start(restart.before).await;
    let client = broker.client().await;
    client.durable_queue("stream", &[]).await;
    let body = |n: u32| format!("{n:0500}");
    client.publish_all("", "stream", (0..200).map(|n| (body(n), persistent()))).await;
    let mut confirms = Vec::new();
    for n in 200..600 {
        let (key, body) = ("stream".into(), body(n));
        let publish = client.channel.basic_publish("".into(), key, <_>::default(), body.as_bytes(), persistent());
        confirms.push(succeeds(publish).await);
    }

    let client = broker.restart(restart.stop, restart.after).await;
    let mut confirmed = 200;
    for confirm in confirms {
        let outcome = futures_lite::future::poll_once(confirm).await;
        confirmed += u32::from(matches!(outcome, Some(Ok(confirmation)) if confirmation.is_ack()));
    }
    let recovered = client.depth("stream").await;
    assert!((confirmed..=600).contains(&recovered), "{confirmed} were confirmed and {recovered} recovered");
    let mut stream = client.consume("stream", 0).await;
    for n in 0..recovered {
        assert_eq!(text(&next(&mut stream).await), body(n));
    }
}
