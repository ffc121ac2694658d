//! One reactor's connections, channels and queues, with no I/O: bytes, mail and the time go in, and the same come out.
//!
//! Each turn, its driver calls [`Broker::begin`], hands over input, mail and finished batches, calls [`Broker::work`],
//! and then takes the outboxes, the next batch and the output of the touched connections.

mod channel;
mod core;
mod desk;
mod handoff;
mod host;
#[cfg(test)]
mod inspect;
mod journal;
mod mail;
pub mod meters;
mod migration;
mod post;
mod replica;
pub mod report;
mod rewrite;
mod session;
mod stopping;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

pub use self::core::Alarms;
use self::core::{ALLOWANCE, Core, Timer};
use self::desk::Desk;
pub use self::desk::Observer;
use self::host::{Host, SLICE};
use self::mail::Receipt;
pub use self::mail::{Answer, Asker, ChannelId, ConnectionId, Keeper, Mail, News, Request, Waiter};
pub use self::migration::Emigrant;
use self::migration::{Migration, Step};
use self::replica::Replica;
use self::session::Session;
pub use self::session::{Fate, Output, Peer, Tls};
use self::stopping::Stopping;
use crate::catalog::{Change, Registry};
use crate::collections::{Annex, Key, Slots};
use crate::message::pool;
use crate::queue::QueueId;
use crate::store::{Batch, Loaded, RecoveredQueue};
use crate::time::Time;

/// One bit for each must fit in a channel's record of where it has sent mail.
pub const REACTORS_MAX: usize = 128;
/// How long the disk is left alone after it failed to write or read a page.
const DISK_PAUSE: Duration = Duration::from_secs(1);

pub struct Broker {
    core: Core,
    /// By the reactor of their birth.
    sessions: Vec<Annex<Session>>,
    /// The keys of the connections that were born here, wherever they are now.
    births: Slots<()>,
    hosts: Annex<Host>,
    loaded: VecDeque<Loaded>,
    /// The pages that could not be read, each with the time at which its queue is told, and may ask again.
    unloaded: VecDeque<(Time, QueueId, u64)>,
    /// Deleted queues whose messages are being freed.
    #[expect(clippy::vec_box, reason = "they come boxed, and are too large to move")]
    ruins: Vec<Box<Host>>,
    replica: Replica,
    migration: Migration,
    desk: Option<Desk>,
    stopping: Stopping,
}

impl Broker {
    /// `secret` is random, and keeps clients from guessing generated names.
    pub fn new(reactor: u16, reactors: u16, secret: [u8; 32], now: Time) -> Self {
        Self {
            core: Core::new(reactor, reactors, secret, now),
            sessions: (0..reactors).map(|_| Annex::default()).collect(),
            births: Slots::default(),
            hosts: Annex::default(),
            loaded: VecDeque::new(),
            unloaded: VecDeque::new(),
            ruins: Vec::new(),
            replica: Replica::new(reactors),
            migration: Migration::default(),
            desk: None,
            stopping: Stopping::default(),
        }
    }

    /// Makes this the reactor that writes definitions. It is the first.
    pub fn keep_registry(&mut self, registry: Registry<Waiter>, observer: Observer) {
        self.desk = Some(Desk::new(registry, observer, self.core.post.reactors()));
    }

    /// Takes in what was stored. Nothing expires until all of it is in place.
    pub fn restore(&mut self, definitions: &[Change], queues: Vec<RecoveredQueue>) {
        definitions.iter().for_each(|change| self.apply(change));
        self.replica = Replica::new(self.core.post.reactors());
        let keys: BTreeMap<_, _> =
            self.core.catalog.queues.iter().map(|(key, queue)| (queue.definition.id, key)).collect();
        for RecoveredQueue { id, next_seq, entries, pages } in queues {
            if let Some(host) = keys.get(&id).and_then(|key| self.hosts.get_mut(*key)) {
                host.queue.restore(next_seq, entries, pages);
                host.schedule(&mut self.core);
            }
        }
    }

