//! What a reactor does in a turn, and when it may sleep. The server and the simulation both run it like this:
//!
//! ```text
//! while !is_finished() {
//!     deadline = prepare_to_sleep()
//!     wait for events, until the deadline at most
//!     turn(events)
//! }
//! finish()
//! ```
//!
//! Every step of a turn is bounded, so that no client can delay the others for long. Most are bounded by the shard's
//! *budget*, a count of small units of work that is renewed for each source. A step that stops early returns a
//! [`Leftover`], and then the reactor takes another turn without sleeping.

use std::collections::VecDeque;
use std::ops::BitOrAssign;
use std::sync::Arc;

use slab::Slab;

use super::handle::{ControlCommand, Inbox, ReactorHandle};
use super::io::{Accepted, Event, Io, READ_BUFFER, Stream};
use super::link_sockets::LinkSockets;
use super::rings::{Endpoints, Handles, RingPair};
use super::socket::Socket;
use super::storage::StorageClient;
use crate::context::TURN_TIME;
use crate::ids::ConnectionId;
use crate::protocol::{LocalLink, SocketAction, SocketInfo};
use crate::shard::{ExternalCommand, MigratingConnection, Shard};
use crate::stalls::{Cause, REACTOR_MIN, Stall, StallSink, WAIT_MIN};
use crate::time::Time;

/// How many sockets one turn reads.
pub(super) const READS_MAX: usize = 64;
/// How many connections one turn accepts.
const ACCEPTS_MAX: usize = 4;

/// Whether a step left work that no event will announce again.
#[derive(Clone, Copy)]
#[must_use = "the reactor would sleep with work undone"]
struct Leftover(bool);

impl BitOrAssign for Leftover {
    #[inline]
    fn bitor_assign(&mut self, other: Self) {
        self.0 |= other.0;
    }
}

/// What [`EventLoop::prepare_to_sleep`] allows.
#[derive(Clone, Copy, Debug)]
pub enum Sleep {
    /// There is work. Collect the events that are ready, but do not wait.
    No,
    /// Wait for an event, or until this time, which may be [`Time::NEVER`].
    Until(Time),
}

pub struct EventLoop<I: Io> {
    pub shard: Shard,
    pub io: I,
    pub(super) storage: StorageClient,
    own_handle: Arc<ReactorHandle<I>>,
    handles: Handles<I>,
    inbox: Inbox<I>,
    /// The reactor has been woken since it last found its inbox empty.
    may_have_commands: bool,
    rings: Vec<RingPair<I>>,
    /// What the steps of the last turn returned.
    leftover: Leftover,

    /// The reactor that gets the next accepted connection.
    next_reactor: usize,
    /// A socket's key here is its *token*. A token is used again once its socket has closed.
    sockets: Slab<Socket<I::Stream>>,
    /// The tokens of the sockets that may have input. Each is read once and then goes to the back. With each is the
    /// time since which that input has waited.
    read_queue: VecDeque<(usize, Time)>,
    /// That time for the input that this turn finds.
    arrived: Time,
    /// The connections that have more output, and room for it in their sockets.
    unflushed: Vec<ConnectionId>,
    buffer: Box<[u8]>,
    /// Only the reactors of a cluster have these.
    links: Option<Box<LinkSockets<I>>>,

    index: u16,
    pub(super) stalls: StallSink,
    /// When the storage thread got its batch.
    submitted: Time,
    /// When a turn last had input from a client, or the result of a write.
    pub(super) last_traffic: Time,
}

