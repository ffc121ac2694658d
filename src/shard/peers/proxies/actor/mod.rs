//! Runs one proxy: opens its sessions, keeps its commands while it has none, and slows its publishers.

mod following;

use std::collections::VecDeque;
use std::mem;
use std::num::NonZeroU64;
use std::time::Duration;

use foldhash::HashSet;

use self::following::{Following, lease_wait_max};
use super::effects::{Effects, ProxyInfo, Target};
use super::services::{Context, IDLE_MAX, Timer, living_peer};
use crate::cluster::Violation;
use crate::context::{PauseReason, PausedPublishers};
use crate::ids::{ChannelId, FenceKey, NodeNumber, ProxyKey};
use crate::queue::Origin;
use crate::queue::remote::frames::{Ending, GatewayFrame, Open, Opened, ProxyFrame};
use crate::queue::remote::{Loopback, Proxy, ProxyCommand, ProxyEffects};
use crate::shard::peers::credit::{session_share, session_window};
use crate::time::Time;

/// Commands wait this long for a session, a lease or the catalog. The queue then counts as away.
const WAIT_MAX: Duration = Duration::from_secs(5);
/// How often a proxy that waits looks for a lease, or tries another link.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// A queue stays away for this long after a session could not be opened.
const REOPEN_PAUSE: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// Commands are kept. None is sent before the gateway has agreed, so that none has to be taken back.
    Opening {
        until: Time,
        has_asked: bool,
    },
    Open,
    /// The session is open, and commands are kept until the node has a lease.
    Waiting {
        until: Time,
    },
    /// Commands are answered at once, as in the next state.
    Away {
        until: Time,
    },
    /// The home has no such queue, and this reactor's catalog still has it.
    Deleted {
        until: Time,
    },
    /// It is to be removed.
    Over,
}

fn waiting_weight(kept: &VecDeque<ProxyCommand>) -> usize {
    kept.iter().filter_map(ProxyCommand::published).map(|(weight, _)| weight).sum()
}

impl State {
    fn has_session(self) -> bool {
        matches!(self, Self::Open | Self::Waiting { .. })
    }
}

pub struct ProxyActor {
    proxy: Proxy,
    info: ProxyInfo,
    key: ProxyKey,
    /// Only that of a replicated queue has it. The [`Proxy`] itself then keeps the commands while there is no session.
    following: Option<Box<Following>>,
    /// The one in which it last asked for a session.
    incarnation: Option<u64>,
    /// The node whose credit it uses: the home, or the last leader.
    peer: NodeNumber,
    /// The home's reactor to ask first.
    reactor: u16,
    state: State,
    kept: VecDeque<ProxyCommand>,
    /// The version of users' rights when a command was first kept without a lease.
    kept_on_rights: Option<u64>,
    /// The weight of the publishes that are kept, or sent and not credited.
    uncredited: usize,
    /// How much of that counts against the peer's window.
    counted_for_peer: usize,
    /// Its own window, when somebody was last paused for that.
    window: usize,
    /// The weight that the session's gateway has credited.
    credited: u64,
    paused: PausedPublishers,
    /// The channels that have a note of it for their next fences.
    unfenced: HashSet<ChannelId>,
    /// A search for its queue's leader has failed since the node began to stop.
    has_given_up_in_stop: bool,
    last_used: Option<Time>,
    armed: Time,
}

impl ProxyActor {
    pub fn new(key: ProxyKey, proxy: Proxy, target: Target, home: NodeNumber, reactor: u16) -> Self {
        Self {
            proxy,
            info: ProxyInfo { target, home, subscriptions: 0, session: None, awaiting_catalog: Vec::new() },
            key,
            following: None,
            incarnation: None,
            peer: home,
            reactor,
            state: State::Away { until: Time::EARLIEST },
            kept: VecDeque::new(),
            kept_on_rights: None,
            uncredited: 0,
            counted_for_peer: 0,
            window: 0,
            credited: 0,
            paused: PausedPublishers::new(PauseReason::Backlog),
            unfenced: HashSet::default(),
            has_given_up_in_stop: false,
            last_used: None,
            armed: Time::NEVER,
        }
    }

    /// Its proxy has taken over the consumers of a queue that has become replicated.
    pub fn begin_with_consumers(&mut self, subscriptions: usize, cx: &mut Context<'_>) {
        (self.last_used, self.info.subscriptions) = (Some(cx.shard.now), subscriptions as u32);
        self.state = State::Opening { until: cx.shard.now, has_asked: false };
        self.begin_following(cx);
        self.review(cx);
    }

