//! The state thread's work: it applies committed entries, and serves leaders and snapshots. [`upkeep`] has the rest.

mod upkeep;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::RangeInclusive;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, mpsc};

use self::upkeep::Upkeep;
use super::block_files::BlockFiles;
use super::checkpoint::Checkpoints;
use super::files::is_damage;
use super::group::{Groups, Health};
use super::leadership::{Disk, Leadership};
use super::link::{Answers, Installed, Link, Logged, Submission, Waker, Worker};
use super::log::{LogPosition, SpareFiles};
use super::request::{Answer, Request};
use super::scratch::Scratch;
use super::snapshot::{Incoming, Outgoing};
use crate::ids::QueueId;
use crate::store::faults::Faults;
use crate::store::shared::Shared;

/// What a start has found.
pub(super) struct Recovered {
    pub groups: Groups,
    pub files: BlockFiles,
    pub checkpoints: Checkpoints,
    pub log_end: LogPosition,
}

pub struct StateWorker {
    groups: Groups,
    files: BlockFiles,
    checkpoints: Checkpoints,
    /// `groups` has all of the log up to here.
    log_end: LogPosition,
    spares: SpareFiles,
    scratch: Scratch,
    leaderships: BTreeMap<QueueId, Leadership>,
    /// Both by their queues and the numbers that the reactors gave them.
    outgoing: BTreeMap<(QueueId, u64), Outgoing>,
    incoming: BTreeMap<(QueueId, u64), Incoming>,
    /// The incoming snapshots that go after the next step. The request to drop one comes through the log thread, so that it
    /// cannot overtake an installation, but it can overtake the snapshot's beginning.
    abandoned: Vec<RangeInclusive<(QueueId, u64)>>,
    /// The queues with requests that have not been carried out.
    waiting: BTreeSet<QueueId>,
    /// The queues for which a read has failed. They are tried again at the next tick.
    stalled: BTreeSet<QueueId>,
    /// Those of the members and of the incoming snapshots.
    loose_bytes: usize,
    upkeep: Upkeep,

    shared: Arc<Shared>,
    faults: Faults,
    link: Arc<Link>,
    inbox: mpsc::Receiver<Submission>,
    logged: mpsc::Receiver<Logged>,
    to_log: mpsc::Sender<Installed>,
    answers: Answers,
}

fn of_queue(queue: QueueId) -> RangeInclusive<(QueueId, u64)> {
    (queue, 0)..=(queue, u64::MAX)
}

impl StateWorker {
    pub(super) fn new(
        Recovered { groups, files, checkpoints, log_end }: Recovered,
        spares: SpareFiles,
        shared: Arc<Shared>,
        link: Arc<Link>,
        (inbox, logged, to_log): (mpsc::Receiver<Submission>, mpsc::Receiver<Logged>, mpsc::Sender<Installed>),
    ) -> Self {
        Self {
            loose_bytes: groups.members.values().map(|group| group.state.loose_bytes).sum(),
            groups,
            files,
            checkpoints,
            log_end,
            spares,
            scratch: Scratch::new(shared.layout.clone()),
            leaderships: BTreeMap::new(),
            outgoing: BTreeMap::new(),
            incoming: BTreeMap::new(),
            abandoned: Vec::new(),
            waiting: BTreeSet::new(),
            stalled: BTreeSet::new(),
            upkeep: Upkeep::new(),
            faults: Faults::new(shared.clone()),
            shared,
            answers: Answers::new(&link),
            link,
            inbox,
            logged,
            to_log,
        }
    }

    fn loose_bytes_of(&self, queue: QueueId) -> usize {
        let incoming: usize = self.incoming.range(of_queue(queue)).map(|(_, it)| it.state.loose_bytes).sum();
        incoming + self.groups.members.get(&queue).map_or(0, |group| group.state.loose_bytes)
    }

