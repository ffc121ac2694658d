//! Reads one reactor's part of the memory [accounts](super::accounts): first what the reactor has once, then its
//! queues, then its connections.

use std::collections::VecDeque;

use super::accounts::{Account, ConnectionHolder, MemoryReport, QueueHolder};
use super::{Cursor, SLICE, Slice, slice};
use crate::catalog;
use crate::context::Command;
use crate::message::pool;
use crate::queue::{QueueCommand, QueueMemory};
use crate::shard::Shard;

/// How many commands of a list are looked at. The messages in the others are taken to be like theirs.
const COMMAND_SAMPLES: usize = 16;

#[derive(Clone, Copy, Debug, Default)]
pub struct MemoryCursor(Stage);

#[derive(Clone, Copy, Debug, Default)]
enum Stage {
    #[default]
    Reactor,
    Queues(usize),
    /// With the bytes of those channels of the current connection that earlier slices have counted.
    Connections(Cursor, u64),
}

/// Each slice has one report, and the caller adds them up. It must run on the shard's own thread, which has its pool.
pub fn memory(shard: &Shard, MemoryCursor(stage): MemoryCursor) -> Slice<MemoryReport, MemoryCursor> {
    let mut report = MemoryReport::default();
    let next = match stage {
        Stage::Reactor => {
            count_reactor(shard, &mut report);
            Some(Stage::Queues(0))
        }
        Stage::Queues(from) => {
            Some(count_queues(shard, from, &mut report).map_or(Stage::Connections(Cursor::default(), 0), Stage::Queues))
        }
        Stage::Connections(at, counted) => count_connections(shard, at, counted, &mut report),
    };
    Slice { items: vec![report], next: next.map(MemoryCursor) }
}

fn count_reactor(shard: &Shard, MemoryReport { accounts, .. }: &mut MemoryReport) {
    accounts.add(Account::BufferPools, (pool::memory_bytes() + shard.connections.free_buffer_bytes()) as u64);
    accounts.add(Account::Connections, shard.sessions.as_ref().map_or(0, |it| it.memory_bytes()) as u64);
    accounts.add(Account::Unwritten, shard.queues.leaving_bytes() as u64);
    accounts.add(Account::Commands, shard.context.outboxes.lists().map(estimate_commands).sum::<usize>() as u64);
    if let Some(cluster) = &shard.context.cluster {
        accounts.add(Account::Connections, (cluster.links.memory_bytes() + cluster.group_links.memory_bytes()) as u64);
        accounts.add(Account::StoreTables, cluster.groups.memory_bytes() as u64);
    }
    // The copies of the catalog are alike and share a part, so the first reactor counts them all.
    if shard.context.reactor() == 0 {
        let copies = catalog::copy_count(shard.context.outboxes.reactors());
        accounts.add(Account::Definitions, shard.context.catalog.copies_memory_bytes(copies) as u64);
    }
}

/// A delivery's body is left out, because its queue counts that as unacked.
fn estimate_commands(commands: &VecDeque<Command>) -> usize {
    let stride = commands.len().div_ceil(COMMAND_SAMPLES).max(1);
    let sampled = commands.iter().step_by(stride).map(|command| match command {
        Command::Queue(_, QueueCommand::Publish(publish)) => publish.messages.memory_bytes(),
        _ => 0,
    });
    commands.capacity() * size_of::<Command>() + sampled.sum::<usize>() * stride
}

fn count_queues(shard: &Shard, from: usize, report: &mut MemoryReport) -> Option<usize> {
    let walked = slice(from, shard.queues.index_limit(), |index| {
        let (_, actor) = shard.queues.actors().at(index)?;
        let memory = actor.queue.depth(shard.context.now).memory;
        let QueueMemory { ready, unacked, delayed, dead_letters, pages } = memory;
        report.accounts.add(Account::Ready, ready);
        report.accounts.add(Account::Unacked, unacked);
        report.accounts.add(Account::Delayed, delayed);
        report.accounts.add(Account::DeadLetters, dead_letters);
        report.accounts.add(Account::PageIndex, pages);
        let (_, id_bytes) = actor.info.id_totals();
        report.accounts.add(Account::MessageIds, id_bytes);
        report.accounts.add(Account::Queues, actor.fixed_bytes() as u64);
        report.queues.offer(memory.total() + id_bytes, || QueueHolder {
            vhost: actor.info.definition.vhost.clone(),
            name: actor.info.definition.name.clone(),
            is_delayed_exchange: actor.queue.is_hidden(),
        });
        Some(())
    });
    walked.next
}

/// Connections that are opening or closing count too.
fn count_connections(shard: &Shard, mut at: Cursor, mut counted: u64, report: &mut MemoryReport) -> Option<Stage> {
    for _ in 0..SLICE {
        let (connection, next) = shard.connections.step(at.connection)?;
        let mut add = |account, bytes: usize| {
            report.accounts.add(account, bytes as u64);
            counted += bytes as u64;
        };
        if let Some(connection) = connection {
            if let Some(channel) = connection.channels_from(at.channel).next() {
                add(Account::Transactions, channel.transaction_bytes());
                add(Account::UnfinishedBodies, channel.unfinished_bytes());
                add(Account::Connections, size_of_val(channel) + channel.consumers().memory_bytes());
                at.channel = usize::from(channel.id().number) + 1;
                continue;
            }
            add(Account::Connections, size_of_val(connection) + connection.buffered_bytes());
            report.connections.offer(counted, || ConnectionHolder {
                name: connection.info.name.to_string(),
                user: connection.info.login.as_ref().map(|(user, _)| user.clone()),
            });
        }
        (at, counted) = (next.into(), 0);
    }
    Some(Stage::Connections(at, counted))
}
