//! How a queue takes its publishes while a trace is running: one at a time, to see what becomes of each.

use super::QueueActor;
use crate::context::meters::Stat;
use crate::context::tracer::{Action, Awaited, Followed};
use crate::queue::{EnqueueResult, Publish};
use crate::shard::queues::effects::Effects;
use crate::shard::queues::services::Context;

impl QueueActor {
    /// It leaves the run as it is if there is no trace in the queue's vhost.
    #[cold]
    pub(super) fn publish_traced(&mut self, publish: &mut Publish, cx: &mut Context<'_>) {
        let (key, now) = (self.info.key, cx.shard.now);
        if !cx.shard.catalog.queues.get(key).is_some_and(|record| cx.shard.tracer.has_trace(record.vhost, now)) {
            return;
        }
        while let Some(mut one) = publish.split_first() {
            let message = one.messages.iter().next().expect("a run has a message").clone();
            let (unwritten, duplicates) = (cx.services.journal.open_bytes(), self.info.stats[Stat::Deduplicated]);
            self.info.refusal = None;
            self.queue.publish(&mut one, now, &mut Effects::<true>::new(&mut self.info, cx));
            self.announce_decisions(cx);
            let refused = |reason: &str| Action::Refused { reason: reason.into() };
            let action = match self.info.refusal {
                _ if self.info.stats[Stat::Deduplicated] > duplicates => Action::Duplicate,
                None | Some(EnqueueResult::Accepted) => Action::Queued,
                Some(EnqueueResult::QueueFull) => refused("maxlen"),
                Some(EnqueueResult::NoTarget) => refused("no_consumers"),
                Some(EnqueueResult::StoreFailed) => refused("store_failed"),
                Some(EnqueueResult::Unavailable) => refused("unavailable"),
            };
            let followed = cx.shard.trace_in_queue(key, &message, &[], || action.clone());
            if let (Some(followed), Action::Queued) = (followed, action) {
                self.follow_to_disk(followed, cx.services.journal.open_bytes() > unwritten, cx);
            }
            self.run(cx);
        }
    }

    fn follow_to_disk(&self, followed: Followed, is_in_journal: bool, cx: &mut Context<'_>) {
        let (tracer, id) = (&mut cx.shard.tracer, self.info.id);
        if let Some(batch) = self.info.recorder.as_ref().and_then(|recorder| recorder.open_batch()) {
            tracer.wait_for(Awaited::Proposal(id), batch, followed.clone());
            tracer.wait_for(Awaited::Commit(id), batch, followed);
        } else if let Some(log) = &self.info.local_log {
            tracer.wait_for(Awaited::Write(id), log.next_write(), followed);
        } else if is_in_journal {
            tracer.wait_for(Awaited::Journal, tracer.batches + 1, followed);
        }
    }
}
