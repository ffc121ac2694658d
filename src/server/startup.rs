//! The steps from a data directory to shards.
//!
//! A single broker opens its directory and calls [`recover`]. A node of a cluster calls [`inspect`], probes unless it
//! is a member, and calls [`open`] before that. Each step tells the node's [`ClusterStatus`] what it has found, since
//! the peer thread answers for the node all along.
//!
//! Nothing here starts a thread, reads a clock or draws a random number of its own, so the simulation starts its
//! brokers with this same code.

use std::collections::{BTreeMap, BTreeSet};
use std::num::{NonZeroU64, NonZeroU128};
use std::sync::Arc;

use super::Error;
use super::start_and_stop::Found;
use crate::catalog::{self, Change, DefinitionsWriter, Members, MemoryLimit, QueueType, Replica};
use crate::cluster::founding::Entry;
use crate::cluster::group::{self, Notice};
use crate::cluster::handshake::VERSION;
use crate::cluster::{ClusterStatus, Identity, Peer, Standing, View};
use crate::context::PendingDefinition;
use crate::ids::{ClusterId, MemberId, QueueId};
use crate::logging::{Actor, Via, audit};
use crate::message::IdMemory;
use crate::shard::{Observer, Shard};
use crate::store::groups::{Client, GroupStore, RecoveredGroups};
use crate::store::{Directory, Inspection, NodeIdentity, Position, RecoveredQueue, Store, StoredState};
use crate::time::Time;

/// Gives 64 random bits at each call.
pub type Random<'a> = dyn FnMut() -> u64 + 'a;

#[derive(Clone, Copy)]
pub struct Settings {
    pub reactors: u16,
    /// Keeps each queue off the reactor that declares it, or in a cluster off the node.
    pub places_remotely: bool,
    pub definitions_limit: Option<MemoryLimit>,
    /// The memory that all queues together may use for the ids of their de-duplication windows.
    pub ids_limit: usize,
}

pub struct ClusterStart {
    pub status: Arc<ClusterStatus>,
    /// The entries of `--peers`.
    pub peers: Vec<Peer>,
    pub notify: Box<dyn Fn(Notice) + Send>,
}

pub struct Recovered {
    /// The definitions that the shards begin with.
    pub stored: Arc<Vec<Change>>,
    /// What each reactor needs, in their order.
    pub reactors: Vec<(Store, ShardParts)>,
    pub group_store: GroupStore,
    pub found: Found,
}

/// All that one shard is made of. It is built on its reactor's thread, so that its memory is near that core.
pub struct ShardParts {
    index: u16,
    reactors: u16,
    secret: [u8; 32],
    stored: Arc<Vec<Change>>,
    queues: Vec<RecoveredQueue>,
    id_memory: Arc<IdMemory>,
    /// In a cluster: its state, and the index that `stored` is at.
    cluster: Option<(Arc<ClusterStatus>, u64)>,
    groups: (Client, RecoveredGroups),
    /// Only the first reactor has these.
    definitions: Option<(Definitions, Observer)>,
}

/// What changes definitions.
enum Definitions {
    Single(Box<DefinitionsWriter<PendingDefinition>>),
    Replicated(Box<group::Setup>),
}

pub fn draw_id(random: &mut Random<'_>) -> NonZeroU64 {
    NonZeroU64::new(random()).unwrap_or(NonZeroU64::MIN)
}

fn draw_cluster_id(random: &mut Random<'_>) -> ClusterId {
    ClusterId(NonZeroU128::from(draw_id(random)) | (u128::from(random()) << 64))
}

fn identity_of(stored: &NodeIdentity, epoch: u64) -> Identity {
    let NodeIdentity { cluster, former_cluster, number, member, .. } = *stored;
    let standing = if member.is_some() { Standing::Member } else { Standing::Orphan };
    Identity { standing, cluster: Some(cluster), former_cluster, number: Some(number), member, epoch }
}

fn set_identity(status: &ClusterStatus, identity: Identity) {
    status.set_view(Arc::new(View { identity, ..View::clone(&status.view()) }));
}

/// Finds who this node is, by its directory. It fails if that is another node's.
pub fn inspect(inspection: &Inspection, status: &ClusterStatus) -> Result<Identity, Error> {
    inspection.check_node(&status.name).map_err(Error::new)?;
    if inspection.is_copy {
        tracing::warn!("the data directory is a copy, which may lack votes; this node joins anew, with its messages");
    }
    if let Some(cause) = &inspection.groups_damage {
        tracing::error!("{cause}, so replicated queues may lack votes and messages here; this node joins anew");
    }
    let identity = match &inspection.state.identity {
        Some(stored) => identity_of(stored, 0),
        None if inspection.has_rows => Identity { standing: Standing::Single, ..Identity::default() },
        None => Identity::default(),
    };
    status.set_view(Arc::new(View { identity, stored_index: inspection.state.applied.index, ..View::default() }));
    Ok(identity)
}

