//! The limits of vhosts and users.

use super::listing::Listing;
use super::request::ApiRequest;
use crate::amqp::{Name, text};
use crate::catalog::{Definition, User, Vhost};
use crate::management::auth::role::Role;
use crate::management::definitions::limits::Limited;
use crate::management::definitions::write;
use crate::management::http::error::{Reply, Result};
use crate::management::http::input::required;

fn reply<'a, T: Limited + Clone + 'a>(
    request: &ApiRequest,
    kind: &str,
    owners: impl Iterator<Item = (&'a Name, &'a T)>,
) -> Reply {
    let rows = owners.map(|(name, owner)| (name, write::limits(owner))).filter(|(_, limits)| !limits.is_empty());
    Listing::new(request, rows.collect(), |(name, _)| [name])?
        .reply(|(name, limits), out| _ = out.put(kind, name).put("value", limits))
}

pub async fn of_vhosts(request: ApiRequest) -> Reply {
    let catalog = request.node.catalog();
    reply(&request, "vhost", request.vhosts(&catalog).into_iter().map(|(_, it)| (&it.definition.name, &*it.definition)))
}

/// A user without the monitoring tag sees only their own, since even the names of the others are not theirs to know.
pub async fn of_users(request: ApiRequest) -> Reply {
    if request.optional("user").is_some_and(|name| !request.is_by_stored_user(name)) {
        Role::Monitoring.check(&request.user)?;
    }
    let only = request.optional("user").map(|_| request.named_user()).transpose()?;
    let catalog = request.node.catalog();
    let users = catalog.users.values().filter(|user| only.as_ref().is_none_or(|only| only.name == user.name));
    let users = users.filter(|user| request.is(Role::Monitoring) || request.is_by_stored_user(&user.name));
    reply(&request, "user", users.map(|user| (&user.name, &**user)))
}

fn value(request: &ApiRequest) -> Result<Option<i64>> {
    required("value", request.input()?.integer("value")?).map(Some)
}

async fn change_vhost(request: &ApiRequest, value: Option<i64>) -> Reply {
    let mut vhost = Vhost::clone(&request.vhost(&request.node.catalog())?.1.definition);
    vhost.set_limit(&text(&request.part("name")), value)?;
    request.put(Definition::Vhost(vhost.into())).await
}

async fn change_user(request: &ApiRequest, value: Option<i64>) -> Reply {
    let mut user = User::clone(&*request.named_user()?);
    user.set_limit(&text(&request.part("name")), value)?;
    request.put(Definition::User(user.into())).await
}

pub async fn set_for_vhost(request: ApiRequest) -> Reply {
    change_vhost(&request, value(&request)?).await
}

pub async fn clear_for_vhost(request: ApiRequest) -> Reply {
    change_vhost(&request, None).await
}

pub async fn set_for_user(request: ApiRequest) -> Reply {
    change_user(&request, value(&request)?).await
}

pub async fn clear_for_user(request: ApiRequest) -> Reply {
    change_user(&request, None).await
}
