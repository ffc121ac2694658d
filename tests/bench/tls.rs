//! Runs over TLS. The `openssl` command makes the certificates.

use std::fs;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use crate::run::{PATIENT, assert_refused, bench, counts, printed};
use crate::server::{Server, broker_command};

/// Makes NAME.pem and NAME.key. Without further options the certificate is an authority's.
fn certify(directory: &Path, name: &str, options: &str) {
    let key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256";
    let arguments = format!("req -x509 -nodes {key} -subj /CN={name} -keyout {name}.key -out {name}.pem {options}");
    printed(Command::new("openssl").args(arguments.split_whitespace()).current_dir(directory).output().unwrap());
}

#[test]
fn tls_checks_the_broker_and_shows_a_client_certificate() {
    let directory = TempDir::new().unwrap();
    let directory = directory.path();
    let signed = "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1";
    for (name, options) in [("ca", ""), ("stranger", ""), ("server", signed), ("guest", signed)] {
        certify(directory, name, options);
    }
    let config = r#"
        amqps = "127.0.0.1:0"
        [tls]
        certificate = "server.pem"
        key = "server.key"
        client_ca = "ca.pem"
        require_client_certificate = true
        user_from = "common_name"
    "#;
    fs::write(directory.join("leveret.toml"), config).unwrap();
    let broker = Server::start(broker_command(directory).args(["--config", "leveret.toml"]).current_dir(directory), 3);
    let (plain, tls) = (&broker.uri, broker.uri_of("amqps:"));
    let run = |flags: &str| bench(&format!("--json {PATIENT} {flags}")).current_dir(directory).output().unwrap();

    let trusted = "--tls-ca ca.pem --tls-certificate guest.pem --tls-key guest.key";
    for (flags, expected) in [
        (format!("--uri {tls} -C 20000 -c 5000"), [20_000, 20_000, 20_000]),
        (format!("--uri {tls} -C 3 --size 5000000 --request-reply --in-flight 3"), [3, 0, 3]),
        (format!("--producer-uris {plain} --consumer-uris {tls} -C 100 --rate 10000"), [100, 0, 100]),
        (format!("--uri {} --sasl-external -C 1", tls.replace("//", "//nobody:wrong@")), [1, 0, 1]),
    ] {
        let report = serde_json::from_str(&printed(run(&format!("{trusted} {flags}")))).unwrap();
        assert_eq!(counts(&report), expected, "{flags}");
    }
    assert_refused(&run(&format!("--uri {tls} --tls-ca stranger.pem")), "invalid peer certificate");
    assert_refused(&run(&format!("--uri {tls} --tls-ca ca.pem")), "cannot log in");
    assert_refused(&run(&format!("--uri {tls} --tls-ca missing.pem")), "missing.pem");
    assert_refused(&run(&format!("--uri {tls} --tls-certificate guest.pem --tls-key ca.key")), "is not the key");
    assert_refused(&run(&format!("--uri {} {trusted}", plain.replace("amqp", "amqps"))), "TLS handshake");
}
