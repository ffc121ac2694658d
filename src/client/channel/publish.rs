//! Sends a channel's messages to their queues, and turns the queues' results into confirms and returns.

use std::io::Write;
use std::mem;

use super::long_work::Work;
use super::{Channel, Progress};
use crate::amqp::{Exception, ReplyCode};
use crate::client::confirms::EnqueueOutcome;
use crate::client::operation::{OperationRequest, Reply};
use crate::client::output::Output;
use crate::client::publisher::{COLD_TARGET_COST, Route, SameDestination};
use crate::client::{Context, direct_reply};
use crate::context::meters::Stat;
use crate::context::times::{Bucket, Stage};
use crate::message::{Message, PartialMessage, PublishedProperties, RUN_MAX, Run};
use crate::queue::{EnqueueResult, Lease, Origin, PublishNumber, PublishNumbers};

/// What one connection's unfinished bodies may hold. An alarm cannot stop those, since only their ends free them.
const UNFINISHED_MAX: usize = 512 << 20;
/// A message for more queues than this is sent in slices.
const SENT_AT_ONCE_MAX: usize = if cfg!(test) { 3 } else { 256 };
/// The most copies that one run makes, in all its queues. Other clients' frames wait until those have been delivered.
const RUN_COPIES_MAX: usize = if cfg!(test) { 8 } else { 2048 };

/// Whether the message may be a direct reply, or may find nobody to take it.
#[inline(always)]
fn must_go_alone(route: &Route) -> bool {
    route.queues.is_empty() || route.options.immediate || !route.extra_keys.is_empty()
}

#[inline]
fn must_send_in_slices(route: &Route, cx: &Context<'_, impl Output>) -> bool {
    // A pause only stops the reading of the socket. Each frame that has been read could still make many commands.
    route.queues.len() > SENT_AT_ONCE_MAX || cx.client.is_paused
}

impl Channel {
    /// The first step of a publish. See [`Publisher`](crate::client::publisher::Publisher).
    #[inline(always)]
    pub fn begin_publish(&mut self, exchange: &[u8], routing_key: &[u8], mandatory: bool, immediate: bool) {
        self.publisher.begin(exchange, routing_key, mandatory, immediate);
    }

    /// The second step. The protocol then adds the body.
    #[inline(always)]
    pub fn start_message(
        &mut self,
        properties: PublishedProperties<'_>,
        body_size: u64,
        cx: &mut Context<'_, impl Output>,
    ) -> Result<PartialMessage, Exception> {
        let reply_to = match (properties.reply_to, &self.reply_consumer) {
            (Some(direct_reply::QUEUE), Some(consumer)) => Some(&consumer.address[..]),
            (Some(direct_reply::QUEUE), None) => {
                return Err(ReplyCode::PreconditionFailed.because("fast reply consumer does not exist"));
            }
            _ => None,
        };
        self.publisher.start_message(properties, reply_to, body_size, &cx.client.login, cx.shard)
    }

    /// Counts a piece of a body that is not its last.
    pub fn count_unfinished(&mut self, bytes: usize, cx: &mut Context<'_, impl Output>) -> Result<(), Exception> {
        self.unfinished_bytes += bytes;
        cx.client.unfinished_bytes += bytes;
        if cx.client.unfinished_bytes <= UNFINISHED_MAX {
            return Ok(());
        }
        Err(ReplyCode::PreconditionFailed.because(format!(
            "this connection's unfinished messages are larger than the limit of {UNFINISHED_MAX} bytes; send fewer at once"
        )))
    }

    #[inline]
    pub(super) fn forget_unfinished(&mut self, cx: &mut Context<'_, impl Output>) {
        cx.client.unfinished_bytes -= mem::take(&mut self.unfinished_bytes);
    }

