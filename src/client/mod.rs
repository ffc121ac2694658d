//! What any client does, whatever protocol it speaks: log in, declare, publish, consume, settle and transact.
//!
//! A protocol turns its frames into calls on a [`Channel`], and implements [`Output`] to turn the results back into
//! frames. The HTTP API has no channel, and uses [`SinglePublish`] and [`topology`] directly.

mod affinity;
mod channel;
mod confirms;
mod consumers;
mod credit;
mod direct_reply;
mod events;
mod firehose;
mod limits;
pub mod login;
mod operation;
mod output;
mod publish_times;
mod publisher;
mod release;
mod sender;
mod single_publish;
pub mod topology;
mod transaction;

use std::net::IpAddr;
use std::sync::Arc;

pub use self::affinity::Affinity;
pub use self::channel::{Channel, Review};
pub use self::confirms::{EnqueueOutcome, EnqueueResults};
pub use self::consumers::ConsumerCounts;
pub use self::direct_reply::ReplyAddress;
pub use self::firehose::{FirehoseCopy, Party};
use self::login::Login;
pub use self::operation::{ConsumeRequest, Failure, Operation, OperationId, OperationRequest, Reply};
pub use self::output::{Content, Output};
pub use self::publisher::{COLD_TARGET_COST, RESTORE_EXCHANGE, SameDestination};
pub use self::single_publish::SinglePublish;
use crate::amqp::{Exception, Name};
use crate::catalog::{Authorizer, DefinitionCommand, LimitPermit, Owner, Token};
use crate::collections::Key;
use crate::context::{Fence, PendingDefinition, ReactorSet, ShardContext};
use crate::ids::{ConnectionId, NodeNumber};
use crate::queue::PropertiesMax;

/// A connection that has logged in and opened a vhost. This is what its channels share.
pub struct Client {
    pub id: ConnectionId,
    pub login: Login,
    pub affinity: Affinity,
    /// The disk or another reactor is behind, so no fan-out may begin. Its protocol keeps this up to date.
    pub is_paused: bool,
    /// How many of its claims under limits have yet to be answered. Until then it must not be told that it is open.
    pub open_claims: u8,
    options: ClientOptions,
    /// For its last events, which may come after the vhost has gone.
    vhost_name: Name,
    /// It has none outside a cluster.
    node: Option<NodeNumber>,
    /// Once it has declared an exclusive queue: how often its node had been given up for dead before the first.
    exclusive_since: Option<u64>,
    consumers_started: usize,
    /// The bytes received of bodies that are not yet complete, over all its channels.
    unfinished_bytes: usize,
    /// Its places under the connection limits of its vhost and its user.
    _permits: [LimitPermit; 2],
}

/// What a protocol has found out about a client.
pub struct ClientOptions {
    /// For logs, and for the list of dropped messages.
    pub connection_name: Arc<str>,
    /// For audit lines: its address, and the name that it has given itself.
    pub from: IpAddr,
    pub own_name: Option<Name>,
    pub properties_max: PropertiesMax,
    /// A new prefetch also reaches the consumers that are running. Celery expects that.
    pub live_prefetch: bool,
    /// It is one of this broker's own shovels or federation links.
    pub is_link: bool,
}

impl Client {
    /// Opens a vhost for a user who has been authenticated.
    pub fn open(
        id: ConnectionId,
        user: &[u8],
        token: Option<Arc<Token>>,
        vhost: &[u8],
        options: ClientOptions,
        shard: &mut ShardContext,
    ) -> Result<Self, Exception> {
        let login = login::open_vhost(&shard.catalog, user, token, vhost)?;
        let (permits, open_claims) = limits::admit_connection(id, &login, shard)?;
        shard.meters.churn.connections_opened += 1;
        Ok(Self {
            id,
            vhost_name: shard.catalog.vhost(login.vhost).expect("it has just been opened").definition.name.clone(),
            login,
            affinity: Affinity::default(),
            is_paused: false,
            open_claims,
            options,
            node: shard.cluster.as_ref().and_then(|cluster| cluster.view.identity.number),
            exclusive_since: None,
            consumers_started: 0,
            unfinished_bytes: 0,
            _permits: permits,
        })
    }

    pub fn vhost_name(&self) -> &Name {
        &self.vhost_name
    }

    /// What its exclusive queues know it by.
    pub fn owner(&self) -> Owner {
        let slot = self.id.key.slot();
        let (reactor, generation) = (self.id.accepting_reactor, slot.generation.get());
        let owner = Owner(u128::from(reactor) << 64 | u128::from(slot.index) << 32 | u128::from(generation));
        self.node.map_or(owner, |node| owner.on_node(node))
    }

    fn note_exclusive_queue(&mut self, shard: &ShardContext) {
        self.exclusive_since.get_or_insert(deaths(shard));
    }

    /// Why it must close, if its vhost or its user has been deleted, or the cluster has taken its exclusive queues.
    pub fn revoked(&self, shard: &ShardContext) -> Option<String> {
        if self.exclusive_since.is_some_and(|since| since < deaths(shard)) {
            return Some(
                "this node was cut off from its cluster, which deleted the connection's exclusive queues".into(),
            );
        }
        self.login.revoked(&shard.catalog)
    }

    /// Ends its channels, which have been abandoned, and deletes its exclusive queues. Returns how many
    /// [`ConnectionEvent::Released`](crate::context::ConnectionEvent::Released) will come.
    ///
    /// Only after the last may the client be told that it has closed. It could otherwise connect again, and find its
    /// messages not yet requeued, or its exclusive queues still there.
    pub fn release<'a>(&self, channels: impl Iterator<Item = &'a Channel>, shard: &mut ShardContext) -> u32 {
        let mut reactors = ReactorSet::default();
        for channel in channels {
            reactors = reactors.union(channel.unfenced_reactors());
            shard.meters.churn.channels_closed += 1;
            self.announce_channel("channel.closed", channel.id(), shard);
        }
        let fences = shard.outboxes.fence(reactors, Fence::Close(self.id));
        // A node that stops gives up all its exclusive queues at once. Without a majority, this would only delay that.
        let deletes_queues = self.exclusive_since.is_some() && !(shard.is_stopping && shard.cluster.is_some());
        if deletes_queues {
            shard
                .outboxes
                .define(DefinitionCommand::DeleteExclusiveQueues(self.owner()), PendingDefinition::Connection(self.id));
        }
        fences + u32::from(deletes_queues)
    }
}

fn deaths(shard: &ShardContext) -> u64 {
    shard.cluster.as_ref().map_or(0, |cluster| cluster.deaths)
}

/// All that a channel works with, beside its own state.
pub struct Context<'a, O> {
    pub shard: &'a mut ShardContext,
    pub client: &'a mut Client,
    pub output: O,
}

impl<O> Context<'_, O> {
    fn authorizer(&self) -> Result<Authorizer<'_>, Exception> {
        self.client.login.authorizer(&self.shard.catalog)
    }
}
