//! How the proxy of a replicated queue follows the leader.
//!
//! It stays in a session until that ends, or the leader's node is no longer up. It then *searches*: it asks the node that
//! its own node's member or the last answer names, and otherwise the wanted nodes in turn. A member holds the question
//! until it knows a leader, and this node's member and view wake the proxy, so the timers here are only for what goes wrong.

use std::mem;
use std::time::Duration;

use super::{ProxyActor, State, WAIT_MAX, waiting_weight};
use crate::catalog::QueueRecord;
use crate::cluster::queue_groups::Leader;
use crate::cluster::{PeerState, Violation};
use crate::context::ShardContext;
use crate::ids::NodeNumber;
use crate::queue::EnqueueResult;
use crate::queue::remote::frames::{Ending, GatewayNotice, Opened, ProxyFrame, ProxyNotice, ResultRanges};
use crate::queue::remote::{ProxyCommand, ProxyEffects};
use crate::shard::peers::proxies::effects::{Effects, Target};
use crate::shard::peers::proxies::services::{Context, IDLE_MAX, STOPPING_SILENCE_MAX, Timer};
use crate::time::Time;

/// Commands wait this long for a leader, or for the next news that the queue is being copied into its group.
const SEARCH_MAX: Duration = Duration::from_secs(30);
/// The same on a node that is stopping, once a search has failed. Back-pressure lets a large commit through one window at a
/// time, and a full wait for each would hold up the stop.
const REPEATED_STOPPING_SEARCH_MAX: Duration = Duration::from_millis(10);
/// After this, new dead letters are refused, and those that are kept no longer count as under way.
const DEAD_LETTER_WAIT_MAX: Duration = Duration::from_secs(2);
/// A node has this long to answer. It is more than a member holds a question.
const ANSWER_WAIT_MAX: Duration = Duration::from_secs(2);
/// After so many questions the proxy pauses, or nodes that answer at once would keep it busy.
const QUESTIONS_IN_A_ROW: u8 = 8;
const SEARCH_PAUSE: Duration = Duration::from_millis(200);
/// When it looks again if there was nobody to ask.
const SEARCH_RETRY: Duration = Duration::from_secs(1);
/// A leader that has been succeeded has this long to send its last frames.
const SUCCEEDED_WAIT_MAX: Duration = Duration::from_millis(500);
/// Settlements are kept about this long at most before the proxy asks whether they are committed.
const UNFENCED_WAIT_MAX: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Following {
    /// Whom to ask next.
    hint: Option<NodeNumber>,
    /// The node that led or was said to, and could not be reached or leads no more.
    pub lost_leader: Option<NodeNumber>,
    /// The wanted node that was last asked in its turn.
    last_in_turn: Option<NodeNumber>,
    questions: u8,
    /// The search has gone on for longer than dead letters should wait.
    is_long: bool,
    /// While it searches: when it gives up the present question, or may ask the next.
    next_question: Time,
    /// In a session: since when this node's member has named another leader.
    succeeded_since: Option<Time>,
    /// In a session that has answered nothing yet: the deadline of the search before it. The next search keeps that, or
    /// leaders that come and go without a commit would keep commands waiting for ever.
    unanswered_until: Option<Time>,
    /// The gateway has asked it to pause its publishers.
    is_paused: bool,
}

fn is_up(node: NodeNumber, shard: &ShardContext) -> bool {
    shard.node_number() == Some(node) || shard.cluster().view.peer(node).is_some_and(|it| it.state == PeerState::Up)
}

impl ProxyActor {
    fn following(&mut self) -> &mut Following {
        self.following.as_mut().expect("its queue is replicated")
    }

