//! The routes that list, show, declare, purge and delete queues.
//!
//! A queue's definition comes from the catalog, and its counts from the reactor that it lives on. In a cluster that
//! may be on another node: its home, or the leader of a replicated queue.

pub(super) mod settings;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use axum::http::StatusCode;
use serde_json::value::RawValue;

use super::gather::{Extent, Servers};
use super::listing::{Listing, may_be_on_page};
use super::request::ApiRequest;
use super::{connections, consumers};
use crate::amqp;
use crate::catalog::{Catalog, Definition, Queue};
use crate::client::topology::{DeclaredQueue, QueueRequest, Topology, check_not_reserved};
use crate::context::events::Event;
use crate::context::times::window_at;
use crate::ids::QueueAddress;
use crate::logging::audit;
use crate::management::auth::role::Role;
use crate::management::definitions::{read, write};
use crate::management::groups::{self, Group, node_name};
use crate::management::http::error::{Error, Reply, Result, done};
use crate::management::http::fields::Fields;
use crate::management::node::Node;
use crate::management::peers::question::Topic;
use crate::management::stats::counts::MessageCounts;
use crate::management::stats::latency;
use crate::management::stats::latency::Summary;
use crate::management::stats::rates::Subject;
use crate::queue::{Answer, Request};
use crate::queue::{Depth, Lag};
use crate::shard::report::{ConnectionReport, Detail, Listed};
use crate::time::Time;

struct Row {
    address: QueueAddress,
    definition: Arc<Queue>,
    figures: Figures,
    owner: Option<Arc<ConnectionReport>>,
    group: Option<Box<Group>>,
}

enum Figures {
    /// They have not been fetched, or the queue was deleted meanwhile.
    None,
    Own(Box<QueueStats>),
    /// The fields that the queue's home has written.
    Peer(Box<RawValue>),
    /// The home did not answer, or there is no leader.
    Away,
}

struct QueueStats {
    depth: Depth,
    counts: MessageCounts,
    ids: u64,
    capacity: f64,
    wait: Option<Summary>,
    ack: Option<Summary>,
    lag: Lag,
    measured_at: Time,
    head_timestamp: Option<u64>,
    stream: Option<StreamStats>,
}

struct StreamStats {
    offsets: Range<u64>,
    names: usize,
    max_lag: Option<u64>,
}

impl QueueStats {
    fn write(&self, out: &mut Fields<'_>) {
        let depth = &self.depth;
        self.counts.write_depths(out);
        self.counts.write_stats(out);
        out.put("consumers", depth.consumers)
            .put("memory", depth.memory.total())
            .put("messages_delayed", depth.delayed.count);
        out.put("message_bytes", depth.all().body_bytes).put("message_bytes_ready", depth.ready.body_bytes);
        out.put("message_bytes_unacknowledged", depth.unacked.body_bytes);
        out.put("consumer_capacity", self.capacity).put("consumer_utilisation", self.capacity);
        out.put("head_message_timestamp", self.head_timestamp).put("deduplication_ids", self.ids);
        if let Some(StreamStats { offsets, names, max_lag }) = &self.stream {
            out.put("first_offset", offsets.start).put("next_offset", offsets.end);
            out.put("stored_offsets", names).put("max_lag", max_lag);
        }
        out.nest("latency", |out| {
            let now = self.measured_at;
            out.put("wait", &self.wait).put("ack", &self.ack).put("window", latency::micros(window_at(now)).round());
            out.put("oldest_age", depth.oldest_age.map(latency::micros));
            out.put("oldest_unacked_age", self.lag.oldest_unacked_age(now).map(latency::micros));
            out.put("behind", latency::micros(self.lag.behind(now)));
        });
    }
}

impl Row {
    fn new((address, definition): (QueueAddress, Arc<Queue>)) -> Self {
        Self { address, definition, figures: Figures::None, owner: None, group: None }
    }

