//! Replicas that follow one log. The tests say who leads and what is committed, in place of Raft.

mod bad_bytes;
mod jobs;
mod membership;
mod random;
mod replication;

use std::collections::{BTreeMap, BTreeSet};
use std::num::{NonZeroU16, NonZeroU64};
use std::sync::Arc;

use bytes::Bytes;

use super::walk::Walk;
use crate::amqp::{Put, ReplyCode, Table, TableBuilder, Value};
use crate::catalog::tests::{DURABLE, bind, exchange, keyed_binding, queue, vhost};
use crate::catalog::*;
use crate::ids::{MemberId, NodeNumber, ProcessId, QueueId};

type Rows = BTreeMap<Vec<u8>, Vec<u8>>;

const A: usize = 0;
const B: usize = 1;
const C: usize = 2;

fn name(host: usize) -> Arc<str> {
    char::from(b'a' + host as u8).to_string().into()
}

fn address(host: usize) -> Arc<str> {
    format!("{}:25672", name(host)).into()
}

fn number(host: usize) -> NodeNumber {
    NodeNumber(NonZeroU16::MIN.saturating_add(host as u16))
}

fn listed(rows: &Rows) -> Vec<(Vec<u8>, Vec<u8>)> {
    rows.clone().into_iter().collect()
}

fn encode(commands: Vec<DefinitionCommand>, declarer: Option<u16>, incarnation: u64) -> Vec<Bytes> {
    let mut encoder = JobEncoder::new(commands.into(), declarer, incarnation);
    while !encoder.is_done() {
        encoder.step();
    }
    encoder.finish().unwrap()
}

fn snapshot_bytes(rows: &Rows) -> Vec<u8> {
    let mut bytes = Vec::new();
    rows.iter().flat_map(|(key, value)| [key, value]).for_each(|field| bytes.put_long_str(field));
    bytes
}

fn snapshot(rows: &Rows) -> Snapshot {
    let (bytes, mut snapshot) = (snapshot_bytes(rows), Snapshot::default());
    let whole: Vec<_> = bytes.chunks(200).map(|part| snapshot.add_part(part).unwrap()).collect();
    assert_eq!(whole.concat(), bytes);
    snapshot
}

fn definitions(catalog: &Catalog) -> Vec<Definition> {
    let (mut walk, mut all) = (Walk::default(), Vec::new());
    while !walk.is_done() {
        all.extend(walk.step(catalog));
    }
    all.extend(catalog.members.cluster.clone().map(Definition::Cluster));
    all
}

fn rows_of(catalog: &Catalog) -> Rows {
    definitions(catalog).iter().map(|it| (codec::key(it), codec::value(it))).collect()
}

fn catalog_of(stored: &[Change]) -> Catalog {
    let mut catalog = Catalog::default();
    stored.iter().for_each(|change| drop(catalog.apply(change)));
    catalog
}

fn queue_with(name: &str, flags: Flags, owner: Option<Owner>, arguments: &[(&str, &str)]) -> Definition {
    let mut table = TableBuilder::default();
    arguments.iter().for_each(|(key, value)| _ = table.put(key, *value));
    Definition::Queue(Queue::new(&vhost(), name.into(), flags, owner, table.view()).unwrap().into())
}

fn exclusive(name: &str, host: usize) -> Definition {
    queue_with(name, DURABLE, Some(Owner(7).on_node(number(host))), &[])
}

fn delayed(name: &str) -> Definition {
    exchange(name, DELAYED_TYPE, TableBuilder::default().put("x-delayed-type", "direct").view())
}

fn sharding_policy(pattern: &str, count: i64) -> Definition {
    let mut definition = TableBuilder::default();
    let definition = definition.put("shards-per-node", Value::Int(count)).view();
    let policy = samples::policy("shards", Pattern::new(pattern).unwrap(), definition);
    Definition::Policy(policy.into())
}

/// One node: its replica, its stored rows, and a reactor's copy of the catalog.
struct Host {
    replica: Replica,
    rows: Rows,
    catalog: Catalog,
    reactors: u16,
    member: MemberId,
    /// It serves as the process id too.
    epoch: u64,
    is_up: bool,
    has_disk_alarm: bool,
    definitions_limit: u64,
    /// The indexes of the last entry that the replica was given, and of the last commit that it gave.
    pushed: u64,
    applied: u64,
}

