//! The processes that a run talks to: a broker, or the relay of `leveret-bench`.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::command::leveret;
use crate::run::bench;

/// A process that names its URIs in its first lines, and does not outlive its test.
pub struct Server {
    process: Child,
    pub uri: String,
    /// Those of the further lines.
    other_uris: Vec<String>,
}

impl Server {
    pub fn start(command: &mut Command, lines: usize) -> Self {
        let process = command.stdout(Stdio::piped()).spawn().unwrap();
        let mut server = Self { process, uri: String::new(), other_uris: Vec::new() };
        for line in BufReader::new(server.process.stdout.as_mut().unwrap()).lines().take(lines) {
            server.other_uris.push(line.unwrap().split_whitespace().find(|word| word.contains("://")).unwrap().into());
        }
        server.uri = server.other_uris.remove(0);
        server
    }

    pub fn broker(home: &Path) -> Self {
        Self::start(&mut broker_command(home), 2)
    }

    pub fn uri_of(&self, scheme: &str) -> &str {
        self.other_uris.iter().find(|uri| uri.starts_with(scheme)).unwrap().trim_end_matches('/')
    }

    /// A request to the HTTP API, which must succeed.
    pub fn api(&self, method: &str, path: &str, body: Value) -> Value {
        let request = ureq::http::Request::builder()
            .method(method)
            .uri(format!("{}/api/{path}", self.uri_of("http:")))
            .header("Authorization", "Basic Z3Vlc3Q6Z3Vlc3Q=")
            .header("Content-Type", "application/json");
        let agent = ureq::Agent::from(ureq::Agent::config_builder().proxy(None).build());
        let response = match body {
            Value::Null => agent.run(request.body(()).unwrap()),
            body => agent.run(request.body(body.to_string()).unwrap()),
        };
        serde_json::from_str(&response.unwrap().body_mut().read_to_string().unwrap()).unwrap_or_default()
    }

    pub fn list(&self, path: &str) -> Vec<Value> {
        serde_json::from_value(self.api("GET", path, Value::Null)).unwrap()
    }

    /// The names in a list, without those that every broker has.
    pub fn names(&self, path: &str) -> Vec<String> {
        let names = self.list(path).into_iter().map(|item| item["name"].as_str().unwrap().to_owned());
        names.filter(|name| !name.is_empty() && !name.starts_with("amq.")).collect()
    }

    pub fn take_messages(&self, queue: &str) -> Vec<Value> {
        let request = json!({"count": 1000, "ackmode": "ack_requeue_false", "encoding": "base64"});
        serde_json::from_value(self.api("POST", &format!("queues/%2F/{queue}/get"), request)).unwrap()
    }

    pub fn relay() -> Self {
        Self::start(&mut bench("relay"), 1)
    }
}

/// This is `kill -9`.
impl Drop for Server {
    fn drop(&mut self) {
        self.process.kill().ok();
        self.process.wait().ok();
    }
}

pub fn broker_command(home: &Path) -> Command {
    let mut command = leveret(home);
    command.args(["--amqp", "127.0.0.1:0"]);
    command
}

/// The broker comes first, so that it stops before its directory goes.
pub fn broker() -> (Server, TempDir) {
    let data = TempDir::new().unwrap();
    (Server::broker(data.path()), data)
}
