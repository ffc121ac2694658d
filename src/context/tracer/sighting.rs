//! Tests a message against each trace and its user's permissions, and notes the first step of a sighting.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use xxhash_rust::xxh3::Xxh3;

use super::{Action, FOLLOWED_MAX, Followed, Place, PlaceKind, Subject, Trace};
use crate::amqp::{Properties, Table, TableBuilder, text};
use crate::catalog::{Catalog, QueueType, Right, TRACE_EXCHANGE};
use crate::context::ShardContext;
use crate::ids::{QueueAddress, QueueKey, VhostKey};
use crate::message::Message;

/// What stands for the queue of a direct reply.
pub const DIRECT_REPLY: &str = "amq.rabbitmq.reply-to";
/// How much of a body `body=` searches, since a reactor does it.
const SEARCHED_MAX: usize = 1 << 20;
/// How much of each end of a body goes into its digest.
const DIGESTED_MAX: usize = 4096;
/// How many of a message's queues are looked at.
const TARGETS_MAX: usize = 1000;

/// Where a message is seen.
#[derive(Clone, Copy)]
pub enum Site<'a> {
    /// It is being published to these queues, and perhaps as a direct reply.
    Exchange {
        targets: &'a [QueueAddress],
        is_reply: bool,
    },
    /// It is in a queue, and may be leaving that for others.
    Queue(QueueKey, &'a [QueueAddress]),
    DirectReply,
}

/// It leaves out all that the broker changes on a message's way: the exchange, the key, `expiration` and `x-` headers.
fn digest(message: &Message) -> u64 {
    let (properties, body) = (message.envelope().decode(), message.body());
    let (mut headers, mut encoded, mut hasher) = (TableBuilder::default(), Vec::new(), Xxh3::new());
    let kept: Table<'_> = headers.copy(properties.headers.unwrap_or_default(), |name| !name.starts_with(b"x-")).view();
    Properties { headers: Some(kept), expiration: None, ..properties }.write(&mut encoded);
    let end = body.len().min(DIGESTED_MAX);
    [&encoded[..], &body.len().to_be_bytes(), &body[..end], &body[body.len() - end..]]
        .iter()
        .for_each(|part| hasher.update(part));
    hasher.digest()
}

impl Trace {
    fn readable_queue(&self, key: QueueKey, catalog: &Catalog) -> Option<Place> {
        let record = catalog.queues.get(key)?;
        let name = &record.definition.name;
        let kind = match record.definition.kind {
            _ if record.delayed_exchange.is_some() => PlaceKind::DelayedExchange,
            QueueType::Stream => PlaceKind::Stream,
            _ => PlaceKind::Queue,
        };
        let may_read = (self.permissions)(catalog, &|it| match kind {
            PlaceKind::DelayedExchange => it.exchange(Right::Read, name).is_ok(),
            _ => it.queue(Right::Read, name).is_ok(),
        });
        may_read.then(|| Place { name: name.to_string(), kind })
    }

    fn readable_reply(&self, catalog: &Catalog) -> Option<Place> {
        (self.permissions)(catalog, &|it| it.queue(Right::Read, DIRECT_REPLY.as_bytes()).is_ok())
            .then(|| Place { name: DIRECT_REPLY.into(), kind: PlaceKind::Queue })
    }

    /// There is none if the user may not see the message there.
    fn describe(&self, message: &Message, site: Site<'_>, catalog: &Catalog) -> Option<Subject> {
        let envelope = message.envelope();
        let readable = |queues: &[QueueAddress]| -> Vec<_> {
            queues.iter().take(TARGETS_MAX).filter_map(|queue| self.readable_queue(queue.key, catalog)).collect()
        };
        let (place, targets) = match site {
            Site::Queue(key, targets) => (Some(self.readable_queue(key, catalog)?), readable(targets)),
            Site::DirectReply => (Some(self.readable_reply(catalog)?), Vec::new()),
            Site::Exchange { targets: [], is_reply: false } => {
                let may_read = (self.permissions)(catalog, &|it| {
                    it.exchange(Right::Read, envelope.exchange).is_ok()
                        && it.topic(Right::Read, envelope.exchange, envelope.routing_key).is_ok()
                });
                may_read.then_some((None, Vec::new()))?
            }
            Site::Exchange { targets, is_reply } => {
                let mut targets = readable(targets);
                targets.extend(is_reply.then(|| self.readable_reply(catalog)).flatten());
                (!targets.is_empty()).then_some((None, targets))?
            }
        };
        Some(Subject {
            digest: digest(message),
            exchange: text(envelope.exchange).into(),
            routing_key: text(envelope.routing_key).into(),
            message_id: envelope.decode().message_id.map(|id| text(id).into()),
            payload_bytes: message.body().len(),
            place,
            targets,
        })
    }
}

impl ShardContext {
    /// Notes a step in each trace that the message matches. Returns what it takes to note later ones, if there is any.
    #[cold]
    pub fn trace(
        &mut self,
        vhost: VhostKey,
        message: &Message,
        site: Site<'_>,
        action: impl Fn() -> Action,
    ) -> Option<Followed> {
        if !self.tracer.has_trace(vhost, self.now) || message.envelope().exchange == TRACE_EXCHANGE.as_bytes() {
            return None;
        }
        let targets = match site {
            Site::Exchange { targets, .. } | Site::Queue(_, targets) => targets.len().min(TARGETS_MAX),
            Site::DirectReply => 0,
        };
        let mut followed = Vec::new();
        for running in self.tracer.running.iter_mut().filter(|it| it.trace.vhost == vhost) {
            self.budget.spend(1 + message.properties_len() / 256 + message.body().len().min(SEARCHED_MAX) / 2048);
            if !running.trace.filter.matches_on_its_way(message, SEARCHED_MAX) {
                continue;
            }
            self.budget.spend(8 + 2 * targets);
            let Some(subject) = running.trace.describe(message, site, &self.catalog) else { continue };
            if running.room == 0 || Arc::strong_count(&running.trace) > FOLLOWED_MAX {
                running.noted.left_out += 1;
                continue;
            }
            let sighting = running.trace.sightings.fetch_add(1, Relaxed);
            running.note(sighting, Some(Box::new(subject)), action());
            followed.push((running.trace.clone(), sighting));
        }
        (!followed.is_empty()).then_some(Followed(followed))
    }

    /// The same for a message in a queue, unless that has been deleted.
    #[cold]
    pub fn trace_in_queue(
        &mut self,
        queue: QueueKey,
        message: &Message,
        targets: &[QueueAddress],
        action: impl Fn() -> Action,
    ) -> Option<Followed> {
        self.trace(self.catalog.queues.get(queue)?.vhost, message, Site::Queue(queue, targets), action)
    }
}