    /// The last step. Its repeats among the `following` publishes go with it, as one run.
    #[inline(always)]
    pub fn publish(
        &mut self,
        message: Message,
        following: Option<&mut impl SameDestination>,
        cx: &mut Context<'_, impl Output>,
    ) -> Result<(), Exception> {
        self.forget_unfinished(cx);
        if !self.publisher.route(&message, &cx.client.login, cx.shard)? {
            self.defer(Work::Route(message), cx);
            return Ok(());
        }
        let mut run = Run::from(message);
        if let Some(following) = following {
            self.publisher.add_repeats(&mut run, self.run_max(cx) - 1, following, &cx.client.login, cx.shard);
        }
        self.on_routed(run, cx)
    }

    /// How many messages may go along the publisher's last route together.
    #[inline]
    fn run_max(&self, cx: &Context<'_, impl Output>) -> usize {
        let route = self.publisher.last_route();
        if must_go_alone(route) || self.transaction.is_some() || must_send_in_slices(route, cx) {
            return 1;
        }
        let numbers = if self.confirms.is_selected() { self.confirms.numbers_max() } else { RUN_MAX };
        numbers.min(RUN_MAX).min(RUN_COPIES_MAX / route.queues.len())
    }

    /// Does another slice of a message's routing, and goes on with the publish if that was the last.
    pub(super) fn continue_routing(
        &mut self,
        message: Message,
        cx: &mut Context<'_, impl Output>,
    ) -> Result<(), Exception> {
        if self.publisher.continue_routing(&message, &cx.client.login, cx.shard)? {
            return self.on_routed(message.into(), cx);
        }
        self.work = Some(Work::Route(message));
        Ok(())
    }

    #[inline(always)]
    fn on_routed(&mut self, mut run: Run, cx: &mut Context<'_, impl Output>) -> Result<(), Exception> {
        self.stats.add(Stat::Published, run.len() as u64);
        if let Some(transaction) = &mut self.transaction {
            if self.publisher.last_route().queues.is_empty() {
                // The commit keeps this route, even if the node has a lease again by then.
                transaction.has_failed |= cx.shard.lease() == Lease::Lapsed && !self.publisher.has_reply_address();
            }
            return run
                .try_for_each(|it| transaction.add_publish(it, self.publisher.last_route(), &mut cx.shard.budget));
        }
        self.send_run(run, cx);
        Ok(())
    }

    /// Sends messages along the publisher's last route, and notes the results that its queues owe.
    #[inline(always)]
    pub(super) fn send_run(&mut self, run: Run, cx: &mut Context<'_, impl Output>) {
        let route = self.publisher.last_route();
        let (count, mandatory) = (route.queues.len(), route.mandatory);
        let is_confirmed = self.confirms.is_selected() || self.transaction.is_some();
        let numbers = if must_go_alone(route) {
            self.track_alone(&run, is_confirmed, cx)
        } else if is_confirmed {
            let numbers = self.take_numbers(run.len(), cx);
            self.confirms.expect(numbers, count, mandatory.then_some((&run, ReplyCode::NoRoute)), cx.shard.now);
            Some(numbers)
        } else {
            None
        };
        if count == 1 {
            self.send_to_queue(0, run, numbers, cx);
        } else {
            self.fan_out(run, numbers, cx);
        }
    }

    #[inline(never)]
    fn fan_out(&mut self, mut run: Run, numbers: Option<PublishNumbers>, cx: &mut Context<'_, impl Output>) {
        let route = self.publisher.last_route();
        let Some(last) = route.queues.len().checked_sub(1) else { return };
        if must_send_in_slices(route, cx) {
            let message = run.next().filter(|_| run.is_empty()).expect("such a message has no repeats");
            return self.defer(Work::FanOut { message, numbers, next: 0 }, cx);
        }
        cx.shard.budget.spend(last * (1 + run.len() / 2));
        for index in 0..last {
            self.send_to_queue(index, run.clone(), numbers, cx);
        }
        // The last queue takes the messages themselves, which saves two atomic operations for each.
        self.send_to_queue(last, run, numbers, cx);
    }

