//! Gives up what a channel held when it closed: up to 100,000 consumers, and a transaction. That goes in slices.
//!
//! Every consumer's close is *announced* before any is closed. Otherwise the messages that the first gives back could
//! go to the second, which is about to close too. When a connection closes, that holds across all its channels.

use super::Client;
use super::consumers::Consumers;
use super::sender::Sender;
use super::transaction::Transaction;
use crate::context::{ShardContext, Slice};
use crate::ids::ConsumerKey;
use crate::queue::{Disposition, QueueCommand};

/// What announcing or closing one consumer costs, in steps.
const CONSUMER_COST: usize = 4;

/// Each walk through the consumers has the index that it has come to.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Announcing(usize),
    Announced,
    Closing(usize),
    DroppingPublishes,
}

pub struct Release {
    consumers: Consumers,
    /// The rest of a multiple settlement that was under way. It is carried out, since the client sent it first.
    settlement: Option<(u64, Disposition)>,
    transaction: Option<Box<Transaction>>,
    stage: Stage,
    /// It closes no consumer yet, because its connection's other channels are still announcing.
    pub is_held: bool,
}

impl Release {
    pub fn new(
        consumers: Consumers,
        settlement: Option<(u64, Disposition)>,
        transaction: Option<Box<Transaction>>,
    ) -> Self {
        Self { consumers, settlement, transaction, stage: Stage::Announcing(0), is_held: false }
    }

    pub fn is_announcing(&self) -> bool {
        matches!(self.stage, Stage::Announcing(_))
    }

    pub fn can_continue(&self) -> bool {
        !(self.is_held && self.stage == Stage::Announced)
    }

    /// Whether a consumer's queue has yet to get its close from here.
    pub fn will_close(&self, key: ConsumerKey) -> bool {
        self.consumers.all.get(key).is_some_and(|consumer| consumer.queue_key.is_some())
    }

    /// Goes on for the rest of `slice`. Returns whether it has finished.
    pub fn run(&mut self, slice: Slice, sender: &mut Sender, client: &Client, shard: &mut ShardContext) -> bool {
        let index_limit = self.consumers.all.index_limit();
        while shard.budget.is_within(slice) && self.can_continue() {
            self.stage = match self.stage {
                Stage::Announcing(index) if index == index_limit => Stage::Announced,
                Stage::Announcing(index) => {
                    shard.budget.spend(CONSUMER_COST);
                    if let Some((_, consumer)) = self.consumers.all.at(index) {
                        consumer.send(QueueCommand::Closing, sender, &mut shard.outboxes);
                    }
                    Stage::Announcing(index + 1)
                }
                Stage::Announced => match self.settlement.filter(|(last, _)| self.consumers.has_unacked_up_to(*last)) {
                    Some((last, disposition)) => {
                        self.consumers.settle_up_to(last, disposition, sender, shard);
                        Stage::Announced
                    }
                    None => Stage::Closing(0),
                },
                Stage::Closing(index) if index == index_limit => {
                    self.consumers.end_global_prefetch(sender, &mut shard.outboxes);
                    Stage::DroppingPublishes
                }
                Stage::Closing(index) => {
                    shard.budget.spend(CONSUMER_COST);
                    if let Some((key, consumer)) = self.consumers.all.at(index) {
                        if let (Some(subscription), Some(_)) = (&consumer.subscription, consumer.queue_key) {
                            client.announce_consumer("consumer.deleted", sender.channel, subscription, shard);
                        }
                        self.consumers.close_with_channel(key, sender, &mut shard.outboxes);
                    }
                    Stage::Closing(index + 1)
                }
                Stage::DroppingPublishes => {
                    return self.transaction.as_mut().is_none_or(|it| it.drop_publishes(slice, &mut shard.budget));
                }
            };
        }
        false
    }
}
