//! What a trace is told. It is plain data, since it may cross to the node that was asked for the trace.

use serde::{Deserialize, Serialize};

use crate::queue::Disposition;

/// One thing that has happened to a message.
#[derive(Debug, Serialize, Deserialize)]
pub struct Step {
    /// On the clock of its node.
    pub nanos: u64,
    /// The number of its sighting, among those of one trace on one node.
    pub sighting: u64,
    /// Only the first step of a sighting has it.
    pub subject: Option<Box<Subject>>,
    pub action: Action,
}

/// A message, and where it was seen.
#[derive(Debug, Serialize, Deserialize)]
pub struct Subject {
    /// The same wherever the message is seen, also as a dead letter.
    pub digest: u64,
    pub exchange: String,
    pub routing_key: String,
    pub message_id: Option<String>,
    pub payload_bytes: usize,
    /// There is none while it is being published.
    pub place: Option<Place>,
    /// Where it goes from here, as far as the user may read those.
    pub targets: Vec<Place>,
}

#[derive(Clone, Debug, Hash, Serialize, Deserialize)]
pub struct Place {
    pub name: String,
    pub kind: PlaceKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum PlaceKind {
    Queue,
    Stream,
    DelayedExchange,
}

/// Who publishes or receives a message.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Actor {
    pub user: String,
    pub connection: String,
    pub channel: u16,
}

/// The API shows it as it is serialized.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "step", rename_all = "snake_case")]
pub enum Action {
    Published(Actor),
    Routed,
    Returned,
    Queued,
    Refused { reason: String },
    Duplicate,
    Stored,
    StoreFailed,
    Replicated,
    Confirmed,
    Nacked,
    Delivered(Receipt),
    Got(Receipt),
    Acked,
    Requeued { reason: String },
    Rejected,
    Expired,
    DeadLettered { reason: String },
    Dropped { reason: String },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Receipt {
    #[serde(flatten)]
    pub actor: Actor,
    pub consumer_tag: Option<String>,
    pub redelivered: bool,
    pub no_ack: bool,
}

impl From<Disposition> for Action {
    fn from(disposition: Disposition) -> Self {
        match disposition {
            Disposition::Ack => Self::Acked,
            Disposition::Discard => Self::Rejected,
            Disposition::Returned => Self::Requeued { reason: "nack".into() },
            Disposition::Failed => Self::Requeued { reason: "reject".into() },
        }
    }
}
