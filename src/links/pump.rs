//! Moves messages from a source connection to a destination, as many at once as the source's prefetch allows.
//!
//! A message stays here until the destination has taken it, and only then is it acknowledged at the source. One that
//! is refused is sent again from here. Giving it back to the source would count against its queue's delivery limit,
//! which would drop it in the end.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::mem;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::time::{Sleep, sleep};

use super::client::{Connection, Event, Failure, Message};
use crate::amqp::method::BasicAck;

/// The source is not read while the messages here take this much.
const HELD_BYTES_MAX: usize = 32 << 20;
/// How much output the destination's buffer is given at a time.
const OUTPUT_MAX: usize = 256 << 10;
/// How many publishes may wait for their confirms.
const WINDOW_MAX: usize = 8192;
/// How many deliveries one pass takes. The destination works on those while the next are read.
const BATCH_MAX: usize = 512;
const RETRY_MIN: Duration = Duration::from_millis(25);
const RETRY_MAX: Duration = Duration::from_secs(4);

/// When a message is acknowledged at its source.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum AckMode {
    #[default]
    OnConfirm,
    /// Once it has been written to the destination's socket.
    OnPublish,
    NoAck,
}

/// What becomes of a message that reaches no queue at the destination. Only a pump with confirms finds out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unroutable {
    Drop,
    /// It is sent again until it does, while others pass it.
    Retry,
    /// It counts as a failure of the destination, whose queue must be declared again.
    Fail,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    Nacked,
    Returned,
}

#[derive(Debug)]
pub enum Broken {
    Source(Failure),
    Destination(Failure),
}

/// The memory that several pumps share. While it is used up, each takes a message only when it holds none.
#[derive(Debug)]
pub struct SharedBudget {
    used: AtomicUsize,
    max: usize,
}

impl SharedBudget {
    pub fn new(max: usize) -> Arc<Self> {
        Arc::new(Self { used: AtomicUsize::new(0), max })
    }
}

struct Held {
    message: Message,
    /// What it was counted as.
    bytes: usize,
    /// The destination has returned this try, and has yet to confirm it.
    is_returned: bool,
    was_refused: bool,
}

pub struct Pump {
    ack_mode: AckMode,
    unroutable: Unroutable,
    /// How many more deliveries it takes. It leaves later ones for the source to requeue.
    pub allowance: u64,
    /// The same in bytes of bodies.
    pub byte_allowance: u64,
    /// The acks of later delivery tags are held back, so that the source sends no more in their place.
    pub ack_limit: u64,
    /// How many messages the destination has taken.
    pub forwarded: u64,
    /// Why some message that is held has had to be sent again.
    pub refusal: Option<Refusal>,

    unsent: VecDeque<Held>,
    /// By the numbers of their publishes, from `first_number` on. One that has been answered leaves a gap.
    sent: VecDeque<Option<Held>>,
    first_number: u64,
    /// Those that wait for `retry`.
    refused: Vec<Held>,
    held: usize,
    held_bytes: usize,
    held_after_refusal: usize,
    budget: Arc<SharedBudget>,
    /// What it has taken of the budget. That follows `held_bytes` once in each pass.
    counted_bytes: usize,
    /// The delivery tags that have yet to be acknowledged.
    done: Vec<u64>,

    /// After trouble it starts at one and grows with each confirm. That keeps the order, and repeats little.
    window: usize,
    /// A nack stops all sending until the retry, so that later messages do not take the room that appears.
    is_paused: bool,
    retry: Option<Pin<Box<Sleep>>>,
    retry_delay: Duration,
}

impl Pump {
    pub fn new(ack_mode: AckMode, unroutable: Unroutable, budget: Arc<SharedBudget>) -> Self {
        Self {
            ack_mode,
            unroutable,
            allowance: u64::MAX,
            byte_allowance: u64::MAX,
            ack_limit: u64::MAX,
            forwarded: 0,
            refusal: None,
            unsent: VecDeque::new(),
            sent: VecDeque::new(),
            first_number: 1,
            refused: Vec::new(),
            held: 0,
            held_bytes: 0,
            held_after_refusal: 0,
            budget,
            counted_bytes: 0,
            done: Vec::new(),
            window: WINDOW_MAX,
            is_paused: false,
            retry: None,
            retry_delay: RETRY_MIN,
        }
    }

    /// How many messages it has taken that the destination has not.
    pub fn held(&self) -> usize {
        self.held
    }

    /// Whether nothing is under way, though refused messages may wait for their retry.
    pub fn is_at_rest(&self) -> bool {
        self.sent.is_empty() && (self.unsent.is_empty() || self.is_paused)
    }

