//! The links that a catalog asks for: one for each shovel, and one for each upstream of each federated exchange or queue.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value as Json;
use xxhash_rust::xxh3::xxh3_64;

use super::client::{Login, Uri};
use super::driver::{INTERNAL_PURPOSE, short_name};
use super::exchange::ExchangeLink;
use super::pump::{AckMode, Unroutable};
use super::queue::QueueLink;
use super::settings::{self, SHOVEL, SetMember, ShovelSettings, Source, UPSTREAM, UPSTREAM_SET, UpstreamSettings};
use super::shovel::Shovel;
use crate::amqp::{Name, Value, text};
use crate::catalog::{CLUSTER_NAME, Catalog, Parameter, Pattern, Policy, VhostRecord};

const NOT_ENABLED: &str = "it was stored when it had no effect, and stays paused until it is put or imported again";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Shovel,
    Exchange,
    Queue,
}

/// What has links: a shovel, or a federated exchange or queue.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Subject {
    pub vhost: Name,
    pub kind: Kind,
    pub name: Name,
}

#[derive(Debug, PartialEq)]
pub enum Work {
    Shovel(Arc<Shovel>),
    Exchange(Arc<ExchangeLink>),
    Queue(Arc<QueueLink>),
    /// With the reason.
    Paused(String),
}

/// How any kind of link connects and transfers.
#[derive(Debug, PartialEq)]
pub struct Transfer {
    pub sources: Vec<Uri>,
    pub destinations: Vec<Uri>,
    pub login: Login,
    pub ack_mode: AckMode,
    pub unroutable: Unroutable,
    pub reconnect_delay: Option<Duration>,
}

#[derive(Debug)]
pub struct Plan {
    pub subject: Subject,
    /// It is the same on every node, and stays when settings change.
    pub id: u64,
    /// The shovel's or the upstream's.
    pub parameter: Arc<Parameter>,
    /// For federation, the name of the exchange or the queue at the upstream.
    pub remote_name: Name,
    pub transfer: Transfer,
    pub work: Work,
}

impl Plan {
    /// Whether a link that runs by the other can go on. A shovel that is put again starts again, with a new count.
    pub fn is_same(&self, other: &Self) -> bool {
        let is_put_again = self.subject.kind == Kind::Shovel && !Arc::ptr_eq(&self.parameter, &other.parameter);
        !is_put_again && (&self.transfer, &self.work) == (&other.transfer, &other.work)
    }

    /// The queue that it has made for itself at its source, unless that is to outlast it.
    pub fn own_queue(&self) -> Option<&Name> {
        match &self.work {
            Work::Shovel(it) if matches!(it.settings.source, Source::Exchange { .. }) => Some(&it.queue),
            Work::Exchange(it) if !it.settings.keeps_queue => Some(&it.queue),
            _ => None,
        }
    }

    /// Whether it takes over the queue that an earlier plan has made, with the messages that wait there.
    pub fn inherits_queue(&self, earlier: &Self) -> bool {
        let queue = match &self.work {
            Work::Shovel(it) => &it.queue,
            Work::Exchange(it) => &it.queue,
            // It may be a mistake in the settings, which the next will mend.
            Work::Paused(_) => return true,
            Work::Queue(_) => return false,
        };
        let is_known = |uri: &Uri| earlier.transfer.sources.iter().any(|it| it.shown() == uri.shown());
        earlier.own_queue() == Some(queue) && self.transfer.sources.iter().any(is_known)
    }
}

fn hash(parts: &[&[u8]]) -> u64 {
    xxh3_64(&parts.join(&0))
}

fn json(parameter: &Parameter) -> Json {
    serde_json::from_str(&parameter.json).unwrap_or_default()
}

/// An upstream that a policy chooses, with the set that it comes from.
type Choice<'a> = (SetMember, Option<&'a Arc<Parameter>>);

/// Plans the links of one vhost.
pub struct Planner<'a> {
    catalog: &'a Catalog,
    vhost: &'a VhostRecord,
    /// By the name of the policy.
    chosen: BTreeMap<Name, Vec<Choice<'a>>>,
}

impl<'a> Planner<'a> {
    pub fn new(catalog: &'a Catalog, vhost: &'a VhostRecord) -> Self {
        let mut planner = Self { catalog, vhost, chosen: BTreeMap::new() };
        let policies = vhost.policies.values().filter(|policy| !policy.is_operator);
        let chosen = policies.map(|policy| (policy.name.clone(), planner.choose(policy)));
        planner.chosen = chosen.filter(|(_, upstreams)| !upstreams.is_empty()).collect();
        planner
    }