impl<I: Io> EventLoop<I> {
    /// `index` is this reactor's place in `handles`.
    pub fn new(
        shard: Shard,
        io: I,
        index: u16,
        handles: Handles<I>,
        Endpoints { inbox, rings }: Endpoints<I>,
        storage: StorageClient,
    ) -> Self {
        assert_eq!(rings.len() + 1, handles.len(), "a reactor has rings to every other");
        Self {
            shard,
            io,
            storage,
            own_handle: handles[usize::from(index)].clone(),
            handles,
            inbox,
            may_have_commands: false,
            rings,
            leftover: Leftover(false),
            next_reactor: 0,
            sockets: Slab::new(),
            read_queue: VecDeque::new(),
            unflushed: Vec::new(),
            buffer: vec![0; READ_BUFFER].into(),
            links: None,
            arrived: Time::EARLIEST,
            index,
            stalls: StallSink::default(),
            submitted: Time::EARLIEST,
            last_traffic: Time::EARLIEST,
        }
    }

    /// The connections whose sockets this reactor has.
    #[cfg(test)]
    pub fn connections(&self) -> impl Iterator<Item = ConnectionId> {
        self.sockets.iter().map(|(_, socket)| socket.id)
    }

    /// Whether the shard has stopped, after [`ExternalCommand::Stop`], and has sent all that other reactors need to
    /// stop too.
    #[inline]
    pub fn is_finished(&mut self) -> bool {
        // An answer may bring entries that were purged meanwhile, which must be removed before the store closes.
        self.shard.has_stopped()
            && !self.storage.has_answer()
            && !self.rings.iter().any(|rings| rings.has_unsent(&mut self.shard))
    }

    /// Closes the rings. Another reactor may be asleep until there is room in one, and must see that there never will be.
    pub fn finish(&mut self) {
        self.rings.clear();
        self.handles.iter().for_each(|handle| handle.wake());
    }

    /// Whether a turn is needed even if no event comes.
    #[inline]
    pub(super) fn has_work(&mut self) -> bool {
        // The shard is asked here because every step can give it work.
        self.leftover.0
            || self.shard.has_work()
            || self.has_work_from_other_threads()
            || self.links.as_ref().is_some_and(|links| links.has_work(&mut self.shard))
    }

    /// A turn cannot report this work, since it may arrive after the turn. Its senders wake only a sleeping reactor.
    #[inline]
    fn has_work_from_other_threads(&mut self) -> bool {
        self.storage.has_result()
            || self.shard.group_store().is_some_and(|client| client.has_answer())
            || self.rings.iter().any(|rings| rings.has_work(&mut self.shard))
    }

    /// Whether it is the one to see a pause of an idle broker. In a cluster, the pings wake it often enough for that.
    #[inline]
    pub(super) fn watches_when_idle(&self) -> bool {
        self.index == 0 && self.links.is_none()
    }

    /// When the next timer is due.
    #[inline]
    pub(super) fn next_deadline(&self) -> Time {
        self.shard.next_deadline().min(self.io.next_accept())
    }

    /// Asks other threads to wake this reactor from now until its next turn, and says whether it may sleep.
    #[inline]
    pub fn prepare_to_sleep(&mut self) -> Sleep {
        // The flag is set first. Otherwise work could arrive after the check, from a sender that sees no need to wake us.
        self.own_handle.wake_flag.set_sleeping();
        if self.has_work() { Sleep::No } else { Sleep::Until(self.next_deadline()) }
    }

    /// Takes one turn, and returns the name of its main activity, for the report of long turns.
    ///
    /// Input is handled first, and its output is written before any background work, which would add to its latency.
    /// The events have waited since `arrived`, which after a stall is earlier than `began`.
    pub fn turn(&mut self, events: impl Iterator<Item = Event>, arrived: Time, began: Time) -> &'static str {
        self.arrived = arrived;
        self.own_handle.wake_flag.set_awake();
        self.shard.begin_turn(began);
        self.io.on_new_budget(&mut self.shard);
        self.record_events(events, began);

