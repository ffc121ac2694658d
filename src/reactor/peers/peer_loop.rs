//! What the peer thread does when it wakes. It has no timer of its own, so it sleeps while no handshake is under way.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::net::SocketAddr;
use std::sync::{Arc, mpsc};
use std::task::Poll;
use std::time::Duration;

use super::connection::{Connection, Progress, socket_failure};
use super::dial::{Callback, Dial, Requester, Target};
use super::{PeerConfig, PeerIo, Report};
use crate::cluster::handshake::{Handshake, Milestone};
use crate::cluster::{CloseCause, Hello, Identity, LinkKind, Refuse, RefuseReason, Side, Standing, View, links};
use crate::ids::ProcessId;
use crate::reactor::handle::ControlCommand;
use crate::reactor::io::{Event, Io};
use crate::reactor::link_sockets::{Arrival, Dialler, Established};
use crate::reactor::rings::Handles;
use crate::time::Time;

/// The time of one handshake. Waiting for a name to be resolved, or for other dials, has as much.
pub const HANDSHAKE_TIME: Duration = Duration::from_secs(5);
/// How many accepted connections may be in their handshakes.
pub const INCOMING_MAX: usize = 128;
/// How many data and management links to one peer are dialled at a time. The other kinds never wait for these.
const BULK_DIALS_MAX: usize = 6;
/// How many connections are accepted in one turn. A crowd then cannot push out a peer that has had no turn yet.
const ACCEPTS_MAX: usize = 8;
const LOG_INTERVAL: Duration = Duration::from_secs(10);

/// Takes the management links that peers open.
type ManagementSink<S> = Box<dyn Fn(Established<S>)>;

/// A connection that was accepted.
struct Incoming<S> {
    connection: Connection<S>,
    from: SocketAddr,
    deadline: Time,
    /// Once the opener's Hello has been answered: that Hello and who this node said that it is, or the refusal.
    answer: Option<Result<(Hello, Identity), Refuse>>,
}

/// A dial that has begun.
struct Outgoing<S> {
    dial: Dial<S>,
    /// There is none while a name is being resolved.
    connection: Option<Connection<S>>,
    deadline: Time,
    /// Who this node said that it is, once it has.
    own: Option<Identity>,
}

pub struct PeerLoop<I: Io, P> {
    pub io: P,
    config: PeerConfig,
    waker: Arc<I::Waker>,
    /// Reactors hold the other end.
    requests: (mpsc::Sender<links::Dial>, mpsc::Receiver<links::Dial>),
    reactors: Option<Handles<I>>,
    management: Option<ManagementSink<I::Stream>>,

    /// By token, like the next. Tokens only rise, so the first is the oldest.
    incoming: BTreeMap<usize, Incoming<I::Stream>>,
    outgoing: BTreeMap<usize, Outgoing<I::Stream>>,
    next_token: usize,
    /// The dials that have not begun, each with the time when it was first found waiting.
    waiting: VecDeque<(Dial<I::Stream>, Option<Time>)>,
    last_serial: u64,
    /// For each link that peers open to reactors: the process and the serial of the last one that was taken.
    accepted_serials: BTreeMap<Target, (ProcessId, u64)>,
    /// By name. It is tried first, so that an address that a peer has left does not delay every dial.
    last_good_address: BTreeMap<Arc<str>, Arc<str>>,

    /// How many accepted connections have failed since that was last logged.
    unlogged_failures: u64,
    /// When a failure may next be logged: for the dials to a peer, and under no name for all that is accepted.
    next_log: BTreeMap<Option<Arc<str>>, Time>,
}

impl<I: Io, P: PeerIo<Stream = I::Stream>> PeerLoop<I, P> {
    /// `waker` gives this loop an [`Event::Woken`].
    pub fn new(io: P, waker: impl Into<Arc<I::Waker>>, config: PeerConfig) -> Self {
        Self {
            io,
            config,
            waker: waker.into(),
            requests: mpsc::channel(),
            reactors: None,
            management: None,
            incoming: BTreeMap::new(),
            outgoing: BTreeMap::new(),
            next_token: 0,
            waiting: VecDeque::new(),
            last_serial: 0,
            accepted_serials: BTreeMap::new(),
            last_good_address: BTreeMap::new(),
            unlogged_failures: 0,
            next_log: BTreeMap::new(),
        }
    }

