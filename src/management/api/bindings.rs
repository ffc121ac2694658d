//! The routes that list, add and delete bindings.
//!
//! A binding has no name. Among those with the same source and destination, a path picks one by its properties key,
//! which is made of its routing key and a hash of its arguments.

use std::collections::BTreeSet;
use std::sync::Arc;

use axum::http::StatusCode;
use axum::http::header::LOCATION;
use axum::response::IntoResponse;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};

use super::listing::Listing;
use super::request::ApiRequest;
use super::{exchanges, queues};
use crate::amqp::{Name, OwnedTable};
use crate::catalog::{Binding, Catalog, Definition, ExchangeRecord};
use crate::management::definitions::{read, write};
use crate::management::http::error::{Error, Reply, Result};
use crate::management::http::fields::Fields;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');

/// RabbitMQ encodes a routing key as a form would, and takes it back either way.
fn plus_for_space(encoded: &str) -> String {
    encoded.replace("%20", "+")
}

fn properties_key(binding: &Binding) -> String {
    let key = plus_for_space(&percent_encode(&binding.key, ESCAPED).to_string());
    match binding.arguments.view().bytes() {
        [] if binding.key.is_empty() => "~".into(),
        [] => key,
        arguments => format!("{key}~{:016x}", xxhash_rust::xxh3::xxh3_64(arguments)),
    }
}

pub fn write_row(binding: &Binding, out: &mut Fields<'_>) {
    write::binding(binding, out.with("properties_key", || properties_key(binding)));
}

/// The one that every queue has with the default exchange.
pub fn implicit(vhost: &Name, queue: &Name) -> Arc<Binding> {
    let (destination, key, arguments) = (queue.clone(), queue.clone(), OwnedTable::default());
    Arc::new(Binding { vhost: vhost.clone(), source: Name::default(), to_exchange: false, destination, key, arguments })
}

fn outgoing<'a>(exchange: &'a ExchangeRecord, catalog: &'a Catalog) -> impl Iterator<Item = Arc<Binding>> + 'a {
    let vhost = catalog.vhost(exchange.vhost).filter(|_| exchange.definition.name.is_empty());
    let queues = vhost.into_iter().flat_map(|vhost| vhost.queues.keys());
    queues.map(|queue| implicit(&exchange.definition.vhost, queue)).chain(exchange.outgoing.sorted().cloned())
}

async fn reply(request: &ApiRequest, mut bindings: Vec<Arc<Binding>>) -> Reply {
    if request.query.is_set("one_per_pair")? {
        let mut pairs = BTreeSet::new();
        bindings
            .retain(|it| pairs.insert((it.vhost.clone(), it.source.clone(), it.to_exchange, it.destination.clone())));
    }
    let listing = Listing::new(request, bindings, |it| [&it.source, &it.destination, &it.key])?;
    listing.reply_in_slices(|it, out| write_row(it, out)).await
}

pub async fn list(request: ApiRequest) -> Reply {
    let bindings = {
        let catalog = request.node.catalog();
        let keys = request.vhosts(&catalog).into_iter().flat_map(|(_, vhost)| vhost.exchanges.values());
        keys.filter_map(|key| catalog.exchange(*key)).flat_map(|exchange| outgoing(exchange, &catalog)).collect()
    };
    reply(&request, bindings).await
}

pub async fn from_exchange(request: ApiRequest) -> Reply {
    let bindings = {
        let catalog = request.node.catalog();
        outgoing(exchanges::find(&request, &catalog)?.1, &catalog).collect()
    };
    reply(&request, bindings).await
}

pub async fn to_exchange(request: ApiRequest) -> Reply {
    let bindings = exchanges::find(&request, &request.node.catalog())?.1.incoming.sorted().cloned().collect();
    reply(&request, bindings).await
}

pub async fn to_queue(request: ApiRequest) -> Reply {
    let bindings = {
        let ((address, queue), catalog) = (queues::find(&request)?, request.node.catalog());
        let incoming = catalog.queues.get(address.key).into_iter().flat_map(|record| record.incoming.sorted().cloned());
        [implicit(&queue.vhost, &queue.name)].into_iter().chain(incoming).collect()
    };
    reply(&request, bindings).await
}

/// The two ends in the path, as a binding without key or arguments.
fn ends(request: &ApiRequest) -> Result<Binding> {
    let (to_exchange, destination) = match &*request.part("kind") {
        b"q" => (false, request.part("destination")),
        b"e" => (true, request.exchange("destination")),
        _ => return Err(Error::missing("such route: a binding leads to /q/ or /e/")),
    };
    let (vhost, source, key) = (request.part("vhost"), request.exchange("exchange"), Name::default());
    Ok(Binding { vhost, source, to_exchange, destination, key, arguments: OwnedTable::default() })
}

fn with_same_ends(ends: &Binding, catalog: &Catalog) -> Vec<Arc<Binding>> {
    if ends.source.is_empty() && !ends.to_exchange && catalog.queue_named(&ends.vhost, &ends.destination).is_some() {
        return vec![implicit(&ends.vhost, &ends.destination)];
    }
    let source = catalog.exchange_named(&ends.vhost, &ends.source);
    source.into_iter().flat_map(|source| source.outgoing.with_same_ends(ends)).cloned().collect()
}

/// Some tools give the bare routing key for the properties key.
fn find(request: &ApiRequest) -> Result<Arc<Binding>> {
    let (ends, key, catalog) = (ends(request)?, request.part("key"), request.node.catalog());
    let (bindings, wanted) = (with_same_ends(&ends, &catalog), plus_for_space(&key.to_string()));
    let by_properties = bindings.iter().find(|it| properties_key(it) == wanted);
    let by_key = || bindings.iter().find(|it| it.key == key && it.arguments.view().is_empty());
    let missing = || Error::missing(format!("binding '{key}' from '{}' to '{}'", ends.source, ends.destination));
    by_properties.or_else(by_key).cloned().ok_or_else(missing)
}

pub async fn between(request: ApiRequest) -> Reply {
    let mut bindings = with_same_ends(&ends(&request)?, &request.node.catalog());
    bindings.sort_unstable();
    reply(&request, bindings).await
}

pub async fn show(request: ApiRequest) -> Reply {
    let binding = find(&request)?;
    request.show(|out| write_row(&binding, out))
}

pub async fn bind(request: ApiRequest) -> Reply {
    let binding = read::binding(ends(&request)?, &request.input()?, &request.node.catalog())?;
    request.check(|topology| topology.check_binding(&binding))?;
    let key = percent_encode(properties_key(&binding).as_bytes(), ESCAPED).to_string();
    let location = format!("{}/{key}", percent_encode(&binding.destination, ESCAPED));
    request.put(Definition::Binding(binding)).await?;
    Ok((StatusCode::CREATED, [(LOCATION, location)]).into_response())
}

pub async fn unbind(request: ApiRequest) -> Reply {
    let binding = find(&request)?;
    request.check(|topology| topology.check_binding(&binding))?;
    request.delete(Definition::Binding(binding)).await
}
