//! What every handler can reach: the control thread's copy of the catalog, and the reactors' doors.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::{Value, json};

use super::Setup;

pub struct Node {
    setup: Mutex<Setup>,
    listeners: Vec<(&'static str, SocketAddr)>,
}

impl Node {
    pub fn new(setup: Setup, listeners: Vec<(&'static str, SocketAddr)>) -> Self {
        Self { setup: Mutex::new(setup), listeners }
    }

    pub fn overview(&self) -> Value {
        let listeners = self.listeners.iter().map(|(protocol, at)| json!({"protocol": protocol, "port": at.port()}));
        json!({"product_name": "Leveret", "listeners": listeners.collect::<Vec<_>>()})
    }

    pub async fn keep_up(self: Arc<Self>) {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            self.setup.lock().iter().for_each(|setup| setup.commits.try_iter().for_each(drop));
        }
    }
}
