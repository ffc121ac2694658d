//! Acknowledgements, rejections and recovery: from the client's delivery tags to settlements for the queues.

use super::long_work::Work;
use super::{Channel, Progress};
use crate::amqp::{Exception, ReplyCode};
use crate::client::Context;
use crate::client::consumers::Unacked;
use crate::client::operation::{OperationRequest, Reply};
use crate::client::output::Output;
use crate::context::meters::Stat;
use crate::queue::{Disposition, Settlement};

/// What it costs to find a delivery among very many and to settle it, in steps.
const SEARCH_COST: usize = 4;

#[cold]
fn unknown_tag(tag: u64) -> Exception {
    ReplyCode::PreconditionFailed.because(format!("unknown delivery tag {tag}"))
}

impl Channel {
    /// Settles the delivery `tag` and, with `multiple`, all before it. Tag 0 with `multiple` settles all.
    #[inline(always)]
    pub fn settle(
        &mut self,
        tag: u64,
        multiple: bool,
        disposition: Disposition,
        cx: &mut Context<'_, impl Output>,
    ) -> Result<(), Exception> {
        if multiple || self.transaction.is_some() {
            return self.settle_many_or_later(tag, multiple, disposition, cx);
        }
        let unacked = self.consumers.unacked.remove(tag).ok_or_else(|| unknown_tag(tag))?;
        self.settle_one(unacked, disposition, cx);
        self.consumers.wake_next(&mut self.sender, &mut cx.shard.outboxes);
        Ok(())
    }

    /// Whether single acks of the tags from `first` to `last` are the same as one of `last` with `multiple`. That is so
    /// for a client that acknowledges in order.
    #[inline]
    pub fn are_oldest_unacked(&self, first: u64, last: u64) -> bool {
        self.transaction.is_none() && self.consumers.unacked.starts_with(first, last)
    }

    #[inline(never)]
    fn settle_many_or_later(
        &mut self,
        tag: u64,
        multiple: bool,
        disposition: Disposition,
        cx: &mut Context<'_, impl Output>,
    ) -> Result<(), Exception> {
        let (unacked, is_all) = (&mut self.consumers.unacked, multiple && tag == 0);
        if !is_all && unacked.get_mut(tag).is_none_or(|unacked| unacked.disposition.is_some()) {
            return Err(unknown_tag(tag));
        }
        let last = if is_all { self.consumers.last_delivery_tag } else { tag };
        let rest = match &mut self.transaction {
            Some(transaction) if !multiple => {
                transaction.decide_one(tag, disposition, unacked);
                None
            }
            Some(_) => self.decide_slice(last, disposition, cx),
            None => self.settle_slice(last, disposition, cx),
        };
        if let Some(rest) = rest {
            self.defer(rest, cx);
        }
        Ok(())
    }

    /// Settles a delivery that has been taken out of the unacked ones.
    #[inline(always)]
    pub(super) fn settle_one(&mut self, unacked: Unacked, disposition: Disposition, cx: &mut Context<'_, impl Output>) {
        self.consumers.release_slot(&unacked);
        let settlement = Settlement::One(unacked.number, disposition);
        let held_nanos = cx.shard.now.0.saturating_sub(unacked.delivered_at.0);
        self.consumers.settle(unacked.consumer, settlement, 1, held_nanos, &mut self.sender, &mut cx.shard.outboxes);
        if disposition == Disposition::Ack {
            self.count(Stat::Acknowledged, 1, cx);
        }
    }

    /// Settles a slice of the deliveries up to `last`. Returns what is left.
    #[inline(always)]
    pub(super) fn settle_slice(
        &mut self,
        last: u64,
        disposition: Disposition,
        cx: &mut Context<'_, impl Output>,
    ) -> Option<Work> {
        let count = self.consumers.settle_up_to(last, disposition, &mut self.sender, cx.shard);
        if disposition == Disposition::Ack {
            self.count(Stat::Acknowledged, count as u64, cx);
        }
        self.consumers.wake_next(&mut self.sender, &mut cx.shard.outboxes);
        self.consumers.has_unacked_up_to(last).then(|| Work::Settle { last, disposition })
    }

    /// The same in a transaction, which only notes the decisions.
    pub(super) fn decide_slice(
        &mut self,
        last: u64,
        disposition: Disposition,
        cx: &mut Context<'_, impl Output>,
    ) -> Option<Work> {
        let transaction = self.transaction.as_mut().expect("a release drops this work with the transaction");
        let has_finished =
            transaction.decide_up_to(last, disposition, &mut self.consumers.unacked, &mut cx.shard.budget);
        (!has_finished).then(|| Work::Decide { last, disposition })
    }

    /// Requeues the unsettled deliveries. In a transaction, those that wait for its commit stay.
    ///
    /// The reply does not wait for the last slice. The first messages may come again before then, and a client takes
    /// whatever comes before the reply to have been requeued.
    pub(super) fn recover(&mut self, request: &OperationRequest, cx: &mut Context<'_, impl Output>) -> Progress {
        let last = self.consumers.last_delivery_tag;
        let rest = match self.transaction {
            Some(_) => self.requeue_undecided(1, last, cx),
            None => self.settle_slice(last, Disposition::Returned, cx),
        };
        if let Some(rest) = rest {
            self.defer(rest, cx);
        }
        self.reply(request, Reply::Done, cx)
    }

    /// Does a slice of a recover in a transaction, and returns what is left.
    pub(super) fn requeue_undecided(
        &mut self,
        mut next: u64,
        last: u64,
        cx: &mut Context<'_, impl Output>,
    ) -> Option<Work> {
        let slice = cx.shard.budget.begin_slice();
        let rest = loop {
            let Some((tag, &mut unacked)) = self.consumers.unacked.range_mut(next, last).next() else { break None };
            if !cx.shard.budget.is_within(slice) {
                break Some(Work::RequeueUndecided { next, last });
            }
            cx.shard.budget.spend(SEARCH_COST);
            next = tag + 1;
            if unacked.disposition.is_none() {
                self.consumers.unacked.remove(tag);
                self.settle_one(unacked, Disposition::Returned, cx);
            }
        };
        self.consumers.wake_next(&mut self.sender, &mut cx.shard.outboxes);
        rest
    }
}