    /// Does some work on a queue, and then all that this has made possible.
    fn work_on(&mut self, queue: QueueId, work: impl FnOnce(&mut Self)) {
        let before = self.loose_bytes_of(queue);
        work(self);
        if !self.stalled.contains(&queue)
            && let Err(error) = self.advance(queue)
        {
            self.on_read_error(queue, &error);
        }
        self.loose_bytes = self.loose_bytes + self.loose_bytes_of(queue) - before;
    }

    fn take(&mut self, reactor: usize, queue: QueueId, request: Request) {
        let bytes = request.memory_bytes();
        self.work_on(queue, |this| this.carry_out(reactor, queue, request));
        self.link.queued_bytes.fetch_sub(bytes, SeqCst);
    }

    fn carry_out(&mut self, reactor: usize, queue: QueueId, request: Request) {
        match request {
            Request::Write(ref write) => {
                let snapshot = write.start.as_ref().and_then(|start| start.snapshot).map(|snapshot| {
                    self.forget_state(queue);
                    self.upkeep.installs.push(queue);
                    self.incoming.remove(&(queue, snapshot)).expect("a snapshot is installed once it is whole").state
                });
                self.groups.change(queue, request, snapshot);
            }
            Request::Commit(_) => self.groups.change(queue, request, None),
            Request::Delete | Request::Forget => {
                // A snapshot for the next member may have overtaken a Delete, and must stay.
                if matches!(request, Request::Forget) {
                    self.abandoned.push(of_queue(queue));
                }
                self.forget_state(queue);
                self.groups.change(queue, request, None);
            }
            Request::KeepReadable => {
                self.groups.members.entry(queue).and_modify(|group| group.health = Health::KeepsReadable);
                self.drop_unreadable(queue);
            }
            Request::Lead { term, index } => {
                self.end_leadership(queue);
                self.leaderships.insert(queue, Leadership::new(reactor, term, index));
                self.waiting.insert(queue);
            }
            Request::Page { term, after, paging } => {
                if let Some(leadership) = self.leaderships.get_mut(&queue).filter(|it| it.term == term) {
                    leadership.requests.push_back((after, paging));
                    self.waiting.insert(queue);
                }
            }
            Request::StopLeading => self.end_leadership(queue),
            Request::OpenSnapshot { snapshot } => {
                // A stalled state may have half a batch.
                let group = self.groups.members.get(&queue).filter(|_| !self.stalled.contains(&queue));
                match group.filter(|group| group.health != Health::Damaged) {
                    Some(group) => drop(self.outgoing.insert((queue, snapshot), Outgoing::open(reactor, &group.state))),
                    None => self.fail_snapshot(reactor, (queue, snapshot), "the queue's state cannot be read".into()),
                }
            }
            Request::NextSnapshotPart { snapshot, ends_from } => {
                if let Some(outgoing) = self.outgoing.get_mut(&(queue, snapshot)) {
                    (outgoing.wanted, outgoing.ends_from) = (outgoing.wanted + 1, ends_from);
                    self.waiting.insert(queue);
                }
            }
            Request::CloseSnapshot { snapshot } => {
                self.outgoing.remove(&(queue, snapshot)).into_iter().for_each(|it| it.close(&mut self.scratch));
            }
            Request::BeginSnapshot { snapshot } => drop(self.incoming.insert((queue, snapshot), Incoming::new())),
            Request::AddSnapshotPart { snapshot, part } => {
                let has_room = !self.is_overfull();
                let add = |incoming: &mut Incoming| match has_room {
                    true => incoming.add(&part, &mut self.files),
                    false => Err(io::Error::other("its messages cannot be written to disk")),
                };
                match self.incoming.get_mut(&(queue, snapshot)).map(add) {
                    Some(Ok(())) => self.answers.push(reactor, Answer::SnapshotPartTaken { queue, snapshot }),
                    Some(Err(error)) => {
                        self.incoming.remove(&(queue, snapshot));
                        self.fail_snapshot(reactor, (queue, snapshot), error.to_string());
                    }
                    // An earlier part has failed.
                    None => {}
                }
            }
            Request::AbandonSnapshot { snapshot } => self.abandoned.push((queue, snapshot)..=(queue, snapshot)),
        }
    }

