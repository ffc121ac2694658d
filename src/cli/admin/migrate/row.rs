//! What the command knows of one queue of the old broker. It is a row of the final table.

use serde::Serialize;
use serde_json::Value;

/// The queue here that gets its messages.
#[derive(Clone, Debug)]
pub struct Target {
    pub name: String,
    pub is_stream: bool,
    /// How many messages it may hold, and how many more bytes, before it would drop or refuse one.
    pub length_max: Option<u64>,
    pub room_bytes: Option<u64>,
    /// It is deleted once nobody has used it for this long.
    pub expires_millis: Option<u64>,
}

impl Target {
    /// The fields of a queue that [`Target::read`] needs.
    pub const COLUMNS: &str = "vhost,name,type,arguments,effective_policy_definition,message_bytes_ready";

    pub fn read(queue: &Value) -> Self {
        let setting = |key: &str| [&queue["arguments"][format!("x-{key}")], &queue["effective_policy_definition"][key]];
        let is_stream = queue["type"] == "stream";
        let limit = |key| setting(key).into_iter().filter_map(Value::as_u64).min().filter(|_| !is_stream);
        let bytes = queue["message_bytes_ready"].as_u64().unwrap_or(0);
        Self {
            name: queue["name"].as_str().unwrap_or_default().into(),
            is_stream,
            length_max: limit("max-length"),
            room_bytes: limit("max-length-bytes").map(|max| max.saturating_sub(bytes)),
            expires_millis: limit("expires"),
        }
    }
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Row {
    pub vhost: String,
    pub queue: String,
    #[serde(rename = "type")]
    pub kind: String,
    /// How many messages the old broker had when the command first looked.
    pub found: Option<u64>,
    pub moved: u64,
    /// How many it still has that should be here.
    pub left: u64,
    /// Why the last try did not move them all.
    pub problem: Option<String>,

    #[serde(skip)]
    pub is_exclusive: bool,
    #[serde(skip)]
    pub is_auto_delete: bool,
    #[serde(skip)]
    pub has_consumers: bool,
    /// What the old broker's API says that it holds, which may be some seconds old, and how many of those consumers have.
    #[serde(skip)]
    pub listed: Option<u64>,
    #[serde(skip)]
    pub listed_unacked: u64,
    /// Why this run tries no more.
    #[serde(skip)]
    pub given_up: Option<String>,
    #[serde(skip)]
    pub target: Option<Target>,
    /// For a stream: the offset up to which all is known to be here.
    #[serde(skip)]
    pub copied_to: Option<u64>,
}

impl Row {
    pub const HAS_PUBLISHERS: &str = "it still gets messages; --follow keeps up with them";

    pub fn is_stream(&self) -> bool {
        self.kind == "stream"
    }

    /// An exclusive queue goes with its connection, so it is never short.
    pub fn is_short(&self) -> bool {
        !self.is_exclusive && (self.left > 0 || self.problem.is_some())
    }
}