    /// The destination has failed. What it has not confirmed goes first to the next.
    pub fn forget_destination(&mut self) {
        for held in mem::take(&mut self.sent).into_iter().rev().flatten() {
            self.unsent.push_front(Held { is_returned: false, ..held });
        }
        self.first_number = 1;
        if self.ack_mode == AckMode::OnConfirm {
            self.window = 1;
        }
    }

    /// Waits until it has done something. It may be dropped at any time.
    ///
    /// `rewrite` readies each delivery for the destination, and returns whether it is to go there at all.
    pub async fn step(
        &mut self,
        source: &mut Connection,
        mut destination: Option<&mut Connection>,
        mut rewrite: impl FnMut(&mut Message) -> bool,
    ) -> Result<(), Broken> {
        poll_fn(|cx| {
            let mut is_active = false;
            if let Some(destination) = destination.as_deref_mut() {
                is_active |= self.read_answers(cx, destination, source).map_err(Broken::Destination)?;
            }
            // These acks let the source send more, so they do not wait for the rest of the pass.
            is_active |= self.acknowledge(cx, source).map_err(Broken::Source)?;
            is_active |= self.read_deliveries(cx, source, &mut rewrite).map_err(Broken::Source)?;
            is_active |= self.retry_if_due(cx);
            if let Some(destination) = destination.as_deref_mut() {
                is_active |= self.publish(cx, destination, source).map_err(Broken::Destination)?;
            }
            is_active |= self.acknowledge(cx, source).map_err(Broken::Source)?;
            self.count_bytes(self.held_bytes);
            if is_active { Poll::Ready(Ok(())) } else { Poll::Pending }
        })
        .await
    }

    fn count_bytes(&mut self, bytes: usize) {
        self.budget.used.fetch_add(bytes, Relaxed);
        self.budget.used.fetch_sub(mem::replace(&mut self.counted_bytes, bytes), Relaxed);
    }

    fn read_deliveries(
        &mut self,
        cx: &mut Context<'_>,
        source: &mut Connection,
        rewrite: &mut impl FnMut(&mut Message) -> bool,
    ) -> Result<bool, Failure> {
        let of_others = self.budget.used.load(Relaxed).saturating_sub(self.counted_bytes);
        let (bytes_max, mut count) = (self.budget.max.saturating_sub(of_others).clamp(1, HELD_BYTES_MAX), 0);
        if self.held_bytes >= bytes_max {
            source.excuse_silence();
        }
        while count < BATCH_MAX
            && self.held_bytes < bytes_max
            && let Poll::Ready(event) = source.poll_event(cx)?
        {
            count += 1;
            let Event::Delivery(mut message) = event else { continue };
            match self.byte_allowance.checked_sub(message.body.len() as u64) {
                Some(rest) => self.byte_allowance = rest,
                None => self.allowance = 0,
            }
            // Without acks the source has already let go of it.
            if self.allowance == 0 && self.ack_mode != AckMode::NoAck {
                source.recycle(message);
            } else if rewrite(&mut message) {
                let bytes = message.memory_bytes();
                self.allowance = self.allowance.saturating_sub(1);
                (self.held, self.held_bytes) = (self.held + 1, self.held_bytes + bytes);
                self.unsent.push_back(Held { message, bytes, is_returned: false, was_refused: false });
            } else {
                self.done.push(message.tag);
                source.recycle(message);
            }
        }
        Ok(count > 0)
    }

    fn publish(
        &mut self,
        cx: &mut Context<'_>,
        destination: &mut Connection,
        source: &mut Connection,
    ) -> Result<bool, Failure> {
        let has_confirms = self.ack_mode == AckMode::OnConfirm;
        let (mandatory, mut is_active) = (has_confirms && self.unroutable != Unroutable::Drop, false);
        while !self.is_paused
            && self.sent.len() < self.window
            && destination.unsent_bytes() < OUTPUT_MAX
            && let Some(held) = self.unsent.pop_front()
        {
            destination.publish(&held.message, mandatory);
            self.sent.push_back(Some(held));
            is_active = true;
        }
        is_active |= destination.flush(cx)?;
        while !has_confirms
            && destination.unsent_bytes() == 0
            && let Some(Some(held)) = self.sent.pop_front()
        {
            self.on_taken(held, source);
        }
        Ok(is_active)
    }

    fn read_answers(
        &mut self,
        cx: &mut Context<'_>,
        destination: &mut Connection,
        source: &mut Connection,
    ) -> Result<bool, Failure> {
        let mut is_active = false;
        while let Poll::Ready(event) = destination.poll_event(cx)? {
            is_active = true;
            match event {
                Event::Confirm { number, multiple, is_ack } => self.on_confirm(number, multiple, is_ack, source),
                Event::Return(_) if self.unroutable == Unroutable::Fail => {
                    return Err(Failure::new("the queue no longer exists"));
                }
                Event::Return(message) => self.on_return(&message),
                _ => {}
            }
        }
        Ok(is_active)
    }

