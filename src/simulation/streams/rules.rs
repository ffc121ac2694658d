//! The checks at the end of a run, when a last consumer has read each stream from its start.
//!
//! A client cannot know when exactly the broker handled a request. So a place in a stream is judged by a range of
//! offsets: it is past all that was confirmed before the request, and not past anything sent after the answer.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use crate::simulation::faults::{Fault, Faults, Nodes, Tick, since};
use crate::simulation::stream_record::{Consumer, Publish, Start, Stream, Streams};
use crate::time::Time;

/// Arrival is kept in whole milliseconds.
const ROUNDING: Duration = Duration::from_millis(1);

impl Streams {
    pub fn check(&self, faults: &Faults, now: Time) {
        for (index, stream) in self.all.iter().enumerate().filter(|(_, stream)| !stream.is_lost(faults)) {
            let reader = &self.consumers[stream.last_reader.expect("each stream is read in the end")];
            // A stream whose disk has failed stays away until the next start.
            if !reader.has_had_all {
                assert!(stream.may_be_away(reader.node, reader.asked.tick, faults), "{reader:?} has not had all");
                continue;
            }
            let publishes: Vec<_> = self.publishes.iter().filter(|publish| publish.stream == index).collect();
            let consumers: Vec<_> = self.consumers.iter().filter(|consumer| consumer.stream == index).collect();
            let kept_from = reader.deliveries.first().map_or(u64::MAX, |first| first.offset);
            let judge = Judge { streams: self, stream, publishes, consumers, kept_from, faults };
            judge.check_log(reader);
            judge.check_retention(now);
            judge.check_counts();
            judge.consumers.iter().for_each(|consumer| judge.check_consumer(consumer));
        }
    }
}

struct Judge<'a> {
    streams: &'a Streams,
    stream: &'a Stream,
    publishes: Vec<&'a Publish>,
    consumers: Vec<&'a Consumer>,
    /// The oldest offset that the stream still had in the end.
    kept_from: u64,
    faults: &'a Faults,
}

impl<'a> Judge<'a> {
    fn known(&self, offsets: impl std::ops::RangeBounds<u64>) -> impl Iterator<Item = (u64, &'a Publish)> {
        let streams = self.streams;
        self.stream.log.range(offsets).map(move |(offset, id)| (*offset, &streams.publishes[*id]))
    }

    /// Offsets have no gaps and keep each channel's order, and all that was confirmed has one.
    fn check_log(&self, reader: &Consumer) {
        let (name, read) = (&self.stream.name, reader.deliveries.iter().map(|delivery| delivery.offset));
        if self.stream.max_age.is_none() {
            assert!(read.zip(self.kept_from..u64::MAX).all(|(offset, due)| offset == due), "{name} has a gap");
        }
        let mut last_sent = BTreeMap::new();
        for (offset, publish) in self.known(..) {
            assert!(offset < self.publishes.len() as u64, "{name} has more offsets than it was sent messages");
            let before = last_sent.insert(publish.channel, publish.sent.tick);
            assert!(before < Some(publish.sent.tick), "{publish:?} is behind a later one of its channel");
        }
        let first_kept = self.known(self.kept_from..).filter_map(|(_, it)| Some(it.confirmed?.tick)).min();
        let unseen: Vec<_> = self.publishes.iter().filter(|it| it.confirmed.is_some() && it.offset.is_none()).collect();
        let room = self.kept_from - self.known(..self.kept_from).count() as u64;
        let is_lost = |it: &&&&Publish| room < unseen.len() as u64 || first_kept.is_some_and(|at| at < it.sent.tick);
        if let Some(publish) = unseen.iter().find(is_lost).filter(|_| self.stream.max_age.is_none() || room == 0) {
            panic!("{name} has lost {publish:?}, or another");
        }
    }

