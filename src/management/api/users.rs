//! Users.

use std::sync::Arc;

use crate::catalog::{Command, Definition, User};
use crate::management::call::Call;
use crate::management::definitions::{read, write};
use crate::management::error::{Error, Reply};
use crate::management::input::required;
use crate::management::listing::Listing;

fn reply(call: &Call, users: Vec<Arc<User>>) -> Reply {
    Listing::new(call, users, |user| [&user.name])?.reply(|user, out| write::user(user, out))
}

pub async fn list(call: Call) -> Reply {
    reply(&call, call.node.catalog().users.values().cloned().collect())
}

pub async fn without_permissions(call: Call) -> Reply {
    let catalog = call.node.catalog();
    let has_none =
        |user: &&Arc<User>| !catalog.vhosts.iter().any(|(_, vhost)| vhost.permissions.contains_key(&user.name));
    reply(&call, catalog.users.values().filter(has_none).cloned().collect())
}

pub async fn show(call: Call) -> Reply {
    let user = call.named_user()?;
    call.show(|out| write::user(&user, out))
}

pub async fn put(call: Call) -> Reply {
    let input = call.input()?;
    required("tags", input.get("tags"))?;
    if call.named_user().is_err() && input.get("password").or(input.get("password_hash")).is_none() {
        return Err(Error::bad("a new user needs 'password' or 'password_hash'; an empty hash means no password"));
    }
    let user = read::user(call.part("user"), &input, &call.node.catalog())?;
    call.put(Definition::User(user.into())).await
}

pub async fn delete(call: Call) -> Reply {
    call.delete(Definition::User(call.named_user()?)).await
}

pub async fn delete_many(call: Call) -> Reply {
    let names = required("users", call.input()?.words("users")?)?;
    let users = names.iter().filter_map(|name| call.node.catalog().users.get(name.as_bytes()).cloned());
    call.run(users.map(Definition::User).map(Command::Delete).collect()).await
}
