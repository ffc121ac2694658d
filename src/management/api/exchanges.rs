//! The routes that list, show, declare and delete exchanges. Every reactor routes, so their counts are added up over
//! all, on every node.

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use super::gather;
use super::listing::Listing;
use super::request::ApiRequest;
use crate::catalog::{Catalog, Exchange, ExchangeRecord, Right};
use crate::ids::ExchangeKey;
use crate::management::definitions::{read, write};
use crate::management::groups;
use crate::management::http::error::{Reply, Result};
use crate::management::http::fields::{CountAndRate, Fields};
use crate::management::peers::question::{ExactName, Topic};
use crate::management::stats::rates::Subject;

struct Row {
    key: ExchangeKey,
    definition: Arc<Exchange>,
    /// The messages that were published to it, and those that it routed on.
    published: [CountAndRate; 2],
}

impl Row {
    fn new(key: ExchangeKey, record: &ExchangeRecord) -> Self {
        Self { key, definition: record.definition.clone(), published: Default::default() }
    }

    fn write(&self, catalog: &Catalog, out: &mut Fields<'_>) {
        let exchange = &self.definition;
        write::exchange(exchange, out);
        let policy = || {
            catalog.vhost_named(&exchange.vhost)?.exchange_policy(&exchange.name).filter(|_| !exchange.name.is_empty())
        };
        out.with("policy", || policy().map(|policy| &policy.name));
        let vhost = catalog.vhost_named(&exchange.vhost);
        let alternate = LazyCell::new(|| vhost?.alternate_name(exchange));
        out.with("alternate_exchange", || &*alternate).with("alternate_exchange_missing", || {
            alternate.as_ref().is_some_and(|name| catalog.exchange_named(&exchange.vhost, name).is_none())
        });
        out.nest("message_stats", |out| {
            _ = out.put_with_rate("publish_in", self.published[0]).put_with_rate("publish_out", self.published[1])
        });
    }
}

async fn measure_own(request: &ApiRequest, rows: &mut [Row]) -> Result<()> {
    let counts = request.node.reactors.exchanges(rows.iter().map(|row| row.key).collect()).await?;
    for (row, counts) in rows.iter_mut().zip(counts) {
        row.published = request.node.rates().with_rates(Subject::Exchange(row.key), counts);
    }
    Ok(())
}

/// A node's counts for an exchange, with its vhost and name.
type Counted = (ExactName, ExactName, [CountAndRate; 2]);

async fn measure(request: &ApiRequest, rows: &mut [Row]) -> Result<()> {
    measure_own(request, rows).await?;
    for part in gather::from_peers::<Vec<Counted>>(request, Topic::Exchanges).await {
        let counts: BTreeMap<_, _> = part.iter().map(|(vhost, name, counts)| ((&vhost.0, &name.0), counts)).collect();
        for row in &mut *rows {
            if let Some(counts) = counts.get(&(&row.definition.vhost, &row.definition.name)).copied().copied() {
                row.published.iter_mut().zip(counts).for_each(|(sum, count)| *sum += count);
            }
        }
    }
    Ok(())
}

/// The exchange in the path or, without one, those of all the vhosts that the request is about.
fn rows(request: &ApiRequest) -> Result<Vec<Row>> {
    let catalog = request.node.catalog();
    if request.optional("vhost").and(request.optional("exchange")).is_some() {
        return find(request, &catalog).map(|(key, record)| vec![Row::new(key, record)]);
    }
    let keys = request.vhosts(&catalog).into_iter().flat_map(|(_, vhost)| vhost.exchanges.values());
    Ok(keys.filter_map(|key| Some(Row::new(*key, catalog.exchange(*key)?))).collect())
}

