//! Applies one change to a copy of the catalog.
//!
//! The writer has checked the change against a copy in the same state, so it cannot be refused here. All that it
//! names exists, and what it deletes has nothing left that depends on it.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Catalog;
use super::bindings::Bindings;
use super::definition::{Binding, Change, Definition, Exchange, Queue, Vhost};
use super::records::{Destination, ExchangeRecord, QueueRecord, VhostRecord};
use crate::ids::{ExchangeKey, QueueAddress, QueueKey, VhostKey};
use crate::routing::{ExchangeType, Router};

/// The steps of a turn's budget that any change costs, and that matching one policy's pattern does.
pub(super) const CHANGE_COST: usize = 96;
const POLICY_COST: usize = 8;

/// What a change did.
#[derive(Debug, Default)]
pub struct Applied {
    /// The definition that it replaced or removed.
    pub previous: Option<Definition>,
    /// The queue that it added, moved or removed. A put that has a previous definition has moved it.
    pub queue: Option<QueueKey>,
}

impl Applied {
    fn replacing<T>(previous: Option<T>, wrap: fn(T) -> Definition) -> Self {
        Self { previous: previous.map(wrap), queue: None }
    }
}

/// Sets or removes one key of a map, and returns the value that it had.
fn set<K: Ord, V: Clone>(map: &mut BTreeMap<K, V>, key: K, value: &V, is_put: bool) -> Option<V> {
    if is_put { map.insert(key, value.clone()) } else { map.remove(&key) }
}

impl Catalog {
    pub fn apply(&mut self, change: &Change) -> Applied {
        self.version += 1;
        let applied = self.update(change.definition(), matches!(change, Change::Put(_)));
        // The writer passes on the delete of a permission without looking for it, so its vhost may be gone.
        let may_miss = matches!(change, Change::Delete(Definition::Permission(_) | Definition::TopicPermission(_)));
        debug_assert!(applied.is_some() || may_miss, "{change:?} names something that is not in the catalog");
        let Some(applied) = applied else { return Applied::default() };
        if let Change::Put(definition) = change {
            self.memory.add(definition);
        }
        applied.previous.iter().for_each(|previous| self.memory.subtract(previous));
        applied
    }

    /// About how many steps of a turn's budget it takes to check or to apply a change of this definition.
    pub fn cost_of(&self, definition: &Definition) -> usize {
        match definition {
            Definition::Binding(it) => CHANGE_COST + 2 * it.key.len() + it.arguments.view().bytes().len(),
            _ => definition.vhost().map_or(CHANGE_COST, |vhost| self.cost_in_vhost(vhost)),
        }
    }

    /// The cost of a change for which every policy of a vhost may have to be matched.
    pub(super) fn cost_in_vhost(&self, vhost: &[u8]) -> usize {
        CHANGE_COST + self.vhost_named(vhost).map_or(0, |vhost| vhost.policies.len() * POLICY_COST)
    }