    /// The stream keeps no more than its limit, and has dropped nothing that its limits allow it to keep.
    fn check_retention(&self, now: Time) {
        let Stream { name, max_bytes, max_age, .. } = self.stream;
        let sizes: Vec<_> = self.known(self.kept_from..).map(|(_, publish)| publish.size).collect();
        let bytes: usize = sizes.iter().sum();
        assert!(sizes.len() <= 1 || max_bytes.is_none_or(|max| bytes <= max), "{name} keeps {bytes} bytes");

        let is_dropped = |it: &&&Publish| it.offset.map_or(it.confirmed.is_some(), |offset| offset < self.kept_from);
        let newest = self.known(..self.kept_from).last().filter(|(offset, _)| offset + 1 == self.kept_from);
        let largest = self.publishes.iter().map(|publish| publish.size).max().unwrap_or(0);
        let with_one_more = bytes + newest.map_or(largest, |(_, publish)| publish.size);
        // Age may have taken more since size took its share.
        let is_full = max_bytes.is_some_and(|max| max_age.is_some() || (with_one_more > max && !sizes.is_empty()));
        for publish in self.publishes.iter().filter(is_dropped) {
            let is_old =
                max_age.is_some_and(|age| !self.streams.is_clock_exact || now - publish.sent.time + ROUNDING >= age);
            assert!(is_full || is_old, "{name} has lost {publish:?}");
        }
    }

    /// The first offset that is past all of some messages, up to the first of some others.
    fn between(
        &self,
        is_before: impl Fn(&Publish) -> bool,
        is_after: impl Fn(&Publish) -> bool,
    ) -> RangeInclusive<u64> {
        let low = self.known(..).filter(|(_, it)| is_before(it)).last().map_or(0, |(offset, _)| offset + 1);
        low..=self.known(..).find(|(_, it)| is_after(it)).map_or(u64::MAX, |(offset, _)| offset)
    }

    /// What the stream's next offset can have been while it handled a request.
    fn next_offset(&self, asked: Tick, answered: Tick) -> RangeInclusive<u64> {
        self.between(|it| it.confirmed.is_some_and(|at| at.tick < asked), |it| it.sent.tick > answered)
    }

    fn check_counts(&self) {
        let Stream { name, max_bytes: None, max_age: None, counts, .. } = self.stream else { return };
        for (asked, answered, count) in counts {
            let due = self.next_offset(*asked, *answered);
            // Without a group, the count includes messages that are not synced yet.
            let may_have_shrunk = !self.stream.is_replicated
                && [Fault::Crash, Fault::Disk]
                    .into_iter()
                    .any(|kind| self.faults.hit(kind, Nodes::only(0), &since(*asked)));
            // A leader that is cut off answers until it finds out that it has been replaced.
            let may_be_old = self.stream.is_replicated && self.faults.was_unsteady(&(*asked..=*answered));
            assert!(
                (may_be_old || count >= due.start())
                    && (may_have_shrunk || *count <= (self.stream.log.len() as u64).min(*due.end())),
                "{name} counts {count}, not {due:?}"
            );
        }
    }

    /// Where a consumer's `x-stream-offset` can have put it.
    fn requested(&self, consumer: &Consumer) -> RangeInclusive<u64> {
        let (asked, accepted) = (consumer.asked, consumer.accepted);
        let (low, high) = self.next_offset(asked.tick, accepted.map_or(Tick::MAX, |at| at.tick)).into_inner();
        let second_before = |time: Time| Time(time.0 - 1_000_000_000);
        let (earliest, latest) = match consumer.start {
            Start::First => return 0..=0,
            Start::Last => return low.saturating_sub(1)..=high.saturating_sub(1),
            Start::Next => return low..=high,
            Start::Offset(offset) => return offset.min(low)..=offset.min(high),
            _ if !self.streams.is_clock_exact => return 0..=high,
            Start::Timestamp(seconds) => (Time(seconds * 1_000_000_000), Time(seconds * 1_000_000_000)),
            Start::LastSecond => (second_before(asked.time), second_before(accepted.map_or(Time::NEVER, |at| at.time))),
        };
        let is_older = |it: &Publish| it.confirmed.is_some_and(|at| at.time + ROUNDING < earliest);
        let by_time = self.between(is_older, |it| it.sent.time > latest + ROUNDING);
        *by_time.start()..=high.min(*by_time.end())
    }