/// It leaves out the exchanges that this node has never published to.
pub async fn own_part(request: &ApiRequest) -> Result<Vec<Counted>> {
    let mut rows = rows(request)?;
    measure_own(request, &mut rows).await?;
    rows.retain(|row| row.published != [CountAndRate::default(); 2]);
    let counted =
        |Row { definition: it, published, .. }| (ExactName(it.vhost.clone()), ExactName(it.name.clone()), published);
    Ok(rows.into_iter().map(counted).collect())
}

/// The exchange in the path.
pub fn find<'a>(request: &ApiRequest, catalog: &'a Catalog) -> Result<(ExchangeKey, &'a ExchangeRecord)> {
    let ((_, vhost), name) = (request.vhost(catalog)?, request.exchange("exchange"));
    let found = vhost.exchanges.get(&name).and_then(|key| Some((*key, catalog.exchange(*key)?)));
    Ok(found.ok_or_else(|| vhost.definition.missing("exchange", &name))?)
}

pub async fn list(request: ApiRequest) -> Reply {
    let mut listing = Listing::new(&request, rows(&request)?, |row| [&row.definition.name])?;
    listing.arrange_if_by_name(|row, out| write::exchange(&row.definition, out));
    measure(&request, &mut listing.rows).await?;
    listing.reply_in_slices(|row, out| row.write(&request.node.catalog(), out)).await
}

pub async fn show(request: ApiRequest) -> Reply {
    let mut rows = rows(&request)?;
    measure(&request, &mut rows).await?;
    let delay_queue = request.node.catalog().exchange(rows[0].key).and_then(|record| record.delay_queue);
    let delay_queue = Vec::from_iter(delay_queue.and_then(|queue| request.node.definition(queue).ok()));
    let group = groups::find(&request.node, &delay_queue).await?.into_values().next();
    request.show(|out| {
        rows[0].write(&request.node.catalog(), out);
        if let Some((group, view)) = group.zip(request.node.view()) {
            group.write(&delay_queue[0], &view, out);
        }
    })
}

/// What sends to the exchange without a binding: the exchanges whose alternate it is, and the queues whose dead letters
/// it takes.
pub async fn feeders(request: ApiRequest) -> Reply {
    let catalog = request.node.catalog();
    let ((_, vhost), target) = (request.vhost(&catalog)?, &find(&request, &catalog)?.1.definition.name);
    let exchanges = vhost.exchanges.values().filter_map(|key| catalog.exchange(*key)).map(|it| &it.definition);
    let exchanges = exchanges.filter(|it| vhost.alternate_name(it).as_ref() == Some(target));
    let queues = vhost.queues.values().filter_map(|it| catalog.queues.get(it.key)).map(|it| &it.definition);
    let queues = queues.filter(|it| vhost.settings(it).dead_letter.is_some_and(|to| to.exchange == *target));
    let rows = exchanges.map(|it| ("exchange", &it.name)).chain(queues.map(|it| ("queue", &it.name))).collect();
    Listing::new(&request, rows, |(_, name)| [name])?
        .reply(|(kind, name), out| _ = out.put("kind", kind).put("name", name))
}

pub async fn declare(request: ApiRequest) -> Reply {
    let input = request.input()?.or("durable", false).or("type", "direct");
    let exchange = read::exchange_request(&request.exchange("exchange"), &input)?;
    match request.check(|topology| topology.declare_exchange(&exchange))? {
        Some(definition) => request.put(definition).await,
        None => request.redeclared().await,
    }
}

pub async fn delete(request: ApiRequest) -> Reply {
    let (name, if_unused) = (request.exchange("exchange"), request.query.is_set("if-unused")?);
    let command = request.check(|topology| {
        // A missing exchange is 404 even if its name is reserved, where AMQP would refuse the name.
        let command = if topology.authorizer.vhost.exchanges.contains_key(&name) {
            topology.delete_exchange(&name, if_unused)?
        } else {
            topology.authorizer.exchange(Right::Configure, &name).map(|()| None)?
        };
        command.ok_or_else(|| topology.missing("exchange", &name))
    })?;
    request.run(vec![command]).await
}
