//! Nodes with one reactor each, and models of their network, their liveness and their leaders' queues.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::num::{NonZeroU16, NonZeroU64, NonZeroU128};
use std::time::Duration;

use super::super::message::{self, Message};
use super::super::roster::Roster;
use super::super::{Envelope, Output, QueueGroups};
use super::store::Store;
use crate::amqp::Reader;
use crate::catalog::Replication;
use crate::cluster::{Identity, PeerState, PeerView, View};
use crate::collections::Key;
use crate::ids::{ClusterId, MemberId, NodeNumber, ProcessId, QueueId, QueueKey, test_key};
use crate::seeded::rng::Rng;
use crate::time::Time;

/// The lower half of the cluster's id. A node that has it as its member id is the one that was recovered.
pub const RECOVERED: MemberId = MemberId(NonZeroU64::MAX);
pub const STEP: Duration = Duration::from_millis(5);

pub fn number(node: usize) -> NodeNumber {
    NodeNumber(NonZeroU16::new(node as u16 + 1).unwrap())
}

fn queue_of(key: QueueKey) -> QueueId {
    QueueId(key.slot().index.into())
}

#[derive(Default)]
pub struct LeaderQueue {
    is_frozen: bool,
    undecided: Vec<u64>,
    uncommitted: VecDeque<(u64, Vec<u64>)>,
}

pub struct Node {
    /// It has none while its process does not run.
    pub groups: Option<QueueGroups>,
    pub store: Store,
    pub member: MemberId,
    process: ProcessId,
    /// How far its clock is ahead of the world's.
    pub skew: Duration,
    pub is_paused: bool,
    pub is_disk_stuck: bool,
    /// What its catalog has for every queue, while that lags behind.
    pub stale_row: Option<Replication>,
    pub leading: BTreeMap<QueueId, LeaderQueue>,
    /// When it last reached each node both ways, and what it last told its groups.
    reached_at: Vec<Time>,
    opinions: Vec<(PeerState, ProcessId, bool)>,
}

/// The frames that are on their way in one direction, each with its time.
type Wire = VecDeque<(Time, Vec<u8>)>;

pub struct World {
    pub rng: Rng,
    pub now: Time,
    pub nodes: Vec<Node>,
    pub rows: Vec<Replication>,
    /// The directions that carry nothing.
    pub cuts: BTreeSet<(usize, usize)>,
    /// One message in this many is lost, and one step in that many carries nothing on a link or syncs nothing.
    pub loss: Option<usize>,
    pub delay: Option<usize>,
    /// So many parts of snapshots will find no link.
    pub parts_to_drop: usize,
    wires: BTreeMap<(usize, usize), Wire>,
    last_number: u64,
    pub confirmed: BTreeMap<QueueId, Vec<u64>>,
    pub leaderships: usize,
    pub messages: usize,
    pub calls_for_operator: usize,
    /// How often a member has started its group anew.
    pub only_voters: usize,
}

impl World {
    /// Each queue has the first `members` nodes, and the first of those campaigns first.
    pub fn new(seed: u64, nodes: usize, members: usize, queues: usize) -> Self {
        let member = |node: usize| MemberId(NonZeroU64::new(node as u64 + 1).unwrap());
        let node = |index| Node {
            groups: None,
            store: Store::default(),
            member: member(index),
            process: ProcessId(NonZeroU64::MIN),
            skew: Duration::from_secs(1000 * index as u64),
            is_paused: false,
            is_disk_stuck: false,
            stale_row: None,
            leading: BTreeMap::new(),
            reached_at: vec![Time::EARLIEST; nodes],
            opinions: Vec::new(),
        };
        let row = Replication {
            wanted: (0..members).map(number).collect(),
            size: members as u8,
            first_members: (0..members).map(|node| (number(node), member(node))).collect(),
            began_unreplicated: false,
            leader_request: None,
        };
        let mut world = Self {
            rng: Rng::new(seed),
            now: Time::EARLIEST + Duration::from_secs(100),
            nodes: (0..nodes).map(node).collect(),
            rows: vec![row; queues],
            cuts: BTreeSet::new(),
            loss: None,
            delay: None,
            parts_to_drop: 0,
            wires: BTreeMap::new(),
            last_number: 100,
            confirmed: BTreeMap::new(),
            leaderships: 0,
            messages: 0,
            calls_for_operator: 0,
            only_voters: 0,
        };
        (0..nodes).for_each(|node| world.start(node));
        world
    }

