//! From JSON to one definition. Its name comes from the caller: from the path, or from the entry of a file.

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;

use super::limits::Limited;
use super::write::hashing_name;
use crate::amqp::{Name, Value};
use crate::catalog::QueueType;
use crate::catalog::{
    ApplyTo, Binding, Catalog, Exchange, Flags, Hashing, LinkGrant, Parameter, Password, Pattern, Permission, Policy,
    TopicPermission, User, Vhost,
};
use crate::client::topology::ExchangeRequest;
use crate::links::settings;
use crate::management::http::error::{Error, Result};
use crate::management::http::input::{Input, required};

pub fn not_empty(name: Name) -> Result<Name> {
    Some(name).filter(|name| !name.is_empty()).ok_or_else(|| Error::bad("the name is empty"))
}

/// The tags without spaces around them. RabbitMQ trims them also when they come as a list.
fn tags(input: &Input) -> Result<Option<Vec<String>>> {
    Ok(input.words("tags")?.map(|tags| tags.iter().map(|tag| tag.trim().into()).collect()))
}

/// What the input leaves out stays as it is.
pub fn vhost(name: Name, input: &Input, catalog: &Catalog) -> Result<Vhost> {
    let current = catalog.vhost_named(&name).map(|vhost| Vhost::clone(&vhost.definition));
    let mut vhost = Vhost { name: not_empty(name)?, ..current.unwrap_or_default() };
    for input in input.object("metadata")?.iter().chain([input]) {
        vhost.description = input.text("description")?.map_or(vhost.description, Into::into);
        vhost.tags = tags(input)?.unwrap_or(vhost.tags);
        vhost.is_protected_from_deletion =
            input.flag("protected_from_deletion")?.unwrap_or(vhost.is_protected_from_deletion);
        vhost.default_queue_type = match input.text("default_queue_type")?.or(input.text("defaultqueuetype")?) {
            None | Some("" | "undefined") => vhost.default_queue_type,
            Some("classic" | "rabbit_classic_queue") => Some(QueueType::Classic),
            Some("quorum" | "rabbit_quorum_queue") => Some(QueueType::Quorum),
            Some("stream" | "rabbit_stream_queue") => Some(QueueType::Stream),
            Some(other) => {
                return Err(Error::bad(format!(
                    "'default_queue_type' must be classic, quorum or stream, got '{other}'"
                )));
            }
        };
    }
    vhost.is_tracing = input.flag("tracing")?.unwrap_or(vhost.is_tracing);
    Ok(vhost)
}

pub fn salted(hashing: Hashing, password: &[u8]) -> Result<Password> {
    Ok(Password::new(hashing, getrandom::u32().map_err(Error::internal)?.to_be_bytes(), password))
}

/// The algorithm that the input names.
pub fn hashing(input: &Input) -> Result<Option<Hashing>> {
    let Some(name) = input.text("hashing_algorithm")?.filter(|name| !name.is_empty()) else { return Ok(None) };
    Hashing::ALL.into_iter().find(|it| hashing_name(*it) == name).map(Some).ok_or_else(|| {
        let known = Hashing::ALL.map(hashing_name).join(", ");
        Error::bad(format!("'hashing_algorithm' must be one of {known}, got '{name}'"))
    })
}

fn password(input: &Input) -> Result<Option<Password>> {
    let named = hashing(input)?;
    let (password, hash) = (input.text("password")?, input.text("password_hash")?);
    // Typed clients send the one that they do not mean as an empty string.
    match (password.filter(|it| !it.is_empty()), hash.unwrap_or_default()) {
        (None, "") if password.or(hash).is_none() => Ok(None),
        // MD5 is accepted for imported hashes, and never used to make one.
        (Some(password), "") => {
            salted(named.filter(|it| *it != Hashing::Md5).unwrap_or_default(), password.as_bytes()).map(Some)
        }
        (None, hash) => {
            // The `base64` command breaks its lines, and RabbitMQ takes its output as it is.
            let hash: String = hash.split_ascii_whitespace().collect();
            let salted_hash = BASE64.decode(hash).map_err(|_| Error::bad("'password_hash' is not base64"))?;
            // Where no algorithm is named, RabbitMQ goes by the version that wrote the file. Each algorithm's hash has its
            // own length, which gives the same answer and also works for a PUT.
            let hashing = named.or(Hashing::of_salted_hash(&salted_hash)).unwrap_or_default();
            Ok(Some(Password { hashing, salted_hash }))
        }
        (Some(_), _) => Err(Error::bad("give 'password' or 'password_hash', not both")),
    }
}

