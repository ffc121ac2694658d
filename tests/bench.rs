//! `leveret-bench` as its users run it: through its relay, through a relay that misbehaves, and against the broker.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command, Output, Stdio};
use std::time::Duration;
use std::{fs, thread};

use leveret::amqp::frame::PREFIX_LEN;
use serde_json::{Value, json};
use tempfile::TempDir;

fn bench(flags: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_leveret-bench"));
    command.args(flags.split_whitespace());
    command
}

fn load(uri: &str, flags: &str) -> Output {
    bench(flags).args(["--uri", uri]).output().unwrap()
}

fn errors(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into_owned()
}

fn printed(output: Output) -> String {
    assert!(output.status.success(), "{}", errors(&output));
    String::from_utf8(output.stdout).unwrap()
}

fn report(uri: &str, flags: &str) -> Value {
    serde_json::from_str(&printed(load(uri, &format!("--json {flags}")))).unwrap()
}

fn counts(report: &Value) -> [u64; 3] {
    ["published", "confirmed", "received"].map(|count| report[count].as_u64().unwrap())
}

#[track_caller]
fn assert_refused(output: &Output, cause: &str) {
    assert_eq!(output.status.code(), Some(1), "{}", errors(output));
    assert!(errors(output).contains(cause), "{}", errors(output));
}

/// A process that names its URI in its first line, and does not outlive its test.
struct Server {
    process: Child,
    uri: String,
}