    pub fn next_id(&mut self) -> NonZeroU64 {
        self.last_number += 1;
        NonZeroU64::new(self.last_number).unwrap()
    }

    pub fn groups(&mut self, node: usize) -> &mut QueueGroups {
        self.nodes[node].groups.as_mut().expect("that node runs")
    }

    pub fn start(&mut self, node: usize) {
        self.kill(node);
        let (mut groups, id) = (QueueGroups::default(), self.next_id());
        groups.set_seed(id.get());
        groups.set_memory_budget(4 * 2048 * self.rows.len());
        groups.restore(self.nodes[node].store.restart());
        (0..self.rows.len()).for_each(|queue| groups.on_row_changed(test_key(queue)));
        let it = &mut self.nodes[node];
        (it.groups, it.process, it.opinions) = (Some(groups), ProcessId(id), Vec::new());
    }

    pub fn kill(&mut self, node: usize) {
        let it = &mut self.nodes[node];
        (it.groups, it.is_paused, it.is_disk_stuck, it.leading) = (None, false, false, BTreeMap::new());
        self.wires.retain(|(from, to), _| *from != node && *to != node);
    }

    /// Starts a node on an empty store, and returns the one that it had.
    pub fn wipe(&mut self, node: usize) -> Store {
        let old = std::mem::take(&mut self.nodes[node].store);
        self.restore(node, Store::default());
        old
    }

    /// Starts a node on a copy of that store.
    pub fn restore(&mut self, node: usize, store: Store) {
        (self.nodes[node].store, self.nodes[node].member) = (store, MemberId(self.next_id()));
        self.start(node);
    }

    pub fn change_rows(&mut self, change: impl Fn(&mut Replication)) {
        self.rows.iter_mut().for_each(change);
        for groups in self.nodes.iter_mut().filter_map(|node| node.groups.as_mut()) {
            (0..self.rows.len()).for_each(|queue| groups.on_row_changed(test_key(queue)));
        }
    }

    /// The links that have lost something end, as TCP's would.
    pub fn heal(&mut self) {
        let count = self.nodes.len();
        let all = (0..count).flat_map(|from| (0..count).map(move |to| (from, to)));
        let broken: Vec<_> = all.filter(|link| self.loss.is_some() || self.cuts.contains(link)).collect();
        for (node, peer) in broken.into_iter().flat_map(|(from, to)| [(from, to), (to, from)]) {
            self.nodes[node].groups.iter_mut().for_each(|groups| groups.on_link_lost(number(peer)));
        }
        (self.cuts, self.loss) = (BTreeSet::new(), None);
    }

    /// Gives a message to each queue that runs on that node.
    pub fn publish_on(&mut self, node: usize) {
        let Node { groups: Some(groups), leading, is_paused: false, .. } = &mut self.nodes[node] else { return };
        for (id, queue) in leading.iter_mut().filter(|(_, queue)| !queue.is_frozen) {
            self.last_number += 1;
            queue.undecided.push(self.last_number);
            groups.on_decisions(*id, true);
        }
    }

    pub fn run(&mut self, time: Duration, is_publishing: bool) {
        let end = self.now + time;
        while self.now < end {
            let is_publishing = is_publishing && self.rng.one_in(5);
            (0..self.nodes.len()).filter(|_| is_publishing).for_each(|node| self.publish_on(node));
            self.step();
        }
    }

    /// How long it takes until every queue has confirmed something that was published on one of these nodes.
    pub fn time_to_confirm(&mut self, nodes: &[usize]) -> Duration {
        let (began, mark) = (self.now, self.last_number);
        let is_new = |numbers: &&Vec<u64>| numbers.last().is_some_and(|last| *last > mark);
        while self.confirmed.values().filter(is_new).count() < self.rows.len() {
            assert!(self.now - began < Duration::from_secs(60), "a queue confirms nothing");
            nodes.iter().for_each(|node| self.publish_on(*node));
            self.step();
        }
        self.now - began
    }