    /// The fields that only the queue's home knows.
    fn write_figures(&self, out: &mut Fields<'_>) {
        if let Some(owner) = &self.owner {
            out.nest("owner_pid_details", |out| connections::write_peer(owner, out.put("name", &owner.name)));
        }
        if self.definition.is_local() || matches!(self.figures, Figures::Own(_)) {
            out.put("reactor", self.definition.reactor());
        }
        match &self.figures {
            Figures::Own(stats) => stats.write(out),
            Figures::Peer(fields) => _ = out.put_all(fields),
            Figures::None | Figures::Away => {}
        }
    }

    fn write(&self, node: &Node, catalog: &Catalog, out: &mut Fields<'_>) {
        let (queue, is_away) = (&self.definition, matches!(self.figures, Figures::Away));
        self.write_figures(out);
        write::queue(queue, out);
        out.put("type", queue.kind.name()).put("exclusive", queue.owner.is_some());
        let state = if is_away { "down" } else { "running" };
        if let Some((group, view)) = self.group.as_ref().and_then(|group| Some((group, node.view()?))) {
            // Typed clients need a node even while there is no leader.
            let shown = group.server.or(group.members.first().map(|member| member.node));
            out.with("node", || shown.map(|node| node_name(&view, node)));
            group.write(
                queue,
                &view,
                out.put("state", if group.has_majority_without(None) { state } else { "minority" }),
            );
        } else {
            let home = node.home_of(queue, catalog);
            out.put("node", &*home).put("state", state);
            if queue.kind.has_members() {
                let online = Vec::from_iter((!is_away).then_some(&*home));
                out.put("leader", &*home).put("members", [&*home]).put("online", online);
            }
        }
        if let Some(vhost) = catalog.vhost_named(&queue.vhost) {
            settings::write_policies(vhost, queue, out);
        }
    }

    fn may_have_consumers(&self) -> bool {
        match &self.figures {
            Figures::Own(stats) => stats.depth.consumers > 0,
            Figures::Peer(_) => true,
            Figures::None | Figures::Away => false,
        }
    }
}

/// `is_single` says that the request is about one queue, which shows the whole distribution of each time.
async fn measure(request: &ApiRequest, rows: &mut [Row], is_single: bool) -> Result<()> {
    let elsewhere = rows.iter().map(|row| &row.definition).filter(|queue| !queue.is_local());
    let mut servers = Servers::find(request, &elsewhere.cloned().collect::<Vec<_>>()).await?;
    let (mut own, remote): (Vec<_>, Vec<_>) = rows.iter_mut().partition(|row| servers.is_here(&row.definition));
    measure_own(request, &mut own, is_single).await?;
    let mut found = servers.ask(request, |ids| Topic::Queues { ids, is_single }).await;
    for row in remote {
        row.figures = found.remove(&row.definition.id().0).map_or(Figures::Away, Figures::Peer);
    }
    rows.iter_mut().for_each(|row| row.group = servers.groups.remove(&row.definition.id().0).map(Box::new));
    Ok(())
}

/// The figures of each of these queues. One that this node does not have gets no fields.
pub async fn own_part(request: &ApiRequest, ids: &[u64], is_single: bool) -> Result<Vec<Box<RawValue>>> {
    let mut rows: Vec<_> = ids.iter().map(|id| request.node.own_queue(*id).map(Row::new)).collect();
    let mut own: Vec<_> = rows.iter_mut().flatten().collect();
    measure_own(request, &mut own, is_single).await?;
    let node = &request.node;
    // Only the node that asks has these fields of a replicated queue, and so knows the order.
    let is_of_group = |field: &str| {
        matches!(field, "node" | "state" | "leader" | "members" | "online") || field.starts_with("replication")
    };
    let marks = if is_single || request.sort_field().is_some_and(is_of_group) {
        vec![true; own.len()]
    } else {
        may_be_on_page(request, &own, |row| [&row.definition.name], |row, out| row.write(node, &node.catalog(), out))?
    };
    let mut extents = marks.into_iter().map(Extent::in_list);
    let (mut slices, mut figures) = (node.reactors.priority.slices(), Vec::with_capacity(rows.len()));
    for row in &rows {
        figures.push(match row {
            Some(row) => extents.next().expect("each row has one").write(request, |out| row.write_figures(out))?,
            None => Extent::Whole.write(request, |_| {})?,
        });
        slices.step().await;
    }
    Ok(figures)
}

