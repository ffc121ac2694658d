//! What the control thread asks of a shard for traces and the firehose.

use std::sync::Arc;

use super::Shard;
use crate::client::login::Login;
use crate::client::{FirehoseCopy, Party};
use crate::context::tracer::{Action, Noted, Receipt, Trace};
use crate::ids::QueueKey;
use crate::message::Message;

impl Shard {
    /// See [`Tracer::collect`](crate::context::tracer::Tracer::collect).
    pub fn collect_trace(&mut self, trace: Arc<Trace>) -> Option<Noted> {
        self.context.tracer.collect(trace, self.context.now)
    }

    pub fn end_trace(&mut self, id: u64) -> Noted {
        self.context.tracer.end(id)
    }

    /// A get over HTTP has taken messages, each perhaps as a redelivery. It is about to settle them, if it has to.
    pub fn trace_get(&mut self, queue: QueueKey, login: &Login, got: &[(Message, bool)], then: Option<&Action>) {
        let Self { context, calls, .. } = self;
        let Some(record) = context.catalog.queues.get(queue).filter(|_| context.tracer.is_on()) else { return };
        let (name, party) = (record.definition.name.clone(), Party::over_http(login));
        for &(ref message, redelivered) in got {
            let receipt =
                || Receipt { actor: party.to_actor(), consumer_tag: None, redelivered, no_ack: then.is_none() };
            let followed = context.trace_in_queue(queue, message, &[], || Action::Got(receipt()));
            if let Some((followed, settled)) = followed.zip(then) {
                context.tracer.note(&followed, settled);
            }
            if let Some(copy) = FirehoseCopy::of_delivery(message, (&name, redelivered), party, context) {
                calls.send_copy(&copy, context);
            }
        }
    }
}