struct Net {
    hosts: Vec<Host>,
    /// The term and the data of each entry from index 1, which stands for the founding.
    log: Vec<(u64, Bytes)>,
    committed: u64,
    leader: usize,
    term: u64,
    places_remotely: bool,
    /// The last job number or member id.
    serial: u64,
    outcomes: BTreeMap<u64, Outcome>,
    /// The rows at each index that some node has applied.
    history: BTreeMap<u64, Rows>,
    /// The indexes of the entries that were proposed as changes of members.
    member_changes: BTreeSet<u64>,
}

impl Net {
    /// The first node has founded a cluster and leads it. `data` is what it had as a single node.
    fn founded(count: usize, data: Rows, places_remotely: bool) -> Self {
        let (log, (outcomes, history, member_changes)) = (vec![(1, Bytes::new())], Default::default());
        let (hosts, committed, leader, term, serial) = (Vec::new(), 1, A, 1, 0);
        let mut net =
            Self { hosts, log, committed, leader, term, places_remotely, serial, outcomes, history, member_changes };
        (0..count).for_each(|_| net.add_blank_host());
        let peers: Vec<_> = (0..count).map(|host| (name(host), address(host))).collect();
        let founding = founding_rows(&peers, "a", net.hosts[A].member, !data.is_empty(), 1);
        (net.hosts[A].rows, net.hosts[A].applied) = (data.into_iter().chain(founding).collect(), 1);
        net.restart(A);
        net.elect(A);
        net.register(A).unwrap();
        net
    }

    /// All nodes are voters and have registered, and the vhost `/` exists.
    fn formed(count: usize, places_remotely: bool) -> Self {
        let mut net = Self::founded(count, Rows::new(), places_remotely);
        (1..count).for_each(|host| net.admit(host));
        net.run(A, samples::guest()).unwrap();
        net
    }

    fn new_member(&mut self) -> MemberId {
        self.serial += 1;
        MemberId(NonZeroU64::new(self.serial).unwrap())
    }

    fn add_blank_host(&mut self) {
        let (host, member) = (self.hosts.len(), self.new_member());
        let reactors = host as u16 + 2;
        self.hosts.push(Host {
            replica: Replica::new(&[], name(host), reactors, 0, self.places_remotely),
            rows: Rows::new(),
            catalog: Catalog::default(),
            reactors,
            member,
            epoch: 1,
            is_up: true,
            has_disk_alarm: false,
            definitions_limit: 1 << 30,
            pushed: 0,
            applied: 0,
        });
    }

    fn restart(&mut self, index: usize) {
        let host = &mut self.hosts[index];
        let stored = load_in_cluster(&listed(&host.rows), host.reactors, &name(index)).unwrap();
        host.replica = Replica::new(&stored, name(index), host.reactors, host.epoch, self.places_remotely);
        (host.catalog, host.pushed, host.epoch) = (catalog_of(&stored), host.applied, host.epoch + 1);
    }

    fn wipe(&mut self, host: usize) {
        let member = self.new_member();
        (self.hosts[host].rows, self.hosts[host].applied) = (Rows::new(), 0);
        (self.hosts[host].member, self.hosts[host].epoch) = (member, 0);
        self.restart(host);
    }

    /// The old leader is not told. It finds out from the log, unless the test tells it.
    fn elect(&mut self, host: usize) {
        (self.leader, self.term) = (host, self.term + 1);
        let member = self.hosts[host].member;
        self.hosts[host].replica.lead(self.term, member);
        self.log.push((self.term, Bytes::new()));
    }

    fn join(&mut self, host: usize) {
        let join = Join { name: name(host), member: self.hosts[host].member, version: 1 };
        self.hosts[self.leader].replica.join(Join::decode(&join.encode()).unwrap());
        self.settle();
    }

    fn send_snapshot(&mut self, to: usize) {
        let (index, rows) = self.history.last_key_value().unwrap();
        let host = &mut self.hosts[to];
        host.replica.install(snapshot(rows), *index, self.log[*index as usize - 1].0);
        host.pushed = *index;
    }