    /// From now on reactors can dial, and get the links that are for them.
    pub fn serve_reactors(&mut self, reactors: Handles<I>) {
        for (reactor, handle) in (0..).zip(reactors.iter()) {
            let dialler = Dialler { reactor, requests: self.requests.0.clone(), waker: self.waker.clone() };
            handle.send(ControlCommand::UseDialler(dialler));
        }
        self.reactors = Some(reactors);
    }

    pub fn accept_management(&mut self, take: ManagementSink<I::Stream>) {
        self.management = Some(take);
    }

    pub fn dial_management(&mut self, name: Arc<str>, reply: Callback<I::Stream>) {
        self.queue_dial(Target::without_reactors(name, LinkKind::Management), Requester::Management(reply));
    }

    /// Asks a peer for its Hello, unless that is under way.
    pub fn probe(&mut self, name: Arc<str>, address: Arc<str>) {
        let target = Target::without_reactors(name, LinkKind::Probe);
        let dials = self.outgoing.values().map(|it| &it.dial).chain(self.waiting.iter().map(|(dial, _)| dial));
        if !dials
            .filter(|it| it.target == target)
            .any(|it| matches!(&it.requester, Requester::Probe(at) if *at == address))
        {
            self.queue_dial(target, Requester::Probe(address));
        }
    }

    /// When a turn is needed even if no event comes.
    pub fn next_deadline(&self) -> Time {
        let waiting = self.waiting.iter().map(|(_, since)| since.map_or(Time::EARLIEST, |it| it + HANDSHAKE_TIME));
        let begun = self.incoming.values().map(|it| it.deadline).chain(self.outgoing.values().map(|it| it.deadline));
        waiting.chain(begun).fold(self.io.next_accept(), Time::min)
    }

    pub fn turn(&mut self, events: impl Iterator<Item = Event>, now: Time) {
        for event in events {
            match event {
                Event::Listener => self.io.on_listener_event(now),
                Event::Socket { token, .. } => self.advance(token, now),
                Event::Woken => {
                    let resolving = self.outgoing.iter().filter(|(_, it)| it.connection.is_none());
                    let tokens: Vec<_> = resolving.map(|(token, _)| *token).collect();
                    tokens.into_iter().for_each(|token| self.advance(token, now));
                }
            }
        }
        self.take_requests();
        self.end_overdue(now);
        self.begin_dials(now);
        for _ in 0..ACCEPTS_MAX {
            let Some((stream, from)) = self.io.accept(now) else { break };
            self.begin_incoming(stream, from, now);
        }
    }

    /// An event may be for a socket that has gone.
    fn advance(&mut self, token: usize, now: Time) {
        if let Some(incoming) = self.incoming.remove(&token) {
            self.advance_incoming(token, incoming, now);
        } else if let Some(outgoing) = self.outgoing.remove(&token) {
            self.advance_outgoing(token, outgoing, now);
        }
    }

    fn end_overdue(&mut self, now: Time) {
        let overdue: Vec<_> = self.incoming.extract_if(.., |_, it| it.deadline <= now).collect();
        overdue.into_iter().for_each(|(_, it)| self.on_incoming_failure(it.from, &CloseCause::TimedOut, now));
        let overdue: Vec<_> = self.outgoing.extract_if(.., |_, it| it.deadline <= now).collect();
        for (_, Outgoing { mut dial, connection, .. }) in overdue {
            if connection.is_none() {
                dial.skip_address();
            }
            dial.note_failure(CloseCause::TimedOut);
            self.try_next_address(dial, now + HANDSHAKE_TIME, now);
        }
    }

    fn new_token(&mut self) -> usize {
        self.next_token += 1;
        self.next_token
    }

    /// Appends this node's Hello to a handshake's output.
    fn say_hello(&self, handshake: &mut Handshake, view: &View, target: &Target, serial: u64) {
        let hello = Hello::own(&self.config.status, view, &self.config.listed, target.kind, serial);
        Hello { reactor: target.own_reactor, other_reactor: target.other_reactor, ..hello }
            .write(&mut handshake.output);
    }