        // A finished sync lets confirms and acknowledgements go, so it comes before the first flush.
        if self.shard.group_store().is_some_and(|client| client.has_answer()) {
            self.last_traffic = began;
            self.shard.receive_group_store_answers();
            self.renew_budget();
        }
        if let Some(links) = &mut self.links
            && links.read(&mut self.buffer, &mut self.io, &mut self.shard)
        {
            self.renew_budget();
        }
        let (oldest_input, mut leftover) = self.read_sockets();
        self.receive_commands();
        let (has_written, after_flush) = self.flush();
        leftover |= after_flush;
        if oldest_input != Time::NEVER {
            self.last_traffic = began;
            let time = self.io.now() - oldest_input;
            // Input that was held up counts even if its answer comes later, or from another reactor.
            if has_written || time >= REACTOR_MIN {
                self.shard.meters().socket_to_socket.saturating_record(time.as_nanos() as u64);
            }
        }

        self.receive_storage_result(began);
        leftover |= self.run_control_commands();
        self.accept(began);
        let activity = self.shard.run_background();
        // Taking a batch can send commands, so it comes before the flush. Waking the storage thread is a system call,
        // which comes after it so that clients do not wait for it.
        let batch = self.shard.take_batch();
        if !self.rings.is_empty() {
            self.shard.return_foreign_buffers();
        }
        leftover |= self.flush().1;
        if let Some(batch) = batch {
            self.submitted = self.io.now();
            self.storage.submit(batch);
            self.io.wake_storage();
        }
        while let Some(migrating) = self.shard.next_migrating() {
            self.detach(migrating);
        }
        self.shard.submit_to_group_store();
        self.leftover = leftover;
        activity.unwrap_or("reading and writing sockets")
    }

    #[inline]
    fn renew_budget(&mut self) {
        self.shard.renew_budget();
        self.io.on_new_budget(&mut self.shard);
    }

    /// Queues the reads and writes that the events make possible. The later steps do them.
    #[inline]
    fn record_events(&mut self, events: impl Iterator<Item = Event>, now: Time) {
        for event in events {
            match event {
                Event::Woken => self.may_have_commands = true,
                Event::Listener => self.io.on_listener_event(now),
                Event::Socket { token, readiness } => {
                    // It may be a link's. Also, a socket that has moved away has events if it could not be deregistered.
                    let Some(socket) = self.sockets.get_mut(token) else {
                        self.links.iter_mut().for_each(|links| links.on_event(token, readiness, &mut self.shard));
                        continue;
                    };
                    if socket.on_event(readiness) {
                        self.unflushed.push(socket.id);
                    }
                    self.queue_read(token);
                }
            }
        }
        self.unflushed.drain(..).for_each(|id| self.shard.request_flush(id));
    }

    #[inline]
    fn queue_read(&mut self, token: usize) {
        let socket = &mut self.sockets[token];
        if socket.is_readable && !socket.is_in_read_queue {
            socket.is_in_read_queue = true;
            self.read_queue.push_back((token, self.arrived));
        }
    }

    /// Reads each queued socket once, for as long as the budget lasts. Also returns since when the oldest input had waited,
    /// or [`Time::NEVER`] if there was none.
    #[inline]
    fn read_sockets(&mut self) -> (Time, Leftover) {
        let mut oldest_input = Time::NEVER;
        for _ in 0..self.read_queue.len().min(READS_MAX) {
            let (token, arrived) = self.read_queue.pop_front().expect("each round takes one token");
            // The socket may have closed or moved away since it was queued.
            let Some(socket) = self.sockets.get_mut(token) else { continue };
            socket.is_in_read_queue = false;
            match self.shard.socket_action(socket.id) {
                SocketAction::Read | SocketAction::Finish => {
                    let limit = self.io.read_limit().min(self.buffer.len());
                    match socket.read(&mut self.buffer[..limit], &mut self.shard) {
                        Ok(len) => {
                            if len > 0 {
                                oldest_input = oldest_input.min(arrived);
                            }
                            self.shard.receive(socket.id, &self.buffer[..len]);
                            self.queue_read(token);
                        }
                        Err(_) => self.close(token),
                    }
                }
                SocketAction::Blocked if socket.is_closed_by_peer => self.close(token),
                // The socket stays readable, and `flush` queues it again when the shard wants more input.
                SocketAction::Wait | SocketAction::Blocked => {}
                SocketAction::Close => self.close(token),
            }
            if self.shard.is_budget_spent() {
                break;
            }
        }
        (oldest_input, Leftover(!self.read_queue.is_empty()))
    }

    #[inline]
    fn receive_commands(&mut self) {
        if !self.rings.is_empty() {
            self.renew_budget();
            // The rings share one budget. If the same one always came first, it could starve the others.
            self.rings.rotate_left(1);
            self.rings.iter_mut().for_each(|rings| rings.receive(&mut self.shard));
        }
    }

    #[inline]
    fn receive_storage_result(&mut self, now: Time) {
        if let Some((batch, took)) = self.storage.take_result() {
            self.last_traffic = now;
            if let Some(took) = took {
                self.shard.meters().syncs.saturating_record(took.as_nanos() as u64);
                // `took` leaves out the wait for a sync of the store's own upkeep, and `now` is only the turn's start.
                let ended = now.max(self.submitted + took);
                if ended - self.submitted >= WAIT_MIN {
                    let cause = Cause::SlowSync { reactor: Some(self.index) };
                    self.stalls.report(Stall::new(self.submitted, ended, cause));
                }
            }
            self.shard.finish_batch(batch);
        }
        while let Some(answer) = self.storage.take_answer() {
            self.shard.on_store_answer(answer);
        }
    }

    /// Sends commands to other reactors, and then output to sockets. Also returns whether there was any output.
    ///
    /// The shard lists the connections that have output, or whose sockets it wants treated differently. Those that this
    /// call does not reach stay on that list, and count as the shard's work.
    #[inline]
    fn flush(&mut self) -> (bool, Leftover) {
        self.rings.iter_mut().for_each(|rings| rings.send(&mut self.shard));
        // What goes to another node has further to go than what goes to a client.
        if let Some(links) = &mut self.links {
            links.flush(&mut self.shard);
        }
        let (mut has_written, mut leftover) = (false, Leftover(false));
        // The stopwatch is read only between two writes, which a lone message never pays for.
        let mut ends_at = None;
        for _ in 0..self.io.write_limit() {
            if has_written && self.shard.has_any_to_flush() {
                let now = self.shard.read_stopwatch();
                if now >= *ends_at.get_or_insert(now + TURN_TIME) {
                    break;
                }
            }
            let Some((id, token)) = self.shard.next_to_flush() else { break };
            let Some((token, socket)) =
                token.and_then(|token| Some((token, self.sockets.get_mut(token).filter(|it| it.id == id)?)))
            else {
                // A connection outlives its socket while it cleans up. Its output is discarded.
                self.shard.flush(id, |output| output.advance(output.len()));
                continue;
            };
            let mut result = Ok(false);
            let socket_action = self.shard.flush(id, |output| {
                has_written |= !output.is_empty();
                result = socket.write(output);
            });
            match (result, socket_action) {
                (Err(_), _) | (_, SocketAction::Close) => self.close(token),
                (Ok(has_more), _) => {
                    if socket_action == SocketAction::Finish {
                        socket.finish();
                    }
                    if has_more {
                        self.unflushed.push(id);
                        leftover = Leftover(true);
                    }
                    let wants_read = socket_action != SocketAction::Wait
                        && (socket_action != SocketAction::Blocked || socket.is_closed_by_peer);
                    if wants_read && socket.is_readable {
                        self.queue_read(token);
                        leftover = Leftover(true);
                    }
                }
            }
        }
        (has_written, leftover)
    }

    fn close(&mut self, token: usize) {
        let id = self.sockets.remove(token).id;
        self.shard.spend_on_socket();
        self.shard.hang_up(id);
    }

    /// Runs commands from the inbox for as long as the budget lasts.
    #[inline]
    fn run_control_commands(&mut self) -> Leftover {
        if !self.may_have_commands {
            return Leftover(false);
        }
        self.renew_budget();
        while self.may_have_commands && !self.shard.is_budget_spent() {
            match self.inbox.try_recv() {
                Ok(ControlCommand::ToShard(command)) => {
                    if matches!(command, ExternalCommand::Stop) {
                        self.io.close_listeners();
                    }
                    self.shard.receive_external(command);
                }
                Ok(ControlCommand::Listen(listener)) => self.io.listen(listener),
                Ok(ControlCommand::CloseListeners) => self.io.close_listeners(),
                Ok(ControlCommand::Accept(accepted)) => self.add_connection(accepted),
                Ok(ControlCommand::AcceptLink(stream, link)) => self.add_link(stream, link),
                Ok(ControlCommand::Attach(arrival)) => self.attach(arrival.0, arrival.1),
                Ok(ControlCommand::UseDialler(dialler)) => self.links = Some(Box::new(LinkSockets::new(dialler))),
                Ok(ControlCommand::Link(arrival)) => {
                    let links = self.links.as_mut().expect("the dialler comes first");
                    links.on_arrival(*arrival, &mut self.io, &mut self.shard);
                }
                Err(_) => self.may_have_commands = false,
            }
        }
        Leftover(self.may_have_commands)
    }

    /// Hands new connections to the reactors in rotation. If more are waiting, [`Io::next_accept`] is due at once.
    #[inline]
    fn accept(&mut self, now: Time) {
        for _ in 0..ACCEPTS_MAX {
            let Some(accepted) = self.io.accept(now) else { return };
            let handle = &self.handles[self.next_reactor];
            self.next_reactor = (self.next_reactor + 1) % self.handles.len();
            if Arc::ptr_eq(handle, &self.own_handle) {
                self.add_connection(accepted);
            } else {
                handle.send(ControlCommand::Accept(accepted));
            }
        }
    }

    /// If any of this fails, the stream is dropped, which closes the connection before the shard knows of it.
    fn add_connection(&mut self, Accepted { mut stream, remote, tls, reached_file_limit }: Accepted<I::Stream>) {
        let (tls_stream, tls) = tls.map(|(stream, info)| (stream, Box::new(info))).unzip();
        let reached_file_limit = reached_file_limit.and_then(|limit| limit.try_into().ok());
        let entry = self.sockets.vacant_entry();
        let registered = self.io.register(&mut stream, entry.key());
        self.shard.spend_on_socket();
        // These fail if the client has already gone.
        if let Ok(local) = registered.and_then(|()| stream.set_nodelay()).and_then(|()| stream.local_addr()) {
            let id = self.shard.accept(SocketInfo { remote, local, tls, reached_file_limit }, entry.key());
            entry.insert(Socket::new(stream, id, tls_stream));
        }
    }

    fn add_link(&mut self, mut stream: I::Stream, link: LocalLink) {
        let entry = self.sockets.vacant_entry();
        self.shard.spend_on_socket();
        if self.io.register(&mut stream, entry.key()).is_ok() {
            let id = self.shard.accept_link(link, entry.key());
            entry.insert(Socket::new(stream, id, None));
        }
    }

    /// Sends a connection, with its socket, to the reactor that it moves to.
    fn detach(&mut self, migrating: MigratingConnection) {
        let mut socket = self.sockets.remove(migrating.token);
        self.io.deregister(&mut socket.stream);
        self.handles[usize::from(migrating.to)].send(ControlCommand::Attach(Box::new((socket, migrating))));
    }

    fn attach(&mut self, mut socket: Socket<I::Stream>, migrating: MigratingConnection) {
        let token = self.sockets.vacant_key();
        let registered = self.io.register(&mut socket.stream, token);
        // It may have been in the other reactor's read queue. If the flag stayed set, it would never be queued here.
        socket.is_in_read_queue = false;
        self.sockets.insert(socket);
        let id = self.shard.attach(migrating, token);
        debug_assert_eq!(id, self.sockets[token].id, "a connection moves with its own socket");
        if registered.is_err() {
            self.close(token);
        }
    }
}
