//! The queues and exchanges of one run.
//!
//! *Tracked* queues last the whole run and route in a known way, so that each of their messages can be accounted for.
//! *Untracked* ones are declared, bound and deleted by the clients at will, and only the general rules hold for them.

use std::sync::{Arc, LazyLock};

use super::faults::{Nodes, Tick};
use crate::amqp::{OwnedTable, Table, TableBuilder, Value};
use crate::catalog::{
    ApplyTo, Binding, Definition, DefinitionCommand, Exchange, Flags, Pattern, Policy, Queue, Vhost, samples,
};
use crate::ids::QueueId;
use crate::seeded::rng::Rng;

pub const FANOUT: &str = "fanout";
pub const DELAYED: &str = "delayed";
pub const UNTRACKED_QUEUES: [&str; 3] = ["w0", "w1", "w2"];
pub const UNTRACKED_EXCHANGES: [&str; 2] = ["x0", "x1"];
/// The tracked queue at the end of every chain of dead letters. It drops nothing.
pub const SINK: usize = 0;
/// A run has fewer tracked queues than this, apart from the plain ones of a wide fan-out.
pub const VARIED_QUEUES_MAX: usize = 6;

/// Where a queue's messages are.
#[derive(Default)]
pub struct Place {
    /// Every node that has been its home. A queue gets another only when its home is removed.
    pub homes: Nodes,
    /// Something was asked for that gives it a group.
    pub may_be_replicated: bool,
    /// Its group's id, and when that was first seen to be whole.
    pub group: Option<(QueueId, Tick)>,
}

impl Place {
    /// The nodes that may serve it.
    pub fn hosts(&self) -> Nodes {
        if self.may_be_replicated { Nodes::ALL } else { self.homes }
    }

    pub fn is_replicated_at(&self, at: Tick) -> bool {
        self.group.is_some_and(|(_, since)| since <= at)
    }

    /// The nodes that may have had its only copy at that time.
    pub fn only_copies(&self, at: Tick) -> Nodes {
        if self.is_replicated_at(at) { Nodes::default() } else { self.homes }
    }
}

#[derive(Default)]
pub struct TrackedQueue {
    pub name: String,
    pub is_durable: bool,
    pub is_quorum: bool,
    /// It may be purged or consumed without acknowledgements.
    pub is_lossy: bool,
    /// Neither it nor any queue that its dead letters reach is lossy.
    pub is_safe: bool,
    /// It rejects publishes when it is full.
    pub refuses: bool,
    /// It delays a requeued message, which lets others overtake it.
    pub retries: bool,
    pub place: Place,
    /// The queue that gets its dead letters.
    next: Option<usize>,
    pub arguments: OwnedTable,
}

pub struct Topology {
    pub queues: Vec<TrackedQueue>,
    /// The queues that [`FANOUT`] and [`DELAYED`] are bound to.
    pub fanout: Vec<usize>,
    pub delayed: Vec<usize>,
    /// That of [`DELAYED`].
    pub delayed_place: Place,
    /// The longest delay of a message, in milliseconds.
    pub delay_max: usize,
    /// A group may be given fewer than three members. A run that allows that flips no bits, since damage can stay hidden
    /// until its copy is the only one.
    pub may_shrink: bool,
    /// Clients sometimes publish over a hundred messages at once, in one transaction if they have those.
    pub has_long_batches: bool,
    /// Seeds the usual arguments of the untracked queues and exchanges.
    pub declaration_seed: usize,
}

/// Sets some of the arguments that any queue may have.
fn add_random_limits(arguments: &mut TableBuilder, prefix: &str, rng: &mut Rng) {
    for (name, max) in [("message-ttl", 40), ("max-length", 8), ("max-length-bytes", 400), ("delivery-limit", 3)] {
        if rng.one_in(5) {
            arguments.put(format!("{prefix}{name}"), Value::Int(rng.in_range(..max) as i64));
        }
    }
}

pub fn queue_arguments(is_quorum: bool, rng: &mut Rng) -> TableBuilder {
    let mut arguments = TableBuilder::default();
    add_random_limits(&mut arguments, "x-", rng);
    let options = [
        ("x-overflow", rng.pick(&["reject-publish", "reject-publish-dlx"]).into(), rng.one_in(4)),
        ("x-delayed-retry-min", Value::Int(rng.in_range(1..10) as i64), rng.one_in(5)),
        ("x-single-active-consumer", Value::Bool(true), rng.one_in(5)),
        ("x-queue-type", "quorum".into(), is_quorum),
        ("x-max-priority", Value::Int(5), !is_quorum && rng.one_in(3)),
        ("x-queue-mode", "lazy".into(), !is_quorum && rng.one_in(2)),
    ];
    for (name, value, _) in options.into_iter().filter(|(.., is_set)| *is_set) {
        arguments.put(name, value);
    }
    arguments
}