async fn measure_own(request: &ApiRequest, rows: &mut [&mut Row], is_single: bool) -> Result<()> {
    let (node, addresses) = (&request.node, rows.iter().map(|row| row.address).collect::<Vec<_>>());
    let measuring = node.reactors.queues(&addresses, |position, report| {
        let (key, depth, rates) = (addresses[position].key, report.depth, node.rates());
        rows[position].figures = Figures::Own(Box::new(QueueStats {
            depth,
            ids: report.ids,
            capacity: rates.consumer_capacity(key, &depth),
            counts: MessageCounts::new(&rates, Subject::Queue(key), &depth, &report.stats),
            wait: Summary::of_counts(&report.waits.recent, is_single),
            ack: Summary::of_counts(&report.acks.recent, is_single),
            lag: report.lag,
            measured_at: report.time,
            head_timestamp: report.head.and_then(|head| head.envelope().decode().timestamp),
            stream: report.stream.map(|it| StreamStats {
                offsets: it.first_offset..it.next_offset,
                names: it.names.len(),
                max_lag: it.names.iter().map(|name| name.lag).max(),
            }),
        }));
    });
    measuring.await?;
    find_owners(request, rows).await
}

/// The connections of exclusive queues, as far as the user may see them.
async fn find_owners(request: &ApiRequest, rows: &mut [&mut Row]) -> Result<()> {
    let columns = request.columns();
    let is_wanted = columns.is_empty() || columns.iter().any(|column| column.starts_with("owner_pid_details"));
    if !is_wanted || rows.iter().all(|row| row.definition.owner.is_none()) {
        return Ok(());
    }
    let pick = |listed| match listed {
        Listed::Connection(it) if connections::is_visible(request, &it) => Some((it.owner, it)),
        _ => None,
    };
    let owners = BTreeMap::from_iter(request.node.reactors.list_clients(Detail::Connections, pick).await?);
    for row in rows {
        row.owner = row.definition.owner.and_then(|owner| owners.get(&owner).cloned());
    }
    Ok(())
}

/// The queue in the path.
pub fn find(request: &ApiRequest) -> Result<(QueueAddress, Arc<Queue>)> {
    let (catalog, name) = (request.node.catalog(), request.part("queue"));
    let (_, vhost) = request.vhost(&catalog)?;
    let found = vhost
        .queues
        .get(&name)
        .and_then(|address| Some((*address, catalog.queues.get(address.key)?.definition.clone())));
    Ok(found.ok_or_else(|| vhost.definition.missing("queue", &name))?)
}

/// The queue in the path, if the user may read its messages.
pub fn find_readable(request: &ApiRequest) -> Result<QueueAddress> {
    request.check(|topology| topology.queue_to_read(&request.part("queue")).map(|(queue, _)| queue))
}

pub async fn list(request: ApiRequest) -> Reply {
    let mut listing = {
        let catalog = request.node.catalog();
        let addresses = request.vhosts(&catalog).into_iter().flat_map(|(_, vhost)| vhost.queues.values().copied());
        let row = |it: QueueAddress| Some(Row::new((it, catalog.queues.get(it.key)?.definition.clone())));
        Listing::new(&request, addresses.filter_map(row).collect(), |row| [&row.definition.name])?
    };
    listing.arrange_if_by_name(|row, out| write::queue(&row.definition, out));
    measure(&request, &mut listing.rows, false).await?;
    listing.reply_in_slices(|row, out| row.write(&request.node, &request.node.catalog(), out)).await
}

pub async fn show(request: ApiRequest) -> Reply {
    let mut rows = [Row::new(find(&request)?)];
    measure(&request, &mut rows, true).await?;
    let [row] = rows;
    let consumers = if row.may_have_consumers() {
        consumers::rows(&request, Some((row.address, row.definition.id()))).await?
    } else {
        Vec::new()
    };
    let catalog = request.node.catalog();
    let (_, vhost) = request.vhost(&catalog)?;
    request.show(|out| {
        row.write(&request.node, &catalog, out);
        out.nest("settings", |out| settings::write_settings(&vhost.settings(&row.definition), out));
        consumers::write_sole_tags(&consumers, out);
        consumers::write_details(&consumers, out);
    })
}

