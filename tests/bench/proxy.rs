//! A TCP proxy, with which a test breaks a run at a point of its choice.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use crate::server::Server;

/// Stands between the client and a broker. It keeps its port while brokers come and go, and can hold a run at an exact
/// point, by dropping all that a connection sends one way after so many bytes.
pub struct Proxy {
    pub uri: String,
    state: Arc<Mutex<ProxyState>>,
}

impl Proxy {
    pub fn without_broker() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Self { uri: format!("amqp://{}", listener.local_addr().unwrap()), state: Arc::default() };
        let state = proxy.state.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let mut now = state.lock().unwrap();
                let Some(Ok(broker)) = now.target.as_ref().map(TcpStream::connect) else {
                    now.turned_away += 1;
                    continue;
                };
                let Limits { to_broker, to_client } = now.limits;
                Self::pass(&client, &broker, to_broker, state.clone(), |state| &mut state.bytes_to_broker);
                Self::pass(&broker, &client, to_client, state.clone(), |state| &mut state.bytes_to_client);
            }
        });
        proxy
    }

    pub fn to(broker: &Server, limits: Limits) -> Self {
        let proxy = Self::without_broker();
        proxy.lead_to(broker);
        proxy.state.lock().unwrap().limits = limits;
        proxy
    }

    /// New connections go to this broker, without limits.
    pub fn lead_to(&self, broker: &Server) {
        let mut state = self.state.lock().unwrap();
        (state.target, state.limits) = (Some(broker.uri.replace("amqp://", "")), Limits::default());
    }

    /// To be called before the broker is killed, since another test's may take its port.
    pub fn lead_nowhere(&self) {
        self.state.lock().unwrap().target = None;
    }

    pub fn pass(
        from: &TcpStream,
        to: &TcpStream,
        limit: Option<usize>,
        state: Arc<Mutex<ProxyState>>,
        counter: fn(&mut ProxyState) -> &mut usize,
    ) {
        let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
        to.set_nodelay(true).ok();
        thread::spawn(move || {
            let (mut buffer, mut room) = (vec![0; 1 << 16], limit.unwrap_or(usize::MAX));
            while let Ok(len @ 1..) = from.read(&mut buffer) {
                let passed = len.min(room);
                room -= passed;
                *counter(&mut state.lock().unwrap()) += passed;
                to.write_all(&buffer[..passed]).ok();
                state.lock().unwrap().bytes_dropped += len - passed;
            }
            to.shutdown(Shutdown::Write).ok();
        });
    }

    pub fn shows(&self, condition: impl Fn(&ProxyState) -> bool) -> bool {
        condition(&self.state.lock().unwrap())
    }
}

#[derive(Default)]
pub struct ProxyState {
    /// Without a broker's address, each connection is closed at once.
    target: Option<String>,
    limits: Limits,
    pub turned_away: usize,
    pub bytes_to_broker: usize,
    pub bytes_to_client: usize,
    pub bytes_dropped: usize,
}

#[derive(Clone, Copy, Default)]
pub struct Limits {
    pub to_broker: Option<usize>,
    pub to_client: Option<usize>,
}