    /// Sends a message to a slice of its queues, from the index `next` on. Returns what is left.
    pub(super) fn fan_out_slice(
        &mut self,
        message: Message,
        numbers: Option<PublishNumbers>,
        next: usize,
        cx: &mut Context<'_, impl Output>,
    ) -> Option<Work> {
        let slice = cx.shard.budget.begin_slice();
        for next in next..self.publisher.last_route().queues.len() {
            if !cx.shard.budget.is_within(slice) {
                return Some(Work::FanOut { message, numbers, next });
            }
            cx.shard.budget.spend(COLD_TARGET_COST);
            self.send_to_queue(next, message.clone().into(), numbers, cx);
        }
        None
    }

    #[inline(always)]
    fn send_to_queue(
        &mut self,
        index: usize,
        run: Run,
        numbers: Option<PublishNumbers>,
        cx: &mut Context<'_, impl Output>,
    ) {
        let Route { queues, options, .. } = self.publisher.last_route();
        let (queue, origin, shard) = (queues[index], Origin::Channel(self.id(), numbers), &mut *cx.shard);
        cx.client.affinity.count(queue.reactor, shard.reactor(), run.len() as u64);
        self.sender.note_use(queue.reactor, &shard.outboxes);
        shard.outboxes.publish(queue, run, *options, origin);
        if queue.reactor != shard.reactor() && shard.outboxes.is_congested(queue.reactor) {
            shard.backpressure.congested.pause(cx.client.id, &mut shard.outboxes);
        }
    }

    #[inline]
    fn take_numbers(&mut self, count: usize, cx: &mut Context<'_, impl Output>) -> PublishNumbers {
        if self.confirms.is_selected() {
            self.count(Stat::PublishedToConfirm, count as u64, cx);
        }
        self.confirms.take_numbers(count)
    }

    /// Deals with a message that may be a direct reply, or may have to be returned. Returns its number, if it needs one.
    #[inline(never)]
    fn track_alone(
        &mut self,
        run: &Run,
        is_confirmed: bool,
        cx: &mut Context<'_, impl Output>,
    ) -> Option<PublishNumbers> {
        let message = run.iter().next().filter(|_| run.len() == 1).expect("such a message has no repeats");
        if !is_confirmed {
            self.publisher.check_id_leniently();
        }
        let &Route { ref queues, options, mandatory, .. } = self.publisher.last_route();
        let queues = queues.len();
        let is_returnable = options.immediate || (mandatory && (is_confirmed || queues == 0));
        let numbers = (is_confirmed || is_returnable).then(|| self.take_numbers(1, cx));
        let replies = direct_reply::send_to_addresses(
            message,
            &self.publisher.last_route().extra_keys,
            cx.client.login.vhost,
            Origin::Channel(self.id(), numbers),
            cx.shard,
            |reactor, command, outboxes| self.sender.send(reactor, command, outboxes),
        );
        cx.shard.budget.spend(replies);
        if queues + replies == 0 {
            let code = if mandatory { ReplyCode::NoRoute } else { ReplyCode::NoConsumers };
            self.on_unroutable(message, is_returnable.then_some(code), cx);
            if let Some(numbers) = numbers {
                self.confirm_unroutable(numbers, cx);
            }
        } else if let Some(numbers) = numbers {
            let code = if options.immediate { ReplyCode::NoConsumers } else { ReplyCode::NoRoute };
            self.confirms.expect(numbers, queues + replies, is_returnable.then_some((run, code)), cx.shard.now);
        }
        numbers
    }

    /// A node without a lease confirms no such message, since its queue may have been declared on the other nodes.
    fn confirm_unroutable(&mut self, number: PublishNumbers, cx: &mut Context<'_, impl Output>) {
        let Some(tag) = self.confirms.tag(number.first()) else { return };
        if cx.shard.lease() == Lease::Lapsed {
            self.flush_confirms(&mut cx.output);
            cx.output.nack(tag);
        } else {
            self.confirm(number, cx);
        }
    }