    pub fn proxy(&self) -> &Proxy {
        &self.proxy
    }

    pub fn target(&self) -> Target {
        self.info.target
    }

    #[inline]
    pub fn is_over(&self) -> bool {
        self.state == State::Over
    }

    pub fn is_idle(&self) -> bool {
        self.proxy.is_idle() && self.info.awaiting_catalog.is_empty()
    }

    pub fn memory_bytes(&self) -> usize {
        let lists =
            self.kept.capacity() * size_of::<ProxyCommand>() + self.unfenced.capacity() * size_of::<ChannelId>();
        size_of::<Self>() + self.proxy.memory_bytes() + lists
    }

    #[inline]
    pub fn handle(&mut self, command: ProxyCommand, cx: &mut Context<'_>) {
        let has_lease = cx.shard.cluster().status.has_lease();
        let is_new = self.last_used.replace(cx.shard.now).is_none();
        if self.state != State::Open || !has_lease {
            return self.handle_unsendable(command, has_lease, is_new, cx);
        }
        if let Some(command) = self.admit(command, cx) {
            self.proxy.forward(command, &mut Effects { info: &mut self.info, cx });
            self.arm_for_settlements(cx);
        }
    }

    #[inline(never)]
    fn handle_unsendable(&mut self, command: ProxyCommand, has_lease: bool, is_new: bool, cx: &mut Context<'_>) {
        self.follow_if_replicated(cx);
        if self.is_following() && matches!(self.state, State::Opening { .. } | State::Away { .. }) {
            return self.handle_in_search(command, has_lease, cx);
        }
        let (now, before) = (cx.shard.now, self.state);
        let may_open = (has_lease || is_new) && living_peer(self.info.home, cx.shard).is_some();
        match self.state {
            State::Open => self.state = State::Waiting { until: now + lease_wait_max(self.is_following()) },
            State::Away { until } if command.needs_queue() && now >= until && may_open => {
                self.state = State::Opening { until: now + WAIT_MAX, has_asked: false };
            }
            _ => {}
        }
        match self.state {
            State::Away { .. } => self.refuse(command, Ending::Away, cx),
            State::Deleted { .. } => self.refuse(command, Ending::Deleted, cx),
            _ => self.keep(command, has_lease, cx),
        }
        if self.state != before || self.armed == Time::NEVER {
            self.review(cx);
        }
    }

    /// One that has a session, or has asked for one, hears it from the gateway.
    fn follow_if_replicated(&mut self, cx: &mut Context<'_>) {
        let is_replicated = || self.record(cx.shard).is_some_and(|record| record.replication().is_some());
        if !self.is_following() && self.info.session.is_none() && is_replicated() {
            self.begin_following(cx);
        }
    }

    fn refuse(&mut self, command: ProxyCommand, ending: Ending, cx: &mut Context<'_>) {
        self.proxy.refuse(command, ending, &mut Effects { info: &mut self.info, cx });
    }

    fn keep(&mut self, command: ProxyCommand, has_lease: bool, cx: &mut Context<'_>) {
        let Some(command) = self.admit(command, cx) else { return };
        if !has_lease {
            self.kept_on_rights.get_or_insert(cx.shard.cluster().rights_version);
        }
        cx.services.kept_bytes += command.published().map_or(0, |(weight, _)| weight);
        self.kept.push_back(command);
    }

    /// Takes out all that it has kept.
    fn take_kept(&mut self, cx: &mut Context<'_>) -> VecDeque<ProxyCommand> {
        cx.services.kept_bytes -= waiting_weight(&self.kept);
        cx.shard.budget.spend(self.kept.len());
        self.kept_on_rights = None;
        mem::take(&mut self.kept)
    }

    /// Counts a command that is going to be sent, and returns it. A publish may be refused instead.
    #[inline]
    fn admit(&mut self, command: ProxyCommand, cx: &mut Context<'_>) -> Option<ProxyCommand> {
        if let Some((weight, origin)) = command.published() {
            // No alarm concerns a direct reply, which waits in no queue, or a queue that no node is known to lead.
            if let Target::Queue(queue) = self.info.target
                && (!self.is_following() || self.state.has_session())
                && !cx.services.admit(self.peer, queue, weight, origin, cx.shard)
            {
                self.refuse(command, Ending::Away, cx);
                return None;
            }
            self.charge(weight, origin, cx);
        }
        if let Some(channel) = self.proxy.channel_to_fence(&command)
            && self.unfenced.insert(channel)
        {
            cx.services.fences.note(channel, self.key);
        }
        Some(command)
    }

