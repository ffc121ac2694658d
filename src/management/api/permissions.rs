//! The routes that list, set and clear users' permissions and topic permissions.

use std::sync::Arc;

use super::listing::Listing;
use super::request::ApiRequest;
use crate::catalog::{Definition, DefinitionCommand, Permission, TopicPermission};
use crate::management::definitions::{read, write};
use crate::management::http::error::{Error, Reply, Result};

/// Whether a name is the one in the path, or the path has no such part.
fn fits(request: &ApiRequest, part: &str, name: &[u8]) -> bool {
    request.optional(part).is_none_or(|wanted| **wanted == *name)
}

fn find(request: &ApiRequest) -> Result<Vec<Arc<Permission>>> {
    request.optional("user").map(|_| request.named_user()).transpose()?;
    let catalog = request.node.catalog();
    let all = request.vhosts(&catalog).into_iter().flat_map(|(_, vhost)| vhost.permissions.values());
    Ok(all.filter(|it| fits(request, "user", &it.user)).cloned().collect())
}

fn find_for_topics(request: &ApiRequest) -> Result<Vec<Arc<TopicPermission>>> {
    request.optional("user").map(|_| request.named_user()).transpose()?;
    let catalog = request.node.catalog();
    let all = request.vhosts(&catalog).into_iter().flat_map(|(_, vhost)| vhost.topic_permissions.values());
    // The default exchange's name is empty, and the last part of a path cannot be.
    let is_for = |name: &[u8]| fits(request, "exchange", if name.is_empty() { b"amq.default" } else { name });
    let wanted = |it: &&Arc<TopicPermission>| fits(request, "user", &it.user) && is_for(&it.exchange);
    Ok(all.flat_map(|by_exchange| by_exchange.values()).filter(wanted).cloned().collect())
}

fn some<T>(request: &ApiRequest, found: Vec<T>) -> Result<Vec<T>> {
    let missing = || {
        Error::missing(format!(
            "such permission of user '{}' in vhost '{}'",
            request.part("user"),
            request.part("vhost")
        ))
    };
    Some(found).filter(|found| !found.is_empty()).ok_or_else(missing)
}

pub async fn list(request: ApiRequest) -> Reply {
    Listing::new(&request, find(&request)?, |it| [&it.user, &it.vhost])?.reply(|it, out| write::permission(it, out))
}

pub async fn show(request: ApiRequest) -> Reply {
    let found = some(&request, find(&request)?)?;
    request.show(|out| write::permission(&found[0], out))
}

pub async fn put(request: ApiRequest) -> Reply {
    let permission = read::permission(request.part("name"), request.part("user"), &request.input()?)?;
    request.put(Definition::Permission(permission.into())).await.map_err(Error::never_missing)
}

pub async fn delete(request: ApiRequest) -> Reply {
    request
        .run(
            some(&request, find(&request)?)?
                .into_iter()
                .map(Definition::Permission)
                .map(DefinitionCommand::Delete)
                .collect(),
        )
        .await
}

pub async fn list_for_topics(request: ApiRequest) -> Reply {
    let listing = Listing::new(&request, find_for_topics(&request)?, |it| [&it.user, &it.vhost])?;
    listing.reply(|it, out| write::topic_permission(it, out))
}

pub async fn show_for_topics(request: ApiRequest) -> Reply {
    some(&request, find_for_topics(&request)?)?;
    list_for_topics(request).await
}

pub async fn put_for_topics(request: ApiRequest) -> Reply {
    let permission = read::topic_permission(request.part("name"), request.part("user"), &request.input()?)?;
    request.put(Definition::TopicPermission(permission.into())).await.map_err(Error::never_missing)
}

pub async fn delete_for_topics(request: ApiRequest) -> Reply {
    let found = some(&request, find_for_topics(&request)?)?;
    request.run(found.into_iter().map(Definition::TopicPermission).map(DefinitionCommand::Delete).collect()).await
}
