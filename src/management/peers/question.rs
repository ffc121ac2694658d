//! What one node's control thread asks another's. A question travels as JSON, and so does its answer.

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Map, Value};

use crate::amqp::Name;

/// The most queues that one question names, so that it fits a frame.
pub const QUEUES_PER_QUESTION: usize = 16_384;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Question {
    /// The node's object, as `/api/nodes` has it.
    Node { with_memory: bool },
    /// How many clients and messages it has.
    Load,
    /// Its own part of the history's last so many seconds.
    History { seconds: u64 },
    /// What its members of these replicated queues know of their groups.
    Groups { ids: Vec<u64> },
    /// The node's own part of the answer to an HTTP request.
    Part(Topic, Caller),
}

impl Question {
    /// Whether the answer shows anything of a vhost. A node whose users and permissions may be stale asks for none such.
    pub fn needs_definitions(&self) -> bool {
        matches!(self, Self::History { .. } | Self::Part(..))
    }
}

/// What is wanted for an HTTP request. One request may need several. Queues go by their ids.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Topic {
    Overview,
    Vhosts,
    Reactors,
    Stalls,
    Exchanges,
    Queues { ids: Vec<u64>, is_single: bool },
    Peek { id: u64 },
    Holder { id: u64, number: u64 },
    Repair { repair: Repair, input: Map<String, Value> },
    StreamOffsets { id: u64 },
    DeleteStreamOffset { id: u64, name: ExactName },
    Drops,
    Connections,
    Connection,
    CloseConnection { reason: String },
    CloseConnectionsOfUser { reason: String },
    Channels,
    Channel,
    Consumers { queue: Option<u64> },
    ActiveConsumers { ids: Vec<u64> },
    Links(LinkList),
    RestartLink,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LinkList {
    Shovels,
    Federation,
    /// The federation links that are neither starting nor running.
    FederationDown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Repair {
    Find,
    Move,
    Discard,
    Redrive,
}

/// An HTTP request whose login, role and vhost have been checked on the node that got it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Caller {
    pub user: ExactName,
    /// The variable parts of the path, under their names in the route.
    pub parts: Vec<(String, ExactName)>,
    pub query: Map<String, Value>,
}

/// A name that keeps all its bytes in JSON, by percent-encoding. The API's own form loses those that are not UTF-8.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ExactName(pub Name);

impl Serialize for ExactName {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
        serializer.collect_str(&percent_encode(&self.0, ESCAPED))
    }
}

impl<'de> Deserialize<'de> for ExactName {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes: Vec<_> = percent_decode_str(&String::deserialize(deserializer)?).collect();
        Ok(Self(bytes.as_slice().into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_keeps_every_byte() {
        let name = ExactName([&*Vec::from_iter(0..=255), b"%41"].concat().as_slice().into());
        assert_eq!(serde_json::from_str::<ExactName>(&serde_json::to_string(&name).unwrap()).unwrap(), name);
    }

    #[test]
    fn the_most_queues_take_half_a_frame() {
        let topic = Topic::Queues { ids: vec![u64::MAX; QUEUES_PER_QUESTION], is_single: false };
        assert!(serde_json::to_vec(&topic).unwrap().len() < 512 << 10);
    }
}