    /// Returns the message with `code`, or drops it if there is none.
    #[cold]
    fn on_unroutable(&mut self, message: &Message, code: Option<ReplyCode>, cx: &mut Context<'_, impl Output>) {
        if let Some(code) = code {
            self.count(Stat::ReturnedUnroutable, 1, cx);
            return self.return_message(message, code, cx);
        }
        self.count(Stat::DroppedUnroutable, 1, cx);
        let client = &cx.client;
        let dropped = cx.shard.meters.note_drop(cx.shard.now, client.login.vhost, "unroutable", message.envelope());
        // Writing to a vector cannot fail.
        let _ = write!(dropped.sender, "{} on {}", client.login.user, client.options.connection_name);
    }

    pub(super) fn select_confirms(
        &mut self,
        request: &OperationRequest,
        cx: &mut Context<'_, impl Output>,
    ) -> Progress {
        if self.is_transactional() {
            return Err(ReplyCode::PreconditionFailed.because("cannot switch from tx to confirm mode"));
        }
        self.confirms.select();
        self.reply(request, Reply::Done, cx)
    }

    #[inline]
    pub(super) fn on_enqueued(
        &mut self,
        numbers: PublishNumbers,
        result: EnqueueResult,
        cx: &mut Context<'_, impl Output>,
    ) {
        if result == EnqueueResult::Accepted && self.confirms.are_all_simple() && self.is_open() {
            self.finish_publishes(numbers, cx);
            if self.confirms.waits_for_earlier(numbers) {
                // Each may then take a frame of its own.
                cx.shard.budget.spend(numbers.count() / 2);
            }
            return self.confirm(numbers, cx);
        }
        cx.shard.budget.spend(numbers.count() / 2);
        numbers.iter().for_each(|number| self.on_result(number, result, cx));
    }

    #[inline]
    fn on_result(&mut self, number: PublishNumber, result: EnqueueResult, cx: &mut Context<'_, impl Output>) {
        let Some((outcome, returnable)) = self.confirms.add_result(number, result) else { return };
        if self.is_open() {
            if let (EnqueueOutcome::NoTarget, Some((message, code))) = (outcome, &returnable) {
                self.return_message(message, *code, cx);
            }
            match (outcome <= EnqueueOutcome::Accepted, self.confirms.tag(number), &mut self.transaction) {
                (true, Some(_), _) => self.confirm(number.into(), cx),
                (false, Some(tag), _) => {
                    self.flush_confirms(&mut cx.output);
                    cx.output.nack(tag);
                }
                (false, None, Some(transaction)) => transaction.has_failed = true,
                (_, None, _) => {}
            }
        }
        self.finish_publishes(number.into(), cx);
    }

    /// Ends the wait of publishes, and counts how long their confirms or nacks took.
    fn finish_publishes(&mut self, numbers: PublishNumbers, cx: &mut Context<'_, impl Output>) {
        let (is_selected, vhost, shard) = (self.confirms.is_selected(), cx.client.login.vhost, &mut *cx.shard);
        self.confirms.finish(numbers, |published, count| {
            if is_selected {
                let bucket = Bucket::of(shard.now.0.saturating_sub(published.0));
                shard.meters.times.add(Some(vhost), Stage::Confirm, bucket, count as u64);
            }
        });
    }

    /// The confirms of one turn go together, and in one frame if they can.
    #[inline]
    fn confirm(&mut self, numbers: PublishNumbers, cx: &mut Context<'_, impl Output>) {
        self.count(Stat::Confirmed, numbers.count() as u64, cx);
        if self.confirms.add_unsent(numbers) {
            cx.output.flush_confirms_later();
        }
    }

    #[inline]
    pub fn flush_confirms(&mut self, output: &mut impl Output) {
        self.confirms.take_unsent(|tag, multiple| output.confirm(tag, multiple));
    }
}
