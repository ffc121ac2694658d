//! Runs without a broker: through the client's own relay, and through one that does what the test says.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use leveret::amqp::frame::PREFIX_LEN;
use serde_json::{Value, json};

use crate::run::{PATIENT, assert_refused, counts, load, printed, report};
use crate::server::Server;

/// Joins one producer and one consumer by way of `pass`, and then stays until the run is over.
fn scripted_relay(pass: impl FnOnce(&mut TcpStream, &mut TcpStream) + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let uri = format!("relay://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        let (mut producer, mut consumer) = (listener.accept().unwrap().0, listener.accept().unwrap().0);
        pass(&mut producer, &mut consumer);
        consumer.read_to_end(&mut Vec::new()).ok();
    });
    uri
}

/// The three frames of a small message.
fn read_message(socket: &mut TcpStream) -> Vec<u8> {
    let mut message = Vec::new();
    for _ in 0..3 {
        let mut prefix = [0; PREFIX_LEN];
        socket.read_exact(&mut prefix).unwrap();
        let mut rest = vec![0; u32::from_be_bytes(*prefix.last_chunk().unwrap()) as usize + 1];
        socket.read_exact(&mut rest).unwrap();
        message.extend(prefix.into_iter().chain(rest));
    }
    message
}

/// Sends ten messages through a relay that applies `edit` to them, and returns the faults that were found.
fn faults_after(edit: fn(&mut Vec<Vec<u8>>), flags: &str) -> Value {
    let uri = scripted_relay(move |producer, consumer| {
        let mut messages = (0..10).map(|_| read_message(producer)).collect();
        edit(&mut messages);
        consumer.write_all(&messages.concat()).unwrap();
    });
    let output = load(&uri, &format!("--json --autoack --pmessages 10 {flags}"));
    assert_refused(&output, "messages went wrong");
    let mut faults = serde_json::from_slice::<Value>(&output.stdout).unwrap()["faults"].take();
    faults.as_object_mut().unwrap().retain(|_, count| *count != 0);
    faults
}

#[test]
fn every_kind_of_load_passes_through_the_relay() {
    let relay = Server::relay();
    for (flags, expected) in [
        ("-C 50000 --autoack", [50_000, 0, 50_000]),
        ("-C 1000 -x 3 -y 3 --queues 7 --multi-ack-every 9", [3000, 0, 3000]),
        ("-C 1000 --confirm 10 --type topic --bindings 100", [1000, 1000, 1000]),
        ("-C 100 --request-reply", [100, 0, 100]),
        ("-C 100 --rate 10000", [100, 0, 100]),
        ("-C 5 --size 10000000 --request-reply --in-flight 5", [5, 0, 5]),
    ] {
        assert_eq!(counts(&report(&relay.uri, flags)), expected, "{flags}");
    }
}

#[test]
fn a_timed_run_prints_its_table() {
    let relay = Server::relay();
    let table = printed(load(&relay.uri, &format!("--time 0.2 --warmup 0 --confirm 100 {PATIENT}")));
    assert!(table.starts_with("0.2 s") && table.contains("msg/s"), "{table}");
    let table = printed(load(&relay.uri, &format!("-C 100 --confirm 10 {PATIENT}")));
    for part in ["p50", "p99.99", "max", "\ndelivery ", "\nconfirm ", "No message was lost"] {
        assert!(table.contains(part), "{table}");
    }
}

#[test]
fn a_lost_message_fails_the_run() {
    let faults = faults_after(|messages| drop(messages.remove(4)), "--patience 0.5");
    assert!(faults["lost"].as_u64() >= Some(1), "{faults}");
}

#[test]
fn a_repeated_message_fails_the_run() {
    assert_eq!(faults_after(|messages| messages.insert(6, messages[2].clone()), ""), json!({"repeated": 1}));
}

#[test]
fn a_reordered_message_fails_the_run() {
    assert_eq!(faults_after(|messages| messages.swap(3, 4), ""), json!({"reordered": 1}));
}

#[test]
fn a_message_from_nowhere_fails_the_run() {
    let forge = |messages: &mut Vec<Vec<u8>>| {
        let mut forged = messages[0].clone();
        let end = forged.len() - 1;
        forged[end - 16..end].fill(0xff);
        messages.insert(0, forged);
    };
    assert_eq!(faults_after(forge, ""), json!({"damaged": 1}));
}

#[test]
fn a_stall_counts_against_the_messages_that_it_kept_from_being_sent() {
    let uri = scripted_relay(|producer, consumer| {
        let first = read_message(producer);
        thread::sleep(Duration::from_millis(200));
        consumer.write_all(&first).unwrap();
        std::io::copy(producer, consumer).ok();
    });
    let report = report(&uri, "--autoack -C 100 --rate 100000 --in-flight 1");
    assert!(report["latency_us"]["p50"].as_f64().unwrap() > 190_000.0, "{report}");
}

#[test]
fn a_dropped_connection_is_an_error() {
    let uri = scripted_relay(|_, consumer| consumer.shutdown(Shutdown::Both).unwrap());
    assert_refused(&load(&uri, "-C 1"), "connection");
}

#[test]
fn a_rate_goes_round_its_steps() {
    let (sender, receiver) = std::sync::mpsc::channel();
    let uri = scripted_relay(move |producer, consumer| {
        for _ in 0..9 {
            let message = read_message(producer);
            let due = u64::from_le_bytes(*message[..message.len() - 1].last_chunk().unwrap());
            sender.send((due as f64 / 1e6).round() as u64).unwrap();
            consumer.write_all(&message).unwrap();
        }
    });
    let steps = "--variable-rate 16:0.125 --variable-rate 0:0.125 --variable-rate 32:0.125";
    let report = report(&uri, &format!("--autoack -C 9 {steps}"));
    let due_millis: Vec<_> = receiver.try_iter().collect();
    assert_eq!(due_millis, [0, 63, 250, 281, 313, 344, 375, 438, 625]);
    assert!(report["seconds"].as_f64() >= Some(0.625), "{report}");
}

#[test]
fn a_silent_peer_gets_heartbeats_and_is_then_given_up() {
    let (sender, receiver) = std::sync::mpsc::channel();
    let uri = scripted_relay(move |_, consumer| {
        let mut frame = [0; 8];
        consumer.read_exact(&mut frame).unwrap();
        sender.send(frame).unwrap();
    });
    assert_refused(&load(&uri, &format!("--heartbeat 1 -C 1 {PATIENT}")), "missed its heartbeats");
    assert_eq!(receiver.recv().unwrap(), [8, 0, 0, 0, 0, 0, 0, 0xce]);
}
