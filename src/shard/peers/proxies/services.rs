//! What all of a reactor's proxies share: their links, and what is known of each peer that they publish to.

use std::collections::BTreeMap;
use std::time::Duration;

use super::fences::Fences;
use crate::cluster::{LinkKind, PeerState, PeerView};
use crate::collections::Timers;
use crate::context::{Outboxes, PauseReason, PausedPublishers, ShardContext};
use crate::ids::{ConnectionId, LinkKey, NodeNumber, ProxyKey, QueueKey};
use crate::queue::Origin;
use crate::queue::remote::Loopback;
use crate::queue::remote::frames::GatewayFrame;
use crate::queue::remote::transfer::Receiver;
use crate::shard::peers::credit;
use crate::shard::queues::Queues;
use crate::time::Time;

/// A link without a session is closed after this long, and so is a session that is not used.
pub const IDLE_MAX: Duration = Duration::from_secs(60);
/// During a stop, a link that brings nothing for this long is closed, so that nobody waits for it.
pub const STOPPING_SILENCE_MAX: Duration = Duration::from_secs(2);
/// How much a node publishes to a peer during one alarm there. Which peer a publish feeds is known only after routing, so
/// the first of each connection still goes. Without a limit, clients that keep reconnecting would defeat the alarm.
/// In seeded tests a message counts as up to 2,048 times its size.
const BYTES_IN_ALARM_MAX: usize = if cfg!(test) { usize::MAX / 2 } else { 64 << 20 };

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    Proxy(ProxyKey),
    Link(LinkKey),
}

pub struct ProxyLink {
    node: NodeNumber,
    reactor: u16,
    pub sessions: BTreeMap<u32, ProxyKey>,
    last_session: u32,
    pub receiver: Receiver<GatewayFrame>,
    /// When a frame last came, a session began or ended, or the stop began.
    pub last_heard: Time,
    armed: Time,
}

/// What has been published to a peer during its alarm.
struct Alarm {
    bytes: usize,
    /// By queue, since its publishers go on if it is replicated and its leader moves.
    blocked: BTreeMap<QueueKey, PausedPublishers>,
}

struct Peer {
    /// The weight that its gateways have not credited, including what proxies keep until they can send it. Each proxy
    /// counts only up to its share.
    uncredited: usize,
    links: usize,
    /// The limit on that weight when somebody was last paused for it.
    window: usize,
    paused: PausedPublishers,
    alarm: Option<Alarm>,
}

#[derive(Default)]
pub struct ProxyServices {
    pub links: BTreeMap<LinkKey, ProxyLink>,
    peers: BTreeMap<NodeNumber, Peer>,
    pub fences: Fences,
    pub timers: Timers<Timer>,
    /// The weight of the messages that proxies keep.
    pub kept_bytes: usize,
    pub is_stopping: bool,
    /// A proxy has found no leader for a while, and keeps dead letters.
    pub has_stalled_dead_letters: bool,
    /// The highest sequence number that a proxy has reached before it went. A new one begins above it.
    pub last_sequence: u64,
    #[cfg(test)]
    pub searches_given_up: usize,
    #[cfg(test)]
    pub results_received: usize,
}

/// All that a proxy's actor works with, beside its own state.
pub struct Context<'a> {
    pub shard: &'a mut ShardContext,
    pub queues: &'a Queues,
    pub services: &'a mut ProxyServices,
}

/// A peer, unless it is down or has been removed.
#[inline]
pub fn living_peer(node: NodeNumber, shard: &ShardContext) -> Option<&PeerView> {
    shard.cluster().view.peer(node).filter(|peer| peer.state != PeerState::Down)
}

impl Context<'_> {
    #[inline]
    pub fn link_window(&self) -> usize {
        credit::link_window(self.queues.memory_budget(), self.services.links.len())
    }
}

impl ProxyLink {
    fn new(node: NodeNumber, reactor: u16, now: Time) -> Self {
        let (sessions, receiver) = Default::default();
        Self { node, reactor, sessions, last_session: 0, receiver, last_heard: now, armed: Time::NEVER }
    }
}

impl Peer {
    fn new() -> Self {
        Self { uncredited: 0, links: 0, window: 0, paused: PausedPublishers::new(PauseReason::Backlog), alarm: None }
    }

    /// The paused publishers go on, since they wait for half of a window that no longer holds. Each link's gateways may
    /// keep some credit unreported, so with more links that half might never be reached.
    fn count_links(&mut self, change: isize, outboxes: &mut Outboxes) {
        self.links = self.links.checked_add_signed(change).expect("a link is removed only once");
        self.paused.resume(usize::MAX, outboxes);
    }
}