    /// What is over the window still goes. It is what the connection had read already, as with a slow disk.
    #[inline]
    fn charge(&mut self, weight: usize, origin: Origin, cx: &mut Context<'_>) {
        let publisher = if let Origin::Channel(channel, _) = origin { Some(channel.connection()) } else { None };
        cx.shard.budget.spend(weight.min(64 << 10) / 512);
        self.uncredited += weight;
        let link_window = cx.link_window();
        let added = self.uncredited.min(session_share(link_window)).saturating_sub(self.counted_for_peer);
        self.counted_for_peer += added;
        cx.services.charge(self.peer, added, publisher, link_window, &mut cx.shard.outboxes);
        let window = session_window(link_window, self.is_following());
        if let Some(connection) = publisher.filter(|_| self.uncredited > window) {
            self.window = window;
            self.paused.pause(connection, &mut cx.shard.outboxes);
        }
    }

    fn credit(&mut self, weight: usize, cx: &mut Context<'_>) {
        self.uncredited -= weight;
        let freed = self.counted_for_peer.saturating_sub(self.uncredited);
        self.counted_for_peer -= freed;
        cx.services.credit(self.peer, freed, &mut cx.shard.outboxes);
        if !self.paused.is_empty() && self.uncredited <= self.window / 2 {
            self.paused.resume(usize::MAX, &mut cx.shard.outboxes);
        }
    }

    /// Sends a fence of a channel whose note has been taken out.
    pub fn fence(&mut self, channel: ChannelId, fence: FenceKey, cx: &mut Context<'_>) {
        self.unfenced.remove(&channel);
        self.handle(ProxyCommand::Fence(fence), cx);
    }

    #[inline]
    pub fn on_frame(&mut self, frame: GatewayFrame, cx: &mut Context<'_>) -> Result<(), Violation> {
        let (proxy, effects) = (&mut self.proxy, &mut Effects { info: &mut self.info, cx: &mut *cx });
        match (frame, self.state) {
            (GatewayFrame::Opened(Opened::Replicated | Opened::Leader(_) | Opened::Copying), _)
                if matches!(effects.info.target, Target::Replies(..)) =>
            {
                return Err("direct replies have no leader".into());
            }
            (GatewayFrame::Opened(opened), State::Opening { until, has_asked: true }) => {
                self.on_opened(opened, until, cx);
            }
            (GatewayFrame::Opened(_), _) | (_, State::Opening { .. }) => {
                return Err("a session's first frame, and no other, is Opened".into());
            }
            (GatewayFrame::Deliver(consumer, delivery), _) => {
                effects.cx.shard.budget.spend(delivery.message.len());
                proxy.on_delivery(consumer, delivery, effects)?;
            }
            (GatewayFrame::Results(ranges), _) => {
                ranges.iter().try_for_each(|it| proxy.on_results(*it, effects))?;
                #[cfg(test)]
                {
                    cx.services.results_received += 1;
                }
                if self.is_following() {
                    self.after_results(&ranges, cx);
                }
            }
            (GatewayFrame::Notice(notice), _) => self.on_notice(notice, cx)?,
            (GatewayFrame::Answer(sequence, answer), _) => {
                proxy.on_answer(sequence, answer, effects)?;
                self.note_answer();
            }
            (GatewayFrame::Event(consumer, event), _) => proxy.on_event(consumer, event, effects)?,
            (GatewayFrame::Progress { handled, credited }, _) => {
                // The gateway of a replicated queue credits nothing, and one that drains only what was sent before.
                let most = self.uncredited
                    - proxy.kept_weight()
                    - self.following.as_ref().map_or(0, |_| waiting_weight(&self.kept));
                let added = credited.checked_sub(self.credited).filter(|added| *added <= most as u64);
                let added = added.ok_or("a gateway credits what it was not sent")?;
                proxy.on_handled(handled, effects);
                self.note_answer();
                self.credited = credited;
                self.credit(added as usize, cx);
            }
            (GatewayFrame::Ended(ending), _) => {
                self.leave_link(cx);
                if self.is_following() && ending == Ending::Away {
                    self.suspend(cx);
                    self.review(cx);
                } else {
                    self.end_session(ending, cx);
                }
            }
        }
        Ok(())
    }

