//! A *run* is a short list of messages that go the same way on the same terms, from one channel to one queue or from one
//! queue to one consumer. It is the unit in which they are passed on, so that finding the receiver, counting, credit
//! and confirms are paid once for all of them. A lone message is a run of one.

use std::cell::RefCell;
use std::{fmt, mem};

use super::Message;

/// The most messages in a run.
pub const RUN_MAX: usize = if cfg!(test) { 4 } else { 64 };
/// This many bytes of messages are gathered into runs before any is handled. It is well within a consumer's credit,
/// and with more the first would have left the processor's cache by the time that it is delivered.
pub const GATHERED_BYTES_MAX: usize = 32 << 10;
/// How many empty buffers a thread keeps. It is enough for the publishes and the deliveries of a wide fan-out.
const FREE_MAX: usize = 1024;

thread_local! {
    #[expect(clippy::vec_box, reason = "they are lent boxed, and lending must not allocate")]
    static FREE: RefCell<Vec<Box<Rest>>> = const { RefCell::new(Vec::new()) };
}

/// The messages after the first.
struct Rest {
    messages: [Option<Message>; RUN_MAX - 1],
    start: usize,
    end: usize,
}

/// As an iterator it gives up its messages, oldest first.
#[derive(Default)]
pub struct Run {
    first: Option<Message>,
    /// A run of one needs none, so it can cross to another reactor and leave nothing there to be sent back.
    rest: Option<Box<Rest>>,
}

#[inline(never)]
fn take_buffer() -> Box<Rest> {
    FREE.with_borrow_mut(Vec::pop)
        .unwrap_or_else(|| Box::new(Rest { messages: [const { None }; RUN_MAX - 1], start: 0, end: 0 }))
}

#[inline(never)]
fn give_back(mut rest: Box<Rest>) {
    rest.messages[rest.start..rest.end].fill(None);
    (rest.start, rest.end) = (0, 0);
    // A thread that is ending has no list left, and the buffer is freed.
    let _ = FREE.try_with(|free| {
        let mut free = free.borrow_mut();
        if free.len() < FREE_MAX {
            free.push(rest);
        }
    });
}

impl Run {
    /// Adds a message to a run that is not full, and that has given up none.
    #[inline(always)]
    pub fn push(&mut self, message: Message) {
        let rest = match &mut self.rest {
            Some(rest) => rest,
            None if self.first.is_none() => return self.first = Some(message),
            None => self.rest.insert(take_buffer()),
        };
        // The slot is empty, and this saves testing that.
        mem::forget(rest.messages[rest.end].replace(message));
        rest.end += 1;
    }

    #[inline]
    pub fn has_room_for(&self, other: &Self) -> bool {
        self.len() + other.len() <= RUN_MAX
    }

    #[inline(always)]
    pub fn append(&mut self, other: Self) {
        other.for_each(|message| self.push(message));
    }

    /// Takes the oldest message, if `is_wanted` says so.
    #[inline(always)]
    pub fn next_if(&mut self, is_wanted: impl FnOnce(&Message) -> bool) -> Option<Message> {
        if self.first.is_some() {
            return self.first.take_if(|message| is_wanted(message));
        }
        let rest = self.rest.as_mut()?;
        let message = rest.messages.get_mut(rest.start)?.take_if(|message| is_wanted(message))?;
        rest.start += 1;
        Some(message)
    }

    #[inline]
    pub fn len(&self) -> usize {
        usize::from(self.first.is_some()) + self.rest.as_ref().map_or(0, |rest| rest.end - rest.start)
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = &Message> {
        self.first.iter().chain(self.others())
    }

    /// A sum over [`Run::iter`] would cost a run of one about 25 instructions more.
    #[inline(always)]
    pub fn memory_bytes(&self) -> usize {
        let first = self.first.as_ref().map_or(0, Message::memory_bytes);
        if self.rest.is_none() { first } else { first + self.others().map(Message::memory_bytes).sum::<usize>() }
    }

    #[inline]
    fn others(&self) -> impl Iterator<Item = &Message> {
        self.rest.as_ref().map_or(&[][..], |rest| &rest.messages[rest.start..rest.end]).iter().flatten()
    }
}

impl From<Message> for Run {
    #[inline]
    fn from(message: Message) -> Self {
        Self { first: Some(message), rest: None }
    }
}

impl Iterator for Run {
    type Item = Message;

    #[inline(always)]
    fn next(&mut self) -> Option<Message> {
        self.next_if(|_| true)
    }
}

impl Clone for Run {
    #[inline]
    fn clone(&self) -> Self {
        let mut clone = Self { first: self.first.clone(), rest: None };
        self.others().for_each(|message| clone.push(message.clone()));
        clone
    }
}

impl Drop for Run {
    #[inline]
    fn drop(&mut self) {
        if let Some(rest) = self.rest.take() {
            give_back(rest);
        }
    }
}

impl fmt::Debug for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::Envelope;

    #[test]
    fn a_run_keeps_its_order_up_to_its_limit_and_lets_go_of_what_is_left() {
        let messages: Vec<_> = (0..=RUN_MAX as u8).map(|number| Message::new(Envelope::default(), &[number])).collect();
        for taken in (0..=RUN_MAX).rev() {
            let mut run = Run::from(messages[0].clone());
            messages[1..RUN_MAX].iter().for_each(|message| run.append(message.clone().into()));
            assert!(
                !run.has_room_for(&messages[RUN_MAX].clone().into()) && run.clone().eq(messages[..RUN_MAX].to_vec())
            );
            assert_eq!(run.by_ref().take(taken).collect::<Vec<_>>(), messages[..taken]);
            assert!(run.len() == RUN_MAX - taken && run.iter().eq(&messages[taken..RUN_MAX]));
            drop(run);
            assert!(messages.iter().all(|message| message.clone_count() == 1));
        }
    }
}