    fn fail_snapshot(&mut self, reactor: usize, (queue, snapshot): (QueueId, u64), cause: String) {
        self.answers.push(reactor, Answer::SnapshotFailed { queue, snapshot, cause });
    }

    fn fail_outgoing(&mut self, queue: QueueId, cause: &str) {
        for (key, outgoing) in self.outgoing.extract_if(of_queue(queue), |_, _| true).collect::<Vec<_>>() {
            self.fail_snapshot(outgoing.reactor, key, cause.into());
            outgoing.close(&mut self.scratch);
        }
    }

    fn end_leadership(&mut self, queue: QueueId) {
        self.leaderships.remove(&queue).into_iter().for_each(|leadership| leadership.end(&mut self.scratch));
    }

    /// Ends all that depends on a state that is about to go.
    fn forget_state(&mut self, queue: QueueId) {
        self.end_leadership(queue);
        self.fail_outgoing(queue, "the member has given up its data");
        self.waiting.remove(&queue);
        self.stalled.remove(&queue);
    }

    /// Applies a queue's committed entries, and carries out the requests that waited for them.
    fn advance(&mut self, queue: QueueId) -> io::Result<()> {
        let Self { groups, files, scratch, outgoing, answers, shared, .. } = self;
        let mut group = groups.members.get_mut(&queue).filter(|group| group.health != Health::Damaged);
        if let Some(group) = &mut group {
            group.apply(files, |batch| {
                outgoing.range_mut(of_queue(queue)).for_each(|(_, it)| it.add_to_spool(batch, scratch));
            })?;
            let is_outrun = |_: &(QueueId, u64), it: &mut Outgoing| it.is_outrun(&group.state, shared.layout.sizes);
            for ((_, snapshot), sent) in outgoing.extract_if(of_queue(queue), is_outrun) {
                let cause = "the member takes it more slowly than the queue changes".into();
                answers.push(sent.reactor, Answer::SnapshotFailed { queue, snapshot, cause });
                sent.close(scratch);
            }
        }
        if !self.waiting.contains(&queue) {
            return Ok(());
        }
        let mut leadership = self.leaderships.get_mut(&queue);
        if let Some(group) = group {
            let disk = &mut Disk { files, scratch };
            if let Some(leadership) = &mut leadership {
                let reactor = leadership.reactor;
                leadership.serve(queue, group, disk, |answer| answers.push(reactor, answer))?;
            }
            let mut ended = Vec::new();
            for (&key @ (_, snapshot), sent) in outgoing.range_mut(of_queue(queue)) {
                while sent.wanted > 0
                    && let Some((part, end)) = sent.next_part(group, disk)?
                {
                    sent.wanted = if end.is_some() { 0 } else { sent.wanted - 1 };
                    ended.extend(end.is_some().then_some(key));
                    answers.push(sent.reactor, Answer::SnapshotPart { queue, snapshot, part, end });
                }
            }
            ended.iter().filter_map(|key| outgoing.remove(key)).for_each(|sent| sent.close(disk.scratch));
        }
        if !leadership.is_some_and(|it| it.is_waiting())
            && outgoing.range(of_queue(queue)).all(|(_, it)| it.wanted == 0)
        {
            self.waiting.remove(&queue);
        }
        Ok(())
    }

    fn on_read_error(&mut self, queue: QueueId, error: &io::Error) {
        // A snapshot cannot go back to where it was.
        self.fail_outgoing(queue, &error.to_string());
        let group = self.groups.members.get_mut(&queue).expect("only a member's files are read");
        if !is_damage(error) {
            self.faults.report(format!("cannot read the files of a replicated queue, which waits ({error})"));
            self.stalled.insert(queue);
        } else if group.health == Health::KeepsReadable {
            self.drop_unreadable(queue);
            self.stalled.insert(queue);
        } else if std::mem::replace(&mut group.health, Health::Damaged) == Health::Sound {
            tracing::error!("the data of replicated queue {:x} is damaged ({error}): check the disk", queue.0);
            self.answers.push_to_all(|| Answer::Damaged { queue });
        }
    }