    pub(super) fn record<'a>(&self, shard: &'a ShardContext) -> Option<&'a QueueRecord> {
        if let Target::Queue(key) = self.info.target { Some(shard.catalog.queues.get(key)?) } else { None }
    }

    fn leader(&self, shard: &ShardContext) -> Leader {
        self.record(shard).map_or(Leader::NoMember, |record| shard.cluster().groups.leader(record.definition.id()))
    }

    #[inline]
    pub fn is_following(&self) -> bool {
        self.following.is_some()
    }

    /// It has learnt that its queue is replicated.
    pub fn begin_following(&mut self, cx: &mut Context<'_>) {
        let has_session = self.state.has_session();
        self.following = Some(Box::new(Following { hint: Some(self.info.home), ..Following::default() }));
        self.proxy.begin_keeping(has_session);
        if !has_session {
            self.state = match self.state {
                State::Opening { .. } => State::Opening { until: cx.shard.now + SEARCH_MAX, has_asked: false },
                State::Deleted { until } => State::Deleted { until },
                _ => State::Away { until: Time::EARLIEST },
            };
            self.forward_kept(cx);
        }
    }

    /// Gives the proxy what has waited for a lease, now that it has no session to send that in.
    fn forward_kept(&mut self, cx: &mut Context<'_>) {
        let kept_on_rights = self.kept_on_rights;
        for command in self.take_kept(cx) {
            self.proxy.forward(command, &mut Effects { info: &mut self.info, cx });
        }
        self.kept_on_rights = kept_on_rights;
    }

    /// Takes a command while there is no session.
    pub(super) fn handle_in_search(&mut self, command: ProxyCommand, has_lease: bool, cx: &mut Context<'_>) {
        let (now, before, needs_queue) = (cx.shard.now, self.state, command.needs_queue());
        let until = if let State::Opening { until, .. } = before { until } else { Time::NEVER };
        // A dead letter is better off waiting in its queue, where it holds up no others.
        if self.following().is_long && command.published().is_some_and(|(_, origin)| origin.is_republish()) {
            return self.refuse(command, Ending::Away, cx);
        }
        let Some(command) = self.admit(command, cx) else { return };
        if !has_lease && needs_queue {
            self.kept_on_rights.get_or_insert(cx.shard.cluster().rights_version);
        }
        self.proxy.forward(command, &mut Effects { info: &mut self.info, cx });
        match before {
            State::Opening { .. } if until != Time::NEVER => return,
            State::Opening { has_asked, .. } if needs_queue => {
                self.state = State::Opening { until: now + SEARCH_MAX, has_asked };
            }
            // It has given up, and a channel that only closes or cancels need not wait again.
            State::Opening { .. } => return self.give_up(cx),
            // Nothing that it has sent is unfinished, so a fence has nothing to wait for.
            _ if !needs_queue => self.give_up(cx),
            _ => self.state = State::Opening { until: now + SEARCH_MAX, has_asked: false },
        }
        self.review(cx);
    }

    fn give_up(&mut self, cx: &mut Context<'_>) {
        #[cfg(test)]
        {
            cx.services.searches_given_up += usize::from(self.proxy.is_awaited() || self.proxy.kept_weight() > 0);
        }
        self.proxy.give_up(&mut Effects { info: &mut self.info, cx });
        self.kept_on_rights = None;
        self.credit_what_is_not_kept(cx);
    }

    /// A publish counts against the credit for as long as it is kept.
    #[inline]
    fn credit_what_is_not_kept(&mut self, cx: &mut Context<'_>) {
        self.credit(self.uncredited - self.proxy.kept_weight() - waiting_weight(&self.kept), cx);
    }

    /// The leader has committed something for it.
    #[inline]
    pub(super) fn note_answer(&mut self) {
        self.following.iter_mut().for_each(|following| following.unanswered_until = None);
    }

    /// The proxy has taken these.
    #[inline]
    pub(super) fn after_results(&mut self, ranges: &ResultRanges, cx: &mut Context<'_>) {
        self.note_answer();
        if ranges.iter().any(|range| range.result != EnqueueResult::Accepted) {
            let received = ProxyNotice::Received(self.proxy.received_below().get());
            Effects { info: &mut self.info, cx }.send_notice(received);
        }
        if !self.following().is_paused {
            self.credit_what_is_not_kept(cx);
        }
    }

    /// Sees to it that settlements are not kept for long.
    #[inline]
    pub(super) fn arm_for_settlements(&mut self, cx: &mut Context<'_>) {
        if self.proxy.has_unfenced_settlements() {
            cx.services.timers.arm(Timer::Proxy(self.key), &mut self.armed, cx.shard.now + UNFENCED_WAIT_MAX);
        }
    }

    pub(super) fn on_notice(&mut self, notice: GatewayNotice, cx: &mut Context<'_>) -> Result<(), Violation> {
        match (notice, self.is_following()) {
            (GatewayNotice::Replicating, false) if matches!(self.info.target, Target::Queue(_)) => {
                self.begin_following(cx);
                // The gateway still credits what it was sent before, and nothing else may be until it has ended.
                self.following().is_paused = true;
                Effects { info: &mut self.info, cx }.send_notice(ProxyNotice::Keeping);
            }
            (GatewayNotice::Pause, true) => self.following().is_paused = true,
            (GatewayNotice::Resume, true) => {
                self.following().is_paused = false;
                self.credit_what_is_not_kept(cx);
            }
            _ => return Err("a notice does not fit its session".into()),
        }
        Ok(())
    }

    /// Takes the answer to a question that has opened no session.
    pub(super) fn on_not_opened(&mut self, opened: Opened, cx: &mut Context<'_>) {
        let asked = self.info.home;
        self.leave_link(cx);
        self.suspend(cx);
        match opened {
            Opened::OnReactor(reactor) => (self.reactor, self.following().hint) = (reactor, Some(asked)),
            Opened::Leader(node) if is_up(node, cx.shard) => self.following().hint = Some(node),
            Opened::Leader(node) => self.following().lost_leader = Some(node),
            Opened::Copying => {
                self.following().hint = Some(asked);
                self.wait_for_copy(cx);
            }
            _ => {}
        }
        if !matches!(opened, Opened::OnReactor(_))
            && matches!(self.leader(cx.shard), Leader::At { node, .. } if node == asked)
        {
            self.following().lost_leader = Some(asked);
            let queue = self.record(cx.shard).expect("it has a leader").definition.id();
            cx.shard.cluster_mut().groups.doubt_leader(queue);
        }
    }

    /// The queue's home is getting on with copying it into its group, which takes as long as the queue is deep.
    fn wait_for_copy(&mut self, cx: &mut Context<'_>) {
        // Whether a search is long is told by its deadline, so that must not move before.
        let is_long = self.following().is_long;
        let (State::Opening { until, .. }, true) = (&mut self.state, is_long) else { return };
        if *until != Time::NEVER && !cx.shard.is_stopping {
            *until = cx.shard.now + SEARCH_MAX;
        }
        // No leader can have taken them. Their own queues may be about to be copied too, and would then repeat them.
        self.proxy.refuse_dead_letters(&mut Effects { info: &mut self.info, cx });
        self.credit_what_is_not_kept(cx);
    }

    /// Leaves its session, or takes back its question.
    pub(super) fn suspend(&mut self, cx: &mut Context<'_>) {
        if let Some((link, session)) = self.info.session {
            cx.shard.cluster_mut().send_to_gateway(link, session, ProxyFrame::End);
            self.leave_link(cx);
        }
        if let State::Opening { until, .. } = self.state {
            self.state = State::Opening { until, has_asked: false };
            self.following().next_question = Time::EARLIEST;
        } else if self.state.has_session() {
            let until = if let State::Waiting { until } = self.state { until } else { cx.shard.now + SEARCH_MAX };
            let until = self.following().unanswered_until.map_or(until, |earlier| earlier.min(until));
            self.state = State::Opening { until, has_asked: false };
            // It is asked first: only the link may have failed, and otherwise it knows its successor.
            let leader = Some(self.info.home);
            *self.following() = Following { hint: leader, lost_leader: leader, ..Following::default() };
            self.proxy.suspend(&mut Effects { info: &mut self.info, cx });
            self.forward_kept(cx);
            self.credited = 0;
            self.credit_what_is_not_kept(cx);
            self.unblock_publishers(cx);
        }
    }

    pub(super) fn unblock_publishers(&self, cx: &mut Context<'_>) {
        let Target::Queue(queue) = self.info.target else { unreachable!("only a queue is replicated") };
        cx.services.unblock_for_queue(queue, &mut cx.shard.outboxes);
    }

    /// The gateway has agreed to a session.
    pub(super) fn resume(&mut self, cx: &mut Context<'_>) {
        if self.has_new_incarnation(cx) || !cx.shard.cluster().status.has_lease() {
            return self.suspend(cx);
        }
        // The commands were allowed on rights that were stale.
        if self.kept_on_rights.take().is_some_and(|version| version != cx.shard.cluster().rights_version) {
            self.give_up(cx);
        }
        let before = mem::replace(&mut self.peer, self.info.home);
        if before != self.peer {
            let link_window = cx.link_window();
            cx.services.credit(before, self.counted_for_peer, &mut cx.shard.outboxes);
            cx.services.charge(self.peer, self.counted_for_peer, None, link_window, &mut cx.shard.outboxes);
        }
        if let State::Opening { until, .. } = mem::replace(&mut self.state, State::Open) {
            self.following().unanswered_until = self.proxy.is_awaited().then_some(until);
        }
        let effects = &mut Effects { info: &mut self.info, cx: &mut *cx };
        // A leader's start on this node has cleared the count.
        effects.count_subscriptions(0);
        let frames = self.proxy.resume(effects);
        cx.shard.budget.spend(frames + self.uncredited / 512);
    }

    /// The reactor's own view may be older than the lease.
    fn has_new_incarnation(&self, cx: &Context<'_>) -> bool {
        self.incarnation.is_some() && self.incarnation != cx.shard.cluster().status.view().incarnation
    }

    /// This node's member has news of the leader. The caller then reviews.
    pub fn on_leader_changed(&mut self, cx: &mut Context<'_>) {
        let named = match self.leader(cx.shard) {
            Leader::Here => cx.shard.node_number(),
            Leader::At { node, .. } => Some(node),
            Leader::NoMember | Leader::Unknown => None,
        };
        if !self.is_following() || named.is_none() || self.state.has_session() {
            return;
        }
        if named != Some(self.info.home) || self.info.session.is_none() {
            self.suspend(cx);
            *self.following() = Following::default();
        }
    }

    pub(super) fn review_following(&mut self, cx: &mut Context<'_>) {
        let now = cx.shard.now;
        if self.has_new_incarnation(cx) {
            self.suspend(cx);
            self.incarnation = None;
            self.proxy.refuse_sent_publishes(&mut Effects { info: &mut self.info, cx });
            self.credit_what_is_not_kept(cx);
        }
        if let Some((link, _)) = self.info.session
            && (!cx.services.links.contains_key(&link) || !is_up(self.info.home, cx.shard))
        {
            self.suspend(cx);
            let asked = self.info.home;
            self.following().lost_leader.get_or_insert(asked);
        }
        if let State::Opening { until, .. } | State::Waiting { until } = &mut self.state
            && cx.shard.is_stopping
        {
            let wait = if self.has_given_up_in_stop { REPEATED_STOPPING_SEARCH_MAX } else { STOPPING_SILENCE_MAX };
            *until = (*until).min(now + wait);
        }
        let is_succeeded = self.state.has_session() && self.review_succession(cx);
        if is_succeeded || matches!(self.state, State::Waiting { until } if now >= until) {
            self.suspend(cx);
        }
        // Nobody is asked about this node's own copy.
        if matches!(self.info.target, Target::Queue(key) if cx.queues.is_copy_advancing(key, now)) {
            self.wait_for_copy(cx);
        }
        let idle_at = self.last_used.expect("a proxy is made by a command") + IDLE_MAX;
        let next_review = match self.state {
            _ if !self.state.has_session() && self.record(cx.shard).is_none() => {
                return self.end_session(Ending::Deleted, cx);
            }
            State::Deleted { until } if now >= until => return self.end_session(Ending::Away, cx),
            State::Deleted { until } => until,
            State::Waiting { .. } if cx.shard.cluster().status.has_lease() => {
                if self.kept_on_rights.is_some_and(|version| version != cx.shard.cluster().rights_version) {
                    self.suspend(cx);
                } else {
                    self.send_kept(cx);
                }
                now
            }
            State::Waiting { until } => until.min(now + SEARCH_RETRY),
            State::Opening { .. } if self.is_idle() => {
                self.suspend(cx);
                (self.state, *self.following()) = (State::Away { until: Time::EARLIEST }, Following::default());
                idle_at
            }
            State::Opening { until, has_asked } if now >= until => {
                self.give_up(cx);
                self.has_given_up_in_stop = cx.shard.is_stopping;
                self.state = State::Opening { until: Time::NEVER, has_asked };
                return self.review_following(cx);
            }
            State::Opening { until, .. } => {
                let is_long = until < now + (SEARCH_MAX - DEAD_LETTER_WAIT_MAX);
                if is_long && !mem::replace(&mut self.following().is_long, true) && self.proxy.keeps_dead_letters() {
                    cx.services.has_stalled_dead_letters = true;
                }
                until.min(self.search(cx))
            }
            State::Open | State::Away { .. } if now >= idle_at && self.is_idle() => {
                self.end_session(Ending::Away, cx);
                return self.finish(cx);
            }
            State::Open | State::Away { .. } => {
                self.proxy.fence_settlements(&mut Effects { info: &mut self.info, cx });
                if now >= idle_at {
                    self.proxy.shrink();
                }
                let succeeded_since = self.following().succeeded_since.filter(|_| self.state == State::Open);
                succeeded_since
                    .map_or(if now < idle_at { idle_at } else { now + IDLE_MAX }, |it| it + SUCCEEDED_WAIT_MAX)
            }
            State::Over => unreachable!("it has been removed"),
        };
        cx.services.timers.arm(Timer::Proxy(self.key), &mut self.armed, next_review);
    }

    /// Returns whether its session's gateway has had its time since another leader was named. Leaving at once would lose
    /// the last deliveries of a handover.
    fn review_succession(&mut self, cx: &Context<'_>) -> bool {
        let is_other = match self.leader(cx.shard) {
            Leader::Here => cx.shard.node_number() != Some(self.info.home),
            Leader::At { node, .. } => node != self.info.home && is_up(node, cx.shard),
            Leader::NoMember | Leader::Unknown => false,
        };
        let since = &mut self.following().succeeded_since;
        *since = is_other.then(|| since.unwrap_or(cx.shard.now));
        since.is_some_and(|since| since + SUCCEEDED_WAIT_MAX <= cx.shard.now)
    }

    /// Asks the next node, if it is time to. Returns when to look again.
    fn search(&mut self, cx: &mut Context<'_>) -> Time {
        let now = cx.shard.now;
        if self.info.session.is_some() && now >= self.following().next_question {
            self.suspend(cx);
        }
        if self.info.session.is_none() {
            let following = self.following();
            if following.questions >= QUESTIONS_IN_A_ROW {
                (following.questions, following.next_question) = (0, now + SEARCH_PAUSE);
            }
            if now < following.next_question {
                return following.next_question;
            }
            let has_lease = cx.shard.cluster().status.has_lease();
            let Some((node, reactor)) = has_lease.then(|| self.choose(cx.shard)).flatten() else {
                return now + SEARCH_RETRY;
            };
            let usual = if node == self.info.home { self.reactor } else { cx.shard.reactor() };
            (self.info.home, self.reactor) = (node, reactor.unwrap_or(usual));
            let following = self.following();
            (following.questions, following.next_question) = (following.questions + 1, now + ANSWER_WAIT_MAX);
        }
        if let State::Opening { until, has_asked: false } = self.state {
            self.state = State::Opening { until, has_asked: self.ask_to_open(cx) };
        }
        self.following().next_question
    }

    /// The node to ask, with its reactor if that is known. This node is asked only when it leads.
    fn choose(&mut self, shard: &ShardContext) -> Option<(NodeNumber, Option<u16>)> {
        let (leader, own, record) = (self.leader(shard), shard.node_number()?, self.record(shard)?);
        let can_ask = |node: &NodeNumber| *node != own && is_up(*node, shard);
        let following = self.following();
        let hint = following.hint.take().filter(can_ask);
        match leader {
            Leader::Here => return Some((own, None)),
            Leader::At { node, reactor }
                if can_ask(&node) && following.lost_leader != Some(node) && following.questions == 0 =>
            {
                return Some((node, reactor));
            }
            _ => {}
        }
        if let Some(node) = hint {
            return Some((node, None));
        }
        // This catalog may not have the wanted nodes yet, and the queue's first member may be on none of them.
        let home = record.definition.home();
        let wanted = record.replication().into_iter().flat_map(|row| &row.wanted).copied();
        let nodes = || wanted.clone().chain(home).filter(can_ask);
        following.last_in_turn = nodes().filter(|node| Some(*node) > following.last_in_turn).min().or(nodes().min());
        following.last_in_turn.map(|node| (node, None))
    }
}

/// How long a command may wait for a lease.
pub fn lease_wait_max(is_following: bool) -> Duration {
    if is_following { SEARCH_MAX } else { WAIT_MAX }
}
