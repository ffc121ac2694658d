//! Gathers the parts of an answer from the other nodes of a cluster. On a single node there are none.
//!
//! A handler works out its own node's part, asks the peers for theirs, and merges them. A peer works its part out with
//! the same function, which `answer` calls. A list or a total leaves out a peer that does not answer. A request about
//! one object fails instead, since that object may be there.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::http::StatusCode;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

use super::listing::{Listing, may_be_on_page};
use super::request::ApiRequest;
use crate::catalog::Queue;
use crate::ids::NodeNumber;
use crate::management::groups::{self, Group};
use crate::management::http::error::{Error, Reply, Result};
use crate::management::http::fields::Fields;
use crate::management::peers::question::{Caller, ExactName, Question, Topic};
use crate::management::peers::{Asked, Failure};

fn question(request: &ApiRequest, topic: Topic) -> Question {
    let parts = request.parts.iter().map(|(name, part)| (name.to_string(), ExactName(part.clone()))).collect();
    let (user, token) = (ExactName(request.user.name.clone()), request.user.token.as_deref().cloned().map(Box::new));
    Question::Part(topic, Caller { user, token, parts, query: request.query.0.clone() })
}

pub async fn ask_all<T: DeserializeOwned>(request: &ApiRequest, topic: Topic) -> Vec<(Arc<str>, Asked<T>)> {
    match &request.node.peers {
        Some(peers) => peers.ask_all(&question(request, topic)).await,
        None => Vec::new(),
    }
}

/// The parts of the peers that answer.
pub async fn from_peers<T: DeserializeOwned>(request: &ApiRequest, topic: Topic) -> Vec<T> {
    ask_all(request, topic).await.into_iter().filter_map(|(_, part)| part.ok()).collect()
}

/// Has every peer that is not down do something, and fails if one may not have.
pub async fn tell_peers(request: &ApiRequest, topic: Topic) -> Result<()> {
    ask_all(request, topic).await.into_iter().try_for_each(|(peer, outcome)| match outcome {
        Ok(()) | Err(Failure::Down) => Ok(()),
        Err(failure) => Err(failure.into_error(&peer)),
    })
}

/// For a connection or a channel, which any node may have. If `own` is 404, the answer is that of the peer that has it.
pub async fn or_from_peer<T: DeserializeOwned>(request: &ApiRequest, own: Result<T>, topic: Topic) -> Result<T> {
    let mut error = match own {
        Err(error) if error.status == StatusCode::NOT_FOUND => error,
        found => return found,
    };
    for (peer, answer) in ask_all(request, topic).await {
        match answer {
            Ok(found) => return Ok(found),
            Err(Failure::Down) => {}
            Err(Failure::Refused(refusal)) if refusal.status == StatusCode::NOT_FOUND => {}
            Err(failure) => error = failure.into_error(&peer),
        }
    }
    Err(error)
}

/// Asks the node that has a queue.
pub async fn from_server<T: DeserializeOwned>(request: &ApiRequest, server: NodeNumber, topic: Topic) -> Result<T> {
    let peers = request.node.peers.as_ref().expect("only a cluster has remote queues");
    let name = peers.name_of(server).ok_or_else(Error::queue_gone)?;
    peers.ask(&name, &question(request, topic)).await.map_err(|failure| failure.into_error(&name))
}

/// Which node has each of some queues: its home, or its leader. A replicated queue may be with none.
#[derive(Default)]
pub struct Servers {
    /// The replicated ones, by id.
    pub groups: BTreeMap<u64, Group>,
    own: Option<NodeNumber>,
    remote: BTreeMap<NodeNumber, Vec<u64>>,
}

impl Servers {
    pub async fn find(request: &ApiRequest, queues: &[Arc<Queue>]) -> Result<Self> {
        let (groups, own) = (groups::find(&request.node, queues).await?, request.node.number());
        let mut servers = Self { groups, own, remote: BTreeMap::new() };
        for queue in queues {
            if let Some(server) = servers.of(queue).filter(|_| !servers.is_here(queue)) {
                servers.remote.entry(server).or_default().push(queue.id().0);
            }
        }
        Ok(servers)
    }

    fn of(&self, queue: &Queue) -> Option<NodeNumber> {
        self.groups.get(&queue.id().0).map_or(queue.home(), |group| group.server)
    }

    pub fn is_here(&self, queue: &Queue) -> bool {
        queue.is_local() || self.own.is_some() && self.of(queue) == self.own
    }

