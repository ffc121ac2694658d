//! Policies and, with `IS_OPERATOR`, operator policies.

use std::sync::Arc;

use super::listing::Listing;
use super::request::ApiRequest;
use crate::amqp::Name;
use crate::catalog::{Catalog, Definition, Policy};
use crate::management::definitions::{read, write};
use crate::management::http::error::{Reply, Result};
use crate::management::http::fields::Fields;

/// The exchanges that the policy sends messages to, and that do not exist.
fn missing_exchanges(policy: &Policy, catalog: &Catalog) -> Vec<Name> {
    let named = |key: &str| policy.definition.view().get(key)?.as_str().map(Name::from);
    let names = ["dead-letter-exchange", "alternate-exchange"].into_iter().filter_map(named);
    names.filter(|name| catalog.exchange_named(&policy.vhost, name).is_none()).collect()
}

fn write_row(policy: &Policy, catalog: &Catalog, out: &mut Fields<'_>) {
    out.with("missing_exchanges", || missing_exchanges(policy, catalog));
    write::policy(policy, out.with("inert_keys", || policy.inert_keys(&catalog.members).collect::<Vec<_>>()));
}

fn find(request: &ApiRequest, is_operator: bool) -> Result<Arc<Policy>> {
    let (catalog, name) = (request.node.catalog(), request.part("name"));
    let (_, vhost) = request.vhost(&catalog)?;
    Ok(vhost
        .policies
        .get(&(is_operator, name.clone()))
        .ok_or_else(|| vhost.definition.missing("policy", &name))?
        .clone())
}

pub async fn list<const IS_OPERATOR: bool>(request: ApiRequest) -> Reply {
    let catalog = request.node.catalog();
    let all = request.vhosts(&catalog).into_iter().flat_map(|(_, vhost)| vhost.policies.values());
    let policies = all.filter(|policy| policy.is_operator == IS_OPERATOR).collect();
    Listing::new(&request, policies, |policy| [&policy.name])?.reply(|policy, out| write_row(policy, &catalog, out))
}

pub async fn show<const IS_OPERATOR: bool>(request: ApiRequest) -> Reply {
    let policy = find(&request, IS_OPERATOR)?;
    request.show(|out| write_row(&policy, &request.node.catalog(), out))
}

pub async fn put<const IS_OPERATOR: bool>(request: ApiRequest) -> Reply {
    let policy = read::policy(request.part("vhost"), request.part("name"), IS_OPERATOR, &request.input()?)?;
    request.put(Definition::Policy(policy.into())).await
}

pub async fn delete<const IS_OPERATOR: bool>(request: ApiRequest) -> Reply {
    request.delete(Definition::Policy(find(&request, IS_OPERATOR)?)).await
}
