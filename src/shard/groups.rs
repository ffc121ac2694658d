//! Runs this reactor's [`QueueGroups`], and joins them to the catalog, the links, the group store and the leaders' queues.

use super::group_links::look_at_store;
use super::peers::sessions;
use super::{Shard, dispatch};
use crate::cluster::queue_groups::{Output, QueueGroups};
use crate::context::tracer::{Action, Awaited};
use crate::context::{ClusterContext, ShardContext};
use crate::stalls::StallSink;
use crate::store::groups::{Answer, Client, RecoveredGroups};
use crate::time::Time;

/// What these cost in steps of a turn's budget.
const ROW_COST: usize = 64;
const SENT_BYTES_PER_STEP: usize = 1024;

fn groups(shard: &mut Shard) -> &mut QueueGroups {
    &mut shard.context.cluster_mut().groups
}

impl Shard {
    /// It comes after any [`Shard::join_cluster`], and before [`Shard::restore`].
    pub fn use_group_store(&mut self, client: Client, mut recovered: RecoveredGroups) {
        self.context.group_store = Some(client);
        self.queues.restore_local_streams(std::mem::take(&mut recovered.local_streams));
        if let Some(ClusterContext { groups, view, .. }) = self.context.cluster.as_deref_mut() {
            groups.set_seed(self.context.secrets.number() as u64);
            groups.restore(recovered);
            groups.set_view(view);
        }
    }

    pub fn report_stalls_to(&mut self, sink: &StallSink) {
        self.context.cluster.iter_mut().for_each(|cluster| cluster.groups.report_stalls_to(sink.clone()));
    }

    /// The event loop carries its requests and answers.
    #[inline]
    pub fn group_store(&mut self) -> Option<&mut Client> {
        self.context.group_store.as_mut()
    }

    /// It may wake threads, so it is done once, at the end of a turn.
    #[inline]
    pub fn submit_to_group_store(&mut self) {
        if self.queues.has_unwritten_streams() {
            self.queues.write_local_streams(&mut self.context);
        }
        if let Some(client) = self.group_store().filter(|client| client.has_requests()) {
            client.submit();
        }
    }

    /// Takes the group store's answers for as long as the budget lasts.
    pub fn receive_group_store_answers(&mut self) {
        while !self.is_budget_spent()
            && let Some(answer) = self.group_store().and_then(Client::take_answer)
        {
            self.context.budget.spend(4);
            if let Some(took) = self.group_store().and_then(Client::take_sync_time) {
                self.context.meters.syncs.saturating_record(took.as_nanos() as u64);
            }
            if let (Answer::Written { queue, number, .. }, true) = (&answer, self.context.tracer.is_on()) {
                self.context.tracer.on_done(Awaited::Write(*queue), *number, &Action::Stored);
            }
            let answer = self.queues.take_local_stream_answer(answer, &mut self.context);
            let Some(answer) = answer.filter(|_| self.context.cluster.is_some()) else { continue };
            if matches!(answer, Answer::CaughtUp) {
                self.queues.on_group_store_caught_up(&mut self.context);
            }
            groups(self).on_store_answer(answer);
        }
        dispatch::drain_commands(self);
    }
}

/// Once the clients have gone, this node's queues are of no use to it. The gateways stop at the same time.
fn must_begin_stop(shard: &Shard, groups: &QueueGroups) -> bool {
    shard.context.is_stopping && !groups.is_stopping() && shard.shutdown.have_clients_gone(&shard.context)
}

#[inline]
pub fn next_due(shard: &Shard) -> Time {
    shard.context.cluster.as_ref().map_or(Time::NEVER, |cluster| due_in_cluster(shard, cluster))
}

#[inline(never)]
fn due_in_cluster(shard: &Shard, cluster: &ClusterContext) -> Time {
    let has_work = cluster.group_links.has_work() || must_begin_stop(shard, &cluster.groups);
    if has_work { Time::EARLIEST } else { cluster.groups.next_due() }
}

pub fn run(shard: &mut Shard) {
    if must_begin_stop(shard, &shard.context.cluster().groups) {
        groups(shard).begin_stop();
    }
    look_at_store(&mut shard.context);
    // Each kind of work takes a step however little budget is left, so that none can starve another.
    loop {
        let has_read_row = read_next_row(&mut shard.context);
        pass_outputs_on(shard);
        let cost = groups(shard).step();
        pass_outputs_on(shard);
        shard.context.budget.spend(cost.unwrap_or(0));
        if shard.is_budget_spent() || (cost.is_none() && !has_read_row) {
            break;
        }
    }
    let (reactor, now) = (shard.context.reactor(), shard.context.now);
    let ClusterContext { groups, group_links, links, view, .. } = shard.context.cluster_mut();
    let sent = group_links.send(groups, links, view, reactor, now);
    shard.context.budget.spend(sent / SENT_BYTES_PER_STEP);
}

/// Returns whether there was one.
fn read_next_row(context: &mut ShardContext) -> bool {
    let reactor = context.reactor();
    let groups = &mut context.cluster.as_mut().expect("only a cluster has groups").groups;
    let Some(changed) = groups.next_changed_row() else { return false };
    context.budget.spend(1);
    // The queue may have been deleted since.
    if let Some(record) = context.catalog.queues.get(changed.key).filter(|it| it.definition.reactor() == reactor) {
        let row = record.replication().expect("a replicated queue stays one");
        groups.set_row(changed, record.definition.id(), row);
        context.budget.spend(ROW_COST);
    }
    true
}

fn pass_outputs_on(shard: &mut Shard) {
    while let Some(output) = groups(shard).next_output() {
        shard.context.budget.spend(2);
        match output {
            Output::Store(queue, request) => {
                shard.group_store().expect("a node with groups has a group store").push(queue, request);
            }
            // It has been deleted since the image came.
            Output::StartLeading(key, _) if shard.context.catalog.queues.get(key).is_none() => {}
            Output::StartLeading(key, image) => shard.queues.start_leading(key, *image, &mut shard.context),
            Output::Freeze(key) => shard.queues.freeze(key, &mut shard.context),
            Output::StopLeading(key) => shard.queues.stop_leading(key, &mut shard.context),
            Output::TakeBatch(key, queue) => {
                let batch = shard.queues.take_decisions(key);
                if shard.context.tracer.is_on() {
                    let write = groups(shard).next_write();
                    shard.context.tracer.on_proposed(queue, write);
                }
                groups(shard).propose(queue, batch);
            }
            Output::Committed(key, number) => {
                shard.queues.on_committed(key, number, &mut shard.context);
                sessions::on_committed(shard, key, number);
            }
            Output::LeaderChanged(key) => sessions::on_leader_changed(shard, key),
            Output::MajorityLost(key, end) => {
                let Some(record) = shard.context.catalog.queues.get(key) else { continue };
                let here = end.map_or("no copy".into(), |it| format!("term {}, index {}", it.term, it.index));
                tracing::error!(
                    "{} has no leader, since most of its members have lost their data; this node has {here}. Bring \
                     their data directories back, remove all its members but the one that is to go on, or delete it",
                    record.definition
                );
            }
            Output::BecameOnlyVoter(key) => {
                let Some(record) = shard.context.catalog.queues.get(key) else { continue };
                tracing::warn!("{} has lost its other members, and goes on with what this node has", record.definition);
            }
            Output::Answer(queue, answer) => {
                if let Some((key, _)) = shard.context.catalog.queue_with_id(queue) {
                    shard.queues.on_group_store_answer(key, answer, &mut shard.context);
                }
            }
        }
    }
}