    fn drop_unreadable(&mut self, queue: QueueId) {
        let Some(group) = self.groups.members.get_mut(&queue) else { return };
        // A block that cannot be read for now is looked at again when it next fails.
        let counts = group.state.blocks.iter_mut().filter_map(|block| block.drop_unreadable(&mut self.files).ok());
        if let lost @ 1.. = counts.map(u64::from).sum::<u64>() {
            tracing::error!("{lost} messages of replicated queue {:x} are lost: no other member has them", queue.0);
            self.files.keep_damaged();
        }
        group.state.drop_empty_blocks();
    }

    /// Tells the reactors and the log thread what they need to know after some work.
    fn report(&mut self, wake: &dyn Fn(usize)) {
        let link = &*self.link;
        let stalled = self.stalled.iter().filter_map(|queue| self.groups.members.get(queue));
        let unapplied_bytes: usize = stalled.map(|group| group.log_bytes()).sum();
        link.excess_bytes.store(self.loose_bytes.saturating_sub(link.loose_max()) + unapplied_bytes, SeqCst);
        link.are_blocks_failing.store(self.must_stop_log(unapplied_bytes), Relaxed);
        link.gauges
            .engine_bytes
            .store(self.upkeep.memory_bytes + self.loose_bytes + link.queued_bytes.load(Relaxed), Relaxed);
        if link.take_caught_up() {
            self.answers.push_to_all(|| Answer::CaughtUp);
        }
        self.answers.send(link, wake);
        let has_waiters = !self.waiting.is_empty();
        if link.has_waiters.swap(has_waiters, Relaxed) != has_waiters && has_waiters {
            // The commit that they wait for may have been left for the end of the log thread's nap.
            link.log_waker.wake(true);
        }
    }
}

impl Worker for StateWorker {
    fn step(&mut self, wake: &dyn Fn(usize)) -> bool {
        let abandoned = std::mem::take(&mut self.abandoned);
        let mut has_worked = !abandoned.is_empty();
        self.link.is_image_wanted.store(false, SeqCst);
        // The changes are looked for second and taken first, so that no request overtakes one that was answered before it.
        let others: Vec<_> = self.inbox.try_iter().collect();
        for Logged { changes, end } in self.logged.try_iter().collect::<Vec<_>>() {
            changes.into_iter().for_each(|(reactor, queue, request)| self.take(reactor, queue, request));
            (has_worked, self.log_end) = (true, end);
        }
        for Submission { reactor, requests } in others {
            has_worked = true;
            requests.into_iter().for_each(|(queue, request)| self.take(reactor, queue, request));
        }
        for snapshots in abandoned {
            let dropped = self.incoming.extract_if(snapshots, |_, _| true);
            self.loose_bytes -= dropped.map(|(_, incoming)| incoming.state.loose_bytes).sum::<usize>();
        }
        if has_worked {
            self.report(wake);
            if self.after_work() {
                self.report(wake);
            }
        }
        has_worked
    }

    fn needs_tick(&self) -> bool {
        !self.stalled.is_empty() || self.upkeep.needs_tick()
    }

    fn tick(&mut self, wake: &dyn Fn(usize)) {
        for queue in std::mem::take(&mut self.stalled) {
            self.work_on(queue, |_| {});
        }
        self.maintain();
        self.report(wake);
    }

    fn is_abandoned(&self) -> bool {
        !self.link.has_log_thread.load(SeqCst)
    }

    fn close(mut self) {
        while self.step(&|_| {}) {}
        self.save_for_stop();
    }

    fn waker(&self) -> &Waker {
        &self.link.state_waker
    }
}