    fn send_to_reactor(&self, reactor: u16, arrival: Arrival<I::Stream>) {
        let reactors = self.reactors.as_ref().expect("links for reactors begin only once there are some");
        reactors[usize::from(reactor)].send(ControlCommand::Link(Box::new(arrival)));
    }

    fn may_log(&mut self, name: Option<Arc<str>>, now: Time) -> bool {
        let next = self.next_log.entry(name).or_default();
        let is_due = *next <= now;
        if is_due {
            *next = now + LOG_INTERVAL;
        }
        is_due
    }
}

/// The acceptor's side.
impl<I: Io, P: PeerIo<Stream = I::Stream>> PeerLoop<I, P> {
    fn begin_incoming(&mut self, mut stream: I::Stream, from: SocketAddr, now: Time) {
        let token = self.new_token();
        let handshake = Handshake::new(Side::Acceptor, self.config.status.name.clone(), self.io.random());
        let registered = self.io.register(&mut stream, token).map_err(|error| socket_failure(&error));
        match registered.and_then(|()| Connection::accepted(stream, handshake, &self.config)) {
            Ok(connection) => {
                let incoming = Incoming { connection, from, deadline: now + HANDSHAKE_TIME, answer: None };
                self.advance_incoming(token, incoming, now);
            }
            Err(cause) => self.on_incoming_failure(from, &cause, now),
        }
        if self.incoming.len() > INCOMING_MAX {
            self.make_room(now);
        }
    }

    /// Closes the oldest handshake from the address that has most, so that a stranger's crowd pushes out only its own.
    fn make_room(&mut self, now: Time) {
        let mut by_address = BTreeMap::new();
        for (token, incoming) in &self.incoming {
            by_address.entry(incoming.from.ip()).or_insert((0, Reverse(*token))).0 += 1;
        }
        let (_, Reverse(oldest)) = by_address.into_values().max().expect("there are too many");
        let from = self.incoming.remove(&oldest).expect("it was just found").from;
        self.on_incoming_failure(from, &CloseCause::Closed("too many handshakes are under way"), now);
    }

    fn advance_incoming(&mut self, token: usize, mut incoming: Incoming<I::Stream>, now: Time) {
        let result = loop {
            match incoming.connection.advance(&self.config.secret) {
                Ok(Progress::WouldBlock) => return drop(self.incoming.insert(token, incoming)),
                Ok(Progress::Reached(Milestone::Hello(peer))) => {
                    self.config.status.note_peer_version(incoming.connection.handshake.offered_version());
                    incoming.answer = Some(self.answer(*peer, &mut incoming.connection.handshake));
                }
                Ok(Progress::Reached(Milestone::Proved)) => unreachable!("only an opener is told"),
                Ok(Progress::Done) => break incoming.answer.expect("it has had a Hello").map_err(CloseCause::Rejected),
                // That is how load balancers and monitors look whether a port is open.
                Err(_) if incoming.connection.bytes_read == 0 => return,
                Err(cause) => break Err(cause),
            }
        };
        self.io.deregister(&mut incoming.connection.stream);
        match result.and_then(|(peer, own)| incoming.connection.finish(peer, own)) {
            Ok(established) => self.hand_over(established),
            Err(cause) => self.on_incoming_failure(incoming.from, &cause, now),
        }
    }

    fn answer(&mut self, peer: Hello, handshake: &mut Handshake) -> Result<(Hello, Identity), Refuse> {
        let (name, view) = (&self.config.status.name, self.config.status.view());
        if view.identity.member.is_none() && peer.identity.standing == Standing::Member && peer.name != *name {
            self.io.report(Report::MemberDialled(peer.clone()));
        }
        let verdict = peer.check(name, &view).and_then(|()| self.check_owner(&peer));
        verdict.inspect_err(|refuse| refuse.write(&mut handshake.output))?;
        self.say_hello(handshake, &view, &Target::of(&peer), peer.serial);
        Ok((peer, view.identity))
    }

