//! This reactor's proxies for the queues of other nodes, and for replicated queues.
//!
//! A proxy is made by its first command, and goes when it has been idle for a minute, so a remote queue that this node
//! does not use costs it only the definition. Each [`crate::queue::remote::Proxy`] is wrapped in an [`actor`], which opens
//! its sessions. They all share the [`services`].

mod actor;
mod effects;
mod fences;
mod services;

use std::collections::VecDeque;
use std::mem;
use std::num::NonZeroU64;

use foldhash::HashMap;

use self::actor::ProxyActor;
use self::effects::Target;
use self::services::{Context, ProxyServices, Timer};
use crate::client::ReplyAddress;
use crate::cluster::{PeerView, View, Violation};
use crate::collections::SlotMap;
use crate::context::{DirectReplyContent, Fence, SessionsCommand, ShardContext};
use crate::ids::{FenceKey, LinkKey, NodeNumber, ProxyKey, QueueConsumerKey, QueueKey, VhostKey};
use crate::queue::remote::frames::{ConsumerNumber, GatewayFrame, VhostName};
use crate::queue::remote::{Loopback, Proxy, ProxyCommand, ReplyTarget};
use crate::queue::{ConsumerState, QueueCommand, Recipient, ReplyTo};
use crate::shard::queues::Queues;
use crate::time::Time;

/// How many sessions a fence is sent in at once.
const FENCES_AT_ONCE: usize = if cfg!(test) { 2 } else { 32 };

#[derive(Default)]
pub struct Proxies {
    actors: SlotMap<ProxyKey, Box<ProxyActor>>,
    by_target: HashMap<Target, ProxyKey>,
    /// The proxies whose links have opened or closed, and that have not looked yet.
    to_review: VecDeque<ProxyKey>,
    /// Where the walk stands that has the proxies of replicated queues look at a new view, if one is under way.
    view_review: Option<usize>,
    /// The fences that have not been sent in all their sessions.
    unsent_fences: VecDeque<FenceKey>,
    services: ProxyServices,
}