    pub fn step(&mut self) {
        self.now = self.now + STEP;
        for node in 0..self.nodes.len() {
            if self.nodes[node].groups.is_some() && !self.nodes[node].is_paused {
                self.turn(node);
            }
        }
    }

    fn is_delayed(&mut self) -> bool {
        self.delay.is_some_and(|odds| !self.rng.one_in(odds))
    }

    fn turn(&mut self, node: usize) {
        let now = self.now + self.nodes[node].skew;
        self.groups(node).set_time(now);
        self.update_view(node);
        for from in 0..self.nodes.len() {
            let wire = if self.is_delayed() { None } else { self.wires.remove(&(from, node)) };
            for (sent, bytes) in wire.into_iter().flatten() {
                message::fuzz(&bytes);
                let (queue, mut message) = Message::decode(&mut Reader::new(&bytes)).unwrap();
                message.translate_offset(sent, now);
                let envelope = Envelope { queue, node: number(from), reactor: Some(0), message };
                if let Some(envelope) = self.groups(node).receive(envelope).unwrap() {
                    let row = self.rows[queue.0 as usize].clone();
                    self.groups(node).receive_without_member(envelope, &row);
                }
            }
        }
        if !self.nodes[node].is_disk_stuck && !self.is_delayed() {
            self.nodes[node].store.sync();
        }
        while let Some(answer) = self.nodes[node].store.answers.pop_front() {
            self.groups(node).on_store_answer(answer);
        }
        while let Some(changed) = self.groups(node).next_changed_row() {
            let queue = queue_of(changed.key);
            let row = self.nodes[node].stale_row.as_ref().unwrap_or(&self.rows[queue.0 as usize]).clone();
            self.groups(node).set_row(changed, queue, &row);
        }
        for round in 0.. {
            assert!(round < 100_000, "the groups never come to rest");
            self.take_outputs(node);
            if self.groups(node).step().is_none() {
                break;
            }
        }
        for Envelope { queue, node: to, message, .. } in self.groups(node).take_outbox() {
            if self.parts_to_drop > 0 && matches!(message, Message::SnapshotPart(_)) {
                self.parts_to_drop -= 1;
                self.groups(node).on_dropped(queue, &message);
                continue;
            }
            let (to, mut bytes) = (usize::from(to.0.get()) - 1, Vec::new());
            message.encode(queue, &mut bytes);
            self.messages += 1;
            let is_lost = self.cuts.contains(&(node, to)) || self.loss.is_some_and(|odds| self.rng.one_in(odds));
            if !is_lost && self.nodes[to].groups.is_some() {
                self.wires.entry((node, to)).or_default().push_back((now, bytes));
            }
        }
    }

    fn take_outputs(&mut self, node: usize) {
        let Node { groups: Some(groups), store, leading, .. } = &mut self.nodes[node] else { unreachable!() };
        while let Some(output) = groups.next_output() {
            match output {
                Output::Store(queue, request) => store.push(queue, request),
                Output::StartLeading(key, _) => {
                    self.leaderships += 1;
                    assert!(leading.insert(queue_of(key), LeaderQueue::default()).is_none());
                }
                Output::Freeze(key) => leading.get_mut(&queue_of(key)).unwrap().is_frozen = true,
                Output::StopLeading(key) => assert!(leading.remove(&queue_of(key)).is_some()),
                Output::TakeBatch(_, queue) => {
                    let leader = leading.get_mut(&queue).unwrap();
                    let numbers = std::mem::take(&mut leader.undecided);
                    let entry = numbers.iter().flat_map(|number| number.to_be_bytes()).collect();
                    let batch = numbers.last().copied();
                    leader.uncommitted.extend(batch.map(|batch| (batch, numbers)));
                    groups.propose(queue, batch.map(|batch| (batch, vec![entry])));
                }
                Output::Committed(key, batch) => {
                    let leader = leading.get_mut(&queue_of(key)).unwrap();
                    while let Some((_, numbers)) = leader.uncommitted.pop_front_if(|(it, _)| *it <= batch) {
                        self.confirmed.entry(queue_of(key)).or_default().extend(numbers);
                    }
                }
                Output::MajorityLost(..) => self.calls_for_operator += 1,
                Output::BecameOnlyVoter(_) => self.only_voters += 1,
                Output::LeaderChanged(_) | Output::Answer(..) => {}
            }
        }
    }

