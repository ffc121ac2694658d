//! A request as its handler sees it, after the login and the role have been checked, with what most handlers do with
//! it: find the objects in its path, check permissions, and change definitions.

use std::borrow::Cow;
use std::net::IpAddr;
use std::sync::Arc;

use axum::http::{HeaderMap, StatusCode};
use axum::response::IntoResponse;
use bytes::Bytes;

use crate::amqp::{Exception, Name};
use crate::catalog::{Authorizer, Catalog, Definition, DefinitionCommand, User, VhostRecord};
use crate::client::topology::Topology;
use crate::ids::VhostKey;
use crate::logging::{Actor, Via};
use crate::management::auth::login;
use crate::management::auth::role::Role;
use crate::management::http::error::{Error, Reply, Result, done, ok};
use crate::management::http::fields::Fields;
use crate::management::http::input::Input;
use crate::management::node::Node;

#[derive(Clone)]
pub struct ApiRequest {
    pub node: Arc<Node>,
    pub user: Arc<User>,
    /// The variable parts of the path, under their names in the route.
    pub parts: Vec<(Cow<'static, str>, Name)>,
    pub query: Input,
    pub headers: HeaderMap,
    pub body: Bytes,
    /// The client's address. There is none where this node does only a part of another's request.
    pub from: Option<IpAddr>,
}

impl ApiRequest {
    /// A part of the path that only some of a handler's routes have.
    pub fn optional(&self, name: &str) -> Option<&Name> {
        self.parts.iter().find(|(own, _)| *own == name).map(|(_, part)| part)
    }

    /// A part of the path that all of the handler's routes have.
    pub fn part(&self, name: &str) -> Name {
        debug_assert!(self.optional(name).is_some(), "the route has no part :{name}");
        self.optional(name).cloned().unwrap_or_default()
    }

    /// A part that names an exchange. A path calls the default exchange `amq.default`, and its real name is empty.
    pub fn exchange(&self, name: &str) -> Name {
        let name = self.part(name);
        if *name == *b"amq.default" { Name::default() } else { name }
    }

    /// Who is behind it, for audit lines.
    pub fn actor(&self) -> Actor {
        let via = if login::is_from_page(&self.headers) { Via::Console } else { Via::Http };
        Actor { user: self.user.name.clone(), has_token: self.user.token.is_some(), via, from: self.from, cause: None }
    }

    /// A part of the path, as audit lines have it.
    pub fn logged(&self, name: &str) -> Option<String> {
        self.optional(name).map(Name::to_string)
    }

    pub fn input(&self) -> Result<Input> {
        Input::parse(&self.body)
    }

    pub fn columns(&self) -> Vec<&str> {
        let columns = self.query.get("columns").and_then(|columns| columns.as_str()).unwrap_or_default();
        columns.split(',').map(str::trim).filter(|column| !column.is_empty()).collect()
    }

    pub fn sort_field(&self) -> Option<&str> {
        self.query.get("sort")?.as_str().filter(|field| !field.is_empty())
    }

    /// What it takes of each row to arrange and write a list. As with `columns`, none means all.
    pub fn columns_with_sort_field(&self) -> Vec<&str> {
        let mut columns = self.columns();
        columns.extend(self.sort_field().filter(|_| !columns.is_empty()));
        columns
    }

    /// Answers with one object.
    pub fn show(&self, write: impl FnOnce(&mut Fields<'_>)) -> Reply {
        ok(Fields::only(&self.columns(), write))
    }

    pub fn is(&self, role: Role) -> bool {
        role.is_held_by(&self.user)
    }

    /// The vhost in the path.
    pub fn vhost<'a>(&self, catalog: &'a Catalog) -> Result<(VhostKey, &'a VhostRecord)> {
        let name = self.part("vhost");
        let found = catalog.vhost_keys.get(&name).and_then(|key| Some((*key, catalog.vhost(*key)?)));
        found.ok_or_else(|| Error::missing(format!("vhost '{name}'")))
    }

    /// The vhost in the path or, without one, all that the user may see, in the order of their names.
    pub fn vhosts<'a>(&self, catalog: &'a Catalog) -> Vec<(VhostKey, &'a VhostRecord)> {
        if self.optional("vhost").is_some() {
            return self.vhost(catalog).into_iter().collect();
        }
        let sees_all = self.is(Role::Monitoring);
        let all = catalog.vhost_keys.values().filter_map(|key| Some((*key, catalog.vhost(*key)?)));
        all.filter(|(_, vhost)| sees_all || vhost.has_member(&self.user)).collect()
    }

    /// The user in the path.
    pub fn named_user(&self) -> Result<Arc<User>> {
        let name = self.part("user");
        self.node.catalog().users.get(&name).cloned().ok_or_else(|| Error::missing(format!("user '{name}'")))
    }

    pub fn authorizer<'a>(&'a self, catalog: &'a Catalog, vhost: &'a VhostRecord) -> Authorizer<'a> {
        Authorizer { catalog, vhost, user: &self.user.name, token: self.user.token.as_deref() }
    }

    /// Whether the request's user is the stored user of this name.
    pub fn is_by_stored_user(&self, name: &Name) -> bool {
        self.user.token.is_none() && self.user.name == *name
    }

    /// Runs one of the checks that AMQP clients go through too, as the request's user in the path's vhost.
    pub fn check<T>(&self, check: impl FnOnce(Topology<'_>) -> std::result::Result<T, Exception>) -> Result<T> {
        let catalog = self.node.catalog();
        let authorizer = self.authorizer(&catalog, self.vhost(&catalog)?.1);
        // A request has no connection, so it owns no exclusive queue.
        Ok(check(Topology { authorizer, owner: None, resolves_shards: false })?)
    }

    /// Answers 201 if the commands defined something new, and otherwise 204.
    pub async fn run(&self, commands: Vec<DefinitionCommand>) -> Reply {
        let is_new = self.node.define_as(Some(self.actor()), commands).await?.map_err(|refusal| refusal.error)?;
        if is_new { Ok(StatusCode::CREATED.into_response()) } else { done() }
    }

    /// Answers a declare of what exists already.
    pub async fn redeclared(&self) -> Reply {
        // An empty job is answered once every node has all that this one has. The object may be too new for that.
        if self.node.peers.as_ref().is_some_and(|peers| peers.status.has_lease()) {
            return self.run(Vec::new()).await;
        }
        done()
    }

    pub async fn put(&self, definition: Definition) -> Reply {
        self.run(vec![DefinitionCommand::Put(definition)]).await
    }

    pub async fn delete(&self, definition: Definition) -> Reply {
        self.run(vec![DefinitionCommand::Delete(definition)]).await
    }
}