    fn admit(&mut self, host: usize) {
        self.join(host);
        self.send_snapshot(host);
        self.settle();
        self.register(host).unwrap();
    }

    fn registration(&self, index: usize) -> DefinitionCommand {
        let Host { member, epoch, reactors, definitions_limit, .. } = self.hosts[index];
        let (address, process) = (address(index), self.process(index));
        let registration = Registration { member, address, process, epoch, reactors, definitions_limit, version: 1 };
        DefinitionCommand::Register(registration.into())
    }

    fn register(&mut self, host: usize) -> Outcome {
        self.run(host, vec![self.registration(host)])
    }

    fn process(&self, host: usize) -> ProcessId {
        ProcessId(NonZeroU64::new(self.hosts[host].epoch).unwrap())
    }

    fn row(&self, host: usize) -> Arc<Node> {
        self.members().named(&name(host)).unwrap().clone()
    }

    fn members(&self) -> &Members {
        self.hosts[self.leader].replica.members()
    }

    fn give_up(&mut self, host: usize) {
        let incarnation = self.row(host).incarnation;
        self.hosts[self.leader].replica.give_up(number(host), incarnation);
    }

    /// The job is declared on the origin's second reactor. Returns its number.
    fn submit_as(&mut self, origin: usize, incarnation: u64, commands: Vec<DefinitionCommand>) -> u64 {
        self.serial += 1;
        let job = JobId { origin: number(origin), process: self.process(origin), number: self.serial };
        self.hosts[self.leader].replica.submit(job, encode(commands, Some(1), incarnation));
        self.serial
    }

    fn submit(&mut self, origin: usize, commands: Vec<DefinitionCommand>) -> u64 {
        let incarnation = self.hosts[origin].replica.members().node(number(origin)).map_or(0, |it| it.incarnation);
        self.submit_as(origin, incarnation, commands)
    }

    fn run(&mut self, origin: usize, commands: Vec<DefinitionCommand>) -> Outcome {
        let job = self.submit(origin, commands);
        self.settle();
        self.outcomes[&job].clone()
    }

    fn put(&mut self, origin: usize, definitions: impl IntoIterator<Item = Definition>) -> Outcome {
        self.run(origin, definitions.into_iter().map(DefinitionCommand::Put).collect())
    }

    fn queue(&self, host: usize, name: &str) -> Option<Arc<Queue>> {
        self.hosts[host].catalog.queue_named(b"/", name.as_bytes()).map(|it| it.definition.clone())
    }

    fn home(&self, name: &str) -> Option<usize> {
        self.queue(self.leader, name).map(|queue| usize::from(queue.home().unwrap().0.get()) - 1)
    }

    fn tell_facts(&mut self) {
        for index in 0..self.hosts.len() {
            let Host { is_up, has_disk_alarm, member, applied, .. } = self.hosts[index];
            let facts = NodeFacts { is_up, has_disk_alarm, caught_up: (applied == self.committed).then_some(member) };
            self.hosts[self.leader].replica.set_facts(number(index), facts);
        }
    }

    /// Adds what the leader has planned to the log.
    fn propose(&mut self) {
        while let Some(planned) = self.hosts[self.leader].replica.next_planned() {
            match planned {
                Planned::Commit { entries, changes_members } => {
                    if changes_members {
                        let applied = self.hosts[self.leader].applied;
                        assert!(entries.len() == 1 && self.member_changes.last().is_none_or(|last| *last <= applied));
                        self.member_changes.insert(self.log.len() as u64 + 1);
                    }
                    self.log.extend(entries.into_iter().map(|data| (self.term, data)));
                }
                Planned::Verdict { job, outcome } => {
                    let mut bytes = Vec::new();
                    put_outcome(&outcome, &mut bytes);
                    let read = read_outcome(&mut crate::amqp::Reader::new(&bytes)).unwrap();
                    assert_eq!(format!("{read:?}"), format!("{outcome:?}"));
                    assert!(self.outcomes.insert(job.number, read).is_none());
                }
            }
        }
    }