    /// Each node notices silence at its own beat, so that two do not suspect a third at the same moment.
    fn update_view(&mut self, node: usize) {
        let mut opinions = Vec::new();
        for peer in 0..self.nodes.len() {
            let Node { groups, is_paused, process, .. } = &self.nodes[peer];
            let (is_running, is_ready) = (groups.is_some(), groups.as_ref().is_some_and(|it| !it.is_stopping()));
            let is_cut = self.cuts.contains(&(node, peer)) || self.cuts.contains(&(peer, node));
            let is_reached = is_running && !is_paused && !is_cut;
            let old = self.nodes[node].opinions.get(peer).copied();
            let process = old.filter(|_| !is_reached).map_or(*process, |(_, process, _)| process);
            if is_reached {
                self.nodes[node].reached_at[peer] = self.now;
            }
            let state = match (self.now - self.nodes[node].reached_at[peer]).as_millis() as usize {
                _ if !is_running && !is_cut => PeerState::Down,
                silence if silence < 1500 - 125 * node => PeerState::Up,
                ..5000 => PeerState::Suspect,
                _ => PeerState::Down,
            };
            opinions.push((state, process, is_ready));
        }
        if opinions == self.nodes[node].opinions {
            return;
        }
        let peers = opinions.iter().enumerate().filter(|(peer, _)| *peer != node);
        let peers = peers.map(|(peer, &(state, process, is_ready))| PeerView {
            name: peer.to_string().into(),
            addresses: Vec::new(),
            number: Some(number(peer)),
            state,
            process: Some(process),
            reactors: Some(1),
            has_control_link: true,
            is_ready,
            has_memory_alarm: false,
            has_disk_alarm: false,
            applied: 0,
            round_trip: None,
        });
        let (cluster, member) = (Some(ClusterId(NonZeroU128::MAX)), Some(self.nodes[node].member));
        let identity =
            Identity { cluster, former_cluster: cluster, number: Some(number(node)), member, ..Identity::default() };
        let view = View { identity, peers: peers.collect(), queues_run: true, ..View::default() };
        self.groups(node).set_view(&view);
        self.nodes[node].opinions = opinions;
    }

    /// Whether each queue's wanted nodes, and no others, have members that are voters.
    pub fn has_wanted_members(&self) -> bool {
        let has_wanted = |(queue, row): (usize, &Replication)| {
            self.nodes.iter().enumerate().all(|(index, node)| match node.store.memory.get(&QueueId(queue as u64)) {
                Some(stored) => {
                    let roster = Roster::decode(&stored.members).unwrap();
                    let mut voters: Vec<_> = roster.voters().map(|voter| voter.node).collect();
                    voters.sort();
                    voters == row.wanted && roster.iter().count() == voters.len() && row.wants(number(index))
                }
                None => !row.wants(number(index)),
            })
        };
        self.rows.iter().enumerate().all(has_wanted)
    }

    /// All faults have ended. The members come to agree, have all that was confirmed, and go to sleep.
    pub fn check_at_rest(&mut self) {
        let began = self.now;
        self.step();
        while self.nodes.iter().flat_map(|node| &node.groups).any(|groups| groups.next_due() != Time::NEVER) {
            assert!(self.now - began < Duration::from_secs(60), "a group never sleeps");
            self.run(Duration::from_millis(100), false);
        }
        assert!(self.has_wanted_members());
        for queue in (0..self.rows.len() as u64).map(QueueId) {
            let states: Vec<_> = self.nodes.iter().filter_map(|node| node.store.memory.get(&queue)).collect();
            assert!(states.iter().all(|it| it.state == states[0].state), "the members differ");
            let kept: BTreeSet<_> = states[0].state.iter().collect();
            assert_eq!(kept.len(), states[0].state.len(), "an entry was applied twice");
            assert!(self.confirmed[&queue].iter().all(|it| kept.contains(it)), "something confirmed is lost");
            assert_eq!(self.nodes.iter().filter(|node| node.leading.contains_key(&queue)).count(), 1);
        }
        self.nodes.iter().flat_map(|node| &node.groups).for_each(QueueGroups::check_at_rest);
    }
}
