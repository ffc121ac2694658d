//! The ends of a channel: closed by its client, failed for an error, or abandoned with its connection. Each begins a
//! [`Release`] of all that it holds.

use std::mem;

use super::long_work::Work;
use super::{Channel, Progress, State, WaitingFor};
use crate::client::Context;
use crate::client::operation::{Operation, OperationId, OperationRequest};
use crate::client::output::Output;
use crate::client::release::Release;
use crate::context::Slice;

impl Channel {
    pub(super) fn close(&mut self, cx: &mut Context<'_, impl Output>) -> Progress {
        self.begin_release(cx);
        self.state = State::Closing;
        self.continue_release(cx.shard.budget.begin_slice(), cx);
        Ok(Some(self.await_release(cx)))
    }

    /// Waits for the queues to let go, so that whatever the client does next finds its messages requeued.
    pub(super) fn await_release(&mut self, cx: &mut Context<'_, impl Output>) -> WaitingFor {
        match self.release {
            Some(_) => WaitingFor::Slice,
            None => WaitingFor::FenceAfter(self.sender.fence(&mut cx.shard.outboxes)),
        }
    }

    /// Closes an open channel for an error. The protocol then tells the client.
    #[cold]
    pub fn fail(&mut self, cx: &mut Context<'_, impl Output>) {
        debug_assert!(self.is_open());
        self.begin_release(cx);
        self.state = State::Failed;
        self.continue_release(cx.shard.budget.begin_slice(), cx);
    }

    /// The client has confirmed the close of a channel that has failed, and is not waiting.
    pub fn on_failure_confirmed(&mut self, id: OperationId, cx: &mut Context<'_, impl Output>) {
        debug_assert!(self.has_failed() && !self.is_waiting());
        let request = OperationRequest { id, operation: Operation::Close, no_wait: true };
        self.state = State::Closing;
        self.running = Some((request, self.await_release(cx)));
    }

    /// Its connection is closing. It says no more to the client, and announces that its consumers will close. The
    /// connection's channels share `slice`.
    pub fn abandon(&mut self, slice: Slice, cx: &mut Context<'_, impl Output>) {
        if self.is_open() {
            self.begin_release(cx);
        }
        self.state = State::Abandoned;
        self.release.iter_mut().for_each(|release| release.is_held = true);
        self.continue_release(slice, cx);
    }

    pub fn is_announcing_close(&self) -> bool {
        self.release.as_ref().is_some_and(|release| release.is_announcing())
    }

    /// Follows [`Channel::abandon`], once no channel of the connection [is announcing](Channel::is_announcing_close).
    pub fn close_consumers(&mut self, slice: Slice, cx: &mut Context<'_, impl Output>) {
        self.release.iter_mut().for_each(|release| release.is_held = false);
        self.continue_release(slice, cx);
    }

    /// From here on the channel has no consumers, so the deliveries that are still on their way find none.
    fn begin_release(&mut self, cx: &mut Context<'_, impl Output>) {
        self.flush_confirms(&mut cx.output);
        (self.reply_consumer, self.last_getter) = (None, None);
        self.cancelled.clear();
        self.forget_unfinished(cx);
        // A fan-out or a commit that has begun sends all its publishes, so that it is not carried out in part. A
        // message that is still being routed has reached no queue, and is dropped like the frames behind it.
        let settlement = match self.work.take_if(|work| !matches!(work, Work::FanOut { .. })) {
            Some(Work::Settle { last, disposition }) => Some((last, disposition)),
            _ => None,
        };
        self.trace_close(settlement, cx);
        let transaction = if self.is_committing() { None } else { self.transaction.take() };
        self.release = Some(Box::new(Release::new(mem::take(&mut self.consumers), settlement, transaction)));
    }

    pub(super) fn continue_release(&mut self, slice: Slice, cx: &mut Context<'_, impl Output>) {
        self.release.take_if(|release| release.run(slice, &mut self.sender, cx.client, cx.shard));
        self.request_slice(cx);
    }
}