    #[inline]
    pub fn begin(&mut self, now: Time) {
        self.core.now = now;
        self.migration.measure_load(now, self.core.meters.busy);
        self.renew();
    }

    /// Starts a new allowance of work, for another source of it.
    #[inline]
    pub fn renew(&mut self) {
        self.core.spent = 0;
    }

    #[inline]
    pub fn is_spent(&self) -> bool {
        self.core.is_spent()
    }

    pub fn meters(&mut self) -> &mut meters::Meters {
        &mut self.core.meters
    }

    /// `token` is the driver's name for the socket.
    pub fn accept(&mut self, peer: Peer, token: usize) -> ConnectionId {
        let id = ConnectionId { birth: self.core.post.reactor, key: self.births.insert(()) };
        let mut session = Box::new(Session::new(id, peer, token, &mut self.core));
        session.close_if_unwelcome(&mut self.core);
        self.sessions[usize::from(id.birth)].insert(id.key, session);
        id
    }

    /// Runs `action` on a connection that is here, and removes the connection if that ended it.
    #[inline]
    fn with_session<T>(&mut self, id: ConnectionId, action: impl FnOnce(&mut Session, &mut Core) -> T) -> Option<T> {
        let session = self.sessions.get_mut(usize::from(id.birth))?.get_mut(id.key)?;
        let result = action(session, &mut self.core);
        if session.is_over() {
            self.remove_session(id);
        }
        Some(result)
    }

    #[cold]
    fn remove_session(&mut self, id: ConnectionId) {
        if let Some(session) = self.sessions[usize::from(id.birth)].remove(id.key) {
            if session.link.affinity.moves == 0 {
                self.births.remove(id.key);
            } else {
                self.core.post.broadcast(|| Mail::Move(id, Step::Forget));
            }
            session.end(&mut self.core);
        }
    }

    /// Says what the TLS handshake found, before any input.
    pub fn secure(&mut self, id: ConnectionId, tls: Tls) {
        self.with_session(id, |session, _| session.link.peer.tls = Some(tls));
    }

    /// Takes bytes from a connection's socket, all of them.
    pub fn receive(&mut self, id: ConnectionId, bytes: &[u8]) {
        self.with_session(id, |session, core| session.count_input(bytes.len(), core));
        self.drive(id, bytes);
        self.consider_moving(id);
    }

    /// Handles frames and the mail that they cause in turn, so that each frame sees the effects of those before.
    fn drive(&mut self, id: ConnectionId, mut bytes: &[u8]) {
        loop {
            self.pump();
            if self.core.is_spent()
                || self.with_session(id, |session, core| session.read(&mut bytes, core)) != Some(true)
            {
                break;
            }
        }
        self.with_session(id, |session, core| session.keep(bytes, core));
        self.pump();
    }

    /// The socket is gone.
    pub fn hang_up(&mut self, id: ConnectionId) {
        self.with_session(id, Session::hang_up);
        self.pump();
    }

    /// The next connection that has output or a new [`Fate`], with its token if it still has a socket.
    #[inline]
    pub fn next_touched(&mut self) -> Option<(ConnectionId, Option<usize>)> {
        self.core.touched.pop_front()
    }

    /// Has a connection come up among the touched ones.
    pub fn touch(&mut self, id: ConnectionId) {
        self.with_session(id, |session, core| session::Context { link: &mut session.link, core }.touch());
    }

    /// Counts the system calls that open or close a socket against the allowance.
    pub fn spend_on_socket(&mut self) {
        self.core.spent += ALLOWANCE / 4;
    }

    /// Lets `write` send what it can of a connection's output, and says what should then become of the socket.
    #[inline]
    pub fn transmit(&mut self, id: ConnectionId, write: impl FnOnce(&mut Output)) -> Fate {
        self.consider_moving(id);
        self.with_session(id, |session, core| session.transmit(write, core)).unwrap_or_else(|| self.fate(id))
    }

