//! How the reactors and the group store's two threads reach each other.
//!
//! Requests go in lists through channels, on which a sender never waits. Changes go to the log thread, which passes them
//! on to the state thread once they are safe. All else goes straight to the state thread.

use std::collections::VecDeque;
use std::mem;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize, fence};
use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::thread::{self, Thread};
use std::time::Duration;

use super::log::LogPosition;
use super::request::{Answer, Request};
use crate::ids::QueueId;
use crate::store::layout::Sizes;
use crate::store::lock;
use crate::store::paging::jobs::Gauges;

/// After some work a thread looks for more this soon, without being woken. What nobody waits for can be left until then.
const NAP: Duration = Duration::from_millis(5);

/// The time between two calls of [`Worker::tick`].
pub const TICK: Duration = Duration::from_secs(1);

/// The body of one of the two threads. `wake` is given the index of each reactor that has got answers.
pub trait Worker {
    /// Returns whether there was anything to do.
    fn step(&mut self, wake: &dyn Fn(usize)) -> bool;
    /// A store that has been idle for a few ticks needs no more of them.
    fn needs_tick(&self) -> bool;
    /// Tries again what has failed, and does what can wait.
    fn tick(&mut self, wake: &dyn Fn(usize));
    /// Whether no more work can come: the log thread's clients are gone, or the state thread's log thread is.
    fn is_abandoned(&self) -> bool;
    /// Finishes the work that is left.
    fn close(self);
    fn waker(&self) -> &Waker;
}

/// Changes that are safe, each with its reactor, and where the log ends with them.
pub(super) struct Logged {
    pub changes: Vec<(usize, QueueId, Request)>,
    pub end: LogPosition,
}

/// The checkpoint of this number has the snapshots of these queues.
pub(super) struct Installed {
    pub queues: Vec<QueueId>,
    pub checkpoint: u64,
}

/// The requests of one turn of a reactor.
pub(super) struct Submission {
    pub reactor: usize,
    pub requests: Vec<(QueueId, Request)>,
}

/// Wakes one of the two threads. In a simulation there is no thread, and it does nothing.
#[derive(Default)]
pub struct Waker {
    thread: OnceLock<Thread>,
    is_napping: AtomicBool,
}

impl Waker {
    /// Makes the calling thread the one that it wakes.
    pub fn register(&self) {
        self.thread.get_or_init(thread::current);
        fence(SeqCst);
    }

    /// Call it after leaving work for the thread.
    pub(super) fn wake(&self, is_urgent: bool) {
        // Either this sees that the nap is over, or the thread's look after its nap sees the work.
        fence(SeqCst);
        if let Some(thread) = self.thread.get().filter(|_| is_urgent || !self.is_napping.load(Relaxed)) {
            thread.unpark();
        }
    }

    /// The thread must look for work afterwards.
    pub fn nap(&self) {
        self.is_napping.store(true, Relaxed);
        thread::park_timeout(NAP);
        self.is_napping.store(false, Relaxed);
        fence(SeqCst);
    }
}

struct AnswerList {
    answers: Vec<Answer>,
    /// How long the sync took that they have waited for, if there was one.
    sync_time: Option<Duration>,
}

/// The sending end of one reactor's answers.
struct Outbox {
    /// The two threads take turns. Otherwise a counted list could be behind one that is half sent, and a reactor would
    /// have to wait for that.
    answers: Mutex<mpsc::Sender<AnswerList>>,
    /// Counts the lists that have been sent in full, so that looking for one is cheap and never waits.
    sent: AtomicUsize,
}

/// What the clients and both threads share.
pub(super) struct Link {
    outboxes: Vec<Outbox>,
    pub log_waker: Waker,
    pub state_waker: Waker,
    /// The bytes of the requests that the state thread has yet to take, and those that it holds beyond its budget.
    pub queued_bytes: AtomicUsize,
    pub excess_bytes: AtomicUsize,
    loose_max: AtomicUsize,
    file_bytes: usize,
    /// A reactor has found the store behind, and waits to hear that it no longer is.
    is_awaited: AtomicBool,
    /// Some request waits for an entry to be applied, so commits are urgent.
    pub has_waiters: AtomicBool,
    /// A [`Request::Lead`] is on its way. Its queue is out of service meanwhile, so upkeep makes way for it.
    pub is_image_wanted: AtomicBool,
    /// Memory is full of entries that wait for blocks to be written or read, so the log must take no more.
    pub are_blocks_failing: AtomicBool,
    pub gauges: Arc<Gauges>,
    clients: AtomicUsize,
    pub has_log_thread: AtomicBool,
}