impl Proxies {
    /// Runs `action` on a proxy, unless that has gone. Removes it if the action ended it.
    #[inline]
    fn with<T>(
        &mut self,
        key: ProxyKey,
        queues: &Queues,
        shard: &mut ShardContext,
        action: impl FnOnce(&mut ProxyActor, &mut Context<'_>) -> T,
    ) -> Option<T> {
        let actor = self.actors.get_mut(key)?;
        let result = action(actor, &mut Context { shard, queues, services: &mut self.services });
        if actor.is_over() {
            self.by_target.remove(&actor.target());
            self.actors.remove(key);
        }
        Some(result)
    }

    fn first_sequence(&self) -> NonZeroU64 {
        NonZeroU64::MIN.saturating_add(self.services.last_sequence)
    }

    fn insert(&mut self, proxy: Proxy, target: Target, home: NodeNumber, reactor: u16) -> ProxyKey {
        let key = self.actors.insert_with(|key| Box::new(ProxyActor::new(key, proxy, target, home, reactor)));
        self.by_target.insert(target, key);
        key
    }

    /// Gives the command back if its queue has been deleted.
    #[inline]
    pub fn handle(
        &mut self,
        queue: QueueKey,
        command: QueueCommand,
        queues: &Queues,
        shard: &mut ShardContext,
    ) -> Option<QueueCommand> {
        let target = Target::Queue(queue);
        let key = match self.by_target.get(&target) {
            Some(key) => *key,
            None => {
                let Some(record) = shard.catalog.queues.get(queue) else { return Some(command) };
                debug_assert!(!record.definition.is_local(), "a command went to the wrong reactor");
                let home = record.definition.home().expect("a queue of a cluster has a home");
                self.insert(Proxy::new(self.first_sequence()), target, home, shard.reactor())
            }
        };
        self.with(key, queues, shard, |actor, cx| actor.handle(ProxyCommand::Queue(command), cx));
        None
    }

    /// Makes the proxy of a queue of this reactor that has become replicated, for the consumers that this node has there.
    pub fn adopt(
        &mut self,
        queue: QueueKey,
        consumers: &SlotMap<QueueConsumerKey, ConsumerState>,
        queues: &Queues,
        shard: &mut ShardContext,
    ) {
        let target = Target::Queue(queue);
        // One may be left from when the queue was on another node.
        if let Some(&key) = self.by_target.get(&target) {
            self.with(key, queues, shard, ProxyActor::retire);
        }
        if !consumers.is_empty() {
            let (proxy, node) = (Proxy::adopting(self.first_sequence(), consumers), shard.node_number());
            let key = self.insert(proxy, target, node.expect("it is a queue's home"), shard.reactor());
            let subscriptions = consumers.iter().filter(|(_, it)| it.subscription.is_some()).count();
            self.with(key, queues, shard, |actor, cx| actor.begin_with_consumers(subscriptions, cx));
        }
    }

    /// The proxy that blocked the queue's publishers may have gone since, and would not see its leader move.
    pub fn on_replication_began(&mut self, queue: QueueKey, shard: &mut ShardContext) {
        self.services.unblock_for_queue(queue, &mut shard.outboxes);
    }

    pub fn on_leader_changed(&mut self, queue: QueueKey, queues: &Queues, shard: &mut ShardContext) {
        if let Some(&key) = self.by_target.get(&Target::Queue(queue)) {
            self.with(key, queues, shard, ProxyActor::on_leader_changed);
            self.to_review.push_back(key);
        }
    }

    /// Sends a direct reply, or a probe, to an address on another node.
    pub fn reply(
        &mut self,
        vhost: VhostKey,
        address: Box<[u8]>,
        content: DirectReplyContent,
        queues: &Queues,
        shard: &mut ShardContext,
    ) {
        let decoded = match &content {
            DirectReplyContent::Message(message, _) if address.is_empty() => {
                ReplyAddress::decode(message.envelope().routing_key)
            }
            _ => ReplyAddress::decode(&address),
        };
        let ReplyAddress { channel, node, .. } = decoded.expect("its sender has decoded it");
        let (node, reactor) = (node.expect("it is on another node"), channel.accepting_reactor);
        let view = &shard.cluster.as_ref().expect("only a cluster has proxies").view;
        let has_reactor = view.node(node).is_some_and(|node| reactor < node.reactors);
        let Some(vhost) = shard.catalog.vhost(vhost).filter(|_| has_reactor) else {
            return shard.outboxes.refuse_reply(content);
        };
        let to = ReplyTarget { vhost: VhostName::from_slice(&vhost.definition.name), address };
        let command = match content {
            DirectReplyContent::Message(message, origin) => ProxyCommand::Reply(to, message, origin),
            DirectReplyContent::Probe(asker) => ProxyCommand::Probe(to, ReplyTo::Channel(asker)),
        };
        let target = Target::Replies(node, reactor);
        let key = match self.by_target.get(&target) {
            Some(key) => *key,
            None => self.insert(Proxy::new(self.first_sequence()), target, node, reactor),
        };
        self.with(key, queues, shard, |actor, cx| actor.handle(command, cx));
    }

    pub fn on_fence(&mut self, fence: Fence, queues: &Queues, shard: &mut ShardContext) {
        if let Fence::Close(connection) = fence {
            self.services.forget_blocked(connection);
        }
        match self.services.fences.begin(fence) {
            Some(key) => self.send_fence(key, queues, shard),
            None => shard.outboxes.answer_fence(fence),
        }
    }

    fn send_fence(&mut self, fence: FenceKey, queues: &Queues, shard: &mut ShardContext) {
        for _ in 0..FENCES_AT_ONCE {
            let Some((channel, proxy)) = self.services.fences.take_note(fence) else {
                return self.services.fences.finish_part(fence, &mut shard.outboxes);
            };
            shard.budget.spend(2);
            self.with(proxy, queues, shard, |actor, cx| actor.fence(channel, fence, cx))
                .expect("a proxy takes its notes with it");
        }
        self.unsent_fences.push_back(fence);
    }

    /// A queue has been deleted, or has moved to another node.
    pub fn on_queue_left(&mut self, queue: QueueKey, queues: &Queues, shard: &mut ShardContext) {
        if let Some(&key) = self.by_target.get(&Target::Queue(queue)) {
            self.with(key, queues, shard, ProxyActor::on_queue_left);
        }
    }

    pub fn on_view(&mut self, before: &View, shard: &mut ShardContext) {
        self.services.unblock_publishers(shard);
        let view = &shard.cluster().view;
        let is_same = |(a, b): (&PeerView, &PeerView)| (a.number, a.state) == (b.number, b.state);
        let has_same_peers =
            before.peers.len() == view.peers.len() && before.peers.iter().zip(&view.peers).all(is_same);
        if !has_same_peers || (before.incarnation, before.leases_gained) != (view.incarnation, view.leases_gained) {
            self.view_review = Some(0);
        }
    }

    pub fn recipient_of(&self, queue: QueueKey, number: ConsumerNumber) -> Option<Recipient> {
        self.actors.get(*self.by_target.get(&Target::Queue(queue))?)?.proxy().recipient_of(number)
    }

    pub fn links(&self) -> impl Iterator<Item = LinkKey> {
        self.services.links.keys().copied()
    }

    pub fn on_link_opened(&mut self, key: LinkKey) {
        self.to_review.extend(self.services.links.get(&key).into_iter().flat_map(|link| link.sessions.values()));
    }

    pub fn on_link_closed(&mut self, key: LinkKey, shard: &mut ShardContext) {
        self.to_review.extend(self.services.remove_link(key, shard));
    }

    #[inline]
    pub fn on_frame(
        &mut self,
        key: LinkKey,
        frame_type: u8,
        fields: &[u8],
        queues: &Queues,
        shard: &mut ShardContext,
    ) -> Result<(), Violation> {
        let link = self.services.links.get_mut(&key).expect("a data link is a gateway's or a proxy's");
        link.last_heard = shard.now;
        let Some((session, frame)) = link.receiver.receive(frame_type, fields)? else { return Ok(()) };
        // The session may have ended while the frame was on its way.
        let Some(&proxy) = link.sessions.get(&session) else { return Ok(()) };
        self.give_frame(proxy, frame, queues, shard)
    }

    pub fn on_loopback_frame(&mut self, session: u32, frame: GatewayFrame, queues: &Queues, shard: &mut ShardContext) {
        if let Some(&proxy) = self.services.links[&Loopback::key()].sessions.get(&session) {
            self.give_frame(proxy, frame, queues, shard).expect("this node keeps to the protocol");
        }
    }

    #[inline]
    fn give_frame(
        &mut self,
        proxy: ProxyKey,
        frame: GatewayFrame,
        queues: &Queues,
        shard: &mut ShardContext,
    ) -> Result<(), Violation> {
        self.with(proxy, queues, shard, |actor, cx| actor.on_frame(frame, cx)).expect("a session goes with its proxy")
    }

    #[inline]
    pub fn next_due(&self, shard: &ShardContext) -> Time {
        let has_work = !self.to_review.is_empty() || !self.unsent_fences.is_empty() || self.view_review.is_some();
        if has_work || self.services.has_stalled_dead_letters || shard.is_stopping != self.services.is_stopping {
            Time::EARLIEST
        } else {
            self.services.timers.next_deadline()
        }
    }

    pub fn step(&mut self, queues: &Queues, shard: &mut ShardContext) {
        if shard.is_stopping && !self.services.is_stopping {
            self.services.begin_stop(shard.now);
            self.view_review = Some(0);
        }
        if let Some(index) = self.view_review {
            self.view_review = Some(index + 1).filter(|next| *next < self.actors.index_limit());
            if let Some((key, _)) = self.actors.at(index).filter(|(_, actor)| actor.is_following()) {
                self.with(key, queues, shard, ProxyActor::review);
            }
        }
        if let Some(key) = self.to_review.pop_front() {
            self.with(key, queues, shard, ProxyActor::review);
        }
        if let Some(fence) = self.unsent_fences.pop_front() {
            self.send_fence(fence, queues, shard);
        }
        match self.services.timers.pop_due(shard.now) {
            Some(Timer::Proxy(key)) => {
                self.with(key, queues, shard, ProxyActor::on_timer).expect("a proxy takes its timer with it");
            }
            Some(Timer::Link(key)) => self.services.on_link_timer(key, shard),
            None => {}
        }
        // They count on the reactors of the queues that they have left.
        if mem::take(&mut self.services.has_stalled_dead_letters) {
            shard.outboxes.broadcast(|| SessionsCommand::DeadLettersStalled.into());
        }
    }

    /// The proxies are taken to be like the first few.
    pub fn memory_bytes(&self) -> usize {
        const SAMPLES: usize = 64;
        let sampled = self.actors.iter().take(SAMPLES).map(|(_, actor)| actor.memory_bytes()).sum::<usize>();
        let count = self.by_target.len();
        sampled * count / count.clamp(1, SAMPLES) + self.services.memory_bytes()
    }
}

/// What the simulation checks.
#[cfg(test)]
impl Proxies {
    pub fn is_searching(&self) -> bool {
        self.actors.iter().any(|(_, actor)| actor.is_searching())
    }

    pub fn searches_given_up(&self) -> usize {
        self.services.searches_given_up
    }

    pub fn results_received(&self) -> usize {
        self.services.results_received
    }

    pub fn check_at_rest(&self) {
        self.actors.iter().for_each(|(_, actor)| actor.check_at_rest());
        self.services.check_at_rest(self.actors.iter().map(|(_, actor)| actor.counted_for_peer()).sum());
        assert!(self.to_review.is_empty() && self.unsent_fences.is_empty());
    }

    pub fn check_has_no_clients(&self) {
        assert!(self.actors.iter().all(|(_, actor)| actor.is_idle()), "a proxy has consumers");
        assert!(!self.services.fences.has_notes(), "a channel that has gone is noted for a fence");
    }

    /// Every queue was deleted long ago.
    pub fn check_is_empty(&self) {
        assert!(
            self.by_target.keys().all(|target| matches!(target, Target::Replies(..))),
            "a proxy outlives its queue"
        );
    }
}