    pub fn fate(&self, id: ConnectionId) -> Fate {
        let absent = || if self.migration.is_leaving(id) { Fate::Wait } else { Fate::Cut };
        self.sessions[usize::from(id.birth)].get(id.key).map_or_else(absent, Session::fate)
    }

    /// Takes mail from another reactor's ring.
    #[inline]
    pub fn post_from(&mut self, reactor: u16, mail: Mail) {
        if let Some(mail) = self.replica.admit(reactor, mail, self.core.catalog.version) {
            self.post(mail);
        }
    }

    /// Takes mail from outside the reactors.
    #[inline]
    pub fn post(&mut self, mail: Mail) {
        self.core.post.local.push_back(mail);
        self.pump();
    }

    /// The mail that waits for room in another reactor's ring.
    pub fn outbox(&mut self, reactor: u16) -> &mut VecDeque<Mail> {
        self.core.post.outbox(reactor)
    }

    /// Posts the message buffers that were freed here back to the reactors that made them.
    pub fn send_buffers_home(&mut self) {
        pool::drain_strays(|spare| self.core.post.send(spare.home().unwrap_or_default(), Mail::Buffer(spare)));
    }

    /// The next batch for the storage thread, when it has none.
    pub fn take_batch(&mut self) -> Option<Batch> {
        let batch = self.core.journal.take(&mut self.core.post)?;
        self.desk.iter_mut().for_each(Desk::on_batch_taken);
        Some(batch)
    }

    pub fn finish_batch(&mut self, mut batch: Batch) {
        if let Some(desk) = &mut self.desk {
            desk.on_batch_done(batch.definitions_fault.as_deref(), &mut self.core);
        }
        if batch.spill_fault.is_some() {
            self.core.spills_resume = self.core.now + DISK_PAUSE;
        }
        self.loaded.extend(batch.loaded.drain(..));
        let again = self.core.now + DISK_PAUSE;
        self.unloaded.extend(batch.unloaded.drain(..).map(|(queue, first_seq)| (again, queue, first_seq)));
        self.core.journal.give_back(batch);
        self.make_room();
    }

    /// Has the heavy queues spill, even idle ones, if memory is short.
    fn make_room(&mut self) {
        if self.core.is_short_of_memory() {
            for key in &self.core.heavy.clone() {
                self.with_host(*key, Host::schedule);
            }
        }
    }

    #[inline(always)]
    fn with_host(&mut self, key: Key, action: impl FnOnce(&mut Host, &mut Core)) {
        if let Some(host) = self.hosts.get_mut(key) {
            action(host, &mut self.core);
        }
    }

    #[inline]
    fn pump(&mut self) {
        while !self.core.is_spent()
            && let Some(mail) = self.core.post.local.pop_front()
        {
            self.core.spent += 1;
            self.handle(mail);
        }
    }

    #[inline]
    fn handle(&mut self, mail: Mail) {
        match mail {
            Mail::Publish { queue, message, traits, origin } => match self.hosts.get_mut(queue) {
                Some(host) => host.publish(message, traits, origin, &mut self.core),
                None => self.core.post.receipt(origin, Receipt::Declined),
            },
            Mail::News(channel, news) => self.tell(channel, news),
            Mail::Settle { queue, holder, settlement } => {
                self.with_host(queue, |host, core| host.settle(holder, settlement, core))
            }
            Mail::Buffer(spare) => pool::put(spare),
            other => self.handle_rare(other),
        }
    }

    #[inline]
    fn tell(&mut self, channel: ChannelId, news: News) {
        match self.sessions.get_mut(usize::from(channel.birth)).and_then(|sessions| sessions.get_mut(channel.key)) {
            Some(session) => {
                session.hear(channel, news, &mut self.core);
                if session.is_over() {
                    self.remove_session(channel.connection());
                }
            }
            None => self.hold_or_bounce(channel, news),
        }
    }