    /// Gives a node the committed entries up to an index, unless it needs a snapshot first.
    fn push(&mut self, host: usize, up_to: u64) {
        let host = &mut self.hosts[host];
        while host.pushed > 0 && host.pushed < up_to {
            let (term, data) = self.log[host.pushed as usize].clone();
            host.pushed += 1;
            host.replica.push_committed(host.pushed, term, data);
        }
    }

    fn work(&mut self, index: usize, steps: usize) {
        for _ in 0..steps {
            if !self.hosts[index].replica.has_work() {
                break;
            }
            self.hosts[index].replica.step().unwrap();
            while let Some(commit) = self.hosts[index].replica.next_commit() {
                self.carry_out(index, commit);
            }
        }
    }

    fn carry_out(&mut self, index: usize, commit: LogCommit) {
        let host = &mut self.hosts[index];
        let ids = |members: &Members| -> BTreeSet<_> {
            let voters = members.voters().into_iter().map(|id| (id, true));
            voters.chain(members.learners().into_iter().map(|id| (id, false))).collect()
        };
        let ids_before = ids(&host.catalog.members);
        let queues_before: BTreeMap<_, _> =
            host.catalog.queues.iter().map(|(key, it)| (it.definition.id(), key)).collect();
        commit.changes.for_each(|change| drop(host.catalog.apply(&change)));
        for (key, queue) in host.catalog.queues.iter() {
            let queue = &queue.definition;
            assert!(queues_before.get(&queue.id()).is_none_or(|old| *old == key), "{queue} has lost its messages");
            assert_eq!(queue.is_at_home(), queue.home() == Some(number(index)));
            assert!(queue.reactor() < host.reactors && host.catalog.queue_with_id(queue.id()).unwrap().0 == key);
        }
        assert_eq!(host.replica.members(), &host.catalog.members);

        if commit.is_snapshot {
            host.rows = self.history[&commit.index].clone();
        } else {
            let changed: BTreeSet<_> = (&ids_before ^ &ids(&host.catalog.members)).iter().map(|it| it.0).collect();
            assert_eq!(changed.len(), usize::from(self.member_changes.contains(&commit.index)));
        }
        for (key, value) in commit.writes.into_iter().flatten() {
            assert!(host.rows.remove(&key).is_some() || value.is_some());
            host.rows.extend(value.map(|value| (key, value)));
        }
        assert!(*self.history.entry(commit.index).or_insert_with(|| host.rows.clone()) == host.rows);
        host.applied = commit.index;
        if let Some(job) = commit.job {
            self.outcomes.insert(job.number, Ok(commit.defines_new));
        }
    }

    /// Commits all that the leader plans, until the nodes that are up have nothing left to do.
    fn settle(&mut self) {
        loop {
            self.tell_facts();
            self.propose();
            self.committed = self.log.len() as u64;
            let up: Vec<_> = (0..self.hosts.len()).filter(|host| self.hosts[*host].is_up).collect();
            up.iter().for_each(|host| self.push(*host, self.committed));
            if !up.iter().any(|host| self.hosts[*host].replica.has_work()) {
                return;
            }
            up.iter().for_each(|host| self.work(*host, usize::MAX));
        }
    }

    /// The node has settled. Its reactors' copy, its working copy and a fresh load of its rows must be the same.
    fn check_copies(&self, index: usize) {
        let host = &self.hosts[index];
        let (working, loaded) = (&host.replica.copy, load_in_cluster(&listed(&host.rows), 1, &name(index)).unwrap());
        let rows = rows_of(&catalog_of(&loaded));
        assert_eq!(Vec::from_iter(rows.keys()), Vec::from_iter(host.rows.keys()));
        assert!(rows_of(&host.catalog) == rows && rows_of(&working.catalog) == rows);

        let places = |catalog: &Catalog| -> BTreeMap<QueueId, _> {
            catalog.queues.iter().map(|(_, it)| (it.definition.id(), it.definition.placement)).collect()
        };
        assert_eq!(places(&host.catalog), places(&working.catalog));
        let fresh = Replica::new(&loaded, name(index), 1, 0, false).copy;
        assert_eq!(fresh.exclusive_queues, working.exclusive_queues);
        (0..self.hosts.len())
            .for_each(|it| assert_eq!(fresh.allocator.load(number(it)), working.allocator.load(number(it))));
    }
}
