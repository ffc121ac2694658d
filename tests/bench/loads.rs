//! Each kind of load against a broker, and what a run leaves behind there.

use std::collections::HashSet;

use serde_json::{Value, json};

use crate::proxy::{Limits, Proxy};
use crate::run::{PATIENT, Running, assert_refused, bench, counts, load, number, printed, report};
use crate::server::broker;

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
        ("-C 500 --stream-queue --stream-consumer-offset first --qos 50 --confirm 100", [500, 500, 500]),
        ("-C 100 --request-reply -x 2 -y 3", [200, 0, 200]),
        ("-C 3 --size 1000000 --rate 1000", [3, 0, 3]),
        ("-C 2000 --type topic --queues 10 --bindings 1000 --unique-keys -f mandatory", [2000, 0, 2000]),
        ("-C 100 --type topic --routing-key order.n{id}.paid -f mandatory", [100, 0, 100]),
        ("-C 100 --type headers --queues 2 --message-properties tenant=a,trace={id}", [100, 0, 100]),
        ("-C 20 --request-reply --consumer-latency 100 --message-properties correlationId={id}", [20, 0, 20]),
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

fn distinct(messages: &[Value], pointer: &str) -> usize {
    messages.iter().map(|message| message.pointer(pointer).unwrap().as_str().unwrap()).collect::<HashSet<_>>().len()
}

#[test]
fn messages_have_the_properties_and_headers_that_were_asked_for() {
    let (broker, _data) = &broker();
    let properties = "contentType=text/plain,contentEncoding=gzip,priority=3,timestamp=1700000000,messageId=m-{id}";
    let headers = "tenant=shop,attempt=2,urgent=true,trace={id}{id}";
    let flags = format!("--message-properties {properties} --message-properties {headers}");
    report(&broker.uri, &format!("-u q --keep -x 2 -y 0 -C 50 -c 10 -f persistent {flags}"));
    let messages = broker.take_messages("q");
    assert_eq!(distinct(&messages, "/properties/message_id"), 100);
    for message in &messages {
        let id = message["properties"]["message_id"].as_str().unwrap().strip_prefix("m-").unwrap();
        let expected = json!({
            "content_type": "text/plain", "content_encoding": "gzip", "priority": 3, "timestamp": 1_700_000_000,
            "message_id": format!("m-{id}"), "delivery_mode": 2,
            "headers": {"tenant": "shop", "attempt": 2, "urgent": true, "trace": id.repeat(2)},
        });
        assert_eq!(message["properties"], expected);
    }
}

#[test]
fn keys_are_taken_in_turn_or_never_repeat() {
    let (broker, _data) = &broker();
    let fill = "--keep -y 0 -C 60 -c 10";
    report(&broker.uri, &format!("{fill} -u turns --type direct --keys 6 --queues 2"));
    for (queue, keys) in [("turns-0", ["k0", "k2", "k4"]), ("turns-1", ["k1", "k3", "k5"])] {
        let found: Vec<_> = broker.take_messages(queue).iter().map(|message| message["routing_key"].clone()).collect();
        assert_eq!(found, keys.repeat(10));
    }
    report(&broker.uri, &format!("{fill} -u orders -x 2 --type topic --bindings 10 --unique-keys"));
    assert_eq!(distinct(&broker.take_messages("orders"), "/routing_key"), 120);
}

#[test]
fn a_consumer_takes_its_time_for_each_message() {
    let (broker, _data) = &broker();
    for flags in ["--qos 1", "--autoack"] {
        let report = report(&broker.uri, &format!("-C 20 --consumer-latency 10000 {flags}"));
        assert_eq!(counts(&report), [20, 0, 20]);
        assert!(report["latency_us"]["max"].as_f64() >= Some(199_000.0), "{report}");
    }
    report(&broker.uri, "-u q -y 0 -C 5 -c 5 --keep");
    assert_eq!(counts(&report(&broker.uri, "-u q -x 0 --expect 5 -L 100 --qos 2")), [0, 0, 5]);
}

