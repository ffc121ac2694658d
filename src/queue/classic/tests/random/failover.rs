//! The operations of a replicated queue. The model does not notice them, apart from what they are meant to change.

use std::collections::BTreeMap;
use std::mem;

use super::Trial;
use crate::ids::QueueConsumerKey;
use crate::message::Entry;
use crate::queue::classic::tests::disk::Disk;
use crate::queue::classic::tests::model::{Model, State};
use crate::queue::classic::tests::{queue, recipient};
use crate::queue::*;

pub fn new_queue(model: &Model) -> ClassicQueue {
    let mut queue = queue(model.settings.clone(), true, model.now);
    if model.is_replicated {
        queue.replicate();
        queue.configure(model.settings.clone().into(), model.now);
    }
    queue
}

impl Trial {
    fn open_consumers(&self) -> Vec<usize> {
        (0..self.model.consumers.len()).filter(|index| !self.model.consumers[*index].is_closed).collect()
    }

    fn index_of(&self, key: QueueConsumerKey) -> usize {
        self.open_consumers().into_iter().find(|index| self.model.consumers[*index].key == key).unwrap()
    }

    /// The model has carried out all settlements and purges already. A proxy would send the unfinished ones again.
    fn finish_commands(&mut self) -> Option<usize> {
        self.work_until(|trial| trial.queue.is_consistent());
        if !self.queue.purged.is_empty() {
            self.rest();
        }
        self.queue.active_key().map(|key| self.index_of(key))
    }

    /// Throws the queue away, and makes another from what it has stored.
    pub(super) fn fail_over(&mut self) {
        if !self.model.is_replicated {
            return;
        }
        let active = self.finish_commands();
        let old = Queue::Classic(mem::replace(&mut self.queue, new_queue(&self.model)));
        let Disk { stored, states, .. } = &mut self.model.disk;
        states.retain(|seq, _| stored.contains(seq));
        if self.model.disk.answers.is_empty() {
            self.check_copy(&old);
        }

        let Disk { stored, states, spilled, .. } = mem::take(&mut self.model.disk);
        let (mut entries, mut held) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
        for (entry, holder) in states.values() {
            let entry = Entry { message: None, ..entry.clone() };
            match holder {
                Some((index, number)) => held.entry(*index).or_default().push((*number, entry)),
                None => entries.push(entry),
            }
        }
        let tracked = states.iter().map(|(seq, (entry, _))| (*seq, entry.loaded_message().clone())).collect();
        self.model.disk = Disk { stored, states, tracked, spilled, ..Disk::default() };
        self.queue.restore(old.next_seq(), entries, Vec::new());
        active.into_iter().for_each(|index| _ = held.entry(index).or_default());
        let restore = |(index, mut deliveries): (usize, Vec<(DeliveryNumber, Entry)>)| {
            deliveries.sort_by_key(|(number, _)| *number);
            (index, self.queue.restore_consumer(deliveries, active == Some(index), self.model.now))
        };
        let detached = held.into_iter().map(restore).collect();

        self.model.high_priority_run = 0;
        for item in self.model.items.values_mut() {
            if let State::Unacked { since, .. } = &mut item.state {
                *since = self.model.now;
            }
        }
        self.attach_all(&detached, active);
    }

    /// A walk over the queue must find what it has stored, each thing once.
    fn check_copy(&self, queue: &Queue) {
        let (mut cursor, mut entries, mut lent) = (Cursor::START, Vec::new(), BTreeMap::new());
        while !matches!(cursor, Cursor::End) {
            match queue.next_piece(&mut cursor) {
                Some(Piece::Entries(piece)) => entries.extend(piece),
                Some(Piece::Page(page, _)) => entries.extend(self.model.disk.pages[&page.first_seq].0.clone()),
                Some(Piece::Lent(key, deliveries)) => {
                    lent.extend(deliveries.into_iter().map(|(number, seq)| (seq, (self.index_of(key), number))));
                }
                None => {}
            }
        }
        entries.sort_by_key(|entry| entry.seq);
        let describe = |entry: &Entry, holder: Option<(usize, DeliveryNumber)>| {
            let Entry { seq, level, expires, returns, due, redelivered, .. } = *entry;
            (seq, level, expires, returns, due.max(self.model.now), redelivered || holder.is_some(), holder)
        };
        let found = entries.iter().map(|entry| describe(entry, lent.get(&entry.seq).copied()));
        let stored = self.model.disk.states.values().map(|(entry, holder)| describe(entry, *holder));
        assert_eq!(Vec::from_iter(found), Vec::from_iter(stored));
    }

    /// All consumers are detached, and come back.
    pub(super) fn lose_links(&mut self) {
        if !self.model.is_replicated {
            return;
        }
        let active = self.finish_commands();
        let detached =
            BTreeMap::from_iter(self.open_consumers().into_iter().map(|it| (it, self.model.consumers[it].key)));
        detached.values().for_each(|key| self.queue.detach(*key, self.model.now));
        self.attach_all(&detached, active);
    }

    /// The active consumer comes last, and nobody else may get a message before that.
    fn attach_all(&mut self, detached: &BTreeMap<usize, QueueConsumerKey>, active: Option<usize>) {
        for index in self.open_consumers().into_iter().filter(|index| Some(*index) != active) {
            self.attach(index, detached.get(&index).copied());
        }
        if let Some(index) = active {
            assert!(!self.queue.consumers.has_taker() && self.queue.consumers.choose(&mut self.model).is_none());
            self.attach(index, Some(detached[&index]));
        }
    }

    fn attach(&mut self, index: usize, detached: Option<QueueConsumerKey>) {
        let held = self.model.unacked_by(index);
        let last = held.last().map_or(0, |(number, ..)| *number);
        let seen = if self.rng.one_in(3) { self.rng.in_range(..last as usize + 1) as u64 } else { last };
        held.into_iter().filter(|(number, ..)| *number > seen).for_each(|(_, seq, _)| self.model.settle(seq, None));
        let (options, now) = (self.model.consumers[index].options.clone(), self.model.now);
        let (key, is_subscribed) = self.queue.attach(detached, recipient(index), options, seen, now, &mut self.model);
        let consumer = &mut self.model.consumers[index];
        assert_eq!(is_subscribed, consumer.options.is_some());
        (consumer.key, consumer.credit, consumer.waits_for_global_prefetch) = (key, CREDIT as isize, false);
        // A new leader does not hear of the timeout of a consumer that has been cancelled.
        consumer.timeout = self.queue.consumers.all.get(key).unwrap().timeout;
        assert!(consumer.options.as_ref().is_none_or(|options| options.timeout == consumer.timeout));
    }
}
