//! Alarms as a stock client sees them. lapin writes nothing while it is blocked, so what a blocked
//! connection may still do, and how alarms end, is tested with raw sockets in `tests/python`.

use futures_lite::StreamExt;
use futures_lite::future::poll_once;
use lapin::Event;

use crate::broker::{Broker, Layout, Stop, on_each_layout};
use crate::client::{ack, next, persistent, text};
use crate::patience::{in_time, succeeds};

on_each_layout!(memory_alarm_stops_publishers_only, disk_alarm_stops_publishers_only);

async fn memory_alarm_stops_publishers_only(layout: Layout) {
    alarm_stops_publishers_only(layout, "memory_limit = '1MB'", "memory").await;
}

async fn disk_alarm_stops_publishers_only(layout: Layout) {
    alarm_stops_publishers_only(layout, "disk_free_limit = 1_000_000_000_000_000_000", "disk").await;
}

async fn alarm_stops_publishers_only(layout: Layout, unreachable_limit: &str, resource: &str) {
    let mut broker = Broker::start(layout).await;
    let client = broker.client().await;
    client.durable_queue("backlog", &[]).await;
    client.durable_queue("inbox", &[]).await;
    client.put("backlog", &["a", "b", "c"]).await;
    broker.configure(unreachable_limit);

    let publisher = broker.restart(Stop::Clean, layout).await;
    let mut events = Box::pin(publisher.connection.events_listener());
    let publish = publisher.channel.basic_publish("".into(), "inbox".into(), <_>::default(), b"held", persistent());
    let confirm = succeeds(publish).await;
    let blocked = events.find_map(|event| if let Event::ConnectionBlocked(why) = event { Some(why) } else { None });
    let reason = in_time(blocked).await.unwrap();
    assert!(reason.contains(resource), "{reason}");

    let worker = broker.client().await;
    let mut backlog = worker.consume("backlog", 1).await;
    for expected in ["a", "b", "c"] {
        let message = next(&mut backlog).await;
        assert_eq!(text(&message), expected);
        ack(&message).await;
    }
    assert_eq!(worker.depth("inbox").await, 0);
    assert!(poll_once(confirm).await.is_none());
    assert!(publisher.channel.status().connected());

    // A blocked connection, which answers nothing, does not hold up a shutdown.
    broker.configure("");
    let client = broker.restart(Stop::Clean, layout).await;
    client.put("backlog", &["d"]).await;
    assert_eq!(client.drain("backlog").await, ["d"]);
}