fn queue_policy(name: &str, is_operator: bool, pattern: Pattern, definition: &TableBuilder) -> Definition {
    let policy = samples::policy(name, pattern, definition.view());
    Definition::Policy(Arc::new(Policy { is_operator, apply_to: ApplyTo::Queues, ..policy }))
}

/// Puts a policy that mirrors each durable classic queue on all nodes.
pub fn mirror_all() -> DefinitionCommand {
    let pattern = Pattern::new("").unwrap();
    DefinitionCommand::Put(queue_policy("mirrors", false, pattern, TableBuilder::default().put("ha-mode", "all")))
}

/// Puts or deletes a policy for the untracked queues, or for the tracked ones that dead-letter.
pub fn policy_change(rng: &mut Rng) -> DefinitionCommand {
    static PATTERNS: LazyLock<[Pattern; 2]> = LazyLock::new(|| ["^k", "^w"].map(|it| Pattern::new(it).unwrap()));
    let (pattern, mut definition) = (PATTERNS[rng.in_range(..2)].clone(), TableBuilder::default());
    // A policy with `queue-mode` does not apply to quorum queues.
    let (key, value) =
        rng.pick(&[("queue-mode", "default"), ("queue-mode", "lazy"), ("federation-upstream-set", "all")]);
    add_random_limits(definition.put(key, value), "", rng);
    let policy = queue_policy(pattern.source(), false, pattern.clone(), &definition);
    if rng.one_in(3) { DefinitionCommand::Delete(policy) } else { DefinitionCommand::Put(policy) }
}

/// Puts or deletes the policy that mirrors durable classic queues. As an operator's, it applies beside the other policies.
pub fn mirror_change(topology: &mut Topology, nodes: &[Arc<str>], rng: &mut Rng) -> DefinitionCommand {
    static PATTERNS: LazyLock<[Pattern; 2]> =
        LazyLock::new(|| ["^(sink|k|w)", "^k"].map(|it| Pattern::new(it).unwrap()));
    let (may_shrink, mut definition) = (topology.may_shrink, TableBuilder::default());
    let pattern = PATTERNS[usize::from(may_shrink && rng.one_in(3))].clone();
    match rng.in_range(..if may_shrink { 4 } else { 2 }) {
        0 => definition.put("ha-mode", "all"),
        1 => definition.put("ha-mode", "exactly").put("ha-params", Value::Int(3)),
        2 => definition.put("ha-mode", "exactly").put("ha-params", Value::Int(2)),
        _ => {
            let names = [(); 2].map(|()| Value::from(&*nodes[rng.in_range(..nodes.len())]));
            definition.put("ha-mode", "nodes").put_array("ha-params", names)
        }
    };
    let is_deleted = may_shrink && rng.one_in(4);
    for queue in topology.queues.iter_mut().filter(|it| it.is_durable && !it.is_quorum && !is_deleted) {
        queue.place.may_be_replicated |= pattern.matches(queue.name.as_bytes());
    }
    let policy = queue_policy("mirrors", true, pattern, &definition);
    if is_deleted { DefinitionCommand::Delete(policy) } else { DefinitionCommand::Put(policy) }
}

impl Topology {
    pub fn new(rng: &mut Rng) -> Self {
        let mut arguments = TableBuilder::default();
        let arguments = arguments.put("x-queue-mode", rng.pick(&["default", "lazy"])).view().to_owned();
        let may_shrink = rng.one_in(2);
        let mut queues = vec![TrackedQueue {
            name: "sink".into(),
            is_durable: true,
            is_safe: true,
            arguments,
            ..TrackedQueue::default()
        }];
        for index in 1..rng.in_range(2..VARIED_QUEUES_MAX) {
            let (is_durable, is_lossy) = (!rng.one_in(5), rng.one_in(5));
            let is_quorum = is_durable && rng.one_in(3);
            let targets = queues.iter().enumerate().filter(|(_, it)| !it.refuses && (it.is_durable || !is_durable));
            let ((next_index, next), mut arguments) = (rng.any(targets).unwrap(), queue_arguments(is_quorum, rng));
            arguments.put("x-dead-letter-exchange", "").put("x-dead-letter-routing-key", &*next.name);
            if is_quorum {
                arguments
                    .put("x-quorum-initial-group-size", Value::Int(rng.pick(&[if may_shrink { 1 } else { 3 }, 3, 5])));
            }
            queues.push(TrackedQueue {
                name: format!("k{index}"),
                is_durable,
                is_quorum,
                is_lossy,
                is_safe: !is_lossy && next.is_safe,
                refuses: arguments.view().get("x-overflow").is_some(),
                retries: arguments.view().get("x-delayed-retry-min").is_some(),
                place: Place::default(),
                next: Some(next_index),
                arguments: arguments.view().to_owned(),
            });
        }
        let fanout = (0..queues.len()).filter(|index| *index == 1 || rng.one_in(2)).collect();
        let takes_all = |index: &usize| queues[*index].is_durable && !queues[*index].refuses;
        let delayed = (0..queues.len()).filter(takes_all).filter(|index| *index == SINK || rng.one_in(2)).collect();
        // Wide runs take long, so they are rare.
        let (width, has_long_batches) =
            rng.weighted(&[((0, false), 160), ((0, true), 12), ((12, false), 27), ((200, false), 1)]);
        let (delayed_place, delay_max, declaration_seed) = (Place::default(), 40, rng.in_range(..));
        let mut topology =
            Self { queues, fanout, delayed, delayed_place, delay_max, may_shrink, has_long_batches, declaration_seed };
        topology.widen_fanout(width, rng);
        topology
    }