    /// Returns `None` if something that the definition names does not exist.
    fn update(&mut self, definition: &Definition, is_put: bool) -> Option<Applied> {
        let vhost_key = definition.vhost().and_then(|name| self.vhost_keys.get(name)).copied();
        let vhost = vhost_key.and_then(|key| self.vhosts.get_mut(key));
        Some(match definition {
            Definition::Vhost(vhost) if is_put => Applied::replacing(self.put_vhost(vhost), Definition::Vhost),
            Definition::Vhost(vhost) => {
                let record = self.vhosts.remove(self.vhost_keys.remove(&vhost.name)?)?;
                debug_assert!(record.exchanges.is_empty() && record.queues.is_empty(), "a vhost in use was deleted");
                Applied::replacing(Some(record.definition), Definition::Vhost)
            }
            Definition::User(user) => {
                Applied::replacing(set(&mut self.users, user.name.clone(), user, is_put), Definition::User)
            }
            Definition::Parameter(it) => {
                Applied::replacing(set(&mut self.parameters, it.key(), it, is_put), Definition::Parameter)
            }
            Definition::Permission(it) => {
                Applied::replacing(set(&mut vhost?.permissions, it.user.clone(), it, is_put), Definition::Permission)
            }
            Definition::TopicPermission(it) => {
                let by_user = &mut vhost?.topic_permissions;
                let previous = set(by_user.entry(it.user.clone()).or_default(), it.exchange.clone(), it, is_put);
                if by_user.get(&it.user).is_some_and(BTreeMap::is_empty) {
                    by_user.remove(&it.user);
                }
                Applied::replacing(previous, Definition::TopicPermission)
            }
            Definition::Policy(it) => {
                self.policy_version += 1;
                let key = (it.is_operator, it.name.clone());
                Applied::replacing(set(&mut vhost?.policies, key, it, is_put), Definition::Policy)
            }
            Definition::Exchange(exchange) if is_put => match vhost?.exchanges.get(&exchange.name).copied() {
                Some(key) => self.move_exchange(key, exchange)?,
                None => self.add_exchange(vhost_key?, exchange)?,
            },
            Definition::Exchange(exchange) => {
                let record = self.exchanges.remove(vhost?.exchanges.remove(&exchange.name)?)?;
                debug_assert!(record.outgoing.is_empty() && record.incoming.is_empty(), "a bound exchange was deleted");
                let queue = record.delay_queue.map(|queue| queue.key).inspect(|key| self.remove_queue(*key));
                Applied { previous: Some(Definition::Exchange(record.definition)), queue }
            }
            Definition::Queue(queue) if is_put => {
                if let Some(key) = vhost?.queues_by_hash.get(&queue.name).map(|address| address.key) {
                    let previous = Definition::Queue(self.move_queue(key, queue));
                    return Some(Applied { previous: Some(previous), queue: Some(key) });
                }
                let address = self.add_queue(vhost_key?, queue, None);
                let vhost = self.vhosts.get_mut(vhost_key?)?;
                vhost.queues.insert(queue.name.clone(), address);
                vhost.queues_by_hash.insert(queue.name.clone(), address);
                Applied { previous: None, queue: Some(address.key) }
            }
            Definition::Queue(queue) => {
                let vhost = vhost?;
                let key = vhost.queues.remove(&queue.name)?.key;
                vhost.queues_by_hash.remove(&queue.name);
                self.remove_queue(key);
                Applied { previous: Some(definition.clone()), queue: Some(key) }
            }
            Definition::Binding(binding) => {
                self.update_binding(vhost_key?, binding, is_put)?;
                Applied::replacing((!is_put).then(|| binding.clone()), Definition::Binding)
            }
            Definition::Node(node) => Applied::replacing(self.members.set(node, is_put), Definition::Node),
            Definition::Cluster(cluster) => {
                let previous = std::mem::replace(&mut self.members.cluster, is_put.then(|| cluster.clone()));
                Applied::replacing(previous, Definition::Cluster)
            }
        })
    }

    /// Returns the definition that it replaces. The vhost keeps its key and all that is in it.
    fn put_vhost(&mut self, vhost: &Arc<Vhost>) -> Option<Arc<Vhost>> {
        if let Some(record) = self.vhost_keys.get(&vhost.name).and_then(|key| self.vhosts.get_mut(*key)) {
            return Some(std::mem::replace(&mut record.definition, vhost.clone()));
        }
        let (definition, node_settings) = (vhost.clone(), self.node_settings.clone());
        let key = self.vhosts.insert(VhostRecord { definition, node_settings, ..VhostRecord::default() });
        self.vhost_keys.insert(vhost.name.clone(), key);
        None
    }

    fn add_exchange(&mut self, vhost: VhostKey, exchange: &Arc<Exchange>) -> Option<Applied> {
        let router = Router::new(exchange.kind, exchange.arguments.view());
        let key = self.exchanges.insert(Box::new(ExchangeRecord {
            definition: exchange.clone(),
            vhost,
            outgoing: Bindings::default(),
            incoming: Bindings::default(),
            delay_queue: None,
            published_in: 0,
            published_out: 0,
            is_plain: false,
            depends_only_on_key: router.depends_only_on_key(),
            router,
            exchange_bindings: 0,
            alternate: None,
        }));
        self.vhosts.get_mut(vhost)?.exchanges.insert(exchange.name.clone(), key);
        let delay_queue = exchange.delay_queue().map(|queue| self.add_queue(vhost, queue, Some(key)));
        let record = self.exchanges.get_mut(key)?;
        record.delay_queue = delay_queue;
        record.update_is_plain();
        Some(Applied { previous: None, queue: delay_queue.map(|queue| queue.key) })
    }

