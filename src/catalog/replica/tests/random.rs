//! Random jobs, with elections, lost entries, restarts and snapshots at any step. `Net` checks each commit as it comes.

use std::sync::LazyLock;

use fastrand::Rng;

use super::*;
use crate::seeded::seeds;

static PATTERN: LazyLock<Pattern> = LazyLock::new(|| Pattern::new("^x").unwrap());

fn random_definition(random: &mut Rng, origin: usize) -> Definition {
    let mut pick = |names: &[&'static str]| *random.choice(names).unwrap();
    let (vhost, user): (crate::amqp::Name, crate::amqp::Name) =
        (pick(&["/", "/", "/", "v"]).into(), pick(&["u", "w"]).into());
    let (queue, exchange, other) = (pick(&["q1", "q2", "q3", "q4"]), pick(&["x1", "x2"]), pick(&["x1", "amq.topic"]));
    let (kind, word) = (pick(&["direct", "topic", DELAYED_TYPE]), pick(&["one", "two"]));
    let locator = pick(&["client-local", "balanced", "random"]);
    let flags = Flags { durable: random.bool(), auto_delete: random.u8(..4) == 0, internal: false };
    let (mut table, pattern) = (TableBuilder::default(), || PATTERN.clone());
    match random.u8(..24) {
        0 => Definition::Vhost(Vhost { name: vhost, description: word.into(), ..Vhost::default() }.into()),
        1 | 2 => Definition::User(User { name: user, tags: vec![word.into()], ..User::default() }.into()),
        3 => Definition::Permission(
            Permission { vhost, user, configure: pattern(), write: pattern(), read: pattern() }.into(),
        ),
        4 => Definition::TopicPermission(Arc::new(TopicPermission {
            vhost,
            user,
            exchange: exchange.into(),
            write: pattern(),
            read: pattern(),
        })),
        5 => Definition::Parameter(
            Parameter { vhost, component: "c".into(), name: user, json: word.repeat(150), grant: None }.into(),
        ),
        6 => {
            let definition = table.put("shards-per-node", Value::Int(random.i64(0..3))).view().to_owned();
            let (pattern, apply_to) = (pattern(), ApplyTo::All);
            Definition::Policy(
                Policy { vhost, name: user, is_operator: false, pattern, apply_to, priority: 0, definition }.into(),
            )
        }
        7..11 => {
            let arguments = table.put("x-delayed-type", "fanout").view();
            Definition::Exchange(
                Exchange::new(&vhost, exchange.as_bytes(), kind.as_bytes(), flags, arguments).unwrap().into(),
            )
        }
        11..17 => {
            let owner = (random.u8(..4) == 0).then(|| Owner(random.u128(..2)).on_node(number(origin)));
            let (vhost, arguments) =
                (Vhost { name: vhost, ..Vhost::default() }, table.put("x-queue-leader-locator", locator));
            Definition::Queue(Queue::new(&vhost, queue.into(), flags, owner, arguments.view()).unwrap().into())
        }
        choice => {
            let (to_exchange, source) = (choice == 17, if random.bool() { exchange } else { other }.into());
            let (destination, key) = (if to_exchange { other } else { queue }.into(), word.into());
            Definition::Binding(
                Binding { vhost, source, to_exchange, destination, key, arguments: Default::default() }.into(),
            )
        }
    }
}

fn random_command(net: &Net, random: &mut Rng, origin: usize) -> DefinitionCommand {
    match random.u8(..20) {
        0 => DefinitionCommand::DeleteExclusiveQueues(Owner(random.u128(..2)).on_node(number(origin))),
        1 => DefinitionCommand::Delete(random_definition(random, origin)),
        2..7 => {
            let mut existing = definitions(&net.hosts[origin].catalog);
            existing.retain(|it| match it {
                Definition::Node(_) | Definition::Cluster(_) => false,
                Definition::Exchange(_) => it.is_declared_by_clients(),
                _ => true,
            });
            random.choice(existing).map_or(DefinitionCommand::ExpectNoUsers, DefinitionCommand::Delete)
        }
        7 => DefinitionCommand::Put(Definition::Vhost(vhost().into())),
        _ => DefinitionCommand::Put(random_definition(random, origin)),
    }
}

/// Returns how many commits lost their last parts, and how many took effect.
fn run(seed: u64) -> (usize, usize) {
    let (mut random, mut net) = (Rng::with_seed(seed), Net::formed(3, seed.is_multiple_of(4)));
    let mut cut_short = 0;
    for _ in 0..600 {
        let host = random.usize(..3);
        match random.u8(..100) {
            0..25 => {
                let commands = (0..random.usize(1..4)).map(|_| random_command(&net, &mut random, host)).collect();
                net.submit(host, commands);
            }
            25..50 => {
                net.work(net.leader, random.usize(..150));
                net.propose();
            }
            50..65 => {
                net.committed = random.u64(net.committed..=net.log.len() as u64);
                net.push(net.leader, net.committed);
                net.tell_facts();
            }
            // The third node lags, so that its snapshots have much to change.
            65..88 if host != C || random.u8(..8) == 0 => {
                net.push(host, net.committed);
                net.work(host, random.usize(..100));
            }
            88..92 => {
                // The new leader has some of what was not committed.
                net.log.truncate(random.usize(net.committed as usize..=net.log.len()));
                net.member_changes.retain(|index| *index <= net.log.len() as u64);
                cut_short += usize::from(net.log.last().unwrap().1.first().is_some_and(|flags| flags & 2 == 0));
                if random.bool() {
                    net.hosts[net.leader].replica.step_down();
                }
                net.elect(host);
            }
            92..95 if net.history.last_key_value().unwrap().0 > &net.hosts[host].pushed && host != net.leader => {
                net.send_snapshot(host);
            }
            95 if host != net.leader => net.restart(host),
            96 => net.give_up(host),
            95..100 => (0..3).for_each(|host| _ = net.submit(host, vec![net.registration(host)])),
            _ => {}
        }
    }
    net.settle();
    (0..3).for_each(|host| net.check_copies(host));
    assert!(net.hosts.iter().all(|host| host.rows == net.hosts[A].rows));
    (cut_short, net.history.len())
}

#[test]
fn all_copies_agree_with_their_rows_whatever_becomes_of_leaders() {
    let (mut cut_short, mut applied) = (0, 0);
    seeds::run_all(0..12, run, |counts| (cut_short, applied) = (cut_short + counts.0, applied + counts.1));
    assert!(seeds::is_tracing() || (cut_short > 0 && applied > 400), "{cut_short} were cut short, {applied} applied");
}
