//! Writes a definitions file that RabbitMQ can read too.

use std::sync::Arc;

use serde_json::{Value, json};

use super::import::{is_built_in, is_shard};
use super::write;
use crate::amqp::Name;
use crate::catalog::{Binding, Catalog, Exchange, Queue, VhostRecord};
use crate::management::http::fields::Fields;
use crate::management::priority::Slices;
use crate::management::product::{PRODUCT, RABBITMQ_VERSION, VERSION};

/// A file whose long lists are not written yet. That takes a while, and needs no catalog.
pub struct File {
    rest: Value,
    queues: Vec<Arc<Queue>>,
    exchanges: Vec<Arc<Exchange>>,
    bindings: Vec<Arc<Binding>>,
    names_vhosts: bool,
}

impl File {
    /// It lets other requests in meanwhile. A thread of its own would compete with them for their core.
    pub async fn into_text(self, mut slices: Slices<'_>) -> Vec<u8> {
        let Self { mut rest, queues, exchanges, bindings, names_vhosts } = self;
        let finish = |entry: &mut Value| {
            if !names_vhosts && let Some(fields) = entry.as_object_mut() {
                fields.remove("vhost");
            }
        };
        let short_lists = rest.as_object_mut().into_iter().flat_map(|rest| rest.values_mut());
        short_lists.filter_map(Value::as_array_mut).flatten().for_each(finish);
        let mut text = with_versions(rest).to_string().into_bytes();
        // The object stays open for the long lists.
        text.pop();
        let long_lists: [(_, Box<dyn Iterator<Item = Value> + Send>); 3] = [
            ("queues", Box::new(queues.into_iter().map(|it| Fields::all(|out| write::queue(&it, out))))),
            ("exchanges", Box::new(exchanges.into_iter().map(|it| Fields::all(|out| write::exchange(&it, out))))),
            ("bindings", Box::new(bindings.into_iter().map(|it| Fields::all(|out| write::binding(&it, out))))),
        ];
        for (name, list) in long_lists {
            text.extend(format!(r#","{name}":["#).bytes());
            for (position, mut entry) in list.enumerate() {
                finish(&mut entry);
                text.extend((position > 0).then_some(b','));
                serde_json::to_writer(&mut text, &entry).expect("a value can be written to memory");
                slices.step().await;
            }
            text.push(b']');
        }
        text.push(b'}');
        text
    }
}

fn entries<T>(items: impl Iterator<Item = T>, write: impl Fn(&T, &mut Fields<'_>)) -> Value {
    items.map(|item| Fields::all(|out| write(&item, out))).collect()
}

fn is_exported(queue: &Queue) -> bool {
    queue.owner.is_none() && !is_shard(&queue.name)
}

fn topology(vhosts: &[&VhostRecord], catalog: &Catalog) -> File {
    let each = || vhosts.iter().copied();
    let exchanges = || each().flat_map(|vhost| vhost.exchanges.values()).filter_map(|key| catalog.exchange(*key));
    let queues = each().flat_map(|vhost| vhost.queues.values()).filter_map(|queue| catalog.queues.get(queue.key));
    let leads_to_exported = |it: &Binding| {
        it.to_exchange || catalog.queue_named(&it.vhost, &it.destination).is_some_and(|it| is_exported(&it.definition))
    };
    let policies = each().flat_map(|vhost| vhost.policies.values()).filter(|policy| !policy.is_operator);
    let declared = exchanges().map(|it| &it.definition).filter(|it| !is_built_in(&it.name));
    let bindings = exchanges().flat_map(|it| it.outgoing.sorted()).filter(|it| leads_to_exported(it));
    let rest = Value::from_iter([
        ("parameters", entries(each().flat_map(|vhost| write::parameters(vhost, catalog)), write::parameter)),
        ("policies", entries(policies, |it, out| write::policy(it, out))),
    ]);
    File {
        rest,
        queues: queues.map(|it| &it.definition).filter(|it| is_exported(it)).cloned().collect(),
        exchanges: declared.cloned().collect(),
        bindings: bindings.cloned().collect(),
        names_vhosts: true,
    }
}

/// JSON cannot carry a name that is not UTF-8, so an import would make something else of it.
fn warn_of_altered_names(vhost: &VhostRecord, catalog: &Catalog) {
    let bindings = vhost.exchanges.values().filter_map(|key| catalog.exchange(*key)).flat_map(|it| it.outgoing.iter());
    let objects = vhost.queues.keys().chain(vhost.exchanges.keys()).chain(vhost.policies.values().map(|it| &it.name));
    let names = objects.chain(bindings.map(|it| &it.key)).chain([&vhost.definition.name]);
    warn_of_altered(names);
}

fn warn_of_altered<'a>(names: impl Iterator<Item = &'a Name>) {
    let mut altered = names.filter(|name| str::from_utf8(name).is_err());
    if let Some(first) = altered.next() {
        let (first, count) = (first.escape_ascii().to_string(), 1 + altered.count());
        tracing::warn!(first, count, "an export has altered names that are not UTF-8");
    }
}

fn with_versions(mut file: Value) -> Value {
    let versions = [("rabbit_version", RABBITMQ_VERSION), ("rabbitmq_version", RABBITMQ_VERSION)];
    for (key, value) in versions.into_iter().chain([("product_name", PRODUCT), ("product_version", VERSION)]) {
        file[key] = json!(value);
    }
    file
}

/// The file of one vhost. Its entries name no vhost, so that it can be imported into any.
pub fn vhost(vhost: &VhostRecord, catalog: &Catalog) -> File {
    warn_of_altered_names(vhost, catalog);
    File { names_vhosts: false, ..topology(&[vhost], catalog) }
}

/// The file of the whole broker.
pub fn all(catalog: &Catalog) -> File {
    let vhosts: Vec<_> = catalog.vhost_keys.values().filter_map(|key| catalog.vhost(*key)).collect();
    vhosts.iter().for_each(|vhost| warn_of_altered_names(vhost, catalog));
    warn_of_altered(catalog.users.keys());
    let mut all = topology(&vhosts, catalog);
    let file = &mut all.rest;
    let permissions = vhosts.iter().flat_map(|vhost| vhost.permissions.values());
    let for_topics = vhosts.iter().flat_map(|vhost| vhost.topic_permissions.values()).flat_map(|it| it.values());
    file["users"] = entries(catalog.users.values(), |it, out| write::user(it, out));
    file["vhosts"] = entries(vhosts.iter(), |it, out| write::vhost(&it.definition, &catalog.node_settings, out));
    file["permissions"] = entries(permissions, |it, out| write::permission(it, out));
    file["topic_permissions"] = entries(for_topics, |it, out| write::topic_permission(it, out));
    file["global_parameters"] = entries(write::stored_parameters(&Name::default(), catalog), write::parameter);
    all
}