/// Opens a node's directory, and founds a cluster in it if that is the `entry`. Only now is anything written.
pub fn open(
    inspection: Inspection,
    status: &ClusterStatus,
    peers: &[Peer],
    entry: Entry,
    random: &mut Random<'_>,
) -> Result<Directory, Error> {
    let found = status.view().identity;
    let (cluster, former_cluster) = match entry {
        Entry::Resume => return inspection.open(&status.name).map_err(Error::new),
        Entry::Found => (draw_cluster_id(random), None),
        Entry::Join { cluster, former } => (cluster, former),
    };
    let member = MemberId(draw_id(random));
    // Opening may take long. A founder that still looked blank meanwhile could let a second one found too.
    let standing = Standing::Joining;
    set_identity(status, Identity { standing, cluster: Some(cluster), former_cluster, member: Some(member), ..found });
    let directory = inspection.open(&status.name).map_err(Error::new)?;
    if entry != Entry::Found {
        tracing::info!("node {} is joining cluster {:032x}", status.name, cluster.0);
        return Ok(directory);
    }

    let peers: Vec<_> = peers.iter().map(|peer| (peer.name.clone(), peer.address.clone())).collect();
    let rows = catalog::founding_rows(&peers, &status.name, member, found.standing == Standing::Single, VERSION);
    let members = Members::from_rows(&rows).map_err(Error::new)?;
    let number = members.named(&status.name).expect("the founder has a row").number;
    let identity = NodeIdentity { cluster, former_cluster, name: status.name.clone(), number, member: Some(member) };
    directory.found(identity, rows).map_err(Error::new)?;
    tracing::info!("node {} has founded cluster {:032x}", status.name, cluster.0);
    let nodes = peers.iter().map(|(name, _)| &**name).collect::<Vec<_>>().join(",");
    audit!(Actor::without_user(Via::Start), "cluster.founded", node = &*status.name, nodes = nodes);
    Ok(directory)
}

/// Whether a recovery has made a stopped node the only voter, and it still is. Another would replace the former cluster
/// id, by which the other survivors are let in.
pub fn is_recovered(inspection: &Inspection) -> Result<bool, Error> {
    let identity = inspection.identity().map_err(Error::new)?;
    if identity.former_cluster.is_none() || inspection.state.unapplied().any(|(_, entry)| entry.changes_members) {
        return Ok(false);
    }
    let members = Members::from_rows(&inspection.rows().map_err(Error::new)?).map_err(Error::new)?;
    Ok(identity.member.is_some_and(|member| members.voters() == [member]))
}

/// Makes a stopped node the only member of a cluster that succeeds its own.
pub fn recover_cluster(inspection: Inspection, random: &mut Random<'_>) -> Result<Position, Error> {
    let (name, cluster) = (inspection.identity().map_err(Error::new)?.name.clone(), draw_cluster_id(random));
    // By this the node knows later that its members are to lead the replicated queues.
    let member = MemberId(NonZeroU64::new(cluster.0.get() as u64).expect("the lower half is drawn as an id"));
    let log = inspection.state.unapplied().map(|(_, entry)| (entry.term, entry.data.clone()));
    let edits = catalog::recovery_writes(&inspection.rows().map_err(Error::new)?, log, &name, member);
    inspection.recover(cluster, member, edits.map_err(Error::new)?).map_err(Error::new)
}

/// Loads the definitions, and recovers each reactor's store and queues.
pub fn recover(
    directory: Directory,
    settings: &Settings,
    cluster: Option<ClusterStart>,
    observer: Observer,
    random: &mut Random<'_>,
) -> Result<Recovered, Error> {
    let status = cluster.as_ref().map(|cluster| cluster.status.clone());
    let (stored, mut definitions) = match cluster {
        None => load_single(&directory, settings)?,
        Some(cluster) => load_replicated(&directory, settings, cluster, random)?,
    };
    let (reactors, id_memory) = (settings.reactors, directory.id_memory());
    id_memory.set_limit(settings.ids_limit);
    if status.is_none() {
        directory.prepare_for_streams().map_err(Error::new)?;
    }
    let (group_store, groups) =
        directory.recover_groups(reactors.into(), &queues_in_group_store(&stored), random()).map_err(Error::new)?;
    let was_last_stop_clean = directory.was_last_stop_clean();
    let stores = directory.recover(reactors.into(), &catalog::stored_queues(&stored)).map_err(Error::new)?;
    let found = Found::new(was_last_stop_clean, &stored, stores.iter().flat_map(|(_, queues)| queues));
    if let Definitions::Replicated(setup) = &mut definitions {
        let queues = stores.iter().flat_map(|(_, queues)| queues);
        let has_messages = |queue: &&RecoveredQueue| !queue.entries.is_empty() || !queue.pages.is_empty();
        let streams = groups.iter().flat_map(|(_, recovered)| &recovered.local_streams).map(|stream| stream.queue);
        let with_messages: BTreeSet<_> = queues.filter(has_messages).map(|queue| queue.id).chain(streams).collect();
        setup.queues_to_keep.retain(|queue| with_messages.contains(&queue.id()));
    }

    let cluster = status.map(|status| (status.clone(), status.view().stored_index));
    let (stored, mut definitions) = (Arc::new(stored), Some((definitions, observer)));
    let parts = (0..).zip(stores).zip(groups).map(|((index, (store, queues)), groups)| {
        let mut secret = [0; 32];
        secret.chunks_mut(8).for_each(|chunk| chunk.copy_from_slice(&random().to_be_bytes()));
        let (stored, cluster, definitions) = (stored.clone(), cluster.clone(), definitions.take());
        let id_memory = id_memory.clone();
        (store, ShardParts { index, reactors, secret, stored, queues, id_memory, cluster, groups, definitions })
    });
    Ok(Recovered { reactors: parts.collect(), stored, group_store, found })
}

