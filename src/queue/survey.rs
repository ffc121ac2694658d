//! Finds a queue's messages in their order, wherever they are, for peeks and repairs. It changes nothing.
//!
//! A queue knows only the first and the last position of a page, and pages may overlap each other and the entries in
//! memory. So a *survey* names a stretch of positions, with the entries in memory and the pages that fall into it. The
//! caller has the store look at those pages, and sorts what it then has.

use super::Queue;
use super::delayed::Delayed;
use crate::message::{Entry, Page};

/// How many entries and pages one survey passes over.
const SKIP_STEPS_MAX: usize = if cfg!(test) { 8 } else { 2048 };
/// How many entries in memory it lists, and about how many in pages.
const SURVEY_ENTRIES: usize = if cfg!(test) { 8 } else { 2048 };
/// How many pages it names only so that their ends become known.
const UNKNOWN_PAGES_MAX: usize = 16;

/// Which of a queue's messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MessageState {
    Ready,
    Delayed,
    Unacked,
}

/// A place among the messages of one state, which stays valid while messages come and go. It has two parts:
///
/// - Ready: how far the level is below the highest, and the sequence number.
/// - Delayed: when the wait ends, and the sequence number.
/// - Unacked: the index of the consumer, and the number of the delivery.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position(pub u64, pub u64);

impl Position {
    pub fn next(self) -> Self {
        match self.1.checked_add(1) {
            Some(next) => Self(self.0, next),
            None => Self(self.0.saturating_add(1), 0),
        }
    }
}

impl MessageState {
    /// Unacked entries are in no page, and have no position of their own.
    pub fn position_of(self, entry: &Entry) -> Position {
        match self {
            Self::Ready => Position((u8::MAX - entry.level).into(), entry.seq),
            Self::Delayed | Self::Unacked => Position(entry.due.min(entry.expires).0, entry.seq),
        }
    }

    /// The value for [`Page::end`] of a page with these entries.
    pub fn end_of(self, entries: &[Entry]) -> u64 {
        let last = entries.iter().map(|entry| self.position_of(entry)).max().unwrap_or_default();
        if self == Self::Ready { last.1 } else { last.0 }
    }
}

/// No entry of the page is before the first of these, or after the second.
fn bounds(page: &Page) -> (Position, Position) {
    let rank = (u8::MAX - page.level).into();
    match page.due {
        None => (Position(rank, page.first_seq), Position(rank, page.end)),
        Some(due) => (Position(due.0, 0), Position(page.end, u64::MAX)),
    }
}

/// A message that a survey has found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Located {
    pub position: Position,
    pub seq: u64,
    pub body_len: u32,
}

impl Located {
    pub fn new(position: Position, entry: &Entry) -> Self {
        Self { position, seq: entry.seq, body_len: entry.body_len }
    }
}

/// The messages from `from` up to `until`. The stretch may be empty although more follows.
#[derive(Debug, Default)]
pub struct Survey {
    /// How many messages were passed over to get to `from`.
    pub skipped: u64,
    pub from: Position,
    /// There is none if the stretch reaches the end.
    pub until: Option<Position>,
    pub in_memory: Vec<Located>,
    /// They may have entries outside the stretch too.
    pub pages: Vec<Page>,
}

pub(super) type Entries<'a> = Box<dyn Iterator<Item = (Position, &'a Entry)> + 'a>;
/// In the order of their first positions.
pub(super) type Pages<'a> = Box<dyn Iterator<Item = &'a Page> + 'a>;

pub(super) fn delayed_from(delayed: &Delayed, from: Position) -> Entries<'_> {
    let entries = delayed.iter_from((crate::time::Time(from.0), from.1));
    Box::new(entries.map(|((time, seq), entry)| (Position(time.0, seq), entry)))
}

/// The pages that may have one of the messages, which are in their order.
pub(super) fn covering(pages: Pages<'_>, wanted: &[Located]) -> Vec<Page> {
    let Some(last) = wanted.last() else { return Vec::new() };
    let covers = |page: &&Page| {
        let (first, last) = bounds(page);
        wanted.get(wanted.partition_point(|it| it.position < first)).is_some_and(|it| it.position <= last)
    };
    pages.take_while(|page| bounds(page).0 <= last.position).filter(covers).copied().collect()
}