    /// Asks the other nodes, each about its own queues. The result has an entry, by id, for each queue whose node answered.
    pub async fn ask<T: DeserializeOwned>(
        &self,
        request: &ApiRequest,
        topic: impl Fn(Vec<u64>) -> Topic,
    ) -> BTreeMap<u64, T> {
        let mut found = BTreeMap::new();
        if let Some(peers) = &request.node.peers {
            let take = |_, id, item| drop(found.insert(id, item));
            peers.ask_about_queues(self.remote.clone(), |ids| question(request, topic(ids)), take).await;
        }
        found
    }
}

/// A row of a list to which every node adds its own.
pub trait Row {
    /// Its place in the list while no other order is asked for.
    fn order(&self) -> ([&[u8]; 3], u64);
    /// What the `name` parameter is looked for in.
    fn names(&self) -> [&[u8]; 3];
    fn write(&self, out: &mut Fields<'_>);
}

/// A [`Row`] as a peer sends it. Its fields stay text, since a long list is many times larger as a tree.
#[derive(Serialize, Deserialize)]
pub struct PeerRow {
    order: ([ExactName; 3], u64),
    names: [ExactName; 3],
    fields: Box<RawValue>,
}

/// How much of a row the node that asks needs. Writing every field of a long list would take many times as long as
/// finding the page.
#[derive(Clone, Copy)]
pub enum Extent {
    Whole,
    /// The columns of the request, and the field that it sorts by.
    Columns,
    /// It is not on the page, and is only counted and sorted.
    SortField,
}

impl Extent {
    pub fn in_list(may_be_on_page: bool) -> Self {
        if may_be_on_page { Self::Columns } else { Self::SortField }
    }

    pub fn write(self, request: &ApiRequest, write: impl FnOnce(&mut Fields<'_>)) -> Result<Box<RawValue>> {
        let fields = match (self, request.sort_field()) {
            (Self::Whole, _) => Fields::all(write),
            (Self::Columns, _) => Fields::only(&request.columns_with_sort_field(), write),
            (Self::SortField, Some(field)) => Fields::only(&[field], write),
            (Self::SortField, None) => Fields::all(|_| {}),
        };
        to_raw_value(&fields).map_err(Error::internal)
    }
}

impl PeerRow {
    pub fn new(request: &ApiRequest, row: &impl Row, extent: Extent) -> Result<Self> {
        let (exact, (order, number)) = (|name: &[u8]| ExactName(name.into()), row.order());
        let fields = extent.write(request, |out| row.write(out))?;
        Ok(Self { order: (order.map(exact), number), names: row.names().map(exact), fields })
    }

    /// A node's part of a list. The rows must be in their order.
    pub fn list(request: &ApiRequest, rows: &[impl Row]) -> Result<Vec<Self>> {
        let extents = may_be_on_page(request, rows, Row::names, Row::write)?.into_iter().map(Extent::in_list);
        rows.iter().zip(extents).map(|(row, extent)| Self::new(request, row, extent)).collect()
    }
}

pub enum Gathered<T> {
    Own(T),
    Peer(Box<PeerRow>),
}

impl<T: Row> Row for Gathered<T> {
    fn order(&self) -> ([&[u8]; 3], u64) {
        match self {
            Self::Own(row) => row.order(),
            Self::Peer(row) => (row.order.0.each_ref().map(|name| &*name.0), row.order.1),
        }
    }

    fn names(&self) -> [&[u8]; 3] {
        match self {
            Self::Own(row) => row.names(),
            Self::Peer(row) => row.names.each_ref().map(|name| &*name.0),
        }
    }

    fn write(&self, out: &mut Fields<'_>) {
        match self {
            Self::Own(row) => row.write(out),
            Self::Peer(row) => _ = out.put_all(&row.fields),
        }
    }
}

/// Answers with this node's rows and those of its peers.
pub async fn list<T: Row + Sync>(request: &ApiRequest, own: Vec<T>, topic: Topic) -> Reply {
    let of_peers = from_peers::<Vec<Box<PeerRow>>>(request, topic).await.into_iter().flatten().map(Gathered::Peer);
    let mut rows: Vec<_> = own.into_iter().map(Gathered::Own).chain(of_peers).collect();
    rows.sort_by(|a, b| a.order().cmp(&b.order()));
    Listing::new(request, rows, Row::names)?.reply_in_slices(Row::write).await
}