    /// A return does not say which publish it is for. Messages that are equal in all can stand for each other. If the
    /// broker has changed the properties, all that might be meant are sent again, which can repeat but cannot lose one.
    #[cold]
    fn on_return(&mut self, returned: &Message) {
        let is_like = |held: &&mut Held| {
            let Message { exchange, routing_key, body, .. } = &held.message;
            !held.is_returned
                && (routing_key, exchange, body) == (&returned.routing_key, &returned.exchange, &returned.body)
        };
        match self.sent.iter_mut().flatten().filter(is_like).find(|it| it.message.properties == returned.properties) {
            Some(held) => held.is_returned = true,
            None => self.sent.iter_mut().flatten().filter(is_like).for_each(|held| held.is_returned = true),
        }
    }

    fn on_confirm(&mut self, number: u64, multiple: bool, is_ack: bool, source: &mut Connection) {
        let Some(last) = number.checked_sub(self.first_number).and_then(|it| usize::try_from(it).ok()) else { return };
        let first = if multiple { 0 } else { last };
        for index in first..self.sent.len().min(last.saturating_add(1)) {
            match self.sent[index].take() {
                Some(held) if !is_ack => self.on_refused(held, Refusal::Nacked),
                Some(held) if held.is_returned => self.on_refused(held, Refusal::Returned),
                Some(held) => self.on_taken(held, source),
                None => {}
            }
        }
        while self.sent.pop_front_if(|held| held.is_none()).is_some() {
            self.first_number += 1;
        }
    }

    fn on_taken(&mut self, held: Held, source: &mut Connection) {
        (self.held, self.held_bytes) = (self.held - 1, self.held_bytes - held.bytes);
        (self.forwarded, self.window) = (self.forwarded + 1, WINDOW_MAX.min(self.window + 1));
        if held.was_refused {
            (self.held_after_refusal, self.retry_delay) = (self.held_after_refusal - 1, RETRY_MIN);
            self.refusal.take_if(|_| self.held_after_refusal == 0);
        }
        self.done.push(held.message.tag);
        source.recycle(held.message);
    }

    #[cold]
    fn on_refused(&mut self, held: Held, refusal: Refusal) {
        self.held_after_refusal += usize::from(!held.was_refused);
        (self.refusal, self.is_paused) = (Some(refusal), self.is_paused || refusal == Refusal::Nacked);
        self.refused.push(Held { is_returned: false, was_refused: true, ..held });
    }

    fn retry_if_due(&mut self, cx: &mut Context<'_>) -> bool {
        // More nacks may follow, and the retry must start with the earliest message.
        if self.refused.is_empty() || (self.is_paused && !self.sent.is_empty()) {
            return false;
        }
        if self.retry.get_or_insert_with(|| Box::pin(sleep(self.retry_delay))).as_mut().poll(cx).is_pending() {
            return false;
        }
        (self.retry, self.retry_delay) = (None, RETRY_MAX.min(self.retry_delay * 2));
        self.refused.sort_unstable_by_key(|held| held.message.tag);
        self.refused.drain(..).rev().for_each(|held| self.unsent.push_front(held));
        if mem::take(&mut self.is_paused) {
            self.window = 1;
        }
        true
    }

    fn acknowledge(&mut self, cx: &mut Context<'_>, source: &mut Connection) -> Result<bool, Failure> {
        self.send_acks(source);
        source.flush(cx)
    }

    /// One ack covers all that is done up to the first message that is still held. Those beyond it go singly.
    pub fn send_acks(&mut self, source: &mut Connection) {
        let mut held_back = Vec::from_iter(self.done.extract_if(.., |tag| *tag > self.ack_limit));
        if !self.done.is_empty() && self.ack_mode != AckMode::NoAck {
            let held = self.sent.iter().flatten().chain(&self.unsent).chain(&self.refused);
            let first_held = held.map(|held| held.message.tag).min().unwrap_or(u64::MAX);
            if let Some(&delivery_tag) = self.done.iter().filter(|tag| **tag < first_held).max() {
                source.send(BasicAck { delivery_tag, multiple: true });
            }
            for &delivery_tag in self.done.iter().filter(|tag| **tag > first_held) {
                source.send(BasicAck { delivery_tag, multiple: false });
            }
        }
        self.done.clear();
        self.done.append(&mut held_back);
    }
}

impl Drop for Pump {
    fn drop(&mut self) {
        self.count_bytes(0);
    }
}
