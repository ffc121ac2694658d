//! Starting the broker, failing to, and stopping it.

use std::net::TcpListener;
use std::process::Command;

use futures_lite::StreamExt;
use tempfile::TempDir;

use crate::broker::{Broker, Layout, Process, Stop, on_each_layout};
use crate::client::{Client, reply_code};
use crate::command::leveret;
use crate::patience::in_time;

/// Runs a command that must fail with a single line, and returns the line.
async fn refusal(command: &mut Command) -> String {
    let (status, out, err) = Process::run(command).await;
    assert!(matches!(status.code(), Some(1 | 2)), "{status}: {err}");
    assert_eq!((out.as_str(), err.lines().count()), ("", 1), "{err}");
    err
}

#[tokio::test]
async fn help_names_the_flags_and_creates_nothing() {
    let home = TempDir::new().unwrap();
    let (status, help, _) = Process::run(leveret(home.path()).arg("--help")).await;
    assert!(status.success());
    for flag in ["--amqp", "--data-dir", "--cores", "--busy-poll", "--config"] {
        assert!(help.contains(flag), "{flag} is missing from:\n{help}");
    }
    assert_eq!(home.path().read_dir().unwrap().count(), 0);
}

#[tokio::test]
async fn port_in_use_is_named() {
    let (home, squatter) = (TempDir::new().unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
    let address = squatter.local_addr().unwrap().to_string();
    let line = refusal(leveret(home.path()).args(["--amqp", &address])).await;
    assert!(line.contains(&address) && line.contains("in use"), "{line}");
}

#[tokio::test]
async fn missing_core_is_named() {
    let home = TempDir::new().unwrap();
    let line = refusal(leveret(home.path()).args(["--amqp", "127.0.0.1:0", "--cores", "1000"])).await;
    assert!(line.contains("1000"), "{line}");
}

#[tokio::test]
async fn mistake_in_the_config_file_is_named() {
    let home = TempDir::new().unwrap();
    let config = home.path().join("leveret.toml");
    for (toml, culprit) in [("memory_limt = 1", "memory_limt"), ("memory_limit = 'plenty'", "plenty")] {
        std::fs::write(&config, toml).unwrap();
        let mut command = leveret(home.path());
        let (status, _, err) = Process::run(command.args(["--amqp", "127.0.0.1:0", "--config"]).arg(&config)).await;
        assert!(!status.success() && err.contains(culprit) && err.contains("leveret.toml"), "{status}: {err}");
    }
}

#[tokio::test]
async fn data_directory_serves_one_process_at_a_time() {
    let (mut first, other_home) = (Broker::start(Layout::OneReactor).await, TempDir::new().unwrap());
    let mut second = leveret(other_home.path());
    second.args(["--amqp", "127.0.0.1:0", "--data-dir"]).arg(first.data_dir());
    let client = first.client().await;
    client.durable_queue("kept", &[]).await;
    client.put("kept", &["before"]).await;

    let line = refusal(&mut second).await;
    assert!(line.contains(first.data_dir().to_str().unwrap()), "{line}");
    client.put("kept", &["after"]).await;

    first.stop(Stop::Kill).await;
    let mut successor = Process::spawn(&mut second);
    assert_eq!(Client::connect(&successor.address().await).await.drain("kept").await, ["before", "after"]);
}

on_each_layout!(signals_close_connections_with_320);

async fn signals_close_connections_with_320(layout: Layout) {
    for signal in [Stop::Clean, Stop::Interrupt] {
        let mut broker = Broker::start(layout).await;
        let mut consumers = Vec::new();
        for client in [broker.client().await, broker.client().await] {
            consumers.push((client.consume(&client.temporary_queue().await, 0).await, client));
        }
        broker.stop(signal).await;
        for (consumer, _) in &mut consumers {
            assert_eq!(reply_code(&in_time(consumer.next()).await.unwrap().unwrap_err()), 320);
        }
    }
}

#[cfg(target_os = "linux")]
mod idle {
    use std::time::Duration;

    use crate::broker::{Broker, Layout, on_each_layout};
    use crate::patience::eventually;

    on_each_layout!(broker_uses_no_cpu);

    /// User and system time of all threads, in hundredths of a second.
    fn cpu_ticks(pid: u32) -> u64 {
        let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
        let after_name = stat.rsplit_once(')').unwrap().1;
        after_name.split_whitespace().skip(11).take(2).map(|ticks| ticks.parse::<u64>().unwrap()).sum()
    }

    async fn broker_uses_no_cpu(layout: Layout) {
        let broker = Broker::start(layout).await;
        let client = broker.client().await;
        client.durable_queue("waiting", &[]).await;
        client.put("waiting", &["unacked", "ready"]).await;
        let _consumer = client.consume("waiting", 1).await;

        // Start-up work may still be going on. A broker that polls never has a second without a tick.
        eventually("a second without CPU time", async || {
            let before = cpu_ticks(broker.pid());
            tokio::time::sleep(Duration::from_secs(1)).await;
            (cpu_ticks(broker.pid()) == before).then_some(())
        })
        .await;
    }
}
