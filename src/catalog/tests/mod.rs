//! The writer's promise that a job takes effect whole or not at all, and the stored form of definitions.

pub(super) mod large_jobs;
mod memory;
mod routing;

use std::collections::BTreeMap;
use std::sync::Arc;

use super::*;
use crate::amqp::{ReplyCode, Table, TableBuilder, Value};

pub(super) const DURABLE: Flags = Flags { durable: true, auto_delete: false, internal: false };

pub(super) fn vhost() -> Vhost {
    Vhost { name: "/".into(), ..Vhost::default() }
}

pub(super) fn queue(name: &str, flags: Flags) -> Definition {
    Definition::Queue(Queue::new(&vhost(), name.into(), flags, None, Table::default()).unwrap().into())
}

pub(super) fn exchange(name: &str, kind: &str, arguments: Table<'_>) -> Definition {
    Definition::Exchange(
        Exchange::new(&"/".into(), name.as_bytes(), kind.as_bytes(), DURABLE, arguments).unwrap().into(),
    )
}

fn binding(source: &str, destination: &str, to_exchange: bool, arguments: Table<'_>) -> Definition {
    keyed_binding(source, destination, to_exchange, "key", arguments)
}

pub(super) fn keyed_binding(
    source: &str,
    destination: &str,
    to_exchange: bool,
    key: &str,
    arguments: Table<'_>,
) -> Definition {
    let (vhost, source, destination, key) = ("/".into(), source.into(), destination.into(), key.into());
    Definition::Binding(Binding { vhost, source, to_exchange, destination, key, arguments: arguments.sorted() }.into())
}

pub(super) fn bind(source: &str, queue: &str) -> DefinitionCommand {
    DefinitionCommand::Put(binding(source, queue, false, Table::default()))
}

/// A writer, a reactor's copy of the catalog, and the disk. Jobs are known by a name.
struct Rig {
    writer: DefinitionsWriter<&'static str>,
    catalog: Catalog,
    disk: BTreeMap<Vec<u8>, Vec<u8>>,
    changes: Vec<Change>,
}

impl Rig {
    fn new() -> Self {
        let writer = DefinitionsWriter::new(&[], 1, 1, false);
        let mut rig = Self { writer, catalog: Catalog::default(), disk: BTreeMap::new(), changes: Vec::new() };
        rig.run(samples::guest()).unwrap();
        rig
    }

    fn submit(&mut self, waiter: &'static str, commands: Vec<DefinitionCommand>) {
        self.writer.submit(Job { commands: commands.into(), declarer: None, waiter });
        self.work();
    }

    fn work(&mut self) {
        while self.writer.has_work() {
            self.writer.step();
        }
    }

    /// Writes and releases all that it can.
    fn finish(&mut self) -> Vec<(&'static str, Outcome)> {
        self.work();
        for (key, value) in self.writer.take_writes().into_iter().flatten() {
            self.disk.remove(&key);
            self.disk.extend(value.map(|value| (key, value)));
        }
        self.writer.on_written(None);
        let commits: Vec<_> = std::iter::from_fn(|| self.writer.next_commit()).collect();
        for change in commits.iter().flat_map(|commit| commit.changes.clone()) {
            self.catalog.apply(&change);
            self.changes.push(change);
        }
        commits.into_iter().map(|commit| (commit.waiter, commit.outcome)).collect()
    }

    fn run(&mut self, commands: Vec<DefinitionCommand>) -> Outcome {
        self.submit("job", commands);
        self.finish().remove(0).1
    }

    fn put(&mut self, definitions: impl IntoIterator<Item = Definition>) -> Outcome {
        self.run(definitions.into_iter().map(DefinitionCommand::Put).collect())
    }

    fn existing(&self, name: &str) -> Definition {
        Definition::Queue(self.catalog.queue_named(b"/", name.as_bytes()).unwrap().definition.clone())
    }
}

