//! The commands that manage a running broker, through its HTTP API.

mod api;
mod arguments;
mod backup;
mod change;
mod cluster;
mod history;
mod import;
mod log_level;
mod migrate;
mod offsets;
mod output;
mod password;
mod ping;
mod progress;
mod recover;
mod repair;
mod top;
mod view;

pub use self::arguments::Command;
use self::arguments::{Addition, ClusterCommand};
use crate::server::Error;

impl Command {
    pub fn run(&self) -> Result<(), Error> {
        match self {
            Self::Ping(command) => ping::ping(command),
            Self::Status(status) => view::status(status),
            Self::List(list) => view::list(list),
            Self::Top(command) => top::top(command),
            Self::Explain(explain) => view::explain(explain),
            Self::Add(add) => match &add.addition {
                Addition::User(user) => change::add_user(user),
                Addition::Vhost(vhost) => change::add_vhost(vhost),
                Addition::Permission(permission) => change::add_permission(permission),
                Addition::Policy(policy) => change::add_policy(policy),
                Addition::Shovel(it) => {
                    change::add_link("shovel", it.target(), &it.vhost, &it.name, it.definition.as_deref())
                }
                Addition::Upstream(it) => {
                    change::add_link("federation-upstream", it.target(), &it.vhost, &it.name, it.definition.as_deref())
                }
            },
            Self::Remove(remove) => change::remove(remove),
            Self::Restart(restart) => change::restart(restart),
            Self::Import(import) => import::import(import),
            Self::Migrate(migrate) => migrate::migrate(migrate),
            Self::Export(export) => change::export(export),
            Self::Purge(purge) => change::purge(purge),
            Self::Find(find) => repair::find(find),
            Self::Move(command) => repair::move_to(command),
            Self::Discard(discard) => repair::discard(discard),
            Self::Redrive(redrive) => repair::redrive(redrive),
            Self::Backup(backup) => backup::backup(backup),
            Self::LogLevel(command) => log_level::log_level(command),
            Self::Offsets(command) => offsets::offsets(command),
            Self::Cluster(cluster) => match &cluster.command {
                ClusterCommand::Status(status) => cluster::status(status),
                ClusterCommand::Add(add) => cluster::add(add),
                ClusterCommand::Drain(drain) => cluster::drain(drain),
                ClusterCommand::Remove(remove) => cluster::remove(remove),
                ClusterCommand::Rebalance(rebalance) => cluster::rebalance(rebalance),
                ClusterCommand::Recover(recover) => recover::recover(recover),
            },
        }
    }
}