    /// Whether somebody is there to take the link.
    fn check_owner(&self, peer: &Hello) -> Result<(), Refuse> {
        let has_reactor = self.reactors.as_ref().is_some_and(|all| usize::from(peer.other_reactor) < all.len());
        let text = match peer.kind {
            LinkKind::Probe => return Ok(()),
            LinkKind::Management if self.management.is_some() => return Ok(()),
            LinkKind::Management => "its management API is not running",
            _ if !has_reactor => "it has no such reactor running",
            _ if self.is_superseded(peer) => "it has taken a later link",
            _ => return Ok(()),
        };
        Err(Refuse { reason: RefuseReason::NotYet, text: text.into() })
    }

    fn is_superseded(&self, peer: &Hello) -> bool {
        let last = self.accepted_serials.get(&Target::of(peer));
        last.is_some_and(|&(process, serial)| process == peer.process && serial > peer.serial)
    }

    fn hand_over(&mut self, established: Established<I::Stream>) {
        let peer = &established.peer;
        match peer.kind {
            LinkKind::Probe => {}
            LinkKind::Management => self.management.as_ref().expect("it would have been refused")(established),
            // A later link has passed it while its answer was being written, and must not be replaced by it.
            _ if self.is_superseded(peer) => {}
            _ => {
                self.accepted_serials.insert(Target::of(peer), (peer.process, peer.serial));
                self.send_to_reactor(peer.other_reactor, Arrival::Accepted(established));
            }
        }
    }

    fn on_incoming_failure(&mut self, from: SocketAddr, cause: &CloseCause, now: Time) {
        if cause.refuse_reason() == Some(RefuseReason::NotYet) {
            return;
        }
        self.unlogged_failures += 1;
        if self.may_log(None, now) {
            let (failures, error) = (mem::take(&mut self.unlogged_failures), cause.to_string());
            if cause.refuse_reason() == Some(RefuseReason::OtherCluster) {
                tracing::error!(%from, error, failures, "a node of another cluster has connected");
            } else {
                tracing::warn!(%from, error, failures, "closing a connection to the peer port");
            }
        }
    }
}

/// The opener's side.
impl<I: Io, P: PeerIo<Stream = I::Stream>> PeerLoop<I, P> {
    fn take_requests(&mut self) {
        while let Ok(links::Dial { key, link, own_reactor }) = self.requests.1.try_recv() {
            let target = Target { name: link.name, kind: link.kind, own_reactor, other_reactor: link.reactor };
            // The reactor has given up any earlier dial for this link, and waits for no answer to it.
            self.outgoing.retain(|_, earlier| earlier.dial.target != target);
            self.waiting.retain(|(earlier, _)| earlier.target != target);
            self.queue_dial(target, Requester::Reactor(key));
        }
    }

    fn queue_dial(&mut self, target: Target, requester: Requester<I::Stream>) {
        let view = self.config.status.view();
        let mut addresses = match &requester {
            Requester::Probe(address) => vec![address.clone()],
            _ => view.peer_named(&target.name).map(|peer| peer.addresses.clone()).unwrap_or_default(),
        };
        addresses.sort_by_key(|address| Some(address) != self.last_good_address.get(&target.name));
        self.last_serial += 1;
        self.waiting.push_back((Dial::new(target, requester, self.last_serial, addresses), None));
    }

    fn begin_dials(&mut self, now: Time) {
        let is_bulk = |target: &Target| matches!(target.kind, LinkKind::Data | LinkKind::Management);
        for (dial, since) in mem::take(&mut self.waiting) {
            let targets = self.outgoing.values().map(|other| &other.dial.target);
            let ahead = targets.filter(|other| other.name == dial.target.name && is_bulk(other)).count();
            let since = since.unwrap_or(now);
            if !is_bulk(&dial.target) || ahead < BULK_DIALS_MAX {
                self.try_next_address(dial, now + HANDSHAKE_TIME, now);
            } else if now < since + HANDSHAKE_TIME {
                self.waiting.push_back((dial, Some(since)));
            } else {
                self.finish_dial(dial, Err(CloseCause::TimedOut), now);
            }
        }
    }

