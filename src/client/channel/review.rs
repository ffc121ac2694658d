//! Holds a channel to the rights of a new token: its publishes are checked anew, and it loses the consumers of the
//! queues that it may no longer read.

use super::Channel;
use crate::catalog::Right;
use crate::client::Context;
use crate::client::operation::{Failure, Operation, OperationId, OperationRequest};
use crate::client::output::Output;

/// What checking one consumer against a token's scopes costs, in steps.
const CHECK_COST: usize = 16;

/// How far a review has come. Each number is the index of the consumer to go on with.
#[derive(Clone, Copy)]
pub enum Review {
    GoOn(usize),
    /// It can go on once the channel has stopped [waiting](Channel::is_waiting).
    Wait(usize),
    Done,
}

impl Channel {
    /// Does one slice. The protocol must give the channel no input before the review is done.
    pub fn review_rights(
        &mut self,
        from: usize,
        id: OperationId,
        cx: &mut Context<'_, impl Output>,
    ) -> Result<Review, Failure> {
        self.publisher.forget_checks();
        let slice = cx.shard.budget.begin_slice();
        for index in from..self.consumers.all.index_limit() {
            cx.shard.budget.spend(CHECK_COST);
            if let Some(subscription) = self.consumers.all.at(index).and_then(|(_, it)| it.subscription.as_ref())
                && cx.authorizer().and_then(|it| it.queue(Right::Read, &subscription.asked_for)).is_err()
            {
                if !self.is_waiting() {
                    let operation = Operation::Revoke(subscription.tag.clone());
                    self.start(OperationRequest { id, operation, no_wait: true }, cx)?;
                }
                return Ok(if self.is_waiting() { Review::Wait(index) } else { Review::GoOn(index) });
            }
            if !cx.shard.budget.is_within(slice) || cx.shard.budget.is_spent() {
                return Ok(Review::GoOn(index + 1));
            }
        }
        Ok(Review::Done)
    }
}