impl Server {
    fn start(command: &mut Command) -> Self {
        let mut server = Self { process: command.stdout(Stdio::piped()).spawn().unwrap(), uri: String::new() };
        let line = BufReader::new(server.process.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
        server.uri = line.split_whitespace().find(|word| word.contains("://")).unwrap().into();
        server
    }

    fn relay() -> Self {
        Self::start(&mut bench("relay"))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.process.kill().ok();
        self.process.wait().ok();
    }
}

/// Joins one producer and one consumer by way of `pass`, and then stays until the run is over.
fn crooked_relay(pass: impl FnOnce(&mut TcpStream, &mut TcpStream) + Send + 'static) -> String {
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
    let uri = crooked_relay(move |producer, consumer| {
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
    let table = printed(load(&Server::relay().uri, "--time 0.2 --warmup 0 --confirm 100"));
    assert!(table.starts_with("0.2 s") && table.contains("msg/s"), "{table}");
    let table = printed(load(&Server::relay().uri, "-C 100 --confirm 10"));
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
    let uri = crooked_relay(|producer, consumer| {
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
    let uri = crooked_relay(|_, consumer| consumer.shutdown(std::net::Shutdown::Both).unwrap());
    assert_refused(&load(&uri, "-C 1"), "connection");
}

fn plot(directory: &Path, files: &[&str]) -> Output {
    bench("plot -o plot.svg --title a<b").args(files).current_dir(directory).output().unwrap()
}

#[test]
fn logs_and_sweeps_are_plotted() {
    let (relay, directory) = (Server::relay(), TempDir::new().unwrap());
    let (directory, svg) = (directory.path(), || fs::read_to_string(directory.path().join("plot.svg")).unwrap());
    for log in ["first.hlog", "second.hlog"] {
        printed(
            bench("-C 2000 -c 50 --hdr-log").arg(directory.join(log)).args(["--uri", &relay.uri]).output().unwrap(),
        );
    }
    printed(plot(directory, &["first.hlog", "second.hlog"]));
    for text in ["a&lt;b", "first", "second confirms", "99.9%"] {
        assert!(svg().contains(text), "{text}");
    }

    let sweep = report(&relay.uri, "-C 100 --sweep 5000,50000");
    assert_eq!([&sweep[0]["target_per_second"], &sweep[1]["target_per_second"]], [5000.0, 50000.0]);
    fs::write(directory.join("floor.json"), sweep.to_string()).unwrap();
    printed(plot(directory, &["floor.json"]));
    assert!(svg().contains("floor p99"));

    assert_refused(&plot(directory, &["floor.json", "first.hlog"]), "cannot share a plot");
    assert_refused(&plot(directory, &["plot.svg"]), "not an HdrHistogram log");
}

#[test]
fn flags_that_make_no_sense_are_refused_by_name() {
    let relay = Server::relay();
    for (flags, cause) in [
        ("--size 15", "--size"),
        ("--rate 0", "a rate"),
        ("--rate NaN", "a rate"),
        ("--time -1", "--time"),
        ("--queues 0", "--queues"),
        ("--bindings 5", "--bindings"),
        ("--type topic --queues 3 --keys 10", "multiple of --queues"),
        ("--qos 5 --multi-ack-every 6", "exceeds --qos"),
        ("--queue-args x-max-length", "KEY=VALUE"),
        ("--rate 1 --sweep 1,2", "exclude each other"),
        ("--type fanout", "cannot fan out"),
        ("--consumers 2", "as many --consumers"),
        ("--cores 3-1", "expected cores"),
        ("--cores 60000", "core 60000"),
    ] {
        assert_refused(&load(&relay.uri, flags), cause);
    }
    assert_refused(&load(&relay.uri.replace("relay", "amqps"), ""), "amqp://");
}

/// The broker comes first, so that it stops before its directory goes.
fn broker() -> (Server, TempDir) {
    let data = TempDir::new().unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_leveret"));
    (Server::start(command.args(["--amqp", "127.0.0.1:0", "--data-dir"]).arg(data.path())), data)
}

#[test]
fn every_kind_of_load_passes_through_the_broker() {
    let (broker, _data) = &broker();
    for (flags, expected) in [
        ("-C 20000 --autoack", [20_000, 0, 20_000]),
        ("-C 1000 -x 2 -y 5 --queues 2 --qos 20 --multi-ack-every 7", [2000, 0, 2000]),
        ("-C 1000 --queues 100 -y 3 --confirm 50", [1000, 1000, 1000]),
        ("-C 100 --type fanout --queues 100 -y 2", [100, 0, 10_000]),
        ("-C 1000 --type direct --queues 4 --bindings 40 --flag mandatory", [1000, 0, 1000]),
        ("-C 2000 --type topic --queues 10 --bindings 1000", [2000, 0, 2000]),
        ("-C 100 --type headers --queues 2 --bindings 10 --keys 4", [100, 0, 100]),
        ("-C 500 --quorum-queue --flag persistent --confirm 100 --size 1024", [500, 500, 500]),
        ("-C 100 --request-reply -x 2 -y 3", [200, 0, 200]),
        ("-C 3 --size 1000000 --rate 1000", [3, 0, 3]),
    ] {
        assert_eq!(counts(&report(&broker.uri, flags)), expected, "{flags}");
    }
}

#[test]
fn a_kept_queue_is_drained_by_a_later_run_and_left_in_place() {
    let (broker, _data) = &broker();
    let fill = "--queue kept -y 0 -C 1000 --confirm 100";
    assert_eq!(counts(&report(&broker.uri, &format!("{fill} --keep"))), [1000, 1000, 0]);
    assert_refused(&load(&broker.uri, "--queue kept -C 1"), "holds 1000 messages");
    assert_eq!(counts(&report(&broker.uri, "--queue kept -x 0 --expect 1000")), [0, 0, 1000]);

    report(&broker.uri, fill);
    assert_refused(&load(&broker.uri, "--queue kept -C 1"), "holds 1000 messages");
}

#[test]
fn a_queue_is_removed_even_after_a_run_that_fails() {
    let (broker, _data) = &broker();
    let overflow = "--queue full -y 0 -C 30 --confirm 5 --queue-args x-max-length=10,x-overflow=reject-publish";
    assert_refused(&load(&broker.uri, overflow), "20 nacked");
    assert_eq!(counts(&report(&broker.uri, "--queue full -C 30")), [30, 0, 30]);
}

#[test]
fn the_brokers_refusals_are_passed_on() {
    let (broker, _data) = &broker();
    assert_refused(&load(&broker.uri.replace("//", "//guest:wrong@"), "-C 1"), "403 ACCESS_REFUSED");
    assert_refused(&load(&broker.uri, "-C 1 --queue-args x-max-length=many"), "406 PRECONDITION_FAILED");
}
