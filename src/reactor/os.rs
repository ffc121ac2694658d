//! Runs the event loop on the operating system: `epoll` or `kqueue` through mio, TCP sockets, threads and the clock.
//!
//! What the simulation cannot run belongs here: waiting, busy polling, listening and the timing of turns.

use std::io::{self, ErrorKind};
use std::net::{Shutdown, SocketAddr};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use mio::net::TcpStream;
use mio::{Events, Interest, Poll, Token};

use super::event_loop::{EventLoop, READS_MAX, Sleep};
use super::io::{Accepted, Event, Io, Readiness, Stream, Waker};
use super::listener::Listener;
use super::rings::{self, Handles};
use super::storage::{self, StorageClient};
use super::turn_timer::TurnTimer;
use crate::clock::Clock;
use crate::shard::Shard;
use crate::stalls::StallSink;
use crate::store::Store;
use crate::system;
use crate::time::Time;

pub(super) const WAKER: Token = Token(usize::MAX);
/// All listeners share this token. There are few, so an event has each of them tried.
pub(super) const LISTENER: Token = Token(usize::MAX - 1);
/// How many commands all of a reactor's inbound rings hold together.
const RINGS_CAPACITY: usize = 8192;
/// What one ring holds at least, however many reactors there are.
const RING_CAPACITY_MIN: usize = 512;
/// Where threads share a core, the storage thread gets three times a reactor's part, and the pager a third. Both of the
/// others make work for the storage thread. If they ran ahead of it, batches would grow, and each confirm waits for two.
pub(super) const STORAGE_NICENESS: i32 = -5;
const PAGER_NICENESS: i32 = 5;
/// A reactor on the core of its storage thread yields after this much work, while that thread has a batch.
const YIELD_AFTER: Duration = Duration::from_micros(100);
/// Linux may end a wait late by its timeout over this, to save wake-ups.
const SLACK_DIVISOR: u64 = 200;

pub type ReactorHandle = super::handle::ReactorHandle<OsIo>;
pub type ControlCommand = super::handle::ControlCommand<OsIo>;

/// One reactor's ends of what [`connect`] makes.
pub struct Endpoints {
    poll: Poll,
    channels: rings::Endpoints<OsIo>,
}

/// Makes the handles of this many reactors, and the rings between them.
pub fn connect(reactors: u16) -> io::Result<(Handles<OsIo>, Vec<Endpoints>)> {
    let polls = (0..reactors).map(|_| Poll::new()).collect::<io::Result<Vec<_>>>()?;
    let wakers = polls.iter().map(|poll| mio::Waker::new(poll.registry(), WAKER)).collect::<io::Result<_>>()?;
    let peers = usize::from(reactors).saturating_sub(1).max(1);
    let (handles, channels) = rings::connect(wakers, (RINGS_CAPACITY / peers).max(RING_CAPACITY_MIN));
    Ok((handles, polls.into_iter().zip(channels).map(|(poll, channels)| Endpoints { poll, channels }).collect()))
}

/// A running storage thread, which has a pager thread of its own.
pub struct Storage {
    client: StorageClient,
    thread: JoinHandle<()>,
}

impl Storage {
    /// `shares_core` is as in [`Setup`].
    pub fn spawn(
        store: Store,
        index: u16,
        cores: Vec<usize>,
        shares_core: bool,
        reactor: Arc<ReactorHandle>,
    ) -> io::Result<Self> {
        let (client, worker, pager) = storage::connect(store, reactor);
        let storage_thread = Arc::new(OnceLock::new());
        let (pager_cores, to_wake) = (cores.clone(), storage_thread.clone());
        let pager_thread = thread::Builder::new().name(format!("pager-{index}")).spawn(move || {
            // If pinning fails the thread still works, but it may take processor time from a reactor.
            let _ = system::pin(&pager_cores);
            let has_short_slices = system::use_short_slices(if shares_core { PAGER_NICENESS } else { 0 });
            pager.serve(&to_wake, shares_core && has_short_slices)
        })?;
        let thread = thread::Builder::new().name(format!("storage-{index}")).spawn(move || {
            let _ = system::pin(&cores);
            system::use_short_slices(STORAGE_NICENESS);
            storage_thread.get_or_init(thread::current);
            worker.serve(pager_thread);
        })?;
        Ok(Self { client, thread })
    }
}