    #[inline(never)]
    fn handle_rare(&mut self, mail: Mail) {
        match mail {
            Mail::Leaving { queue, holder } => {
                self.with_host(queue, |host, core| host.queue.announce_leaving(holder, core.now))
            }
            Mail::Credit { queue, holder, bytes } => self.with_host(queue, |host, core| {
                host.queue.grant(holder, bytes);
                host.tend(core);
            }),
            Mail::Wake { queue, holder, channel } => {
                self.with_host(queue, |host, core| {
                    host.queue.wake(holder);
                    host.tend(core);
                });
                self.core.post.tell(channel, News::Offered);
            }
            Mail::Prefetch { queue, holder, count } => self.with_host(queue, |host, core| {
                host.queue.set_prefetch(holder, count);
                host.tend(core);
            }),
            Mail::Ask { queue, asker, request } => match self.hosts.get_mut(queue) {
                Some(host) => host.ask(asker, request, &mut self.core),
                None => self.core.post.answer(asker, Answer::Gone),
            },
            Mail::Move(id, step) => self.on_move(id, step),
            Mail::Spare(queue) => self.with_host(queue, Host::spare),
            Mail::Fence(channel) => self.core.post.tell(channel, News::Fenced),
            Mail::HandoffReceipt { handoff, queue, receipt } => {
                if let Some((source, passage)) = self.core.on_handoff_receipt(handoff, queue, receipt) {
                    self.with_host(source, |host, core| host.on_passage(passage, core));
                }
            }
            Mail::Inject { vhost, message, asker } => self.core.inject(vhost, &message, asker),
            Mail::Define(job) => {
                if let Some(desk) = &mut self.desk {
                    desk.registry.submit(*job);
                    desk.work(&mut self.core);
                }
            }
            Mail::Changes(changes) => {
                self.replica.push(changes);
                self.follow_changes();
            }
            Mail::Applied(reactor) => self.desk.iter_mut().for_each(|desk| desk.on_applied(reactor, &mut self.core)),
            Mail::Alarms(alarms) => {
                self.core.alarms = alarms;
                self.make_room();
                self.desk.iter_mut().for_each(|desk| desk.registry.is_short_of_disk = alarms.disk);
            }
            Mail::Visit(visit) => {
                visit(self);
                // On a shared core the visitor runs at once and sends its next slice, which must not join this turn.
                self.core.spent += ALLOWANCE;
            }
            Mail::Stop => self.begin_stopping(),
            Mail::Stopped(round) => self.stopping.note(round),
            Mail::Version(_) => {}
            Mail::Publish { .. } | Mail::News(..) | Mail::Settle { .. } | Mail::Buffer(_) => self.handle(mail),
        }
    }

    /// Does a slice of each kind of work that no input asks for. Returns the name of the kind that did the most.
    pub fn work(&mut self) -> Option<&'static str> {
        type Chore = (&'static str, usize, fn(&mut Broker));
        const CHORES: [Chore; 7] = [
            ("passing messages", ALLOWANCE, Broker::work_mail),
            ("finishing disk writes", ALLOWANCE, Broker::work_storage),
            ("running timers", ALLOWANCE / 4, Broker::work_timers),
            ("changing definitions", ALLOWANCE / 2, Broker::work_definitions),
            ("working through a queue", ALLOWANCE / 4, Broker::work_queues),
            ("passing dead letters on", ALLOWANCE, Broker::work_errands),
            ("reading frames", ALLOWANCE, Broker::work_sessions),
        ];
        let mut busiest = (SLICE, None);
        if self.has_work() || self.next_deadline() <= self.core.now {
            for (name, allowance, chore) in CHORES {
                let head_start = ALLOWANCE - allowance;
                self.core.spent = head_start;
                chore(self);
                self.pump();
                busiest = busiest.max((self.core.spent - head_start, Some(name)));
            }
        }
        self.work_on_stopping();
        busiest.1
    }

    fn work_mail(&mut self) {
        self.core.post.local.append(&mut self.core.post.later);
    }

