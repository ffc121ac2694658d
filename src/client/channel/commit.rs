//! Transactions: selecting them, committing and rolling back.
//!
//! A commit sends the publishes, waits until they are safe, and only then sends the settlements. A crash in between
//! repeats a message. In the other order it could lose one: acknowledged in its old queue, and not yet in the new.

use super::{Channel, Progress, WaitingFor};
use crate::amqp::{Exception, ReplyCode};
use crate::client::Context;
use crate::client::operation::{OperationRequest, Reply};
use crate::client::output::Output;
use crate::client::transaction::{Group, Transaction};
use crate::context::Slice;
use crate::message::Run;
use crate::queue::Origin;

/// What a commit spends on each publish or settlement, in steps. A fan-out adds its own.
const ITEM_COST: usize = 4;

fn not_transactional() -> Exception {
    ReplyCode::PreconditionFailed.because("channel is not transactional")
}

impl Channel {
    pub(super) fn select_transactions(
        &mut self,
        request: &OperationRequest,
        cx: &mut Context<'_, impl Output>,
    ) -> Progress {
        if self.confirms.is_selected() {
            return Err(ReplyCode::PreconditionFailed.because("cannot switch from confirm to tx mode"));
        }
        self.transaction.get_or_insert_default();
        self.reply(request, Reply::Done, cx)
    }

    /// Does a slice of a rollback.
    pub(super) fn roll_back(&mut self, request: &OperationRequest, cx: &mut Context<'_, impl Output>) -> Progress {
        let transaction = self.transaction.as_mut().ok_or_else(not_transactional)?;
        if transaction.roll_back(&mut self.consumers.unacked, &mut cx.shard.budget) {
            self.reply(request, Reply::Done, cx)
        } else {
            Ok(Some(WaitingFor::Slice))
        }
    }

    fn committing(&mut self) -> &mut Transaction {
        self.transaction.as_mut().expect("a channel keeps its transaction during a commit")
    }

    /// Does a slice of a commit. What the transaction still holds shows how far that has come.
    pub(super) fn commit(&mut self, request: &OperationRequest, cx: &mut Context<'_, impl Output>) -> Progress {
        self.transaction.as_ref().ok_or_else(not_transactional)?;
        let slice = cx.shard.budget.begin_slice();
        loop {
            if let Some(group) = self.committing().group.take().or_else(|| self.take_group(cx)) {
                self.committing().group = self.send_group(group, slice, cx);
            } else if let Some((message, route)) = self.committing().next_publish() {
                cx.shard.budget.spend(ITEM_COST + message.body().len() / 4096);
                self.publisher.set_route(route);
                self.send_run(message.into(), cx);
            } else {
                break;
            }
            if self.work.is_some() || !cx.shard.budget.is_within(slice) {
                return Ok(Some(WaitingFor::Slice));
            }
        }
        if self.confirms.pending() > 0 {
            return Ok(Some(WaitingFor::Results));
        }
        if self.committing().has_failed || !self.is_open() {
            return Err(ReplyCode::PreconditionFailed
                .because("partial tx completion: a queue refused a message or could not store it"));
        }
        while let Some(tag) = self.committing().next_settlement() {
            cx.shard.budget.spend(ITEM_COST);
            let unacked = self.consumers.unacked.remove(tag).expect("a delivery stays until its decision is committed");
            self.settle_one(unacked, unacked.disposition.expect("it has been decided"), cx);
            if !cx.shard.budget.is_within(slice) {
                return Ok(Some(WaitingFor::Slice));
            }
        }
        self.committing().end_commit();
        self.consumers.wake_next(&mut self.sender, &mut cx.shard.outboxes);
        self.reply(request, Reply::Done, cx)
    }

    /// Takes the next publishes out of the transaction if they form a group, and notes the results that they are owed.
    fn take_group(&mut self, cx: &mut Context<'_, impl Output>) -> Option<Group> {
        let count = Some(self.committing().count_groupable()).filter(|count| *count > 1)?;
        let (mut queues, mut publishes) = (None, Vec::with_capacity(count));
        for _ in 0..count {
            let (message, route) = self.committing().next_publish().expect("they have been counted");
            let (number, run) = (self.confirms.take_numbers(1), Run::from(message));
            self.confirms.expect(
                number,
                route.queues.len(),
                route.mandatory.then_some((&run, ReplyCode::NoRoute)),
                cx.shard.now,
            );
            publishes.push((run, route.options, number));
            queues = Some(route.queues);
        }
        cx.shard.budget.spend(count);
        Some(Group { queues: queues.expect("a group has publishes"), publishes, sent: 0 })
    }

    /// Sends copies for the rest of the slice. Returns the group if any are left.
    fn send_group(&mut self, mut group: Group, slice: Slice, cx: &mut Context<'_, impl Output>) -> Option<Group> {
        let len = group.publishes.len();
        while let Some(&queue) = group.queues.get(group.sent / len) {
            if !cx.shard.budget.is_within(slice) {
                return Some(group);
            }
            cx.shard.budget.spend(ITEM_COST);
            let (run, options, number) = group.publishes[group.sent % len].clone();
            cx.client.affinity.count(queue.reactor, cx.shard.reactor(), 1);
            self.sender.note_use(queue.reactor, &cx.shard.outboxes);
            cx.shard.outboxes.publish(queue, run, options, Origin::Channel(self.id(), Some(number)));
            group.sent += 1;
        }
        None
    }
}