    /// The offset after the deliveries that a consumer had passed without a hole before some tick, if it had any.
    fn passed(consumer: &Consumer, before: Tick) -> Option<u64> {
        let passed = consumer.deliveries.iter().take_while(|it| it.passed.is_some_and(|at| at < before));
        passed.last().map(|last| last.offset + 1)
    }

    /// What the stream must have stored by some tick, because of what this consumer had passed.
    fn surely_stored(&self, consumer: &Consumer, by: Tick) -> Option<u64> {
        let may_be_forgotten =
            |asked: Tick| !self.stream.is_replicated && self.faults.hit(Fault::Crash, Nodes::only(0), &(asked..=by));
        let answers = self.stream.answers.get(&consumer.channel)?.iter();
        let answers = answers.filter(|it| it.answered < by && (it.is_stored || !may_be_forgotten(it.asked)));
        let during = consumer.asked.tick..=answers.clone().map(|it| it.answered).max()?;
        let (node, home) = (Nodes::only(consumer.node), Nodes::only(0));
        // Then the stream may have given the consumer up, and ignored its acknowledgements.
        let was_away = self.faults.cut_off(node, &during)
            || !self.stream.is_replicated
                && (self.faults.separated(node, home, &during)
                    || self.faults.hit(Fault::Disk, home, &since(consumer.asked.tick)));
        Self::passed(consumer, answers.map(|it| it.asked).max()?).filter(|_| !was_away)
    }

    /// Where a consumer can have started. A name's stored offset wins over what it asked for.
    fn start(&self, consumer: &Consumer) -> RangeInclusive<u64> {
        let Some(accepted) = consumer.accepted.filter(|_| consumer.name.is_some()) else {
            return self.requested(consumer);
        };
        let namesakes = || self.consumers.iter().filter(|it| it.name == consumer.name && it.asked.tick < accepted.tick);
        let stored_by = |tick| namesakes().filter_map(|other| self.surely_stored(other, tick)).max();
        let requests = namesakes().filter(|it| stored_by(it.asked.tick).is_none()).map(|it| self.requested(it));
        let requests: Vec<_> = requests.collect();
        let low = stored_by(consumer.asked.tick).or_else(|| requests.iter().map(|it| *it.start()).min());
        let passed = namesakes().filter_map(|other| Self::passed(other, accepted.tick));
        low.unwrap_or(0)..=passed.chain(requests.iter().map(|it| *it.end())).max().unwrap_or(0)
    }

    /// From its start, a consumer gets every message that its filter takes and that the stream keeps.
    fn check_consumer(&self, consumer: &Consumer) {
        let (start, name) = (self.start(consumer), &self.stream.name);
        let offsets: Vec<_> = consumer.deliveries.iter().map(|delivery| delivery.offset).collect();
        assert!(offsets.first().is_none_or(|first| first >= start.start()), "{consumer:?} began before {start:?}");
        let from = offsets.first().map_or(*start.end(), |first| *first.min(start.end())).max(self.kept_from);
        let until = if consumer.has_had_all { u64::MAX } else { offsets.last().copied().unwrap_or(0) };
        let is_missed = |(offset, publish): &(u64, &Publish)| {
            consumer.filter.is_none_or(|it| it.takes(publish.colour)) && offsets.binary_search(offset).is_err()
        };
        // The last consumers read side by side, while messages go on ageing.
        let may_age = self.stream.max_age.is_some() && consumer.channel == self.last_channel();
        // A stream without a group trims for messages that are not stored yet, and can then lose both those and the trim.
        let may_be_back = self.stream.max_bytes.is_some()
            && !self.stream.is_replicated
            && self.faults.hit(Fault::Crash, Nodes::only(0), &since(consumer.asked.tick));
        if let Some((offset, _)) =
            self.known(from..until.max(from)).find(is_missed).filter(|_| !may_age && !may_be_back)
        {
            panic!("offset {offset} of {name} never came for {consumer:?}, which began in {start:?}");
        }
    }

    fn last_channel(&self) -> Tick {
        self.stream.last_reader.map_or(Tick::MAX, |reader| self.streams.consumers[reader].channel)
    }
}