    fn work_errands(&mut self) {
        self.pump();
        while !self.core.is_spent()
            && let Some((reactor, mail)) = self.core.post.errands.pop_front()
        {
            self.core.spent += 1;
            self.core.post.send(reactor, mail);
            self.pump();
        }
    }

    fn work_storage(&mut self) {
        self.core.journal.work(4 * SLICE, &mut self.core.post);
        let Some(Loaded { queue, first_seq, entries }) = self.loaded.pop_front() else { return };
        let key = self.core.paging.get(&queue).copied().unwrap_or_default();
        self.with_host(key, |host, core| host.loaded(first_seq, entries, core));
    }

    fn work_timers(&mut self) {
        if let Some((_, queue, first_seq)) = self.unloaded.pop_front_if(|(time, ..)| *time <= self.core.now) {
            let key = self.core.paging.get(&queue).copied().unwrap_or_default();
            self.with_host(key, |host, core| host.unloaded(first_seq, core));
        }
        while !self.core.is_spent()
            && let Some(timer) = self.core.timers.pop_due(self.core.now)
        {
            self.core.spent += 8;
            match timer {
                Timer::Session(id) => drop(self.with_session(id, Session::on_timer)),
                Timer::Queue(key) => self.with_host(key, Host::on_timer),
                Timer::Histograms => {
                    let Core { metered, metered_armed, timers, now, .. } = &mut self.core;
                    let due = metered.pop_front_if(|(time, _)| time <= now);
                    *metered_armed = Time::NEVER;
                    timers.arm(
                        Timer::Histograms,
                        metered_armed,
                        metered.front().map_or(Time::NEVER, |(time, _)| *time),
                    );
                    self.with_host(due.unwrap_or_default().1, Host::review_histograms);
                }
            }
        }
    }

    fn work_definitions(&mut self) {
        self.follow_changes();
        self.desk.iter_mut().for_each(|desk| desk.work(&mut self.core));
    }

    fn work_queues(&mut self) {
        if self.ruins.last_mut().is_some_and(|ruin| !ruin.dismantle(&mut self.core)) {
            self.ruins.pop();
        }
        for _ in 0..self.core.busy.len() {
            let Some(key) = self.core.busy.pop_front() else { break };
            self.core.spent += 1;
            self.with_host(key, Host::resume);
            if self.core.is_spent() {
                break;
            }
        }
    }

    fn work_sessions(&mut self) {
        while !self.core.alarms.any()
            && !self.core.is_spent()
            && let Some(id) = self.core.blocked.pop_first()
        {
            self.with_session(id, Session::unblock);
        }
        if self.can_unthrottle() {
            self.core.throttled.drain(..).for_each(|id| self.core.post.tell(id.channel(0, 0), News::Resume));
        }
        for _ in 0..self.core.resumable.len() {
            let Some(id) = self.core.resumable.pop_front() else { break };
            self.with_session(id, Session::resume);
            self.drive(id, &[]);
            if self.core.is_spent() {
                break;
            }
        }
    }

    fn can_unthrottle(&self) -> bool {
        let post = &self.core.post;
        !self.core.throttled.is_empty() && !(0..post.reactors()).any(|reactor| post.is_congested(reactor))
    }

    /// Whether another turn is needed at once.
    pub fn has_work(&self) -> bool {
        let core = &self.core;
        !(core.post.local.is_empty() && core.post.later.is_empty() && core.busy.is_empty() && core.resumable.is_empty())
            || !(core.touched.is_empty()
                && core.post.errands.is_empty()
                && self.loaded.is_empty()
                && self.ruins.is_empty())
            || (!core.blocked.is_empty() && !core.alarms.any())
            || core.journal.has_work()
            || self.replica.has_work()
            || self.can_unthrottle()
            || self.has_finished_round()
            || self.desk.as_ref().is_some_and(|desk| desk.registry.has_work())
    }

    pub fn next_deadline(&self) -> Time {
        self.core.timers.next().min(self.unloaded.front().map_or(Time::NEVER, |(time, ..)| *time))
    }
}