impl Queue {
    fn entries_from(&self, state: MessageState, from: Position) -> Entries<'_> {
        match self {
            Self::Classic(queue) => queue.entries_from(state, from),
            Self::Delay(queue) if state == MessageState::Delayed => delayed_from(&queue.delayed, from),
            Self::Delay(_) | Self::Stream(_) => Box::new(std::iter::empty()),
        }
    }

    fn pages(&self, state: MessageState) -> Pages<'_> {
        match self {
            Self::Classic(queue) => queue.pages(state),
            Self::Delay(queue) if state == MessageState::Delayed => Box::new(queue.delayed.pages()),
            Self::Delay(_) | Self::Stream(_) => Box::new(std::iter::empty()),
        }
    }

    /// Passes over up to `skip` messages, as far as that needs no disk, and surveys those that follow.
    pub fn survey(&self, state: MessageState, from: Position, skip: u64) -> Survey {
        let behind = self.pages(state).take_while(|page| bounds(page).0 < from);
        let pages: Vec<_> =
            behind.filter(|page| page.end == Page::UNKNOWN_END).take(UNKNOWN_PAGES_MAX).copied().collect();
        // Any of them could reach into the stretch, and there may be too many to look at together.
        if !pages.is_empty() {
            return Survey { from, until: Some(from), pages, ..Survey::default() };
        }
        let mut survey = Survey { from, ..Survey::default() };
        let mut entries = self.entries_from(state, from).peekable();
        let mut later = self.pages(state).filter(|page| bounds(page).1 >= from).peekable();
        let (mut page, mut steps) = (later.next(), 0);
        while survey.skipped < skip {
            if steps == SKIP_STEPS_MAX {
                return Survey { until: Some(survey.from), ..survey };
            }
            steps += 1;
            if let Some((position, _)) = entries.next_if(|(at, _)| page.is_none_or(|page| *at < bounds(page).0)) {
                (survey.skipped, survey.from) = (survey.skipped + 1, position.next());
                continue;
            }
            let Some(((first, last), count)) = page.map(|page| (bounds(page), u64::from(page.count))) else { break };
            let stands_alone = first >= survey.from
                && entries.peek().is_none_or(|(position, _)| *position > last)
                && later.peek().is_none_or(|next| bounds(next).0 > last);
            if !stands_alone || count > skip - survey.skipped {
                break;
            }
            (survey.skipped, survey.from, page) = (survey.skipped + count, last.next(), later.next());
        }

        // It looks at as many new entries as old ones, so that pages which overlap are not read again and again.
        let (mut old, mut new) = (0, 0);
        while let Some(next) = page {
            if bounds(next).0 <= survey.from {
                old += next.count as usize;
            } else if new < old.max(SURVEY_ENTRIES / 2) {
                new += next.count as usize;
            } else {
                break;
            }
            survey.pages.push(*next);
            page = later.next();
        }
        let next_page = page.map(|page| bounds(page).0);
        let mut entries = entries.take_while(|(position, _)| next_page.is_none_or(|until| *position < until));
        survey.in_memory.extend(entries.by_ref().take(SURVEY_ENTRIES).map(|(at, entry)| Located::new(at, entry)));
        let until = entries.next().map(|(position, _)| position).or(next_page);
        survey.pages.retain(|page| until.is_none_or(|until| bounds(page).0 < until));
        Survey { until, ..survey }
    }

    /// Copies those of some messages' entries that are in memory, and names the pages that may have the others.
    pub fn locate(&self, state: MessageState, wanted: &[Located]) -> (Vec<Entry>, Vec<Page>) {
        let (mut entries, mut missing) = (Vec::new(), Vec::new());
        for located in wanted {
            match self.entries_from(state, located.position).next().filter(|(_, entry)| entry.seq == located.seq) {
                Some((_, entry)) => entries.push(entry.clone()),
                None => missing.push(*located),
            }
        }
        (entries, covering(self.pages(state), &missing))
    }

    /// Takes what a look has shown of a page whose end was not known.
    pub fn set_page_end(&mut self, page: &Page, end: u64) {
        let found = match self {
            Self::Classic(queue) => queue.page_mut(page),
            Self::Delay(queue) => queue.delayed.page_mut(page),
            Self::Stream(_) => None,
        };
        // A page that has been cut anew under that name knows its end.
        if let Some(found) = found.filter(|found| found.end == Page::UNKNOWN_END) {
            found.end = end;
        }
    }
}