    fn on_opened(&mut self, opened: Opened, until: Time, cx: &mut Context<'_>) {
        match opened {
            Opened::Open if self.is_following() => self.resume(cx),
            Opened::Replicated | Opened::Leader(_) | Opened::Copying if !self.is_following() => {
                self.leave_link(cx);
                self.begin_following(cx);
            }
            Opened::Replicated | Opened::Leader(_) | Opened::Copying => self.on_not_opened(opened, cx),
            Opened::OnReactor(_) | Opened::Refused(Ending::Away) if self.is_following() => {
                self.on_not_opened(opened, cx)
            }
            Opened::Open => self.state = State::Waiting { until },
            Opened::OnReactor(reactor) => {
                self.leave_link(cx);
                (self.reactor, self.state) = (reactor, State::Opening { until, has_asked: false });
                // Until the view has the home's number of reactors, asking again would only reach the same one.
                let reactors = living_peer(self.info.home, cx.shard).and_then(|peer| peer.reactors);
                if reactors.is_none_or(|count| reactor >= count) {
                    let next_review = cx.shard.now + POLL_INTERVAL;
                    return cx.services.timers.arm(Timer::Proxy(self.key), &mut self.armed, next_review);
                }
            }
            Opened::Refused(ending) => {
                self.leave_link(cx);
                return self.end_session(ending, cx);
            }
        }
        self.review(cx);
    }

    pub fn on_timer(&mut self, cx: &mut Context<'_>) {
        self.armed = Time::NEVER;
        self.review(cx);
    }

    /// Takes whatever step the time, the lease, the home and the link now call for, and sets the timer for the next.
    pub fn review(&mut self, cx: &mut Context<'_>) {
        self.follow_if_replicated(cx);
        if self.is_following() {
            return self.review_following(cx);
        }
        let (now, idle_at) = (cx.shard.now, self.last_used.expect("a proxy is made by a command") + IDLE_MAX);
        let has_lost_link = self.info.session.is_some_and(|(link, _)| !cx.services.links.contains_key(&link));
        let next_review = match self.state {
            State::Opening { until, .. } | State::Waiting { until } | State::Deleted { until } if now >= until => {
                return self.end_session(Ending::Away, cx);
            }
            State::Opening { .. } if living_peer(self.info.home, cx.shard).is_none() => {
                return self.end_session(Ending::Away, cx);
            }
            // Nothing has been sent yet, so another link may be tried.
            State::Opening { until, .. } if has_lost_link && !cx.shard.is_stopping => {
                (self.info.session, self.state) = (None, State::Opening { until, has_asked: false });
                now + POLL_INTERVAL
            }
            _ if has_lost_link => return self.end_session(Ending::Away, cx),
            State::Opening { until, has_asked } => {
                self.state = State::Opening { until, has_asked: has_asked || self.ask_to_open(cx) };
                now + POLL_INTERVAL
            }
            State::Waiting { .. } if cx.shard.cluster().status.has_lease() => return self.send_kept(cx),
            State::Waiting { .. } => now + POLL_INTERVAL,
            State::Deleted { until } => until,
            State::Open | State::Away { .. } if now < idle_at => idle_at,
            State::Open | State::Away { .. } if !self.is_idle() => now + IDLE_MAX,
            State::Open | State::Away { .. } => {
                self.end_session(Ending::Away, cx);
                return self.finish(cx);
            }
            State::Over => unreachable!("it has been removed"),
        };
        cx.services.timers.arm(Timer::Proxy(self.key), &mut self.armed, next_review);
    }

    /// Returns whether it could send Open.
    fn ask_to_open(&mut self, cx: &mut Context<'_>) -> bool {
        let (key, home, reactor) = (self.key, self.info.home, self.reactor);
        let (link, session) =
            *self.info.session.get_or_insert_with(|| cx.services.add_session(key, home, reactor, cx.shard));
        let queue = match self.info.target {
            Target::Queue(key) => match cx.shard.catalog.queues.get(key) {
                Some(record) => Some(record.definition.id()),
                // The news of its deletion is among the commands.
                None => return false,
            },
            Target::Replies(..) => None,
        };
        let cluster = cx.shard.cluster_mut();
        let may_ask = (link == Loopback::key() || cluster.links.is_open(link)) && cluster.status.has_lease();
        let Some(incarnation) = cluster.view.incarnation.filter(|_| may_ask) else { return false };
        self.incarnation = Some(incarnation);
        let (resumes, lost_leader) = (self.following.is_some(), self.following.as_ref().and_then(|it| it.lost_leader));
        // A settlement that it has kept may have any earlier number.
        let first_sequence = if resumes { NonZeroU64::MIN } else { self.proxy.next_sequence() };
        let open =
            Open { queue, catalog_index: cluster.begun_index, incarnation, first_sequence, resumes, lost_leader };
        cluster.send_to_gateway(link, session, ProxyFrame::Open(open));
        true
    }

