//! A broker process on a free port, with a temporary home that outlasts its restarts.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};

use tempfile::TempDir;

use crate::client::Client;
use crate::command::leveret;
use crate::patience::{eventually, in_time};

#[derive(Clone, Copy, Debug)]
pub enum Layout {
    OneReactor,
    /// Two reactors, and every queue on another one than the connection that declared it.
    TwoReactors,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stop {
    Clean = libc::SIGTERM as isize,
    Interrupt = libc::SIGINT as isize,
    Kill = libc::SIGKILL as isize,
}

/// A core that this process may run on. In a container that need not be core 0.
fn allowed_core() -> String {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let list = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:")).unwrap_or("0");
    list.trim().chars().take_while(char::is_ascii_digit).collect()
}

/// A child that does not outlive its test.
pub struct Process(Child);

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        Self(command.spawn().unwrap())
    }

    async fn exit_status(&mut self) -> ExitStatus {
        eventually("the process to exit", async || self.0.try_wait().unwrap()).await
    }

    /// Runs a command that ends by itself and prints little. Returns its status, stdout and stderr.
    pub async fn run(command: &mut Command) -> (ExitStatus, String, String) {
        let mut process = Self::spawn(command.stderr(Stdio::piped()));
        let status = process.exit_status().await;
        let (mut out, mut err) = (String::new(), String::new());
        process.0.stdout.take().unwrap().read_to_string(&mut out).unwrap();
        process.0.stderr.take().unwrap().read_to_string(&mut err).unwrap();
        (status, out, err)
    }

    /// Waits for the start-up message and returns the address in it.
    pub async fn address(&mut self) -> String {
        let mut lines = BufReader::new(self.0.stdout.take().unwrap()).lines();
        let (sender, first_line) = tokio::sync::oneshot::channel();
        std::thread::spawn(move || {
            sender.send(lines.next()).ok();
            // The pipe stays open for whatever else the broker prints.
            lines.map_while(Result::ok).for_each(drop);
        });
        let line = in_time(first_line).await.unwrap().expect("the broker did not start").unwrap();
        let opening = concat!("Leveret ", env!("CARGO_PKG_VERSION"), " is listening on amqp://");
        let rest = line.strip_prefix(opening).unwrap_or_else(|| panic!("unexpected start-up message: {line}"));
        rest.chars().take_while(|c| c.is_ascii_digit() || ".:".contains(*c)).collect()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}

pub struct Broker {
    process: Process,
    pub address: String,
    home: TempDir,
}

impl Broker {
    pub async fn start(layout: Layout) -> Self {
        let home = TempDir::new().unwrap();
        let (process, address) = launch(home.path(), layout).await;
        Self { process, address, home }
    }

    /// Takes effect at the next start.
    pub fn configure(&self, toml: &str) {
        fs::write(self.home.path().join("leveret.toml"), toml).unwrap();
    }

    pub async fn stop(&mut self, how: Stop) {
        assert_eq!(self.process.0.try_wait().unwrap(), None, "the broker had already died");
        // SAFETY: kill reads no memory, and the child has not been reaped, so the id is still its own.
        assert_eq!(unsafe { libc::kill(self.pid().cast_signed(), how as i32) }, 0);
        let status = self.process.exit_status().await;
        assert!(how == Stop::Kill || status.success(), "the broker ended with {status}");
    }

    pub async fn start_again(&mut self, layout: Layout) -> Client {
        (self.process, self.address) = launch(self.home.path(), layout).await;
        self.client().await
    }

    pub async fn restart(&mut self, how: Stop, layout: Layout) -> Client {
        self.stop(how).await;
        self.start_again(layout).await
    }

    pub async fn client(&self) -> Client {
        Client::connect(&self.address).await
    }

    pub fn pid(&self) -> u32 {
        self.process.0.id()
    }

    pub fn data_dir(&self) -> PathBuf {
        self.home.path().join("leveret")
    }
}

async fn launch(home: &Path, layout: Layout) -> (Process, String) {
    let mut command = leveret(home);
    command.args(["--amqp", "127.0.0.1:0"]);
    if let Layout::TwoReactors = layout {
        command.args(["--cores", &format!("{0},{0}", allowed_core())]).env("LEVERET_PLACEMENT", "remote");
    }
    let config = home.join("leveret.toml");
    if config.exists() {
        command.arg("--config").arg(config);
    }
    let mut process = Process::spawn(&mut command);
    let address = process.address().await;
    (process, address)
}

/// Turns each `async fn(Layout)` into a test per layout.
macro_rules! on_each_layout {
    ($($scenario:ident),+ $(,)?) => {$(
        mod $scenario {
            use crate::broker::Layout;

            #[tokio::test]
            async fn on_one_reactor() {
                super::$scenario(Layout::OneReactor).await;
            }

            #[tokio::test]
            async fn on_two_reactors() {
                super::$scenario(Layout::TwoReactors).await;
            }
        }
    )+};
}

#[derive(Clone, Copy)]
pub struct Restart {
    pub before: Layout,
    pub stop: Stop,
    pub after: Layout,
}

/// Turns each `async fn(Restart)` into tests that stop the broker both ways and change its layout both ways.
macro_rules! on_each_restart {
    ($($scenario:ident),+ $(,)?) => {$(
        mod $scenario {
            crate::broker::on_each_restart!(@case $scenario clean: OneReactor Clean OneReactor);
            crate::broker::on_each_restart!(@case $scenario clean_onto_fewer_reactors: TwoReactors Clean OneReactor);
            crate::broker::on_each_restart!(@case $scenario killed_onto_more_reactors: OneReactor Kill TwoReactors);
            crate::broker::on_each_restart!(@case $scenario killed_onto_fewer_reactors: TwoReactors Kill OneReactor);
        }
    )+};
    (@case $scenario:ident $name:ident: $before:ident $stop:ident $after:ident) => {
        #[tokio::test]
        async fn $name() {
            use crate::broker::{Layout, Restart, Stop};
            super::$scenario(Restart { before: Layout::$before, stop: Stop::$stop, after: Layout::$after }).await;
        }
    };
}

pub(crate) use {on_each_layout, on_each_restart};