#[test]
fn a_refused_command_takes_back_the_rest_of_its_job() {
    let mut rig = Rig::new();
    rig.run(vec![DefinitionCommand::Put(queue("old", DURABLE)), bind("amq.direct", "old")]).unwrap();
    let (disk, version) = (rig.disk.clone(), rig.catalog.version);

    let job = vec![
        DefinitionCommand::Delete(rig.existing("old")),
        DefinitionCommand::Put(queue("new", DURABLE)),
        bind("missing", "new"),
    ];
    let refusal = rig.run(job).unwrap_err();
    assert_eq!((refusal.command, refusal.error.code), (Some(2), ReplyCode::NotFound));
    assert_eq!((&rig.disk, rig.catalog.version), (&disk, version));

    // The writer's own copy has the old queue and its binding again, and not the new queue.
    assert!(!rig.run(vec![DefinitionCommand::Put(queue("old", DURABLE)), bind("amq.direct", "old")]).unwrap());
    assert!(rig.run(vec![DefinitionCommand::Put(queue("new", Flags::default()))]).unwrap());
}

#[test]
fn a_failed_write_fails_its_own_jobs_and_the_others_start_again() {
    let mut rig = Rig::new();
    rig.submit("durable", vec![DefinitionCommand::Put(queue("a", DURABLE))]);
    rig.submit("transient", vec![DefinitionCommand::Put(queue("b", Flags::default()))]);
    assert_eq!(rig.writer.take_writes().len(), 1);
    rig.submit("dependent", vec![bind("amq.direct", "a")]);
    rig.submit("independent", vec![DefinitionCommand::Put(queue("c", DURABLE))]);
    assert!(rig.writer.next_commit().is_none(), "a job was released before the write ahead of it");

    rig.writer.on_written(Some("no space"));
    let outcomes = rig.finish().into_iter().map(|(job, outcome)| (job, outcome.err().map(|it| it.error.code)));
    let expected = [
        ("durable", Some(ReplyCode::InternalError)),
        ("transient", None),
        ("dependent", Some(ReplyCode::NotFound)),
        ("independent", None),
    ];
    assert_eq!(outcomes.collect::<Vec<_>>(), expected);
    assert_eq!(
        ["a", "b", "c"].map(|name| rig.catalog.queue_named(b"/", name.as_bytes()).is_some()),
        [false, true, true]
    );
    assert!(rig.writer.is_idle());
}

#[test]
fn exclusive_queues_go_even_if_the_disk_refuses_to_delete_their_exchange() {
    let (mut rig, owner, none) = (Rig::new(), Owner(7), Table::default());
    let exchange = Exchange::new(&"/".into(), b"x", b"fanout", Flags { auto_delete: true, ..DURABLE }, none).unwrap();
    let queue = Queue::new(&vhost(), "q".into(), Flags::default(), Some(owner), none).unwrap();
    let puts = [Definition::Exchange(exchange.into()), Definition::Queue(queue.into())].map(DefinitionCommand::Put);
    rig.run(puts.into_iter().chain([bind("x", "q")]).collect()).unwrap();

    rig.submit("release", vec![DefinitionCommand::DeleteExclusiveQueues(owner)]);
    assert_eq!(rig.writer.take_writes().len(), 1);
    rig.writer.on_written(Some("no space"));
    assert!(matches!(rig.finish()[..], [("release", Ok(_))]));
    assert!(rig.catalog.queue_named(b"/", b"q").is_none());
    assert!(rig.catalog.exchange_named(b"/", b"x").is_some());
}