impl ProxyServices {
    #[inline]
    fn peer(&mut self, node: NodeNumber) -> &mut Peer {
        self.peers.entry(node).or_insert_with(Peer::new)
    }

    /// Begins a session on the link to one of a peer's reactors, which is dialled if there is none. That peer is not down.
    /// With this node, it is on the loopback.
    pub fn add_session(
        &mut self,
        proxy: ProxyKey,
        node: NodeNumber,
        reactor: u16,
        shard: &mut ShardContext,
    ) -> (LinkKey, u32) {
        let key = if shard.node_number() == Some(node) { Loopback::key() } else { self.link_to(node, reactor, shard) };
        let link = self.links.entry(key).or_insert_with(|| ProxyLink::new(node, reactor, shard.now));
        // Only the loopback's numbers run out, and begin again.
        link.last_session = link.last_session.wrapping_add(1);
        while link.sessions.contains_key(&link.last_session) {
            link.last_session = link.last_session.wrapping_add(1);
        }
        link.sessions.insert(link.last_session, proxy);
        (key, link.last_session)
    }

    fn link_to(&mut self, node: NodeNumber, reactor: u16, shard: &mut ShardContext) -> LinkKey {
        let peer = living_peer(node, shard).expect("the caller has looked");
        let (name, reactor) = (peer.name.clone(), reactor % peer.reactors.unwrap_or(1).max(1));
        let is_usable = |link: &ProxyLink| (link.node, link.reactor) == (node, reactor) && link.last_session < u32::MAX;
        self.links.iter().find(|(_, link)| is_usable(link)).map(|(key, _)| *key).unwrap_or_else(|| {
            let key = shard.cluster_mut().links.dial(&name, LinkKind::Data, reactor);
            self.links.insert(key, ProxyLink::new(node, reactor, shard.now));
            self.peer(node).count_links(1, &mut shard.outboxes);
            self.arm(key);
            key
        })
    }

    pub fn remove_session(&mut self, key: LinkKey, session: u32, now: Time) {
        if let Some(link) = self.links.get_mut(&key) {
            link.sessions.remove(&session);
            if link.sessions.is_empty() {
                link.last_heard = now;
                self.arm(key);
            }
        }
    }

    /// When a link is to be closed, unless something happens.
    fn deadline(&self, link: &ProxyLink) -> Time {
        match () {
            () if self.is_stopping => link.last_heard + STOPPING_SILENCE_MAX,
            () if link.sessions.is_empty() => link.last_heard + IDLE_MAX,
            () => Time::NEVER,
        }
    }

    fn arm(&mut self, key: LinkKey) {
        if key == Loopback::key() {
            return;
        }
        let deadline = self.deadline(&self.links[&key]);
        self.timers.arm(Timer::Link(key), &mut self.links.get_mut(&key).expect("it has been found").armed, deadline);
    }

    pub fn on_link_timer(&mut self, key: LinkKey, shard: &mut ShardContext) {
        self.links.get_mut(&key).expect("a link takes its timer with it").armed = Time::NEVER;
        if self.deadline(&self.links[&key]) <= shard.now {
            shard.cluster_mut().links.close(key, "it is not in use");
        } else {
            self.arm(key);
        }
    }

    pub fn begin_stop(&mut self, now: Time) {
        self.is_stopping = true;
        self.links.values_mut().for_each(|link| link.last_heard = now);
        Vec::from_iter(self.links.keys().copied()).into_iter().for_each(|key| self.arm(key));
    }

    /// Returns the proxies that had sessions on it.
    pub fn remove_link(&mut self, key: LinkKey, shard: &mut ShardContext) -> impl Iterator<Item = ProxyKey> + use<> {
        let mut link = self.links.remove(&key).expect("only proxies dial data links");
        self.timers.disarm(Timer::Link(key), &mut link.armed);
        self.peer(link.node).count_links(-1, &mut shard.outboxes);
        link.sessions.into_values()
    }