/// Each with the index of its reactor.
fn queues_in_group_store(stored: &[Change]) -> BTreeMap<QueueId, usize> {
    let queues = stored.iter().filter_map(|change| change.definition().queue());
    let is_local_stream = |queue: &catalog::Queue| queue.kind == QueueType::Stream && queue.is_local();
    queues
        .filter(|queue| queue.replication().is_some() || is_local_stream(queue))
        .map(|queue| (queue.id(), queue.reactor().into()))
        .collect()
}

fn load_single(directory: &Directory, settings: &Settings) -> Result<(Vec<Change>, Definitions), Error> {
    let stored = catalog::load(&directory.definitions().map_err(Error::new)?, settings.reactors).map_err(Error::new)?;
    let mut writer = DefinitionsWriter::new(&stored, directory.epoch(), settings.reactors, settings.places_remotely);
    writer.memory_limit = settings.definitions_limit;
    Ok((stored, Definitions::Single(Box::new(writer))))
}

fn load_replicated(
    directory: &Directory,
    settings: &Settings,
    ClusterStart { status, peers, notify }: ClusterStart,
    random: &mut Random<'_>,
) -> Result<(Vec<Change>, Definitions), Error> {
    let (rows, state) = (directory.definitions().map_err(Error::new)?, directory.stored_state().map_err(Error::new)?);
    let stored = catalog::load_in_cluster(&rows, settings.reactors, &status.name).map_err(Error::new)?;
    let Members { nodes, cluster } = Members::from_rows(&rows).map_err(Error::new)?;
    let (identity, mut queues_to_keep) = (Identity { epoch: directory.epoch(), ..status.view().identity }, Vec::new());
    let (identity, state) = match &state.identity {
        Some(own) if own.member.is_some() => (identity_of(own, identity.epoch), state),
        own => {
            // A recovered cluster may lack a queue although nobody has deleted it. Its messages must not go unasked.
            if own.as_ref().is_some_and(|own| Some(own.cluster) != identity.cluster) && !state.may_discard {
                queues_to_keep.extend(stored.iter().filter_map(|change| change.definition().queue()).cloned());
            }
            // A new member has promised nothing, so Raft must not see the log of the old one.
            (identity, StoredState::default())
        }
    };
    status.set_view(Arc::new(View { identity, stored_index: state.applied.index, cluster, nodes, ..View::default() }));

    let replica = Replica::new(&stored, status.name.clone(), settings.reactors, random(), settings.places_remotely);
    let (seed, definitions_limit) = (random(), settings.definitions_limit.map_or(u64::MAX, |limit| limit.bytes as u64));
    let setup = group::Setup { status, peers, stored: state, replica, queues_to_keep, seed, definitions_limit, notify };
    Ok((stored, Definitions::Replicated(Box::new(setup))))
}

impl ShardParts {
    /// `prepare` gives the shard the settings that it must have before it takes in what was stored.
    pub fn build(self, now: Time, prepare: impl FnOnce(&mut Shard)) -> Shard {
        let mut shard = Shard::new(self.index, self.reactors, self.secret, now);
        shard.share_id_memory(self.id_memory);
        if let Some((status, index)) = self.cluster {
            shard.join_cluster(status, index);
        }
        shard.use_group_store(self.groups.0, self.groups.1);
        match self.definitions {
            Some((Definitions::Single(writer), observer)) => shard.serve_definitions(*writer, observer),
            Some((Definitions::Replicated(setup), observer)) => shard.serve_cluster(*setup, observer),
            None => {}
        }
        prepare(&mut shard);
        shard.restore(&self.stored, self.queues);
        shard
    }
}