    fn send_kept(&mut self, cx: &mut Context<'_>) {
        // The commands were allowed on rights that were stale.
        if self.kept_on_rights.is_some_and(|version| version != cx.shard.cluster().rights_version) {
            return self.end_session(Ending::Away, cx);
        }
        self.state = State::Open;
        for command in self.take_kept(cx) {
            self.proxy.forward(command, &mut Effects { info: &mut self.info, cx });
        }
        cx.services.timers.arm(Timer::Proxy(self.key), &mut self.armed, cx.shard.now + IDLE_MAX);
    }

    fn leave_link(&mut self, cx: &mut Context<'_>) {
        if let Some((link, session)) = self.info.session.take() {
            cx.services.remove_session(link, session, cx.shard.now);
        }
    }

    /// Ends the session if it has one, and answers all who wait.
    fn end_session(&mut self, ending: Ending, cx: &mut Context<'_>) {
        let (now, was_opening) = (cx.shard.now, matches!(self.state, State::Opening { .. }));
        if let Some((link, session)) = self.info.session {
            cx.shard.cluster_mut().send_to_gateway(link, session, ProxyFrame::End);
        }
        self.leave_link(cx);
        self.proxy.end_session(ending, &mut Effects { info: &mut self.info, cx });
        self.take_kept(cx).into_iter().for_each(|command| self.refuse(command, ending, cx));
        self.answer_awaiting_catalog(ending, cx);
        mem::take(&mut self.unfenced).into_iter().for_each(|channel| cx.services.fences.forget(channel, self.key));
        self.credited = 0;
        if let Some(following) = &mut self.following {
            **following = Following::default();
            self.unblock_publishers(cx);
        }
        self.credit(self.uncredited, cx);
        if matches!(self.info.target, Target::Queue(key) if cx.shard.catalog.queues.get(key).is_none()) {
            return self.finish(cx);
        }
        let next_review;
        (self.state, next_review) = match ending {
            Ending::Deleted => (State::Deleted { until: now + WAIT_MAX }, now + WAIT_MAX),
            Ending::Away => (State::Away { until: if was_opening { now + REOPEN_PAUSE } else { now } }, now + IDLE_MAX),
        };
        cx.services.timers.arm(Timer::Proxy(self.key), &mut self.armed, next_review);
    }

    fn answer_awaiting_catalog(&mut self, ending: Ending, cx: &mut Context<'_>) {
        for reply_to in mem::take(&mut self.info.awaiting_catalog) {
            Effects { info: &mut self.info, cx }.answer_without_queue(reply_to, ending, false);
        }
    }

    /// Another is to take its place.
    pub fn retire(&mut self, cx: &mut Context<'_>) {
        self.end_session(Ending::Away, cx);
        self.finish(cx);
    }

    fn finish(&mut self, cx: &mut Context<'_>) {
        cx.services.timers.disarm(Timer::Proxy(self.key), &mut self.armed);
        cx.services.last_sequence = cx.services.last_sequence.max(self.proxy.next_sequence().get());
        self.state = State::Over;
    }

    /// Its queue has been deleted, or has moved to another node.
    pub fn on_queue_left(&mut self, cx: &mut Context<'_>) {
        let Target::Queue(key) = self.info.target else { unreachable!("it was found by its queue") };
        match cx.shard.catalog.queues.get(key).map(|record| record.definition.home()) {
            Some(_) if self.is_following() => {}
            Some(home) => {
                self.end_session(Ending::Away, cx);
                self.info.home = home.expect("a queue of a cluster has a home");
                self.peer = self.info.home;
            }
            // An open session goes on until the gateway ends it. Otherwise the log could overtake the last deliveries,
            // and a delete would report no messages.
            None if self.state.has_session() => {
                self.answer_awaiting_catalog(Ending::Deleted, cx);
            }
            None => self.end_session(Ending::Deleted, cx),
        }
    }

    #[cfg(test)]
    pub fn counted_for_peer(&self) -> usize {
        self.counted_for_peer
    }

    #[cfg(test)]
    pub fn is_searching(&self) -> bool {
        self.is_following() && matches!(self.state, State::Opening { .. })
    }

    #[cfg(test)]
    pub fn check_at_rest(&self) {
        let (target, state) = (self.info.target, self.state);
        let is_awaited = self.proxy.is_awaited() || !self.kept.is_empty() || !self.info.awaiting_catalog.is_empty();
        assert!(
            !is_awaited && self.paused.is_empty(),
            "somebody waits for the proxy of {target:?}, which is {state:?}"
        );
    }
}
