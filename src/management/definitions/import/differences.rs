//! The policies, queues and exchanges of an import that will behave differently than on RabbitMQ 4.2.

use std::collections::BTreeSet;

use super::Import;
use crate::amqp::{Name, Table, Value};
use crate::catalog::{Catalog, Exchange, MEMBERS_MAX, Policy, Queue, VhostRecord};
use crate::catalog::{Overflow, QueueType, Settings};
use crate::management::definitions::report::FindingKind::Differs;
use crate::management::definitions::report::Subject;
use crate::routing::ExchangeType;

fn has(table: Table<'_>, key: &str) -> bool {
    table.get(key).is_some()
}

/// Applications may declare their queues later, so a policy has warnings of its own.
pub fn of_policy(policy: &Policy, catalog: &Catalog) -> Vec<String> {
    let mut differences = Vec::new();
    let inert: Vec<_> = policy.inert_keys(&catalog.members).collect();
    if !inert.is_empty() {
        differences.push(format!("these of its keys are kept, and have no effect: {}", inert.join(", ")));
    }
    if has(policy.definition.view(), "delivery-limit") && policy.is_for(QueueType::Classic) {
        let advice = "to have it as there, set 'apply-to' to quorum_queues";
        differences.push(format!(
            "it applies to classic queues too, for which RabbitMQ passes over a policy with 'delivery-limit'; {advice}"
        ));
    }
    differences
}

pub fn of_exchange(exchange: &Exchange) -> Option<&'static str> {
    let is_hashing = matches!(exchange.kind, ExchangeType::ConsistentHash | ExchangeType::ModulusHash);
    is_hashing.then_some("it hashes differently, so a key may go to another queue than on RabbitMQ")
}

/// Covers the file's queues, and those that were there before and now take one of the file's policies.
pub fn report_queues(import: &mut Import<'_>) {
    let catalog = import.dry_run.catalog();
    let vhosts: BTreeSet<_> = import.queues.keys().chain(&import.policies).map(|(vhost, _)| vhost).collect();
    for vhost in vhosts.into_iter().filter_map(|name| catalog.vhost_named(name)) {
        let qualified = |name: &Name| (vhost.definition.name.clone(), name.clone());
        for queue in vhost.queues.values().filter_map(|it| catalog.queues.get(it.key)).map(|it| &it.definition) {
            let policies = vhost.queue_policies(queue);
            let policies: Vec<&Policy> = policies.into_iter().flatten().map(|policy| &**policy).collect();
            let index = import.queues.get(&qualified(&queue.name));
            if index.is_none() && !policies.iter().any(|policy| import.policies.contains(&qualified(&policy.name))) {
                continue;
            }
            let settings = vhost.settings(queue);
            let mut differences = of_queue(queue, &settings, &policies, !catalog.members.nodes.is_empty());
            differences.extend(policies.iter().filter_map(|policy| tie(queue, policy, vhost)));
            if let Some(it) =
                settings.dead_letter.filter(|it| import.skipped_exchanges.contains(&qualified(&it.exchange)))
            {
                differences.push(format!("its dead-letter exchange '{}' is passed over", it.exchange));
            }
            let subject = Subject {
                section: Some("queues".into()),
                index: index.copied().flatten(),
                vhost: Some(queue.vhost.to_string()),
                name: Some(queue.name.to_string()),
                destination: None,
            };
            differences.into_iter().for_each(|difference| import.plan.report.add(Differs, &subject, difference));
        }
    }
}

/// RabbitMQ leaves it open which of two matching policies of the same priority wins.
fn tie(queue: &Queue, taken: &Policy, vhost: &VhostRecord) -> Option<String> {
    let rival = vhost.policies.values().find(|it| {
        (it.is_operator, it.priority) == (taken.is_operator, taken.priority)
            && it.definition != taken.definition
            && it.applies_to_queue(&queue.name, queue.kind)
    })?;
    Some(format!("it takes policy '{}', where RabbitMQ may take '{}' of the same priority", taken.name, rival.name))
}

fn of_queue(queue: &Queue, settings: &Settings, policies: &[&Policy], is_in_cluster: bool) -> Vec<String> {
    let arguments = queue.arguments.view();
    let mut differences: Vec<String> = Vec::new();
    let mut add_if = |applies: bool, difference: &str| differences.extend(applies.then(|| difference.into()));
    add_if(settings.retry.is_some(), "requeued messages wait for a retry, which they do not on RabbitMQ 4.2");
    add_if(
        arguments.get("x-message-deduplication") == Some(Value::Bool(true)),
        "'x-message-deduplication' has no effect, so duplicates are delivered",
    );
    if queue.kind == QueueType::Classic {
        differences.extend(classic_delivery_limit(settings, policies));
        return differences;
    }
    let sizes = policies.iter().map(|policy| policy.definition.view().get("target-group-size"));
    let most =
        sizes.flatten().filter_map(|size| u64::try_from(size.as_int()?).ok()).max().max(settings.initial_members);
    add_if(!is_in_cluster && most > Some(1), "it asks for several members, and has one, since nothing is replicated");
    add_if(is_in_cluster && most > Some(MEMBERS_MAX as u64), "it asks for over five members, and has at most five");
    add_if(
        settings.overflow == Overflow::RejectPublishDlx,
        "when full it refuses new messages, where RabbitMQ takes 'reject-publish-dlx' as 'drop-head' on a quorum queue",
    );
    add_if(
        settings.dead_letter.as_ref().is_some_and(|it| it.at_least_once)
            && settings.overflow != Overflow::RejectPublish,
        "it keeps dead letters that no queue takes, which RabbitMQ does only with an overflow of 'reject-publish'",
    );
    differences
}

fn classic_delivery_limit(settings: &Settings, policies: &[&Policy]) -> Option<String> {
    let result = if settings.dead_letter.is_some() { "dead-lettered" } else { "discarded" };
    let effect =
        settings.delivery_limit.map(|limit| format!("a message that is requeued over {limit} times is {result}"));
    let Some(policy) = policies.iter().find(|policy| has(policy.definition.view(), "delivery-limit")) else {
        return effect.map(|effect| format!("{effect}, where RabbitMQ has no delivery limit on a classic queue"));
    };
    let cause = format!(
        "it takes policy '{}', which RabbitMQ passes over for a classic queue for its 'delivery-limit'",
        policy.name
    );
    Some(effect.map_or(cause.clone(), |effect| format!("{effect}: {cause}")))
}
