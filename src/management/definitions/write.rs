//! From one definition to the fields that the API and a definitions file share.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde_json::{Value, json};

use super::limits::Limited;
use crate::amqp::Name;
use crate::catalog::{
    Binding, Catalog, Exchange, Hashing, NodeSettings, Parameter, Permission, Policy, Queue, TopicPermission, User,
    Vhost, VhostRecord,
};
use crate::management::http::fields::Fields;
use crate::management::http::json::from_table;

/// RabbitMQ keeps these two as parameters.
pub const VHOST_LIMITS: &str = "vhost-limits";
pub const OPERATOR_POLICY: &str = "operator_policy";

pub fn hashing_name(hashing: Hashing) -> &'static str {
    match hashing {
        Hashing::Md5 => "rabbit_password_hashing_md5",
        Hashing::Sha256 => "rabbit_password_hashing_sha256",
        Hashing::Sha512 => "rabbit_password_hashing_sha512",
    }
}

/// The limits that are set.
pub fn limits(owner: &(impl Limited + Clone)) -> BTreeMap<&'static str, i64> {
    owner.clone().limits_mut().into_iter().filter_map(|(name, limit)| Some((name, (*limit)?))).collect()
}

pub fn vhost(vhost: &Vhost, node: &NodeSettings, out: &mut Fields<'_>) {
    let metadata = |out: &mut Fields<'_>| {
        out.put("description", &vhost.description).put("tags", &vhost.tags);
        out.put("default_queue_type", vhost.default_queue_type.unwrap_or(node.default_queue_type).name());
        out.put("protected_from_deletion", vhost.is_protected_from_deletion);
    };
    metadata(out.put("name", &vhost.name).nest("metadata", metadata));
}

pub fn user(user: &User, out: &mut Fields<'_>) {
    out.put("name", &user.name).put("tags", &user.tags).with("limits", || limits(user));
    out.with("password_hash", || BASE64.encode(&user.password.salted_hash));
    out.put("hashing_algorithm", hashing_name(user.password.hashing));
}

pub fn permission(it: &Permission, out: &mut Fields<'_>) {
    out.put("vhost", &it.vhost).put("user", &it.user);
    out.put("configure", it.configure.source()).put("write", it.write.source()).put("read", it.read.source());
}

pub fn topic_permission(it: &TopicPermission, out: &mut Fields<'_>) {
    out.put("vhost", &it.vhost).put("user", &it.user).put("exchange", &it.exchange);
    out.put("write", it.write.source()).put("read", it.read.source());
}

fn policy_value(policy: &Policy, out: &mut Fields<'_>) {
    out.put("pattern", policy.pattern.source()).put("apply-to", policy.apply_to.name());
    out.put("priority", policy.priority).put("definition", &policy.definition);
}

pub fn policy(policy: &Policy, out: &mut Fields<'_>) {
    policy_value(policy, out.put("vhost", &policy.vhost).put("name", &policy.name));
}

pub fn parameter(it: &Parameter, out: &mut Fields<'_>) {
    out.put("name", &it.name).with("value", || serde_json::from_str::<Value>(&it.json).unwrap_or_default());
    if !it.vhost.is_empty() {
        out.put("vhost", &it.vhost).put("component", &it.component);
    }
}

/// The stored parameters of a vhost or, for the empty name, the global ones.
pub fn stored_parameters<'a>(vhost: &'a Name, catalog: &'a Catalog) -> impl Iterator<Item = Parameter> + 'a {
    let later = catalog.parameters.range((vhost.clone(), Name::default(), Name::default())..).map(|(_, it)| it);
    later.take_while(move |it| it.vhost == *vhost).map(|it| Parameter::clone(it))
}

/// A vhost's parameters as RabbitMQ would list them.
pub fn parameters(vhost: &VhostRecord, catalog: &Catalog) -> Vec<Parameter> {
    let own = &vhost.definition.name;
    let parameter = |component: &str, name, value: Value| Parameter {
        vhost: own.clone(),
        component: component.into(),
        name,
        json: value.to_string(),
        grant: None,
    };
    let limits = Some(limits(&*vhost.definition)).filter(|limits| !limits.is_empty());
    let limits = limits.map(|limits| parameter(VHOST_LIMITS, "limits".into(), json!(limits)));
    let policies = vhost.policies.values().filter(|policy| policy.is_operator);
    let policies =
        policies.map(|it| parameter(OPERATOR_POLICY, it.name.clone(), Fields::all(|out| policy_value(it, out))));
    limits.into_iter().chain(policies).chain(stored_parameters(own, catalog)).collect()
}

pub fn exchange(it: &Exchange, out: &mut Fields<'_>) {
    out.put("vhost", &it.vhost).put("name", &it.name).put("type", it.type_name()).put("arguments", &it.arguments);
    out.put("durable", it.flags.durable).put("auto_delete", it.flags.auto_delete).put("internal", it.flags.internal);
}

/// The type is spelt out, since the default where a file is loaded may be another.
pub fn queue(it: &Queue, out: &mut Fields<'_>) {
    out.put("vhost", &it.vhost).put("name", &it.name).with("arguments", || {
        let mut arguments = from_table(it.arguments.view());
        arguments.insert("x-queue-type".into(), it.kind.name().into());
        arguments
    });
    out.put("durable", it.flags.durable).put("auto_delete", it.flags.auto_delete);
}

pub fn binding(it: &Binding, out: &mut Fields<'_>) {
    out.put("vhost", &it.vhost).put("source", &it.source).put("destination", &it.destination);
    out.put("destination_type", if it.to_exchange { "exchange" } else { "queue" });
    out.put("routing_key", &it.key).put("arguments", &it.arguments);
}