impl Link {
    /// What the loose entries of all queues may take before they are written.
    pub fn loose_max(&self) -> usize {
        self.loose_max.load(Relaxed)
    }

    fn is_behind(&self) -> bool {
        self.queued_bytes.load(SeqCst) + self.excess_bytes.load(SeqCst) > self.loose_max() + self.file_bytes
    }

    /// Whether the reactors are to be told that the store has caught up.
    pub fn take_caught_up(&self) -> bool {
        self.is_awaited.load(SeqCst) && !self.is_behind() && self.is_awaited.swap(false, SeqCst)
    }

    pub fn has_clients(&self) -> bool {
        self.clients.load(SeqCst) > 0
    }
}

/// The answers that one thread has gathered, so that each reactor is woken once for all of them.
pub(super) struct Answers(Vec<Vec<Answer>>);

impl Answers {
    pub fn new(link: &Link) -> Self {
        Self(link.outboxes.iter().map(|_| Vec::new()).collect())
    }

    pub fn push(&mut self, reactor: usize, answer: Answer) {
        self.0[reactor].push(answer);
    }

    pub fn push_to_all(&mut self, answer: impl Fn() -> Answer) {
        self.0.iter_mut().for_each(|answers| answers.push(answer()));
    }

    /// `wake` is given the index of each reactor that has got some.
    pub fn send(&mut self, link: &Link, wake: &dyn Fn(usize)) {
        self.send_after_sync(None, link, wake);
    }

    /// The same, and those reactors also learn how long the sync took.
    pub fn send_after_sync(&mut self, sync_time: Option<Duration>, link: &Link, wake: &dyn Fn(usize)) {
        for (reactor, (answers, outbox)) in self.0.iter_mut().zip(&link.outboxes).enumerate() {
            if answers.is_empty() {
                continue;
            }
            // A reactor that has stopped takes no more answers.
            if lock(&outbox.answers).send(AnswerList { answers: mem::take(answers), sync_time }).is_ok() {
                outbox.sent.fetch_add(1, Release);
                wake(reactor);
            }
        }
    }
}

/// One reactor's end. None of its methods blocks. The store closes when all clients have been dropped.
pub struct Client {
    link: Arc<Link>,
    reactor: usize,
    to_log: mpsc::Sender<Submission>,
    to_state: mpsc::Sender<Submission>,
    changes: Vec<(QueueId, Request)>,
    others: Vec<(QueueId, Request)>,
    answers: mpsc::Receiver<AnswerList>,
    lists_taken: usize,
    unread: VecDeque<Answer>,
    sync_time: Option<Duration>,
}

/// The receiving ends of the log thread and of the state thread.
pub(super) type Inboxes = (mpsc::Receiver<Submission>, mpsc::Receiver<Submission>);

pub(super) fn connect(reactors: usize, sizes: Sizes) -> (Arc<Link>, Vec<Client>, Inboxes) {
    let (senders, receivers): (Vec<_>, Vec<_>) = (0..reactors).map(|_| mpsc::channel()).unzip();
    let outbox = |answers| Outbox { answers: Mutex::new(answers), sent: AtomicUsize::new(0) };
    let link = Arc::new(Link {
        outboxes: senders.into_iter().map(outbox).collect(),
        log_waker: Waker::default(),
        state_waker: Waker::default(),
        queued_bytes: AtomicUsize::new(0),
        excess_bytes: AtomicUsize::new(0),
        loose_max: AtomicUsize::new(2 * sizes.file_bytes as usize),
        file_bytes: sizes.file_bytes as usize,
        is_awaited: AtomicBool::new(false),
        has_waiters: AtomicBool::new(false),
        is_image_wanted: AtomicBool::new(false),
        are_blocks_failing: AtomicBool::new(false),
        gauges: Arc::default(),
        has_log_thread: AtomicBool::new(true),
        clients: AtomicUsize::new(reactors),
    });
    let ((to_log, log_inbox), (to_state, state_inbox)) = (mpsc::channel(), mpsc::channel());
    let clients = receivers.into_iter().enumerate().map(|(reactor, answers)| Client {
        link: link.clone(),
        reactor,
        to_log: to_log.clone(),
        to_state: to_state.clone(),
        changes: Vec::new(),
        others: Vec::new(),
        answers,
        lists_taken: 0,
        unread: VecDeque::new(),
        sync_time: None,
    });
    (link.clone(), clients.collect(), (log_inbox, state_inbox))
}