    /// `resolve_by` ends the wait for a name.
    fn try_next_address(&mut self, mut dial: Dial<I::Stream>, resolve_by: Time, now: Time) {
        let token = self.new_token();
        let (connection, deadline) = loop {
            match dial.next_address(&mut self.io, now) {
                Poll::Pending => break (None, resolve_by),
                Poll::Ready(Err(cause)) => return self.finish_dial(dial, Err(cause), now),
                Poll::Ready(Ok(address)) => match self.connect(&dial, address, token) {
                    // Its first event says that it has connected, or has failed to.
                    Ok(connection) => break (Some(connection), now + HANDSHAKE_TIME),
                    Err(cause) => dial.note_failure(cause),
                },
            }
        };
        self.outgoing.insert(token, Outgoing { dial, connection, deadline, own: None });
    }

    fn connect(
        &mut self,
        dial: &Dial<I::Stream>,
        address: SocketAddr,
        token: usize,
    ) -> Result<Connection<I::Stream>, CloseCause> {
        let mut stream = self.io.connect(address).map_err(|error| socket_failure(&error))?;
        self.io.register(&mut stream, token).map_err(|error| socket_failure(&error))?;
        let handshake = Handshake::new(Side::Opener, dial.target.name.clone(), self.io.random());
        Connection::dialled(stream, handshake, dial.address(), &self.config)
    }

    fn advance_outgoing(&mut self, token: usize, outgoing: Outgoing<I::Stream>, now: Time) {
        let Outgoing { mut dial, connection, deadline, mut own } = outgoing;
        let Some(mut connection) = connection else { return self.try_next_address(dial, deadline, now) };
        let result = loop {
            match connection.advance(&self.config.secret) {
                Ok(Progress::WouldBlock) => {
                    self.outgoing.insert(token, Outgoing { dial, connection: Some(connection), deadline, own });
                    return;
                }
                Ok(Progress::Reached(Milestone::Proved)) => {
                    let view = self.config.status.view();
                    self.say_hello(&mut connection.handshake, &view, &dial.target, dial.serial);
                    own = Some(view.identity);
                }
                Ok(Progress::Reached(Milestone::Hello(peer))) => break Ok(*peer),
                Ok(Progress::Done) => unreachable!("it has stopped at the Hello"),
                Err(cause) => break Err(cause),
            }
        };
        self.io.deregister(&mut connection.stream);
        let result = result.and_then(|peer| {
            dial.check_answer(&peer)?;
            peer.check(&self.config.status.name, &self.config.status.view()).map_err(CloseCause::Rejected)?;
            connection.finish(peer, own.expect("its own Hello went first"))
        });
        match result {
            Ok(established) => {
                self.last_good_address.insert(dial.target.name.clone(), dial.address().clone());
                self.finish_dial(dial, Ok(established), now);
            }
            Err(cause) => {
                dial.note_failure(cause);
                self.try_next_address(dial, now + HANDSHAKE_TIME, now);
            }
        }
    }

    fn finish_dial(&mut self, dial: Dial<I::Stream>, result: Result<Established<I::Stream>, CloseCause>, now: Time) {
        let Dial { target, requester, .. } = dial;
        if let Err(cause) = &result {
            self.log_failed_dial(&target, cause, now);
        }
        match requester {
            Requester::Probe(_) => self.io.report(Report::Probed(target.name, result.map(|it| it.peer))),
            Requester::Reactor(key) => self.send_to_reactor(target.own_reactor, Arrival::Dialled(key, result)),
            Requester::Management(reply) => reply(result),
        }
    }

    /// A peer that is merely away is logged when its state changes, and a probe by whoever waits for it.
    fn log_failed_dial(&mut self, target: &Target, cause: &CloseCause, now: Time) {
        let is_away = matches!(cause, CloseCause::ConnectionRefused | CloseCause::TimedOut)
            || cause.refuse_reason() == Some(RefuseReason::NotYet);
        if !is_away && target.kind != LinkKind::Probe && self.may_log(Some(target.name.clone()), now) {
            let (peer, error) = (&*target.name, cause.to_string());
            if cause.refuse_reason() == Some(RefuseReason::OtherCluster) {
                tracing::error!(peer, error, "a peer belongs to another cluster");
            } else {
                tracing::warn!(peer, error, "cannot open a link to a peer");
            }
        }
    }
}
