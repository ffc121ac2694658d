//! The routes that list, show, change and delete vhosts. The overview adds up the same rows.

use std::collections::BTreeMap;
use std::ops::AddAssign;
use std::sync::Arc;

use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::gather;
use super::listing::Listing;
use super::request::ApiRequest;
use crate::catalog::{Definition, DefinitionCommand, NodeSettings, Permission, Vhost};
use crate::management::definitions::{read, write};
use crate::management::http::error::{Error, Reply, Result};
use crate::management::http::fields::Fields;
use crate::management::peers::question::{ExactName, Topic};
use crate::management::stats::counts::MessageCounts;
use crate::management::stats::rates::Subject;

/// What each node counts for itself.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Figures {
    pub connections: u64,
    pub channels: u64,
    pub consumers: u64,
    pub counts: MessageCounts,
}

impl AddAssign for Figures {
    fn add_assign(&mut self, other: Self) {
        self.connections = self.connections.saturating_add(other.connections);
        self.channels = self.channels.saturating_add(other.channels);
        self.consumers = self.consumers.saturating_add(other.consumers);
        self.counts += other.counts;
    }
}

pub struct Row {
    definition: Arc<Vhost>,
    node_settings: Arc<NodeSettings>,
    pub figures: Figures,
}

/// The vhosts that the request is about, with this node's figures.
pub async fn own_rows(request: &ApiRequest) -> Result<Vec<Row>> {
    let totals = request.node.reactors.totals().await?;
    let catalog = request.node.catalog();
    let rows = request.vhosts(&catalog).into_iter().map(|(key, vhost)| {
        let it = totals.get(&key).copied().unwrap_or_default();
        let counts = MessageCounts::new(&request.node.rates(), Subject::Vhost(key), &it.depth, &it.stats);
        let figures =
            Figures { connections: it.connections, channels: it.channels, consumers: it.depth.consumers, counts };
        Row { definition: vhost.definition.clone(), node_settings: vhost.node_settings.clone(), figures }
    });
    Ok(rows.collect())
}

pub async fn own_part(request: &ApiRequest) -> Result<BTreeMap<ExactName, Figures>> {
    Ok(own_rows(request).await?.iter().map(|row| (ExactName(row.definition.name.clone()), row.figures)).collect())
}

async fn rows(request: &ApiRequest) -> Result<Vec<Row>> {
    let mut rows = own_rows(request).await?;
    for part in gather::from_peers::<BTreeMap<ExactName, Figures>>(request, Topic::Vhosts).await {
        for row in &mut rows {
            row.figures += part.get(&ExactName(row.definition.name.clone())).copied().unwrap_or_default();
        }
    }
    Ok(rows)
}

/// A vhost runs on every node that does.
fn cluster_state(request: &ApiRequest) -> Map<String, Value> {
    let state = |is_running| if is_running { "running" } else { "nodedown" };
    request.node.members().into_iter().map(|it| (it.name, state(it.is_running).into())).collect()
}

fn write_row(row: &Row, cluster_state: &Map<String, Value>, out: &mut Fields<'_>) {
    write::vhost(&row.definition, &row.node_settings, out);
    out.put("tracing", row.definition.is_tracing).put("cluster_state", cluster_state);
    row.figures.counts.write_total_depths(out);
    row.figures.counts.write_stats(out);
}

pub async fn list(request: ApiRequest) -> Reply {
    let (rows, state) = (rows(&request).await?, cluster_state(&request));
    Listing::new(&request, rows, |row| [&row.definition.name])?.reply(|row, out| write_row(row, &state, out))
}

pub async fn show(request: ApiRequest) -> Reply {
    let row = rows(&request).await?.pop().ok_or_else(|| Error::missing("such vhost any more"))?;
    request.show(|out| write_row(&row, &cluster_state(&request), out))
}

/// Whoever creates a vhost may do everything in it. The holder of a token has only its scopes, and gets nothing.
pub async fn put(request: ApiRequest) -> Reply {
    let vhost = read::vhost(request.part("name"), &request.input()?, &request.node.catalog())?;
    let is_new = request.node.catalog().vhost_named(&vhost.name).is_none();
    let permission = Permission::for_everything(vhost.name.clone(), request.user.name.clone());
    let definitions = [
        Some(Definition::Vhost(vhost.into())),
        (is_new && request.user.token.is_none()).then(|| Definition::Permission(permission.into())),
    ];
    request.run(definitions.into_iter().flatten().map(DefinitionCommand::Put).collect()).await
}

pub async fn delete(request: ApiRequest) -> Reply {
    let vhost = request.vhost(&request.node.catalog())?.1.definition.clone();
    if vhost.is_protected_from_deletion {
        let reason = format!("vhost '{}' is protected from deletion", vhost.name);
        return Err(Error::new(StatusCode::PRECONDITION_FAILED, reason));
    }
    request.delete(Definition::Vhost(vhost)).await
}

pub async fn protect<const IS_PROTECTED: bool>(request: ApiRequest) -> Reply {
    let current = Vhost::clone(&request.vhost(&request.node.catalog())?.1.definition);
    request.put(Definition::Vhost(Vhost { is_protected_from_deletion: IS_PROTECTED, ..current }.into())).await
}