    pub fn keep_only_sink(&mut self) {
        self.queues.truncate(1);
        (self.fanout, self.delayed) = (vec![SINK], vec![SINK]);
    }

    /// Binds `count` more queues to [`FANOUT`]. They have no limits, and their dead letters go to the sink.
    pub fn widen_fanout(&mut self, count: usize, rng: &mut Rng) {
        let mut arguments = TableBuilder::default();
        arguments.put("x-dead-letter-exchange", "").put("x-dead-letter-routing-key", &*self.queues[SINK].name);
        for index in self.queues.len()..self.queues.len() + count {
            let (name, is_durable, arguments) = (format!("p{index}"), !rng.one_in(5), arguments.view().to_owned());
            let next = Some(SINK);
            self.queues.push(TrackedQueue { name, is_durable, is_safe: true, next, arguments, ..Default::default() });
            self.fanout.push(index);
        }
    }

    /// Clients mostly use the first queues, which have the features.
    pub fn pick_queue(&self, rng: &mut Rng) -> usize {
        let among = if rng.one_in(4) { self.queues.len() } else { self.queues.len().min(VARIED_QUEUES_MAX) };
        rng.in_range(..among)
    }

    /// A queue, and then each that its dead letters can reach.
    pub fn chain(&self, queue: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(queue), |it| self.queues[*it].next)
    }

    /// The places that a message which is routed to `queue` can come to.
    pub fn places(&self, queue: usize, is_delayed: bool) -> impl Iterator<Item = &Place> {
        is_delayed.then_some(&self.delayed_place).into_iter().chain(self.chain(queue).map(|it| &self.queues[it].place))
    }

    /// The nodes that can come to hold it.
    pub fn path(&self, queue: usize, is_delayed: bool) -> Nodes {
        self.places(queue, is_delayed).fold(Nodes::default(), |path, place| path | place.hosts())
    }

    /// The cluster is to have several nodes, so these queues get groups by themselves.
    pub fn expect_groups(&mut self) {
        self.delayed_place.may_be_replicated = true;
        for queue in &mut self.queues {
            let size = queue.arguments.view().get("x-quorum-initial-group-size").and_then(Value::as_int);
            queue.place.may_be_replicated |= size > Some(1);
        }
    }

    /// Defines a tracked queue with its bindings.
    pub fn queue_definitions(&self, index: usize) -> Vec<DefinitionCommand> {
        let (vhost, tracked) = (Vhost { name: "/".into(), ..Vhost::default() }, &self.queues[index]);
        let flags = Flags { durable: tracked.is_durable, ..Flags::default() };
        let queue = Queue::new(&vhost, (*tracked.name).into(), flags, None, tracked.arguments.view());
        let mut commands = vec![DefinitionCommand::Put(Definition::Queue(Arc::new(queue.unwrap())))];
        let sources = [(FANOUT, &self.fanout), (DELAYED, &self.delayed)].into_iter();
        commands.extend(sources.filter(|(_, it)| it.contains(&index)).map(|(source, _)| self.binding(source, index)));
        commands
    }

    pub fn binding(&self, source: &str, queue: usize) -> DefinitionCommand {
        DefinitionCommand::Put(Definition::Binding(Arc::new(Binding {
            vhost: "/".into(),
            source: source.into(),
            to_exchange: false,
            destination: (*self.queues[queue].name).into(),
            key: "".into(),
            arguments: OwnedTable::default(),
        })))
    }
}

fn exchange(name: &str, kind: &str, arguments: Table<'_>) -> DefinitionCommand {
    let flags = Flags { durable: true, ..Flags::default() };
    let exchange = Exchange::new(&"/".into(), name.as_bytes(), kind.as_bytes(), flags, arguments);
    DefinitionCommand::Put(Definition::Exchange(Arc::new(exchange.unwrap())))
}

pub fn delayed_exchange() -> DefinitionCommand {
    exchange(DELAYED, "x-delayed-message", TableBuilder::default().put("x-delayed-type", "fanout").view())
}

/// The user, the vhost and the exchanges, which come before any queue.
pub fn first_definitions() -> Vec<DefinitionCommand> {
    let mut commands = samples::guest();
    commands.extend([exchange(FANOUT, "fanout", Table::default()), delayed_exchange()]);
    commands
}