impl Client {
    /// The request waits for the next [`Client::submit`].
    #[inline]
    pub fn push(&mut self, queue: QueueId, request: Request) {
        if request.is_change() { &mut self.changes } else { &mut self.others }.push((queue, request));
    }

    #[inline]
    pub fn has_requests(&self) -> bool {
        !self.changes.is_empty() || !self.others.is_empty()
    }

    /// Hands the requests over. It may wake threads, which is a system call, so the event loop does it once in a turn.
    pub fn submit(&mut self) {
        let Self { link, reactor, .. } = self;
        if self.others.iter().any(|(_, request)| matches!(request, Request::Lead { .. })) {
            link.is_image_wanted.store(true, SeqCst);
        }
        // The state thread counts on a change reaching it only after all earlier requests have.
        let lists =
            [(&mut self.others, &self.to_state, &link.state_waker), (&mut self.changes, &self.to_log, &link.log_waker)];
        for (requests, sender, waker) in lists.into_iter().filter(|(requests, ..)| !requests.is_empty()) {
            link.queued_bytes.fetch_add(requests.iter().map(|(_, request)| request.memory_bytes()).sum(), SeqCst);
            let is_urgent =
                link.has_waiters.load(Relaxed) || requests.iter().any(|(_, it)| !matches!(it, Request::Commit(_)));
            // The threads outlive the clients, unless one has panicked and said why.
            let _ = sender.send(Submission { reactor: *reactor, requests: mem::take(requests) });
            waker.wake(is_urgent);
        }
    }

    #[inline]
    pub fn has_answer(&self) -> bool {
        !self.unread.is_empty() || self.link.outboxes[self.reactor].sent.load(Acquire) != self.lists_taken
    }

    pub fn take_answer(&mut self) -> Option<Answer> {
        if self.unread.is_empty() && self.has_answer() {
            self.lists_taken += 1;
            let list = self.answers.try_recv().expect("a list is sent before it is counted");
            (self.unread, self.sync_time) = (list.answers.into(), list.sync_time);
        }
        self.unread.pop_front()
    }

    /// How long the sync took that the last answer has waited for. Each sync is given once.
    #[inline]
    pub fn take_sync_time(&mut self) -> Option<Duration> {
        self.sync_time.take()
    }

    /// Whether the store has so much left to write or apply that it should get no more messages. If so,
    /// [`Answer::CaughtUp`] follows.
    #[inline]
    pub fn is_behind(&self) -> bool {
        self.link.is_behind() && {
            self.link.is_awaited.store(true, SeqCst);
            // The state thread may have caught up just before the flag was set, and would then never say so.
            self.link.is_behind()
        }
    }

    /// Takes the budget of one reactor's queues. The store keeps messages in memory up to a quarter of what all reactors
    /// have, but at most two files' worth, since more would hardly spare it a write.
    pub fn set_memory_budget(&self, reactor_bytes: usize) {
        let Link { outboxes, loose_max, file_bytes, .. } = &*self.link;
        loose_max
            .store((reactor_bytes.saturating_mul(outboxes.len()) / 4).clamp(file_bytes / 8, 2 * file_bytes), Relaxed);
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.submit();
        self.link.clients.fetch_sub(1, SeqCst);
        self.link.log_waker.wake(true);
    }
}
