//! Queues whose messages are on disk behave like those whose messages are in memory.

use std::ops::Range;

use lapin::BasicProperties;

use crate::broker::{Broker, Layout, Restart, Stop, on_each_layout, on_each_restart};
use crate::client::{Client, Fields, ack, next, number, persistent, reject, string, text};

on_each_layout!(
    backlog_larger_than_the_memory_limit_keeps_its_order,
    lazy_queue_keeps_its_order_while_filled_and_drained,
    lazy_queue_requeues_in_place,
    lazy_queue_honours_priorities,
    lazy_queue_overflows_in_order,
    lazy_queue_expires_a_message_in_its_middle,
    lazy_queue_is_purged_whole,
);
on_each_restart!(lazy_queue_resumes_where_it_was);

fn body(n: u32, size: usize) -> String {
    format!("{n:07} ").repeat(size / 8)
}

async fn fill(client: &Client, queue: &str, numbers: Range<u32>, properties: impl Fn(u32) -> BasicProperties) {
    client.publish_all("", queue, numbers.map(|n| (body(n, 1000), properties(n)))).await;
}

/// Consumes and acks exactly these messages, and leaves the rest in the queue.
async fn expect(broker: &Broker, queue: &str, numbers: impl IntoIterator<Item = u32>, size: usize) {
    let client = broker.client().await;
    let mut consumer = client.consume(queue, 50).await;
    for n in numbers {
        let message = next(&mut consumer).await;
        assert!(message.data == body(n, size).as_bytes(), "{:.8}where {n} was due", text(&message));
        ack(&message).await;
    }
    client.close().await;
}

async fn with_lazy_queue(layout: Layout, arguments: Fields<'_>) -> (Broker, Client) {
    let broker = Broker::start(layout).await;
    let client = broker.client().await;
    client.durable_queue("dead", &[]).await;
    client.dead_lettering_queue("lazy", "dead", &[&[("x-queue-mode", string("lazy"))], arguments].concat()).await;
    (broker, client)
}

fn every_other_persistent(n: u32) -> BasicProperties {
    BasicProperties::default().with_delivery_mode(1 + (n % 2) as u8)
}

async fn backlog_larger_than_the_memory_limit_keeps_its_order(layout: Layout) {
    const SIZE: usize = 64_000;
    const COUNT: u32 = 2500;
    let mut broker = Broker::start(layout).await;
    // The limit counts the broker's code, which is about 50 MB in a debug build.
    broker.configure("memory_limit = '120MB'");
    let client = broker.restart(Stop::Clean, layout).await;
    client.durable_queue("deep", &[]).await;
    for start in (0..COUNT).step_by(100) {
        client.publish_all("", "deep", (start..start + 100).map(|n| (body(n, SIZE), every_other_persistent(n)))).await;
    }
    assert_eq!(client.depth("deep").await, COUNT);
    expect(&broker, "deep", 0..COUNT, SIZE).await;
    assert_eq!(client.depth("deep").await, 0);
}

async fn lazy_queue_keeps_its_order_while_filled_and_drained(layout: Layout) {
    let (broker, client) = with_lazy_queue(layout, &[]).await;
    for round in 0..4 {
        fill(&client, "lazy", round * 300..(round + 1) * 300, every_other_persistent).await;
        expect(&broker, "lazy", round * 200..(round + 1) * 200, 1000).await;
    }
    expect(&broker, "lazy", 800..1200, 1000).await;
    assert_eq!(client.depth("lazy").await, 0);
}

async fn lazy_queue_requeues_in_place(layout: Layout) {
    let (broker, client) = with_lazy_queue(layout, &[]).await;
    fill(&client, "lazy", 0..500, every_other_persistent).await;
    let held = client.get("lazy").await.expect("a message on disk is still a message");
    expect(&broker, "lazy", 1..300, 1000).await;
    reject(&held, true).await;
    assert_eq!(client.depth("lazy").await, 201);
    expect(&broker, "lazy", [0].into_iter().chain(300..500), 1000).await;
}

async fn lazy_queue_honours_priorities(layout: Layout) {
    let (broker, client) = with_lazy_queue(layout, &[("x-max-priority", number(2))]).await;
    fill(&client, "lazy", 0..600, |n| every_other_persistent(n).with_priority((n % 3) as u8)).await;
    expect(&broker, "lazy", [2, 1, 0].into_iter().flat_map(|level| (level..600).step_by(3)), 1000).await;
}

async fn lazy_queue_overflows_in_order(layout: Layout) {
    let (broker, client) = with_lazy_queue(layout, &[("x-max-length", number(300))]).await;
    fill(&client, "lazy", 0..700, every_other_persistent).await;
    expect(&broker, "dead", 0..400, 1000).await;
    expect(&broker, "lazy", 400..700, 1000).await;
}

async fn lazy_queue_expires_a_message_in_its_middle(layout: Layout) {
    let (broker, client) = with_lazy_queue(layout, &[]).await;
    let lifetime = |n| if n == 250 { "300" } else { "3600000" };
    fill(&client, "lazy", 0..500, |n| persistent().with_expiration(lifetime(n).into())).await;
    expect(&broker, "dead", [250], 1000).await;
    assert_eq!(client.depth("lazy").await, 499);
    expect(&broker, "lazy", (0..250).chain(251..500), 1000).await;
}

async fn lazy_queue_is_purged_whole(layout: Layout) {
    let (mut broker, client) = with_lazy_queue(layout, &[]).await;
    fill(&client, "lazy", 0..500, every_other_persistent).await;
    assert_eq!(client.purge("lazy").await, 500);
    fill(&client, "lazy", 500..510, |_| persistent()).await;
    assert_eq!(client.depth("lazy").await, 10);
    broker.restart(Stop::Kill, layout).await;
    expect(&broker, "lazy", 500..510, 1000).await;
}

async fn lazy_queue_resumes_where_it_was(restart: Restart) {
    let (mut broker, client) = with_lazy_queue(restart.before, &[]).await;
    fill(&client, "lazy", 0..600, |_| persistent()).await;
    client.take("lazy").await;
    expect(&broker, "lazy", 1..200, 1000).await;
    fill(&client, "lazy", 600..700, |_| persistent()).await;

    let client = broker.restart(restart.stop, restart.after).await;
    assert_eq!(client.depth("lazy").await, 501);
    fill(&client, "lazy", 700..800, |_| persistent()).await;
    expect(&broker, "lazy", [0].into_iter().chain(200..800), 1000).await;
}