    fn add_queue(
        &mut self,
        vhost: VhostKey,
        queue: &Arc<Queue>,
        delayed_exchange: Option<ExchangeKey>,
    ) -> QueueAddress {
        let record = QueueRecord { definition: queue.clone(), vhost, incoming: Bindings::default(), delayed_exchange };
        let key = self.queues.insert(Box::new(record));
        if queue.home().is_some() {
            self.queue_keys.insert(queue.id(), key);
        }
        QueueAddress { key, reactor: queue.reactor() }
    }

    /// Returns `None` unless it is a delayed exchange, since no other is ever put twice.
    fn move_exchange(&mut self, key: ExchangeKey, exchange: &Arc<Exchange>) -> Option<Applied> {
        let queue = self.exchanges.get(key)?.delay_queue?.key;
        self.move_queue(queue, exchange.delay_queue()?);
        let previous = std::mem::replace(&mut self.exchanges.get_mut(key)?.definition, exchange.clone());
        Some(Applied { previous: Some(Definition::Exchange(previous)), queue: Some(queue) })
    }

    /// Returns the definition that it replaces.
    fn move_queue(&mut self, key: QueueKey, queue: &Arc<Queue>) -> Arc<Queue> {
        let current = &mut self.queues.get_mut(key).expect("its vhost or exchange has its key").definition;
        debug_assert!((current.id(), current.reactor()) == (queue.id(), queue.reactor()), "{queue} was added twice");
        std::mem::replace(current, queue.clone())
    }

    fn remove_queue(&mut self, key: QueueKey) {
        let record = self.queues.remove(key).expect("its vhost or exchange had its key");
        debug_assert!(record.incoming.is_empty(), "a bound queue was deleted");
        self.queue_keys.remove(&record.definition.id());
    }

    fn update_binding(&mut self, vhost: VhostKey, binding: &Arc<Binding>, is_put: bool) -> Option<()> {
        let vhost = self.vhosts.get(vhost)?;
        let source = *vhost.exchanges.get(&binding.source)?;
        let (destination, incoming) = if binding.to_exchange {
            let key = *vhost.exchanges.get(&binding.destination)?;
            (Destination::Exchange(key), &mut self.exchanges.get_mut(key)?.incoming)
        } else {
            let queue = *vhost.queues.get(&binding.destination)?;
            (Destination::Queue(queue), &mut self.queues.get_mut(queue.key)?.incoming)
        };
        self.memory.binding_bytes -= incoming.memory_bytes();
        incoming.update(binding, is_put);
        self.memory.binding_bytes += incoming.memory_bytes();

        let is_remote =
            matches!(destination, Destination::Queue(queue) if !self.queues.get(queue.key)?.definition.is_at_home());
        let source = self.exchanges.get_mut(source)?;
        let bytes_before = source.outgoing.memory_bytes() + source.router.memory_bytes();
        // A router must not be given a binding twice, or be asked to remove one that it does not have.
        source.outgoing.update(binding, is_put).then_some(())?;
        let (key, arguments, name) = (&binding.key, binding.arguments.view(), &binding.destination);
        if is_put {
            source.exchange_bindings += usize::from(binding.to_exchange);
            if is_remote && source.definition.kind == ExchangeType::LocalRandom {
                source.router.bind_as_fallback(destination, name);
            } else {
                source.router.bind(key, arguments, destination, name);
            }
        } else {
            source.exchange_bindings -= usize::from(binding.to_exchange);
            source.router.unbind(key, arguments, destination, name);
        }
        source.update_is_plain();
        self.memory.binding_bytes += source.outgoing.memory_bytes() + source.router.memory_bytes();
        self.memory.binding_bytes -= bytes_before;
        Some(())
    }
}
