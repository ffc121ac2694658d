//! The log thread's work: it makes changes safe, answers them, and passes them on to the state thread.
//!
//! A write that installs a snapshot is not logged, since only a checkpoint can hold the snapshot. The state thread gets
//! that part at once, and the queue's later changes are *held* until the checkpoint is safe. Otherwise a crash could
//! leave entries in the log that follow a state which is gone.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, mpsc};
use std::time::Instant;

use super::link::{Answers, Installed, Link, Logged, Submission, Waker, Worker};
use super::log::Log;
use super::request::{Answer, Request, Write};
use super::stream_state::LOCAL_MEMBER;
use crate::ids::QueueId;
use crate::store::faults::Faults;
use crate::store::format;
use crate::store::fs::is_full;
use crate::store::replication::Vote;
use crate::store::shared::Shared;

pub struct LogWorker {
    log: Log,
    shared: Arc<Shared>,
    faults: Faults,
    link: Arc<Link>,
    inbox: mpsc::Receiver<Submission>,
    installed: mpsc::Receiver<Installed>,
    to_state: mpsc::Sender<Logged>,
    answers: Answers,
    /// What goes into the next sync, each with its reactor.
    pending: Vec<(usize, QueueId, Request)>,
    pending_bytes: usize,
    pending_checkpoint: Option<u64>,
    held: BTreeMap<QueueId, Vec<(usize, Request)>>,
    is_failing: bool,
    /// How many more ticks without a write there are until the log rests.
    ticks_until_rest: u8,
}

fn installs_snapshot(write: &Write) -> bool {
    write.start.as_ref().is_some_and(|start| start.snapshot.is_some())
}

fn starts_local_stream(request: &Request) -> bool {
    matches!(request, Request::Write(Write { member: LOCAL_MEMBER, start: Some(_), .. }))
}

fn is_logged(request: &Request) -> bool {
    match request {
        Request::Write(write) => !installs_snapshot(write),
        other => matches!(other, Request::Delete | Request::Forget),
    }
}

impl LogWorker {
    pub(super) fn new(
        log: Log,
        shared: Arc<Shared>,
        link: Arc<Link>,
        (inbox, installed, to_state): (mpsc::Receiver<Submission>, mpsc::Receiver<Installed>, mpsc::Sender<Logged>),
    ) -> Self {
        Self {
            log,
            faults: Faults::new(shared.clone()),
            shared,
            answers: Answers::new(&link),
            link,
            inbox,
            installed,
            to_state,
            pending: Vec::new(),
            pending_bytes: 0,
            pending_checkpoint: None,
            held: BTreeMap::new(),
            is_failing: false,
            ticks_until_rest: 0,
        }
    }

    fn take(&mut self, reactor: usize, queue: QueueId, mut request: Request) {
        if let Some(held) = self.held.get_mut(&queue) {
            return held.push((reactor, request));
        }
        if let Request::Write(write) = &mut request
            && installs_snapshot(write)
        {
            let start = write.start.take();
            let vote = Vote { commit: start.as_ref().map_or(0, |start| start.position.index), ..write.vote };
            let install = Request::Write(Write { start, vote, entries: Vec::new(), ..*write });
            self.link.queued_bytes.fetch_add(install.memory_bytes(), SeqCst);
            self.held.insert(queue, vec![(reactor, std::mem::replace(&mut request, install))]);
        }
        self.pending_bytes += request.memory_bytes();
        self.pending.push((reactor, queue, request));
    }

    fn append(&mut self) -> std::io::Result<()> {
        // Deleting the queue whose blocks fail is a way out, so that must get through.
        let deletes =
            || self.pending.iter().any(|(_, _, request)| matches!(request, Request::Delete | Request::Forget));
        if self.link.are_blocks_failing.load(Relaxed) && !deletes() {
            return Err(std::io::Error::other("too many messages wait for blocks that cannot be written or read"));
        }
        // A release that knows no streams must not open a single broker's directory once that has one.
        if self.pending.iter().any(|(_, _, request)| starts_local_stream(request)) {
            format::upgrade(&self.shared.layout, format::CLUSTER)?;
        }
        let changes = self.pending.iter().map(|(_, queue, request)| (*queue, request));
        self.log.append(changes.filter(|(_, request)| is_logged(request)), self.pending_checkpoint)
    }

