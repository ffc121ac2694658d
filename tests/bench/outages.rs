//! Runs whose broker dies or falls silent, and how they account for their messages.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use leveret::amqp::frame::PREFIX_LEN;
use serde_json::json;

use crate::proxy::{Limits, Proxy};
use crate::run::{PATIENT, Running, assert_refused, counts, number, printed, report};
use crate::server::{Server, broker};

/// With `--confirm 1`, this lets about 200 confirms through, and then the producer waits for good.
const CONFIRMS_STOP: Limits = Limits { to_broker: None, to_client: Some(5000) };

#[test]
fn a_run_rides_through_a_kill_and_accounts_for_every_message() {
    let (broker, data) = broker();
    let (first, second) = (Proxy::to(&broker, CONFIRMS_STOP), Proxy::without_broker());
    let consumer = Proxy::to(&broker, Limits { to_broker: Some(2000), to_client: None });
    let uris = format!("--producer-uris {},{} --consumer-uris {}", first.uri, second.uri, consumer.uri);
    let load = "--type topic --queues 3 -f persistent -c 1 -C 300";
    let mut run = Running::start(&format!("--json --reconnect {uris} {load} {PATIENT}"));
    // One confirm and several acknowledgements have now gone missing.
    run.wait_until(|| {
        first.shows(|state| state.bytes_dropped > 0) && consumer.shows(|state| state.bytes_dropped > 200)
    });
    first.lead_nowhere();
    consumer.lead_nowhere();
    drop(broker);
    run.wait_until(|| [&first, &consumer].iter().all(|proxy| proxy.shows(|state| state.turned_away > 0)));
    thread::sleep(Duration::from_millis(200));
    let broker = Server::broker(data.path());
    second.lead_to(&broker);
    consumer.lead_to(&broker);

    let (output, report) = run.finish();
    printed(output);
    assert_eq!(counts(&report), [300, 299, 300]);
    let recovery = |field: &str| number(&report, &format!("/recovery/{field}"));
    assert_eq!(["in_doubt", "in_doubt_received"].map(recovery), [1, 1], "{report}");
    assert!(recovery("reconnections") >= 2 && recovery("duplicates") >= 5, "{report}");
    assert!(recovery("longest_gap_ms") >= 200 && recovery("longest_confirm_gap_ms") >= 200, "{report}");
    assert_eq!((broker.names("queues").len(), broker.names("exchanges").len()), (0, 0));
}

#[test]
fn a_publish_that_never_arrived_is_in_doubt_and_not_lost() {
    let (broker, data) = broker();
    let producer = Proxy::to(&broker, Limits { to_broker: Some(5000), to_client: None });
    let consumer = Proxy::to(&broker, Limits::default());
    let uris = format!("--producer-uris {} --consumer-uris {}", producer.uri, consumer.uri);
    let load = "--type fanout --queues 2 -y 2 -f persistent -c 1 -C 100";
    let mut run = Running::start(&format!("--reconnect {uris} {load} {PATIENT}"));
    run.wait_until(|| producer.shows(|state| state.bytes_dropped > 0));
    producer.lead_nowhere();
    consumer.lead_nowhere();
    drop(broker);
    let broker = Server::broker(data.path());
    producer.lead_to(&broker);
    consumer.lead_to(&broker);

    let table = printed(run.finish().0).split_whitespace().collect::<Vec<_>>().join(" ");
    for part in [" 198 ", "and lost 0 ", "in doubt 1 ", "in doubt and received 0 ", "No confirmed message was lost"] {
        assert!(table.contains(part), "{table}");
    }
}

#[test]
fn confirmed_messages_that_die_with_the_broker_are_lost() {
    let ((broker, _data), (empty, _other_data)) = (broker(), broker());
    let (producer, consumer) = (Proxy::to(&broker, CONFIRMS_STOP), Proxy::to(&broker, CONFIRMS_STOP));
    let uris = format!("--producer-uris {} --consumer-uris {}", producer.uri, consumer.uri);
    let mut run = Running::start(&format!("--json --reconnect {uris} --type direct -c 1 -C 300 --patience 2"));
    run.wait_until(|| producer.shows(|state| state.bytes_dropped > 0));
    producer.lead_to(&empty);
    consumer.lead_to(&empty);
    drop(broker);

    // A busy machine may end so impatient a run at any point, and the sums must agree there too.
    let (output, report) = run.finish();
    assert_refused(&output, "");
    let [published, confirmed, received] = counts(&report);
    let [lost, unfinished, in_doubt, in_doubt_received] =
        ["/faults/lost", "/unfinished", "/recovery/in_doubt", "/recovery/in_doubt_received"]
            .map(|at| number(&report, at));
    assert_eq!(published, confirmed + in_doubt, "{report}");
    assert_eq!(lost + unfinished, confirmed + in_doubt_received - received, "{report}");
    assert!(unfinished == 0 || report["error"].is_string(), "{report}");
    assert!(published < 300 || lost > 100 || report["error"].is_string(), "{report}");
}

