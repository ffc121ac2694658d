//! What the shard knows and measures of a queue, whatever its type.

use std::sync::Arc;

use super::deduplicator::Deduplicator;
use super::local_streams::LocalLog;
use super::recorder;
use crate::catalog::{self, DeadLetterTarget, Definition, DefinitionCommand};
use crate::context::meters::MessageStats;
use crate::context::times::Recorder;
use crate::context::{PendingDefinition, ShardContext};
use crate::ids::{QueueAddress, QueueId, QueueKey};
use crate::queue::{Answer, EnqueueResult, ReplyTo};

pub struct QueueInfo {
    pub key: QueueKey,
    pub id: QueueId,
    pub definition: Arc<catalog::Queue>,
    pub dead_letter_target: Option<Box<DeadLetterTarget>>,
    /// It has been deleted, or thrown away for another queue under the same key.
    pub is_deleted: bool,
    /// Only the leader of a replicated queue has one.
    pub recorder: Option<Box<recorder::Recorder>>,
    /// Only a stream without a group has one.
    pub local_log: Option<Box<LocalLog>>,
    pub deduplicator: Option<Box<Deduplicator>>,
    /// It is in the list of those that wait to read from the disk, or to send a dead letter.
    pub waits_to_read: bool,
    pub waits_to_republish: bool,
    /// How it last refused a publish, for a trace.
    pub refusal: Option<EnqueueResult>,
    pub stats: MessageStats,
    /// How long messages waited for a consumer, and then for their acknowledgement.
    pub waits: Recorder,
    pub acks: Recorder,
}

impl QueueInfo {
    /// Tells a leader's queue from the others that have had its key on this reactor.
    pub fn leadership(&self) -> Option<recorder::Leadership> {
        self.recorder.as_ref().map(|recorder| recorder.leadership)
    }

    pub fn new(key: QueueKey, definition: Arc<catalog::Queue>) -> Self {
        Self {
            key,
            id: definition.id(),
            definition,
            dead_letter_target: None,
            is_deleted: false,
            recorder: None,
            local_log: None,
            deduplicator: None,
            waits_to_read: false,
            waits_to_republish: false,
            refusal: None,
            stats: MessageStats::default(),
            waits: Recorder::default(),
            acks: Recorder::default(),
        }
    }

    pub fn submit_deletion(&self, reply: Option<(ReplyTo, Answer)>, shard: &mut ShardContext) {
        let queue = QueueAddress { key: self.key, reactor: shard.reactor() };
        let deletion = DefinitionCommand::Delete(Definition::Queue(self.definition.clone()));
        shard.outboxes.define(deletion, PendingDefinition::QueueDeletion { queue, reply });
    }
}