#[test]
fn an_existing_exchange_is_used_and_left_as_it_was() {
    let (broker, _data) = &broker();
    let settings = json!({"type": "topic", "durable": true, "arguments": {"alternate-exchange": "amq.fanout"}});
    broker.api("PUT", "exchanges/%2F/orders", settings);
    broker.api("PUT", "queues/%2F/paid", json!({"durable": true}));
    broker.api("POST", "bindings/%2F/e/orders/q/paid", json!({"routing_key": "order.*.paid"}));
    let definitions = broker.api("GET", "definitions", Value::Null);
    for flags in [
        "-e orders",
        "-e orders -t topic --bindings 20 --queues 2 --unique-keys",
        "-e orders -t topic -u paid -k order.{id}.paid",
        "-e orders -t topic -u paid -k order.1.paid --predeclared",
        "-e amq.direct",
        "-e made-by-the-run -u paid",
    ] {
        assert_eq!(counts(&report(&broker.uri, &format!("-C 100 {flags}"))), [100, 0, 100], "{flags}");
        assert_eq!(broker.api("GET", "definitions", Value::Null), definitions, "{flags}");
    }
    assert_refused(&load(&broker.uri, "-C 1 -p -u paid -e missing"), "no exchange 'missing'");
    assert_refused(&load(&broker.uri, "-C 1 -p -u missing"), "no queue 'missing'");
    assert_refused(&load(&broker.uri, "-C 1 -e amq.reserved"), "403");
    assert_eq!(broker.api("GET", "definitions", Value::Null), definitions);
}

#[test]
fn producers_and_consumers_take_their_own_uris_in_turn() {
    let (broker, _data) = &broker();
    let proxies = [(); 4].map(|()| Proxy::to(broker, Limits::default()));
    let [a, b, c, d] = proxies.each_ref().map(|proxy| &proxy.uri);
    let flags = format!("--producer-uris {a},{b} --consumer-uris {c},{d} -x 2 -y 2 --queues 2 -C 100 -s 1000");
    printed(bench(&format!("{flags} {PATIENT}")).output().unwrap());
    let carried = proxies.each_ref().map(|proxy| {
        [proxy.shows(|state| state.bytes_to_broker > 100_000), proxy.shows(|state| state.bytes_to_client > 100_000)]
    });
    assert_eq!(carried, [[true, false], [true, false], [false, true], [false, true]]);

    let dead = Proxy::without_broker();
    let flags = format!("--uris {},{a} -C 10 -c 1 {PATIENT}", dead.uri);
    assert_refused(&bench(&flags).output().unwrap(), "cannot log in");
    printed(bench(&flags).arg("--reconnect").output().unwrap());
}

#[test]
fn an_interrupted_run_prints_what_it_measured_and_cleans_up() {
    let (broker, _data) = &broker();
    for (signal, flags) in [("INT", "--warmup 0"), ("TERM", "--warmup 600"), ("INT", "-L 100000 --in-flight 9000")] {
        let proxy = Proxy::to(broker, Limits::default());
        let load = format!("--json --uri {} --type fanout --time 600 --heartbeat 321 {PATIENT}", proxy.uri);
        let mut run = Running::start(&format!("{load} {flags}"));
        run.wait_until(|| proxy.shows(|state| state.bytes_to_client > 100_000));
        assert_eq!((broker.names("queues").len(), broker.names("exchanges").len()), (1, 1));
        assert!(broker.list("connections").iter().any(|connection| connection["timeout"] == 321));
        run.signal(signal);

        let (output, report) = run.finish();
        printed(output);
        let [published, _, received] = counts(&report);
        assert_eq!((&report["interrupted"], published), (&json!(true), received + number(&report, "/unfinished")));
        assert!(published > 0 && report["seconds"].as_f64() > Some(0.0), "{report}");
        assert_eq!(report["latency_us"].is_object(), received > 0, "{report}");
        assert_eq!((broker.names("queues").len(), broker.names("exchanges").len()), (0, 0));
    }
}
