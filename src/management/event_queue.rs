//! Carries events from the reactors to the control thread, which publishes them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tokio::sync::mpsc;

use crate::context::events::{Event, EventSink};

/// Events beyond this many are dropped, since no client may wait for them.
const WAITING_MAX: usize = 16_384;

#[derive(Clone, Debug)]
pub struct EventSender {
    sender: mpsc::Sender<Event>,
    pub(super) dropped: Arc<AtomicU64>,
}

#[derive(Debug)]
pub struct Events {
    pub sender: EventSender,
    pub(super) receiver: mpsc::Receiver<Event>,
}

impl Events {
    pub fn open() -> Self {
        let (sender, receiver) = mpsc::channel(WAITING_MAX);
        Self { sender: EventSender { sender, dropped: Arc::default() }, receiver }
    }
}

impl EventSender {
    pub fn send(&self, event: Event) {
        if self.sender.try_send(event).is_err() {
            self.dropped.fetch_add(1, Relaxed);
        }
    }

    pub fn sink(&self) -> EventSink {
        let sender = self.clone();
        Arc::new(move |event| sender.send(event))
    }
}