    /// Whether a publish may go to a queue on a node. Its connection is blocked if that is a peer with an alarm.
    #[inline]
    pub fn admit(
        &mut self,
        node: NodeNumber,
        queue: QueueKey,
        weight: usize,
        origin: Origin,
        shard: &mut ShardContext,
    ) -> bool {
        // A connection knows its own node's alarms.
        let Some(view) = shard.cluster().view.peer(node) else { return shard.node_number() == Some(node) };
        // A dead letter is better off waiting in its queue, where it holds up no others.
        if view.state != PeerState::Up && origin.is_republish() {
            return false;
        }
        let (memory, disk) = (view.has_memory_alarm, view.has_disk_alarm);
        if !memory && !disk {
            return true;
        }
        let blocked = || PausedPublishers::new(PauseReason::PeerAlarm { node, memory, disk });
        let alarm = self.peer(node).alarm.get_or_insert_with(|| Alarm { bytes: 0, blocked: BTreeMap::new() });
        if let Origin::Channel(channel, _) = origin {
            alarm.blocked.entry(queue).or_insert_with(blocked).pause(channel.connection(), &mut shard.outboxes);
        }
        let has_room = alarm.bytes < BYTES_IN_ALARM_MAX / usize::from(shard.outboxes.reactors());
        alarm.bytes += if has_room { weight } else { 0 };
        has_room
    }

    /// Resumes the connections that were blocked for an alarm that is over. A peer that is down has none.
    pub fn unblock_publishers(&mut self, shard: &mut ShardContext) {
        for (node, peer) in &mut self.peers {
            let has_alarm = living_peer(*node, shard).is_some_and(|view| view.has_memory_alarm || view.has_disk_alarm);
            if let Some(alarm) = peer.alarm.take_if(|_| !has_alarm) {
                alarm.blocked.into_values().for_each(|mut list| list.resume(usize::MAX, &mut shard.outboxes));
            }
        }
    }

    /// A replicated queue may no longer be served by the node that its publishers were blocked for.
    pub fn unblock_for_queue(&mut self, queue: QueueKey, outboxes: &mut Outboxes) {
        let alarms = self.peers.values_mut().filter_map(|peer| peer.alarm.as_mut());
        alarms.filter_map(|alarm| alarm.blocked.remove(&queue)).for_each(|mut list| list.resume(usize::MAX, outboxes));
    }

    /// An alarm may last for long, and clients that give up and connect again must not pile up in its list.
    pub fn forget_blocked(&mut self, connection: ConnectionId) {
        let alarms = self.peers.values_mut().filter_map(|peer| peer.alarm.as_mut());
        alarms.flat_map(|alarm| alarm.blocked.values_mut()).for_each(|list| list.forget(connection));
    }

    /// Counts a publish against its peer's window, and pauses its connection if that is full.
    #[inline]
    pub fn charge(
        &mut self,
        node: NodeNumber,
        weight: usize,
        publisher: Option<ConnectionId>,
        link_window: usize,
        outboxes: &mut Outboxes,
    ) {
        let peer = self.peer(node);
        peer.uncredited += weight;
        let window = link_window * peer.links.max(1);
        if let Some(connection) = publisher.filter(|_| peer.uncredited > window) {
            peer.window = window;
            peer.paused.pause(connection, outboxes);
        }
    }

    #[inline]
    pub fn credit(&mut self, node: NodeNumber, weight: usize, outboxes: &mut Outboxes) {
        let peer = self.peer(node);
        peer.uncredited -= weight;
        if !peer.paused.is_empty() && peer.uncredited <= peer.window / 2 {
            peer.paused.resume(usize::MAX, outboxes);
        }
    }

    pub fn memory_bytes(&self) -> usize {
        self.kept_bytes + self.links.values().map(|link| link.receiver.memory_bytes()).sum::<usize>()
    }

    #[cfg(test)]
    pub fn check_at_rest(&self, uncredited: usize) {
        assert!(!self.fences.is_any_awaited(), "a fence waits for a session");
        assert!(self.peers.values().all(|peer| peer.paused.is_empty()), "a publisher waits for a link's credit");
        assert_eq!(self.peers.values().map(|peer| peer.uncredited).sum::<usize>(), uncredited);
        assert_eq!(self.kept_bytes, 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ids::test_key;

    #[test]
    fn a_publisher_does_not_wait_for_credit_that_new_links_may_keep_unreported() {
        let outboxes = &mut ShardContext::new(0, 1, [0; 32], Time::EARLIEST).outboxes;
        let (mut services, node) = (ProxyServices::default(), NodeNumber(1.try_into().unwrap()));
        let publisher = ConnectionId { accepting_reactor: 0, key: test_key(0) };
        let (window, unreported) = (credit::link_window(0, 1), 3 * (credit::OWED_MAX - 1));
        services.peer(node).count_links(1, outboxes);
        services.charge(node, 2 * window, Some(publisher), window, outboxes);
        assert!(!services.peer(node).paused.is_empty());
        (0..2).for_each(|_| services.peer(node).count_links(1, outboxes));
        services.credit(node, 2 * window - unreported, outboxes);
        assert!(services.peer(node).paused.is_empty());
    }
}