    fn parameters(&self, component: &'static str) -> impl Iterator<Item = &'a Arc<Parameter>> + use<'a> {
        let vhost = &self.vhost.definition.name;
        let later = self.catalog.parameters.range((vhost.clone(), component.into(), Name::default())..);
        later.map(|(_, it)| it).take_while(move |it| it.vhost == *vhost && *it.component == *component.as_bytes())
    }

    fn parameter(&self, component: &str, name: &Name) -> Option<&'a Arc<Parameter>> {
        self.catalog.parameters.get(&(self.vhost.definition.name.clone(), component.into(), name.clone()))
    }

    fn choose(&self, policy: &Policy) -> Vec<Choice<'a>> {
        let key = |key| policy.definition.view().get(key).and_then(Value::as_str);
        let alone = |upstream: Name| (SetMember { upstream, keys: Default::default() }, None);
        let all = || self.parameters(UPSTREAM).map(|it| it.name.clone());
        match (key(UPSTREAM), key(UPSTREAM_SET), key("federation-upstream-pattern")) {
            (Some(name), ..) => vec![alone(name.into())],
            (_, Some(b"all"), _) => all().map(alone).collect(),
            (_, Some(name), _) => {
                let set = self.parameter(UPSTREAM_SET, &name.into());
                let members = set.and_then(|set| settings::read_set(&json(set)).ok()).unwrap_or_default();
                members.into_iter().map(|member| (member, set)).collect()
            }
            (.., Some(pattern)) => match Pattern::new(&text(pattern)) {
                Ok(pattern) => all().filter(|name| pattern.matches(name)).map(alone).collect(),
                Err(_) => Vec::new(),
            },
            _ => Vec::new(),
        }
    }

    /// Whether any of its exchanges or queues may have a link.
    pub fn is_federating(&self) -> bool {
        !self.chosen.is_empty()
    }

    /// All that may have links.
    pub fn subjects(&self) -> Vec<Subject> {
        let subject =
            |kind, name: &Name| Subject { vhost: self.vhost.definition.name.clone(), kind, name: name.clone() };
        let mut subjects: Vec<_> = self.parameters(SHOVEL).map(|it| subject(Kind::Shovel, &it.name)).collect();
        if self.is_federating() {
            subjects.extend(self.vhost.exchanges.keys().map(|name| subject(Kind::Exchange, name)));
            subjects.extend(self.vhost.queues.keys().map(|name| subject(Kind::Queue, name)));
        }
        subjects
    }

    pub fn plans(&self, subject: &Subject) -> Vec<Plan> {
        let Subject { vhost, kind, name } = subject;
        let policy = match kind {
            Kind::Shovel => {
                return self.parameter(SHOVEL, name).map(|it| self.shovel(subject, it)).into_iter().collect();
            }
            Kind::Exchange => (self.catalog.exchange_named(vhost, name))
                .filter(|it| !name.is_empty() && !it.definition.flags.internal)
                .and_then(|_| self.vhost.exchange_policy(name)),
            Kind::Queue => (self.catalog.queue_named(vhost, name))
                .filter(|it| it.definition.arguments.view().get(INTERNAL_PURPOSE).is_none())
                .and_then(|it| self.vhost.queue_policies(&it.definition)[0]),
        };
        let chosen = policy.and_then(|policy| self.chosen.get(&policy.name)).into_iter().flatten();
        let mut plans: Vec<_> = chosen.filter_map(|(member, set)| self.federation(subject, member, *set)).collect();
        plans.sort_by_key(|plan| plan.id);
        plans.dedup_by_key(|plan| plan.id);
        plans
    }

    fn shovel(&self, subject: &Subject, parameter: &Arc<Parameter>) -> Plan {
        let Subject { vhost, name, .. } = subject.clone();
        let (label, id) = (format!("Shovel {name}"), hash(&[&vhost, &name]));
        let mut plan = paused(subject, id, parameter, Name::default(), label);
        let (settings, grant) = match (ShovelSettings::read(&json(parameter)), &parameter.grant) {
            (Ok(settings), Some(grant)) => (settings, grant),
            (Ok(_), None) => return plan,
            (Err(mistake), _) => return Plan { work: Work::Paused(mistake), ..plan },
        };
        let queue = match &settings.source {
            Source::Queue(queue) => queue.clone(),
            Source::Exchange { name: exchange, key } => {
                let unique = hash(&[&grant.id.to_be_bytes(), exchange, key]);
                short_name(&format!("shovel: {exchange} -> {name} {unique:016x}"))
            }
        };
        let shovel = Shovel { settings, vhost, name, cluster_name: self.catalog.cluster_name(), queue };
        plan.transfer = Transfer {
            sources: shovel.settings.source_uris.clone(),
            destinations: shovel.settings.destination_uris.clone(),
            login: Login { vhost: "/".into(), local_user: grant.creator.clone(), ..plan.transfer.login },
            ack_mode: shovel.settings.ack_mode,
            unroutable: shovel.unroutable(),
            reconnect_delay: shovel.settings.reconnect_delay,
        };
        Plan { work: Work::Shovel(Arc::new(shovel)), ..plan }
    }

    fn federation(&self, subject: &Subject, member: &SetMember, set: Option<&Arc<Parameter>>) -> Option<Plan> {
        let (Subject { vhost, kind, name }, upstream) = (subject, self.parameter(UPSTREAM, &member.upstream)?);
        let mut value = json(upstream);
        value.as_object_mut().into_iter().for_each(|own| own.extend(member.keys.clone()));
        let settings = UpstreamSettings::read(&value);
        let remote = |it: &UpstreamSettings| if *kind == Kind::Queue { it.queue.clone() } else { it.exchange.clone() };
        let remote_name = settings.as_ref().ok().and_then(remote).unwrap_or_else(|| name.clone());
        let id = hash(&[vhost, &[*kind as u8], name, &upstream.name, &remote_name]);
        let label = format!("Federation link (upstream: {}, {name})", upstream.name);
        let mut plan = paused(subject, id, upstream, remote_name.clone(), label);
        let (settings, grant) = match (settings, &upstream.grant) {
            (Err(mistake), _) => return Some(Plan { work: Work::Paused(mistake), ..plan }),
            (Ok(settings), Some(grant)) if set.is_none_or(|set| set.grant.is_some()) => (settings, grant),
            _ => return Some(plan),
        };
        // A set chooses what an upstream's link reads, which must not let its creator borrow another's rights.
        let is_administrator = |user: &Name| self.catalog.is_administrator(user);
        let set_creator =
            set.and_then(|set| set.grant.as_ref()).map(|it| &it.creator).filter(|it| !is_administrator(it));
        plan.transfer = Transfer {
            sources: settings.uris.clone(),
            destinations: vec![Uri::local()],
            login: Login { local_user: set_creator.unwrap_or(&grant.creator).clone(), ..plan.transfer.login },
            ack_mode: settings.ack_mode,
            unroutable: if *kind == Kind::Queue { Unroutable::Fail } else { Unroutable::Drop },
            reconnect_delay: Some(settings.reconnect_delay),
        };
        let consumer_tag = settings.consumer_tag.clone();
        let consumer_tag = consumer_tag.unwrap_or_else(|| short_name(&format!("federation-link-{}", upstream.name)));
        plan.work = if *kind == Kind::Queue {
            let (queue, address) = (self.catalog.queue_named(vhost, name)?.definition.clone(), self.vhost.queues[name]);
            Work::Queue(Arc::new(QueueLink { settings, consumer_tag, queue, address, upstream_queue: remote_name }))
        } else {
            // The default name will not do: single brokers share it, and a cluster's changes when its oldest node goes.
            let unique = || format!("leveret-{:08x}", grant.id as u32);
            let downstream_name = self.catalog.global_parameter(CLUSTER_NAME).unwrap_or_else(unique);
            let place = match settings.uris[0].vhost.as_ref().is_none_or(|theirs| theirs == vhost) {
                true if *name == remote_name => String::new(),
                true => format!(":{name}"),
                false => format!(":{vhost}:{name}"),
            };
            Work::Exchange(Arc::new(ExchangeLink {
                queue: short_name(&format!("federation: {remote_name} -> {downstream_name}{place}")),
                settings,
                consumer_tag,
                exchange: self.catalog.exchange_named(vhost, name)?.definition.clone(),
                upstream_exchange: remote_name,
                cluster_name: self.catalog.cluster_name(),
                downstream_name,
                lacks_relay_type: false.into(),
            }))
        };
        Some(plan)
    }
}

fn paused(subject: &Subject, id: u64, parameter: &Arc<Parameter>, remote_name: Name, label: String) -> Plan {
    let transfer = Transfer {
        sources: Vec::new(),
        destinations: Vec::new(),
        login: Login { label, vhost: subject.vhost.clone(), local_user: Name::default() },
        ack_mode: AckMode::OnConfirm,
        unroutable: Unroutable::Fail,
        reconnect_delay: None,
    };
    let (subject, parameter, work) = (subject.clone(), parameter.clone(), Work::Paused(NOT_ENABLED.into()));
    Plan { subject, id, parameter, remote_name, transfer, work }
}
