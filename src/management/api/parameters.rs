//! Global parameters, which tools keep in the broker, and the parameters of vhosts, which define shovels and upstreams.

use serde_json::Value;

use super::listing::Listing;
use super::request::ApiRequest;
use crate::amqp::Name;
use crate::catalog::{CLUSTER_NAME, Definition, Parameter};
use crate::links::settings::{self, SHOVEL, UPSTREAM, UPSTREAM_SET};
use crate::management::auth::role::Role;
use crate::management::definitions::{read, write};
use crate::management::http::error::{Error, Reply, Result, done};
use crate::management::http::fields::Fields;
use crate::management::http::input::required;

fn global(request: &ApiRequest) -> Vec<Parameter> {
    write::stored_parameters(&Name::default(), &request.node.catalog()).collect()
}

/// Whether it is not stored as a parameter, and only shows limits or an operator policy, which have their own routes.
fn is_view(parameter: &Parameter) -> bool {
    [write::VHOST_LIMITS, write::OPERATOR_POLICY].iter().any(|it| *parameter.component == *it.as_bytes())
}

fn all_of_vhosts(request: &ApiRequest) -> Vec<Parameter> {
    let catalog = request.node.catalog();
    let all = request.vhosts(&catalog).into_iter().flat_map(|(_, vhost)| write::parameters(vhost, &catalog));
    all.filter(|it| request.optional("component").is_none_or(|component| *component == it.component)).collect()
}

/// A stored one may hold passwords, so it is for administrators and for its creator.
fn may_read(request: &ApiRequest, parameter: &Parameter) -> bool {
    let is_own = parameter.grant.as_ref().is_some_and(|grant| request.is_by_stored_user(&grant.creator));
    is_view(parameter) || is_own || request.is(Role::Administrator)
}

fn find(request: &ApiRequest, is_allowed: impl Fn(&Parameter) -> bool) -> Result<Parameter> {
    let all = if request.optional("vhost").is_some() { all_of_vhosts(request) } else { global(request) };
    let name = request.part("name");
    all.into_iter()
        .find(|it| it.name == name && is_allowed(it))
        .ok_or_else(|| Error::missing(format!("parameter '{name}'")))
}

fn write_without_passwords(parameter: &Parameter, out: &mut Fields<'_>) {
    let mut value = serde_json::from_str(&parameter.json).unwrap_or_default();
    settings::hide_passwords(&mut value, false);
    write::parameter(&Parameter { json: value.to_string(), ..parameter.clone() }, out);
}

pub async fn list(request: ApiRequest) -> Reply {
    let readable = all_of_vhosts(&request).into_iter().filter(|it| may_read(&request, it)).collect();
    let write = |it: &Parameter, out: &mut Fields<'_>| match is_view(it) {
        true => write::parameter(it, out),
        false => write_without_passwords(it, out),
    };
    Listing::new(&request, readable, |it| [&it.name])?.reply(write)
}

pub async fn list_global(request: ApiRequest) -> Reply {
    Listing::new(&request, global(&request), |it| [&it.name])?.reply(write::parameter)
}

pub async fn show(request: ApiRequest) -> Reply {
    let parameter = find(&request, |it| may_read(&request, it))?;
    request.show(|out| write::parameter(&parameter, out))
}

pub fn show_without_passwords(request: &ApiRequest) -> Reply {
    let parameter = find(request, |_| true)?;
    request.show(|out| write_without_passwords(&parameter, out))
}

async fn store(request: &ApiRequest, name: Name, value: &Value) -> Reply {
    request.put(Definition::Parameter(Parameter::global(name, value.to_string()).into())).await
}

pub async fn put_global(request: ApiRequest) -> Reply {
    store(&request, read::not_empty(request.part("name"))?, required("value", request.input()?.get("value"))?).await
}

pub async fn set_cluster_name(request: ApiRequest) -> Reply {
    store(&request, CLUSTER_NAME.into(), &request.input()?.required_text("name")?.into()).await.and_then(|_| done())
}

/// A link outlives any token, so it cannot have a token's rights. An administrator's gets the broker's own, for
/// which the empty name stands.
pub fn link_creator(request: &ApiRequest) -> Result<Name> {
    match request.user.token {
        None => Ok(request.user.name.clone()),
        Some(_) if request.is(Role::Administrator) => Ok(Name::default()),
        Some(_) => {
            Err(Error::refused("a link outlives a token, so only a token with the 'administrator' tag may put one"))
        }
    }
}

/// A link's connections to this broker will have the rights of the user who puts it.
pub async fn put(request: ApiRequest) -> Reply {
    let (vhost, component, name) =
        (request.part("vhost"), request.part("component"), read::not_empty(request.part("name"))?);
    if !settings::is_of_links(&component) {
        return Err(Error::bad(format!("the component must be {SHOVEL}, {UPSTREAM} or {UPSTREAM_SET}")));
    }
    let input = request.input()?;
    let (value, user) = (required("value", input.get("value"))?, &request.user.name);
    let invalid = |mistake| Error::bad(format!("invalid {component} '{name}': {mistake}"));
    let parameter = {
        let catalog = request.node.catalog();
        let is_open = |vhost: &Name| catalog.vhost_named(vhost).is_some_and(|it| it.has_member(&request.user));
        if let Some(closed) =
            settings::check(&component, &vhost, value).map_err(invalid)?.iter().find(|it| !is_open(it))
        {
            return Err(invalid(format!("user '{user}' may not connect to vhost '{closed}'")));
        }
        let parameter =
            Parameter { vhost, component: component.clone(), name: name.clone(), json: value.to_string(), grant: None };
        read::enabled_link(parameter, link_creator(&request)?, &catalog)?
    };
    request.put(Definition::Parameter(parameter.into())).await
}

pub async fn delete(request: ApiRequest) -> Reply {
    let is_allowed =
        |it: &Parameter| is_view(it) || settings::is_of_links(&it.component) || request.is(Role::Administrator);
    let parameter = find(&request, is_allowed)?;
    if is_view(&parameter) {
        return Err(Error::bad("delete it under /api/vhost-limits or /api/operator-policies"));
    }
    request.delete(Definition::Parameter(parameter.into())).await
}