#[test]
fn every_kind_of_definition_is_read_back_as_it_was_written_and_goes_with_its_vhost() {
    let (mut rig, mut arguments, mut limit) = (Rig::new(), TableBuilder::default(), TableBuilder::default());
    let arguments = arguments.put("x-delayed-type", "topic").put("x-queue-type", "quorum").view();
    let (pattern, name) = (Pattern::new("^a").unwrap(), || Name::from("/"));
    let policy = |is_operator, definition: Table<'_>| Policy {
        vhost: name(),
        name: "limit".into(),
        is_operator,
        pattern: pattern.clone(),
        apply_to: ApplyTo::QuorumQueues,
        priority: -3,
        definition: definition.to_owned(),
    };
    let limit = limit.put("max-length", Value::Int(5)).view();
    let (write, read, tags) = (pattern.clone(), Pattern::new("").unwrap(), vec!["one".into(), "two".into()]);
    let password = Password::new(Hashing::Sha512, [1; 4], b"secret");
    let definitions = [
        Definition::Vhost(
            Vhost {
                description: "main".into(),
                tags: tags.clone(),
                max_queues: Some(9),
                is_protected_from_deletion: true,
                is_tracing: true,
                ..vhost()
            }
            .into(),
        ),
        Definition::User(User { name: "ann".into(), password, tags, max_channels: Some(0), ..User::default() }.into()),
        Definition::TopicPermission(Arc::new(TopicPermission {
            vhost: name(),
            user: "ann".into(),
            exchange: "x".into(),
            write,
            read,
        })),
        Definition::Parameter(
            Parameter {
                vhost: name(),
                component: "c".into(),
                name: "p".into(),
                json: "[1]".into(),
                grant: Some(super::LinkGrant { creator: "u".into(), id: u64::MAX }),
            }
            .into(),
        ),
        Definition::Policy(policy(false, limit).into()),
        Definition::Policy(policy(true, limit).into()),
        exchange("x", DELAYED_TYPE, arguments),
        Definition::Queue(Queue::new(&vhost(), "q".into(), DURABLE, None, arguments).unwrap().into()),
        queue("r", Flags { auto_delete: true, ..DURABLE }),
        binding("x", "q", false, arguments),
        binding("amq.topic", "x", true, Table::default()),
    ];
    rig.run(definitions.map(DefinitionCommand::Put).into()).unwrap();

    let stored: Vec<_> = rig.disk.clone().into_iter().collect();
    let (loaded, mut catalog) = (load(&stored, 1).unwrap(), Catalog::default());
    let described = |changes: &[Change]| -> BTreeMap<_, _> {
        changes.iter().map(|(Change::Put(it) | Change::Delete(it))| (codec::key(it), format!("{it:?}"))).collect()
    };
    assert_eq!(described(&loaded), described(&rig.changes));
    loaded.iter().for_each(|change| drop(catalog.apply(change)));
    assert_eq!(catalog.queue_named(b"/", b"q").unwrap().incoming.len(), 1);

    rig.run(vec![DefinitionCommand::Delete(Definition::Vhost(vhost().into()))]).unwrap();
    assert_eq!(rig.disk.len(), 2, "only the users are left");
}

#[test]
fn a_job_fails_if_what_it_expects_has_changed() {
    let mut rig = Rig::new();
    let read = rig.catalog.users[&b"guest"[..]].clone();
    let change = |tag: &str| {
        let changed = Definition::User(User { tags: vec![tag.into()], ..User::clone(&read) }.into());
        let expected = Expected::User("guest".into(), Some(read.clone()));
        vec![DefinitionCommand::Expect(expected.into()), DefinitionCommand::Put(changed)]
    };
    rig.run(change("first")).unwrap();
    assert_eq!(rig.run(change("second")).unwrap_err().kind, RefusalKind::Expectation);
    assert!(rig.catalog.users[&b"guest"[..]].has_tag("first"));

    let absent = |name: &str| vec![DefinitionCommand::Expect(Expected::Vhost(name.into(), None).into())];
    rig.run(absent("other")).unwrap();
    assert_eq!(rig.run(absent("/")).unwrap_err().kind, RefusalKind::Expectation);
    assert_eq!(rig.run(vec![DefinitionCommand::ExpectNoUsers]).unwrap_err().kind, RefusalKind::Expectation);
}

#[test]
fn a_definition_that_cannot_be_read_is_named() {
    assert!(load(&[(b"\x09\x01/\x04jobs".to_vec(), vec![0, 0, 0, 0])], 1).unwrap_err().contains("jobs"));
}