#[test]
fn messages_that_die_with_the_broker_do_not_hold_the_window() {
    let ((broker, _data), (empty, _other_data)) = (broker(), broker());
    let producer = Proxy::to(&broker, Limits::default());
    let consumer = Proxy::to(&broker, Limits { to_broker: None, to_client: Some(5000) });
    let uris = format!("--producer-uris {} --consumer-uris {}", producer.uri, consumer.uri);
    let mut run = Running::start(&format!("--reconnect {uris} -c 1 --in-flight 1 --time 600 {PATIENT}"));
    run.wait_until(|| consumer.shows(|state| state.bytes_dropped > 0));
    // This lets the last confirm arrive. A message in doubt would not hold the window in any case.
    thread::sleep(Duration::from_millis(100));
    producer.lead_to(&empty);
    consumer.lead_to(&empty);
    drop(broker);
    let has_gone_on = || consumer.shows(|state| state.bytes_to_client > 15_000);
    run.wait_until(has_gone_on);
    assert!(has_gone_on());
}

#[test]
fn the_silence_that_ends_a_run_is_a_gap_and_outlasts_the_heartbeats() {
    let (broker, _data) = &broker();
    broker.api("PUT", "queues/%2F/q", json!({"durable": true}));
    let wait = |flags: &str| {
        Running::start(&format!("--json --uri {} --reconnect -x 0 -u q --expect 1 --patience 0.2 {flags}", broker.uri))
            .finish()
    };
    let (output, report) = wait("");
    assert_refused(&output, "messages went wrong");
    assert!(number(&report, "/recovery/longest_gap_ms") >= 200, "{report}");

    // On a busy machine so short a heartbeat may break a connection, and a run that fails of it has no report.
    let (output, report) = wait("--heartbeat 1");
    assert_refused(&output, "");
    assert!(report.is_null() || number(&report, "/recovery/longest_gap_ms") >= 2700, "{report}");
}

#[test]
fn a_first_connection_waits_for_a_slow_answer_once_it_is_open() {
    const CONFIRM_SELECT: [u8; 4] = [0, 85, 0, 10];
    let (broker, _data) = &broker();
    let (listener, address) = (TcpListener::bind("127.0.0.1:0").unwrap(), broker.uri.replace("amqp://", ""));
    let uri = format!("amqp://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let (mut broker, mut buffer) = (TcpStream::connect(&address).unwrap(), [0; 4096]);
            Proxy::pass(&broker, &client, None, Arc::default(), |state| &mut state.bytes_to_client);
            thread::spawn(move || {
                while let Ok(len @ 1..) = client.read(&mut buffer) {
                    // This is longer than an attempt to reconnect waits.
                    if buffer[..len].get(PREFIX_LEN..PREFIX_LEN + 4) == Some(&CONFIRM_SELECT) {
                        thread::sleep(Duration::from_secs(6));
                    }
                    broker.write_all(&buffer[..len]).ok();
                }
            });
        }
    });
    assert_eq!(counts(&report(&uri, "--reconnect -C 1 -c 1")), [1, 1, 1]);
}

#[test]
fn a_broker_that_comes_back_empty_gets_its_queue_and_bindings_again() {
    let ((broker, _data), (empty, _other_data)) = (broker(), broker());
    let proxy = Proxy::to(&broker, CONFIRMS_STOP);
    let load = "-u q --keep -y 0 --type direct -f mandatory -c 1 -C 300";
    let mut run = Running::start(&format!("--json --reconnect --uri {} {load} {PATIENT}", proxy.uri));
    run.wait_until(|| proxy.shows(|state| state.bytes_dropped > 0));
    let before = broker.take_messages("q").len();
    proxy.lead_to(&empty);
    drop(broker);
    printed(run.finish().0);
    assert_eq!(before + empty.take_messages("q").len(), 300);
}

#[test]
fn a_broker_that_stays_dead_ends_the_run_with_what_was_measured() {
    for flags in [PATIENT, "--reconnect --patience 1"] {
        let (broker, _data) = broker();
        let proxy = Proxy::to(&broker, Limits::default());
        let mut run = Running::start(&format!("--json --uri {} --time 600 -c 10 {flags}", proxy.uri));
        run.wait_until(|| proxy.shows(|state| state.bytes_to_broker > 10_000));
        proxy.lead_nowhere();
        drop(broker);
        let (output, report) = run.finish();
        assert_refused(&output, "");
        assert!(number(&report, "/published") > 0, "{report}");
        // A busy machine may use up the short patience before the kill.
        let has_faults = report["faults"].as_object().unwrap().values().any(|count| *count != 0);
        let gave_up_early = flags != PATIENT && has_faults;
        let cause = if flags == PATIENT { "connection" } else { "no broker came back" };
        assert!(gave_up_early || report["error"].as_str().is_some_and(|error| error.contains(cause)), "{report}");
    }
}