/// All that a reactor needs besides its shard.
pub struct Setup {
    pub index: u16,
    pub handles: Handles<OsIo>,
    pub endpoints: Endpoints,
    pub storage: Storage,
    pub clock: Clock,
    /// How long to spin before sleeping.
    pub busy_poll: Duration,
    /// The storage thread has no core but the reactor's, so spinning would keep it from running.
    pub shares_core: bool,
    pub stalls: StallSink,
}

pub struct Reactor {
    event_loop: EventLoop<OsIo>,
    timer: TurnTimer,
    busy_poll: Duration,
    shares_core: bool,
    /// How long the turns since the last yield took, while the storage thread had a batch.
    busy_since_yield: Duration,
}

impl Reactor {
    pub fn new(mut shard: Shard, setup: Setup) -> Self {
        let Setup { index, handles, endpoints, storage, clock, busy_poll, shares_core, stalls } = setup;
        shard.report_stalls_to(&stalls);
        let io = OsIo { clock, poll: endpoints.poll, listeners: Vec::new(), storage_thread: storage.thread };
        let mut event_loop = EventLoop::new(shard, io, index, handles, endpoints.channels, storage.client);
        let timer = TurnTimer::new(index, stalls.clone(), clock.now());
        event_loop.stalls = stalls;
        Self { event_loop, timer, busy_poll, shares_core, busy_since_yield: Duration::ZERO }
    }

    /// Runs until the shard has stopped, and its storage thread has closed the store.
    pub fn run(mut self) -> io::Result<()> {
        let mut events = Events::with_capacity(READS_MAX);
        let mut now = self.event_loop.io.now();
        // A yield can forfeit the rest of a time slice, also to another process, so it needs slices that are short.
        let yields = self.shares_core && system::use_short_slices(0);
        while !self.event_loop.is_finished() {
            if !self.spin(&mut events, &mut now)? {
                self.sleep(&mut events, &mut now)?;
            }
            let (began, arrived) = (now, if events.is_empty() { now } else { self.timer.take_arrival(now) });
            let activity = self.event_loop.turn(events.iter().map(translate), arrived, began);
            now = self.event_loop.io.now();
            self.timer.turn(began, now, activity, self.event_loop.shard.meters());
            if yields && self.yield_to_storage(now - began) {
                let yielded = std::mem::replace(&mut now, self.event_loop.io.now());
                self.timer.check_lateness(yielded, now);
            }
        }
        self.event_loop.finish();
        drop(self.event_loop.storage);
        let thread = self.event_loop.io.storage_thread;
        thread.thread().unpark();
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        Ok(())
    }

    /// Offers the core to the storage thread, after a turn that `took` this long. Returns whether it did.
    ///
    /// That thread wakes several times for one sync, and could otherwise wait for the scheduler's next tick each time.
    fn yield_to_storage(&mut self, took: Duration) -> bool {
        let is_needed = self.event_loop.storage.is_working();
        let is_due = is_needed && self.busy_since_yield + took >= YIELD_AFTER;
        self.busy_since_yield = if is_needed && !is_due { self.busy_since_yield + took } else { Duration::ZERO };
        if is_due {
            thread::yield_now();
        }
        is_due
    }

    /// Polls without sleeping for a while, if so configured, to save the latency of a wake-up. Returns whether work came.
    #[inline]
    fn spin(&mut self, events: &mut Events, now: &mut Time) -> io::Result<bool> {
        if self.busy_poll.is_zero() || (self.shares_core && self.event_loop.storage.is_busy()) {
            return Ok(false);
        }
        let until = self.event_loop.next_deadline().min(*now + self.busy_poll);
        loop {
            let before = *now;
            self.poll(events, now, before)?;
            self.timer.record_spin(*now - before);
            let has_work = !events.is_empty() || self.event_loop.has_work();
            if has_work || *now >= until {
                return Ok(has_work);
            }
        }
    }

