//! Tests of one queue, under a fake clock.

mod cases;
mod disk;
mod model;
mod random;

use std::sync::Arc;

use super::ClassicQueue;
use crate::amqp::Table;
use crate::catalog::{self, Flags, Settings, Vhost};
use crate::ids::{ConnectionId, test_key};
use crate::message::{Envelope, Message, PublishOptions};
use crate::queue::{Origin, Publish, Recipient};
use crate::time::Time;

fn queue(settings: Settings, durable: bool, now: Time) -> ClassicQueue {
    let flags = Flags { durable, ..Flags::default() };
    let definition = catalog::Queue::new(&Vhost::default(), "q".into(), flags, None, Table::default()).unwrap();
    let mut queue = ClassicQueue::new(Arc::new(definition), now);
    queue.configure(settings.into(), now);
    queue
}

/// The tests know a consumer by its index.
fn recipient(index: usize) -> Recipient {
    let channel = ConnectionId { accepting_reactor: 0, key: test_key(0) }.channel(1, 1);
    Recipient { channel, consumer: test_key(index) }
}

fn run_of_one(message: Message, options: PublishOptions) -> Publish {
    Publish { messages: message.into(), options, origin: Origin::Channel(recipient(0).channel, None) }
}

fn message(number: u64, size: usize) -> Message {
    let mut body = vec![0; size];
    body[..8].copy_from_slice(&number.to_be_bytes());
    Message::new(Envelope::default(), &body)
}

fn number_of(message: &Message) -> u64 {
    u64::from_be_bytes(*message.body().first_chunk().unwrap())
}