    fn flush(&mut self, wake: &dyn Fn(usize)) {
        let must_sync = self.pending.iter().any(|(_, _, request)| is_logged(request));
        let mut sync_time = None;
        if must_sync {
            let began = Instant::now();
            let outcome = self.append().or_else(|error| {
                self.shared.reserve.release_if_full(&error);
                if is_full(&error) { self.append() } else { Err(error) }
            });
            if let Err(error) = outcome {
                self.faults.write_failed("the log of the replicated queues", &error);
                if !std::mem::replace(&mut self.is_failing, true) {
                    self.answers.push_to_all(|| Answer::Failing);
                }
                return self.answers.send(&self.link, wake);
            }
            (self.pending_checkpoint, self.ticks_until_rest) = (None, 2);
            sync_time = Some(began.elapsed());
        }
        if std::mem::take(&mut self.is_failing) {
            tracing::info!("the log of the replicated queues can be written again");
            self.answers.push_to_all(|| Answer::Working);
        }
        let mut is_urgent = self.link.has_waiters.load(Relaxed);
        for (reactor, queue, request) in &self.pending {
            match *request {
                Request::Write(ref write) if installs_snapshot(write) => is_urgent = true,
                Request::Write(Write { number, .. }) => {
                    self.answers.push(*reactor, Answer::Written { queue: *queue, number });
                }
                _ => {}
            }
        }
        // The state thread gets the changes first, since a reactor that has its answer may ask for what they make.
        self.pass_on();
        self.answers.send_after_sync(sync_time, &self.link, wake);
        self.link.state_waker.wake(is_urgent);
        if must_sync {
            self.log.finish_append(!self.shared.reserve.is_released());
        }
    }

    fn pass_on(&mut self) {
        self.pending_bytes = 0;
        // The state thread outlives this one, unless it has panicked and said why.
        let _ = self.to_state.send(Logged { changes: std::mem::take(&mut self.pending), end: self.log.position });
    }
}

impl Worker for LogWorker {
    fn step(&mut self, wake: &dyn Fn(usize)) -> bool {
        let mut has_worked = false;
        while let Ok(Installed { queues, checkpoint }) = self.installed.try_recv() {
            (has_worked, self.pending_checkpoint) = (true, Some(checkpoint));
            for queue in queues {
                let held = self.held.remove(&queue).expect("an installation holds its queue's changes");
                held.into_iter().for_each(|(reactor, request)| self.take(reactor, queue, request));
            }
        }
        // While blocks fail, a deletion must be found however much waits before it.
        let takes_all = self.is_failing && self.link.are_blocks_failing.load(Relaxed);
        while (takes_all || (self.pending_bytes as u64) < self.shared.layout.sizes.file_bytes)
            && let Ok(Submission { reactor, requests }) = self.inbox.try_recv()
        {
            has_worked = true;
            requests.into_iter().for_each(|(queue, request)| self.take(reactor, queue, request));
        }
        if !self.is_failing && !self.pending.is_empty() {
            self.flush(wake);
        }
        has_worked
    }

    fn needs_tick(&self) -> bool {
        self.is_failing || self.ticks_until_rest > 0
    }

    fn tick(&mut self, wake: &dyn Fn(usize)) {
        if self.is_failing {
            return self.flush(wake);
        }
        if self.ticks_until_rest == 1 {
            self.log.rest();
            self.pass_on();
            self.link.state_waker.wake(false);
        }
        self.ticks_until_rest = self.ticks_until_rest.saturating_sub(1);
    }

    fn is_abandoned(&self) -> bool {
        !self.link.has_clients()
    }

    fn close(mut self) {
        while self.step(&|_| {}) {}
        if !self.is_failing && self.ticks_until_rest > 0 {
            self.log.rest();
            self.pass_on();
        }
    }

    fn waker(&self) -> &Waker {
        &self.link.log_waker
    }
}

impl Drop for LogWorker {
    fn drop(&mut self) {
        self.link.has_log_thread.store(false, SeqCst);
        self.link.state_waker.wake(true);
    }
}