/// RabbitMQ shows a queue's `type` and does not read it, so only `x-queue-type` counts.
pub async fn declare(request: ApiRequest) -> Reply {
    let input = request.input()?.or("durable", false);
    if input.is_set("exclusive")? {
        return Err(Error::bad("only a connection can declare an exclusive queue"));
    }
    let (name, flags) = (read::not_empty(request.part("queue"))?, read::flags(&input)?);
    let queue = QueueRequest { name, flags, exclusive: false, arguments: input.table("arguments")? };
    // Declaring the name of a sharded exchange succeeds, as over AMQP, since its shards exist already.
    match request.check(|topology| Topology { resolves_shards: true, ..topology }.declare_queue(&queue.name, &queue))? {
        DeclaredQueue::Existing(_) => request.redeclared().await,
        DeclaredQueue::New(definition) => {
            check_not_reserved("queue", &queue.name)?;
            request.put(definition).await
        }
    }
}

pub async fn delete(request: ApiRequest) -> Reply {
    let (if_unused, if_empty) = (request.query.is_set("if-unused")?, request.query.is_set("if-empty")?);
    let (name, is_forced) = (request.part("queue"), request.node.peers.is_some() && request.query.is_set("force")?);
    if is_forced {
        Role::Administrator.check(&request.user)?;
    }
    let queue =
        request.check(|topology| topology.queue_to_delete(&name)?.ok_or_else(|| topology.missing("queue", &name)))?;
    let definition = request.node.definition(queue)?;
    let report_deleting = |is_waiting| {
        let (vhost, queue, user) = (definition.vhost.clone(), name.clone(), request.user.name.clone());
        request.node.events.as_ref().inspect(|events| events.send(Event::Deleting { vhost, queue, user, is_waiting }));
    };
    // Only the home or the leader can check a condition.
    let may_do_without_home = is_forced && !definition.is_local() && !if_unused && !if_empty;
    // A proxy would wait much longer for a leader.
    let answer = match groups::wait_for_server(&request.node, &definition).await {
        Ok(_) => {
            report_deleting(true);
            let answer = request.node.ask_queue(queue, Request::Delete { if_unused, if_empty }).await;
            report_deleting(false);
            answer
        }
        Err(error) => Err(error),
    };
    match answer {
        Err(error) if may_do_without_home && error.status == StatusCode::SERVICE_UNAVAILABLE => {
            request.delete(Definition::Queue(definition)).await
        }
        Ok(Answer::Removed(count)) if definition.is_stored() => {
            log_removal(&request, "queue.deleted", count);
            done()
        }
        // A new leader may have finished this very deletion.
        Err(error) if error.status == StatusCode::NOT_FOUND && definition.is_stored() && !definition.is_local() => {
            let (vhost, queue) = (request.logged("vhost"), request.logged("queue"));
            audit!(
                request.actor(),
                "request.in_doubt",
                vhost = vhost,
                queue = queue,
                request = "queue.delete",
                error = &*error.reason
            );
            Err(error)
        }
        answer => answer.and_then(|_| done()),
    }
}

fn log_removal(request: &ApiRequest, event: &str, count: u64) {
    audit!(request.actor(), event, vhost = request.logged("vhost"), queue = request.logged("queue"), messages = count);
}

pub async fn purge(request: ApiRequest) -> Reply {
    let queue = request.check(|topology| topology.queue_to_purge(&request.part("queue")))?;
    let Answer::Removed(count) = request.node.ask_queue(queue, Request::Purge).await? else { return done() };
    log_removal(&request, "queue.purged", count);
    if let Some(events) = &request.node.events {
        let mut headers = amqp::TableBuilder::default();
        for (key, name) in [
            ("vhost", request.part("vhost")),
            ("name", request.part("queue")),
            ("user_who_performed_action", request.user.name.clone()),
        ] {
            headers.put(key, amqp::Value::Str(&name));
        }
        events.send(Event::Ready(
            "queue.purged",
            headers.put("messages", amqp::Value::Int(count.cast_signed())).view().to_owned(),
        ));
    }
    done()
}