    /// Waits until a turn is needed. A wake-up that is only for a look at the clock takes none.
    #[inline]
    fn sleep(&mut self, events: &mut Events, now: &mut Time) -> io::Result<()> {
        let deadline = match self.event_loop.prepare_to_sleep() {
            Sleep::No => *now,
            Sleep::Until(deadline) => deadline.max(*now),
        };
        loop {
            let quiet = *now - self.event_loop.last_traffic;
            let next_look = self.timer.next_look(*now, quiet, self.event_loop.watches_when_idle());
            self.poll(events, now, deadline.min(next_look))?;
            if !events.is_empty() || *now >= deadline {
                return Ok(());
            }
        }
    }

    /// Waits for events, at most `until` a time that is not before `now`, and then reads the clock.
    #[inline]
    fn poll(&mut self, events: &mut Events, now: &mut Time, until: Time) -> io::Result<()> {
        self.event_loop.io.poll(events, (until != Time::NEVER).then(|| until - *now))?;
        let due = Time(until.0.saturating_add((until.0 - now.0) / SLACK_DIVISOR));
        *now = self.event_loop.io.now();
        self.timer.on_polled(due, *now, !events.is_empty());
        Ok(())
    }
}

#[inline]
pub(super) fn translate(event: &mio::event::Event) -> Event {
    match event.token() {
        WAKER => Event::Woken,
        LISTENER => Event::Listener,
        Token(token) => {
            let readiness = Readiness {
                is_readable: event.is_readable(),
                is_writable: event.is_writable() || event.is_error() || event.is_write_closed(),
                is_closed: event.is_read_closed() || event.is_error(),
            };
            Event::Socket { token, readiness }
        }
    }
}

pub struct OsIo {
    clock: Clock,
    poll: Poll,
    listeners: Vec<Listener>,
    storage_thread: JoinHandle<()>,
}

impl OsIo {
    #[inline]
    fn poll(&mut self, events: &mut Events, timeout: Option<Duration>) -> io::Result<()> {
        self.poll
            .poll(events, timeout)
            .or_else(|error| if error.kind() == ErrorKind::Interrupted { Ok(()) } else { Err(error) })
    }
}

impl Io for OsIo {
    type Stream = TcpStream;
    type Listener = Listener;
    type Waker = mio::Waker;

    #[inline]
    fn now(&self) -> Time {
        self.clock.now()
    }

    fn register(&mut self, stream: &mut TcpStream, token: usize) -> io::Result<()> {
        self.poll.registry().register(stream, Token(token), Interest::READABLE | Interest::WRITABLE)
    }

    fn deregister(&mut self, stream: &mut TcpStream) {
        // If it fails, this reactor only gets events that it ignores.
        let _ = self.poll.registry().deregister(stream);
    }

    fn listen(&mut self, mut listener: Listener) {
        match self.poll.registry().register(&mut listener.socket, LISTENER, Interest::READABLE) {
            Ok(()) => self.listeners.push(listener),
            Err(error) => tracing::error!(%error, "cannot listen"),
        }
    }

    fn close_listeners(&mut self) {
        self.listeners.clear();
    }

    fn on_listener_event(&mut self, now: Time) {
        self.listeners.iter_mut().for_each(|listener| listener.next_try = now);
    }

    #[inline]
    fn accept(&mut self, now: Time) -> Option<Accepted<TcpStream>> {
        self.listeners.iter_mut().find_map(|listener| listener.accept(now))
    }

    #[inline]
    fn next_accept(&self) -> Time {
        self.listeners.iter().map(|listener| listener.next_try).fold(Time::NEVER, Time::min)
    }

    fn wake_storage(&mut self) {
        self.storage_thread.thread().unpark();
    }
}

impl Stream for TcpStream {
    fn set_nodelay(&self) -> io::Result<()> {
        TcpStream::set_nodelay(self, true)
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        TcpStream::local_addr(self)
    }

    fn peer_addr(&self) -> io::Result<SocketAddr> {
        TcpStream::peer_addr(self)
    }

    fn shutdown_write(&self) -> io::Result<()> {
        self.shutdown(Shutdown::Write)
    }
}

impl Waker for mio::Waker {
    fn wake(&self) {
        // It can only fail if the reactor's poll is gone.
        let _ = mio::Waker::wake(self);
    }
}
