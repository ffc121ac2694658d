//! An operator's walks and removals, whatever has gone to disk and in which pages.

use std::mem;
use std::task::Poll;

use super::{Trial, failover};
use crate::message::Page;
use crate::queue::classic::tests::model::State;
use crate::queue::{Located, MessageState, Position, Queue};

impl Trial {
    /// Goes from survey to survey as the control thread does.
    fn walk(&mut self, state: MessageState, mut skip: u64) -> Vec<Located> {
        let mut queue = Queue::Classic(mem::replace(&mut self.queue, failover::new_queue(&self.model)));
        let (mut next, mut found) = (Some(Position::default()), Vec::new());
        while let Some(from) = next {
            let survey = queue.survey(state, from, skip);
            let mut window = survey.in_memory;
            for page in &survey.pages {
                let (entries, _) = &self.model.disk.pages[&page.first_seq];
                window.extend(entries.iter().map(|entry| Located::new(state.position_of(entry), entry)));
                queue.set_page_end(page, state.end_of(entries));
            }
            window.retain(|it| it.position >= survey.from && survey.until.is_none_or(|until| it.position < until));
            window.sort_by_key(|located| located.position);
            let passed = (skip - survey.skipped).min(window.len() as u64);
            found.extend(window.drain(passed as usize..));
            (skip, next) = (skip - survey.skipped - passed, survey.until);
        }
        let Queue::Classic(queue) = queue else { unreachable!() };
        self.queue = queue;
        found
    }

    pub(super) fn repair(&mut self) {
        self.rest();
        let state = self.rng.pick(&[MessageState::Ready, MessageState::Ready, MessageState::Delayed]);
        let mut expected: Vec<_> = self.model.ready().iter().map(|(seq, _)| *seq).collect();
        if state == MessageState::Delayed {
            let waiting = self.model.items.iter().filter_map(|(seq, item)| match item.state {
                State::Delayed(at) if at > self.model.now => Some((at, *seq)),
                _ => None,
            });
            expected = waiting.collect::<std::collections::BTreeSet<_>>().into_iter().map(|(_, seq)| seq).collect();
        }
        if self.rng.one_in(3) {
            let pages: Vec<_> = self.queue.pages(state).copied().collect();
            pages.iter().for_each(|page| self.queue.page_mut(page).unwrap().end = Page::UNKNOWN_END);
        }
        let skip = self.rng.in_range(..=expected.len());
        let mut wanted = self.walk(state, skip as u64);
        assert!(wanted.iter().map(|located| located.seq).eq(expected[skip..].iter().copied()), "{wanted:?}");

        wanted.retain(|_| self.rng.one_in(4));
        let mut seqs: Vec<_> = wanted.iter().map(|located| located.seq).collect();
        assert!(self.queue.begin_taking(state, wanted, self.model.now));
        let mut held = loop {
            if let Poll::Ready(held) = self.queue.continue_taking(&mut self.model) {
                break held.unwrap();
            }
            self.load();
            self.queue.give_back(0, self.model.now, &mut self.model);
        };
        [&mut held, &mut seqs].into_iter().for_each(|seqs| seqs.sort_unstable());
        assert_eq!(held, seqs);
        held.retain(|_| self.rng.one_in(2));
        self.queue.end_taking(&held, &mut self.model);
        self.model.items.retain(|seq, _| !held.contains(seq));
        self.rest();
    }
}
