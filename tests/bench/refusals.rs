//! What the client says when its flags are wrong, or the broker refuses it.

use crate::run::{assert_refused, bench, errors, load};
use crate::server::{Server, broker};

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
        ("--uris amqp://127.0.0.1:1", "--uri and --uris"),
        ("--producer-uris amqp://127.0.0.1:1", "a relay must be the only URI"),
        ("--consumer-uris amqp://127.0.0.1:1,", "URI 2 of --consumer-uris"),
        ("--tls-ca ca.pem", "need an amqps:// URI"),
        ("--tls-key a.key", "needs --tls-certificate"),
        ("--sasl-external", "needs --tls-certificate"),
        ("--heartbeat -1", "--heartbeat"),
        ("--reconnect", "needs --confirm"),
        ("--reconnect -c 1 --autoack", "excludes --autoack"),
        ("--reconnect -c 1", "needs a broker"),
        ("--message-properties priority=256", "priority must be"),
        ("--message-properties deliveryMode=3", "deliveryMode must be"),
        ("--message-properties timestamp=noon", "timestamp must be"),
        ("--message-properties a=1,b", "'b' is not KEY=VALUE"),
        (&format!("--message-properties appId={}", "{id}".repeat(16)), "at most 255 bytes"),
        (&format!("--queue-args {}=1", "k".repeat(256)), "at most 255 bytes"),
        ("--unique-keys", "needs --type topic"),
        ("--routing-key k", "needs --exchange"),
        ("--exchange x --routing-key {id}", "no binding of a direct exchange"),
        ("--exchange x --routing-key k --queues 2", "one queue"),
        ("--exchange x --type default", "exclude each other"),
        ("--predeclared", "needs --queue"),
        ("--consumer-latency 10000000", "shorter than --patience"),
        ("-x 0 -u q -L 5000 --autoack", "needs acknowledgements and a --qos"),
        ("-x 0 -u q -L 5000", "needs acknowledgements and a --qos"),
        ("-x 0 -u q -L 5000 --qos 0", "needs acknowledgements and a --qos"),
        ("--variable-rate 100", "RATE:SECONDS"),
        ("--variable-rate 100:0", "a step lasts"),
        ("--variable-rate 0:1", "a step above 0"),
        ("--variable-rate 1:1 --rate 1", "excludes --rate"),
    ] {
        assert_refused(&load(&relay.uri, flags), cause);
    }
    assert_refused(&load(&relay.uri.replace("relay", "http"), ""), "amqp://");
}

#[test]
fn the_brokers_refusals_are_passed_on() {
    let (broker, _data) = &broker();
    assert_refused(&load(&broker.uri.replace("//", "//guest:wrong@"), "-C 1"), "403 ACCESS_REFUSED");
    assert_refused(&load(&broker.uri, "-C 1 --queue-args x-max-length=many"), "406 PRECONDITION_FAILED");
}

#[test]
fn a_password_is_never_printed() {
    let (broker, _data) = &broker();
    let uri = broker.uri.replace("//", "//guest:s3cret@");
    for flags in [
        format!("--uri {uri}"),
        format!("--uris {uri},{uri}"),
        format!("--uri {uri},{uri}"),
        format!("--uri {uri} --uri {uri}"),
        format!("--url={uri}"),
        format!("--size {uri}"),
        format!("--uri {uri}?heartbeat=1"),
        format!("--uris {}", uri.replace("s3cret", "s3cret,s3cret")),
        format!("--uri {}", uri.replace("s3cret", "s3cret/s3cret")),
        format!("--uri {}", uri.replace("amqp", "ampq")),
        "--uri amqp://guest:s3cret".into(),
        uri.clone(),
    ] {
        let output = bench(&flags).output().unwrap();
        assert_refused(&output, "leveret-bench: ");
        assert!(output.stdout.is_empty() && !errors(&output).contains("s3cret"), "{}", errors(&output));
    }
}