/// What the input leaves out stays as it is. A new user without a password can log in with a certificate only.
pub fn user(name: Name, input: &Input, catalog: &Catalog) -> Result<User> {
    let current = catalog.users.get(&name).map(|user| User::clone(user));
    let mut user = User { name: not_empty(name)?, ..current.unwrap_or_default() };
    user.password = password(input)?.unwrap_or(user.password);
    user.tags = tags(input)?.unwrap_or(user.tags);
    user.set_limits(&input.object("limits")?.unwrap_or_default())?;
    Ok(user)
}

fn pattern(
    input: &Input,
    key: &str,
    compile: impl Fn(&str) -> std::result::Result<Pattern, String>,
) -> Result<Pattern> {
    compile(input.required_text(key)?).map_err(|cause| Error::bad(format!("'{key}': {cause}")))
}

pub fn permission(vhost: Name, user: Name, input: &Input) -> Result<Permission> {
    let [configure, write, read] = ["configure", "write", "read"].map(|key| pattern(input, key, Pattern::new));
    Ok(Permission { vhost, user, configure: configure?, write: write?, read: read? })
}

pub fn topic_permission(vhost: Name, user: Name, input: &Input) -> Result<TopicPermission> {
    let [write, read] = ["write", "read"].map(|key| pattern(input, key, |it| Pattern::for_topic(it, &vhost, &user)));
    Ok(TopicPermission { vhost, user, exchange: input.required_name("exchange")?, write: write?, read: read? })
}

/// RabbitMQ takes any number, and some tools write every number with a point.
fn priority(input: &Input) -> Result<i64> {
    match input.get("priority").filter(|it| !it.is_i64()).and_then(serde_json::Value::as_f64) {
        Some(number) if number.fract() == 0.0 => Ok(number as i64),
        _ => Ok(input.integer("priority")?.unwrap_or(0)),
    }
}

pub fn policy(vhost: Name, name: Name, is_operator: bool, input: &Input) -> Result<Policy> {
    let apply_to = input.text("apply-to")?.unwrap_or("all");
    let apply_to = ApplyTo::parse(apply_to.as_bytes()).ok_or_else(|| {
        Error::bad(format!(
            "'apply-to' must be one of {}, got '{apply_to}'",
            ApplyTo::ALL.map(ApplyTo::name).join(", ")
        ))
    })?;
    required("definition", input.get("definition"))?;
    Ok(Policy {
        vhost,
        name: not_empty(name)?,
        is_operator,
        pattern: pattern(input, "pattern", Pattern::new)?,
        apply_to,
        priority: priority(input)?,
        definition: input.table("definition")?,
    })
}

/// Lets the parameter of a shovel or an upstream take effect, with the rights of `creator`.
pub fn enabled_link(parameter: Parameter, creator: Name, catalog: &Catalog) -> Result<Parameter> {
    let current = catalog.parameters.get(&parameter.key()).filter(|_| !settings::is_shovel_from_queue(&parameter));
    let id = current.and_then(|it| it.grant.as_ref()).map_or_else(getrandom::u64, |grant| Ok(grant.id));
    Ok(Parameter { grant: Some(LinkGrant { creator, id: id.map_err(Error::internal)? }), ..parameter })
}

pub fn flags(input: &Input) -> Result<Flags> {
    let (durable, auto_delete) = (input.flag("durable")?.unwrap_or(true), input.is_set("auto_delete")?);
    Ok(Flags { durable, auto_delete, internal: false })
}

pub fn exchange_request(name: &Name, input: &Input) -> Result<ExchangeRequest> {
    let flags = Flags { internal: input.is_set("internal")?, ..flags(input)? };
    let kind = input.required_text("type")?.into();
    Ok(ExchangeRequest { name: name.clone(), kind, flags, arguments: input.table("arguments")? })
}

pub fn exchange(vhost: &Name, name: &Name, input: &Input) -> Result<Exchange> {
    let ExchangeRequest { name, kind, flags, arguments } = exchange_request(name, input)?;
    Ok(Exchange::new(vhost, &name, &kind, flags, arguments.view())?)
}

/// Completes `ends` with a key and arguments. JSON has no integer widths, so an existing binding that differs only in
/// those is the same binding.
pub fn binding(ends: Binding, input: &Input, catalog: &Catalog) -> Result<Arc<Binding>> {
    let binding =
        Binding { key: input.name("routing_key")?.unwrap_or_default(), arguments: input.table("arguments")?, ..ends };
    let source = catalog.exchange_named(&binding.vhost, &binding.source);
    let mut with_same_key = source.into_iter().flat_map(|source| source.outgoing.with_same_key(&binding));
    let current = with_same_key.find(|it| Value::Table(it.arguments.view()) == Value::Table(binding.arguments.view()));
    Ok(current.cloned().unwrap_or_else(|| Arc::new(binding.clone())))
}
