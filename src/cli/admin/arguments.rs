//! What the admin commands take.

use std::num::NonZeroU64;
use std::path::PathBuf;

use argh::FromArgs;

use super::api::Target;
use crate::cli::cluster_settings::NodeName;
use crate::cluster::Peer;

/// Declares a command with its own arguments, followed by those that say how to reach the broker.
macro_rules! command {
    ($(#[$($attribute:tt)*])* $name:ident { $($field:tt)* }) => {
        #[derive(PartialEq, FromArgs)]
        $(#[$($attribute)*])*
        #[argh(help_triggers("-h", "--help"))]
        pub struct $name {
            $($field)*
            /// the broker's HTTP address (default: LEVERET_URL, or by the broker's own variables, or http://127.0.0.1:15672)
            #[argh(option, arg_name = "URL")]
            url: Option<String>,
            /// who logs in (default: LEVERET_USER, or the first user); the password is LEVERET_PASSWORD, or is asked for
            #[argh(option, short = 'u', arg_name = "NAME")]
            user: Option<String>,
        }

        impl $name {
            pub fn target(&self) -> Target<'_> {
                Target { url: self.url.as_deref(), user: self.user.as_deref() }
            }
        }
    };
}

fn root() -> String {
    "/".into()
}

fn all() -> String {
    ".*".into()
}

#[derive(PartialEq, FromArgs)]
#[argh(subcommand)]
pub enum Command {
    Ping(Ping),
    Status(Status),
    List(List),
    Top(Top),
    Add(Add),
    Remove(Remove),
    Restart(Restart),
    Import(Import),
    Migrate(Migrate),
    Export(Export),
    Purge(Purge),
    Find(Find),
    Trace(Trace),
    Move(Move),
    Discard(Discard),
    Redrive(Redrive),
    Backup(Backup),
    LogLevel(LogLevel),
    Offsets(Offsets),
    Explain(Explain),
    Cluster(Cluster),
}

/// Exit with status 0 if the broker serves clients. It needs no login.
#[derive(PartialEq, FromArgs)]
#[argh(subcommand, name = "ping", help_triggers("-h", "--help"))]
pub struct Ping {
    /// the broker's HTTP or metrics address (default: LEVERET_URL, or by the broker's own variables)
    #[argh(option, arg_name = "URL")]
    pub url: Option<String>,
}

command! {
    /// Show the broker's version, listeners, totals and alarms.
    #[argh(subcommand, name = "status")]
    Status {
        /// exit with status 1 if any node has an alarm
        #[argh(switch)]
        pub fail_on_alarm: bool,
        /// print JSON
        #[argh(switch)]
        pub json: bool,
    }
}

command! {
    /// List queues, connections, consumers, users and more.
    #[argh(subcommand, name = "list", example = "{command_name} queues --sort messages --reverse")]
    List {
        /// queues, exchanges, bindings, connections, channels, consumers, users, vhosts, permissions,
        /// topic-permissions, policies, operator-policies, vhost-limits, user-limits, shovels, federation-links,
        /// parameters, history, drops, stalls or reactors
        #[argh(positional)]
        pub kind: String,
        /// only those in this vhost
        #[argh(option, short = 'p', arg_name = "NAME")]
        pub vhost: Option<String>,
        /// only those whose name has this text
        #[argh(option, arg_name = "TEXT")]
        pub name: Option<String>,
        /// the API's fields to show, as in name,messages,latency.wait.p99
        #[argh(option, arg_name = "LIST")]
        pub columns: Option<String>,
        /// the field to sort by
        #[argh(option, arg_name = "FIELD")]
        pub sort: Option<String>,
        /// turn the order around
        #[argh(switch)]
        pub reverse: bool,
        /// for history and stalls: from this time, as in 14:03 (UTC) or 10m (ago); history's table has the last minute by default
        #[argh(option, arg_name = "TIME")]
        pub since: Option<String>,
        /// for history and stalls: up to this time
        #[argh(option, arg_name = "TIME")]
        pub until: Option<String>,
        /// for history: the seconds that each row covers
        #[argh(option, arg_name = "SECONDS")]
        pub step: Option<u64>,
        /// print JSON
        #[argh(switch)]
        pub json: bool,
    }
}

command! {
    /// Watch the reactors, the slowest queues and consumers, and recent stalls, until Ctrl-C. Without a terminal, or with
    /// --json, it prints them once.
    #[argh(subcommand, name = "top")]
    Top {
        /// only the queues and consumers of this vhost
        #[argh(option, short = 'p', arg_name = "NAME")]
        pub vhost: Option<String>,
        /// the time between two views (default 1)
        #[argh(option, arg_name = "SECONDS", default = "1.0")]
        pub interval: f64,
        /// end after this many views
        #[argh(option, short = 'n', arg_name = "NUMBER")]
        pub count: Option<NonZeroU64>,
        /// print one view, as --count 1 does
        #[argh(switch)]
        pub once: bool,
        /// print each view as one line of JSON
        #[argh(switch)]
        pub json: bool,
    }
}

/// Add or change a user, vhost, permission, policy, shovel or federation upstream.
#[derive(PartialEq, FromArgs)]
#[argh(subcommand, name = "add", help_triggers("-h", "--help", "help"))]
pub struct Add {
    #[argh(subcommand)]
    pub addition: Addition,
}

#[derive(PartialEq, FromArgs)]
#[argh(subcommand)]
pub enum Addition {
    User(AddUser),
    Vhost(AddVhost),
    Permission(AddPermission),
    Policy(AddPolicy),
    Shovel(AddShovel),
    Upstream(AddUpstream),
}

command! {
    /// Add a user, or change one. The password is LEVERET_NEW_PASSWORD, or is asked for, or is a line of standard input.
    #[argh(subcommand, name = "user")]
    AddUser {
        #[argh(positional)]
        pub name: String,
        /// any of administrator, monitoring, policymaker, management and impersonator, with commas (default: unchanged)
        #[argh(option, arg_name = "LIST")]
        pub tags: Option<String>,
        /// let the user log in with a client certificate only
        #[argh(switch)]
        pub no_password: bool,
        /// change only the tags of a user who exists
        #[argh(switch)]
        pub keep_password: bool,
    }
}

command! {
    /// Add a vhost.
    #[argh(subcommand, name = "vhost")]
    AddVhost {
        #[argh(positional)]
        pub name: String,
        /// what it is for
        #[argh(option, arg_name = "TEXT")]
        pub description: Option<String>,
        /// true turns the firehose on, and false off (default: unchanged)
        #[argh(option, arg_name = "BOOL")]
        pub tracing: Option<bool>,
    }
}

command! {
    /// Set what a user may do in a vhost, as regular expressions on names. An empty one allows nothing.
    #[argh(subcommand, name = "permission")]
    AddPermission {
        #[argh(positional, arg_name = "user")]
        pub name: String,
        /// the vhost (default /)
        #[argh(option, short = 'p', arg_name = "NAME", default = "root()")]
        pub vhost: String,
        /// what the user may declare and delete (default .*)
        #[argh(option, arg_name = "REGEX", default = "all()")]
        pub configure: String,
        /// what the user may publish to (default .*)
        #[argh(option, arg_name = "REGEX", default = "all()")]
        pub write: String,
        /// what the user may consume from (default .*)
        #[argh(option, arg_name = "REGEX", default = "all()")]
        pub read: String,
    }
}

command! {
    /// Add a policy, or replace one.
    #[argh(subcommand, name = "policy")]
    AddPolicy {
        #[argh(positional)]
        pub name: String,
        /// a regular expression on names
        #[argh(positional)]
        pub pattern: String,
        /// its settings, as a JSON object
        #[argh(positional)]
        pub definition: String,
        /// the vhost (default /)
        #[argh(option, short = 'p', arg_name = "NAME", default = "root()")]
        pub vhost: String,
        /// queues, exchanges, all, classic_queues, quorum_queues or streams (default: all that it can apply to)
        #[argh(option, arg_name = "KIND")]
        pub apply_to: Option<String>,
        /// the highest of those that match wins (default 0)
        #[argh(option, arg_name = "NUMBER", default = "0")]
        pub priority: i64,
        /// make it an operator policy
        #[argh(switch)]
        pub operator: bool,
    }
}

command! {
    /// Add a shovel, or replace one.
    #[argh(subcommand, name = "shovel")]
    AddShovel {
        #[argh(positional)]
        pub name: String,
        /// its settings, as a JSON object with src-uri, src-queue, dest-uri and so on (default: standard input)
        #[argh(positional)]
        pub definition: Option<String>,
        /// the vhost (default /)
        #[argh(option, short = 'p', arg_name = "NAME", default = "root()")]
        pub vhost: String,
    }
}

command! {
    /// Add a federation upstream, or replace one. A policy says what draws on it.
    #[argh(subcommand, name = "upstream")]
    AddUpstream {
        #[argh(positional)]
        pub name: String,
        /// its settings, as a JSON object with a uri (default: standard input)
        #[argh(positional)]
        pub definition: Option<String>,
        /// the vhost (default /)
        #[argh(option, short = 'p', arg_name = "NAME", default = "root()")]
        pub vhost: String,
    }
}

command! {
    /// Give a shovel or a federation link new connections.
    #[argh(subcommand, name = "restart", example = "{command_name} shovel orders")]
    Restart {
        /// shovel or federation-link
        #[argh(positional)]
        pub kind: String,
        /// the shovel's name, or the link's id
        #[argh(positional)]
        pub name: String,
        /// the vhost (default /)
        #[argh(option, short = 'p', arg_name = "NAME", default = "root()")]
        pub vhost: String,
    }
}

command! {
    /// Import a running RabbitMQ's definitions, and move all its messages here. It can be stopped and run again.
    #[argh(subcommand, name = "migrate", example = "{command_name} --from http://admin:secret@rabbit:15672 --dry-run")]
    Migrate {
        /// its management API, with an administrator's login; the password may be in LEVERET_FROM_PASSWORD instead
        #[argh(option, arg_name = "URL")]
        pub from: String,
        /// its AMQP address (default: the port that it shows, on the same host and with the same login)
        #[argh(option, arg_name = "URI")]
        pub amqp: Option<String>,
        /// this broker's AMQP address (default: the port that it shows, on the host of --url)
        #[argh(option, arg_name = "URI")]
        pub to_amqp: Option<String>,
        /// change neither broker, and list what would move and what would behave differently
        #[argh(switch)]
        pub dry_run: bool,
        /// keep moving what arrives there, until Ctrl-C
        #[argh(switch)]
        pub follow: bool,
        /// print the counts as JSON
        #[argh(switch)]
        pub json: bool,
    }
}

command! {
    /// Remove a user, vhost, permission, policy, shovel or upstream, or a queue, exchange or connection.
    #[argh(subcommand, name = "remove", example = "{command_name} permission alice --vhost shop")]
    Remove {
        /// user, vhost, permission, policy, operator-policy, shovel, upstream, queue, exchange or connection
        #[argh(positional)]
        pub kind: String,
        /// its name; for a permission, the user's
        #[argh(positional)]
        pub name: String,
        /// the vhost that it is in (default /)
        #[argh(option, short = 'p', arg_name = "NAME")]
        pub vhost: Option<String>,
    }
}

command! {
    /// Load definitions that Leveret or RabbitMQ exported. A bad file changes nothing.
    #[argh(subcommand, name = "import")]
    Import {
        /// the file (default: standard input)
        #[argh(positional)]
        pub file: Option<PathBuf>,
        /// load one vhost's definitions into this one
        #[argh(option, short = 'p', arg_name = "NAME")]
        pub vhost: Option<String>,
        /// change nothing, and list every error and warning
        #[argh(switch)]
        pub dry_run: bool,
        /// print the report as JSON
        #[argh(switch)]
        pub json: bool,
    }
}

command! {
    /// Write the definitions as JSON, password hashes included.
    #[argh(subcommand, name = "export")]
    Export {
        /// the file (default: standard output)
        #[argh(positional)]
        pub file: Option<PathBuf>,
        /// only this vhost's
        #[argh(option, short = 'p', arg_name = "NAME")]
        pub vhost: Option<String>,
    }
}

command! {
    /// Delete a queue's ready messages.
    #[argh(subcommand, name = "purge")]
    Purge {
        #[argh(positional)]
        pub queue: String,
        /// the vhost (default /)
        #[argh(option, short = 'p', arg_name = "NAME", default = "root()")]
        pub vhost: String,
    }
}

command! {
    /// Show or change the level of one node's log, until its next start.
    #[argh(subcommand, name = "log-level")]
    LogLevel {
        /// off, error, warn, info or debug; audit lines need info or debug
        #[argh(positional)]
        pub level: Option<String>,
        /// print JSON
        #[argh(switch)]
        pub json: bool,
    }
}

command! {
    /// Show the offsets that a stream stores for named consumers, and how far behind each is.
    #[argh(subcommand, name = "offsets")]
    Offsets {
        #[argh(positional)]
        pub stream: String,
        /// the vhost (default /)
        #[argh(option, short = 'p', arg_name = "NAME", default = "root()")]
        pub vhost: String,
        /// forget the offset of this name instead
        #[argh(option, arg_name = "NAME")]
        pub remove: Option<String>,
        /// print JSON
        #[argh(switch)]
        pub json: bool,
    }
}

command! {
    /// Show the messages of a queue that match, with their bodies. It changes nothing.
    #[argh(subcommand, name = "find", example = "{command_name} orders --match header.tenant=acme")]
    Find {
        #[argh(positional)]
        pub queue: String,
        /// only messages with this: message_id=42 or any other property, routing_key=KEY, exchange=NAME,
        /// header.NAME=VALUE, or body=TEXT for a part of the body; if it is repeated, all must hold
        #[argh(option, long = "match", arg_name = "M")]
        pub matches: Vec<String>,
        /// stop after this many
        #[argh(option, arg_name = "NUMBER")]
        pub limit: Option<NonZeroU64>,
        /// the vhost (default /)
        #[argh(option, short = 'p', arg_name = "NAME", default = "root()")]
        pub vhost: String,
        /// print JSON
        #[argh(switch)]
        pub json: bool,
    }
}

command! {
    /// Follow matching messages as they are published, stored, delivered and settled.
    #[argh(subcommand, name = "trace", example = "{command_name} --match message_id=42 --seconds 60")]
    Trace {
        /// only messages with this: message_id=42 or any other property, routing_key=KEY, exchange=NAME,
        /// header.NAME=VALUE, or body=TEXT for a part of the body; if it is repeated, all must hold
        #[argh(option, long = "match", arg_name = "M")]
        pub matches: Vec<String>,
        /// how long it runs, up to 3600 (default 10)
        #[argh(option, arg_name = "N", default = "10")]
        pub seconds: u32,
        /// the vhost (default /)
        #[argh(option, short = 'p', arg_name = "NAME", default = "root()")]
        pub vhost: String,
        /// print JSON
        #[argh(switch)]
        pub json: bool,
    }
}

command! {
    /// Move a queue's messages to another queue, in their order.
    #[argh(subcommand, name = "move", example = "{command_name} orders parked --match body=ACME")]
    Move {
        #[argh(positional)]
        pub queue: String,
        /// the queue that they go to
        #[argh(positional)]
        pub destination: String,
        /// only messages with this: message_id=42 or any other property, routing_key=KEY, exchange=NAME,
        /// header.NAME=VALUE, or body=TEXT for a part of the body; if it is repeated, all must hold
        #[argh(option, long = "match", arg_name = "M")]
        pub matches: Vec<String>,
        /// the vhost (default /)
        #[argh(option, short = 'p', arg_name = "NAME", default = "root()")]
        pub vhost: String,
        /// print JSON
        #[argh(switch)]
        pub json: bool,
    }
}

command! {
    /// Delete the messages of a queue that match. They do not become dead letters.
    #[argh(subcommand, name = "discard", example = "{command_name} orders --match message_id=42")]
    Discard {
        #[argh(positional)]
        pub queue: String,
        /// only messages with this: message_id=42 or any other property, routing_key=KEY, exchange=NAME,
        /// header.NAME=VALUE, or body=TEXT for a part of the body; if it is repeated, all must hold
        #[argh(option, long = "match", arg_name = "M")]
        pub matches: Vec<String>,
        /// the vhost (default /)
        #[argh(option, short = 'p', arg_name = "NAME", default = "root()")]
        pub vhost: String,
        /// print JSON
        #[argh(switch)]
        pub json: bool,
    }
}

command! {
    /// Send each dead letter in a queue back to the queue where it died.
    #[argh(subcommand, name = "redrive", example = "{command_name} orders.dead")]
    Redrive {
        #[argh(positional)]
        pub queue: String,
        /// only messages with this: message_id=42 or any other property, routing_key=KEY, exchange=NAME,
        /// header.NAME=VALUE, or body=TEXT for a part of the body; if it is repeated, all must hold
        #[argh(option, long = "match", arg_name = "M")]
        pub matches: Vec<String>,
        /// the vhost (default /)
        #[argh(option, short = 'p', arg_name = "NAME", default = "root()")]
        pub vhost: String,
        /// print JSON
        #[argh(switch)]
        pub json: bool,
    }
}

command! {
    /// Copy the running broker's definitions and messages into a directory, on which a broker can then start.
    #[argh(subcommand, name = "backup")]
    Backup {
        /// a directory on this machine that is empty, or does not exist
        #[argh(positional, arg_name = "DIR")]
        pub dir: PathBuf,
        /// print what it holds as JSON
        #[argh(switch)]
        pub json: bool,
    }
}

command! {
    /// Show where a message would go, and why, without publishing it.
    #[argh(subcommand, name = "explain", example = "{command_name} events eu.order --header urgent:=true")]
    Explain {
        /// its name; the default exchange is amq.default
        #[argh(positional)]
        pub exchange: String,
        #[argh(positional)]
        pub routing_key: Option<String>,
        /// a header, as NAME=TEXT or NAME:=JSON; may be repeated
        #[argh(option, short = 'H', arg_name = "HEADER")]
        pub header: Vec<String>,
        /// the vhost (default /)
        #[argh(option, short = 'p', arg_name = "NAME", default = "root()")]
        pub vhost: String,
        /// print JSON
        #[argh(switch)]
        pub json: bool,
    }
}

/// Show, add, drain or remove the nodes of a cluster, or recover one that has lost its majority.
#[derive(PartialEq, FromArgs)]
#[argh(subcommand, name = "cluster", help_triggers("-h", "--help", "help"))]
pub struct Cluster {
    #[argh(subcommand)]
    pub command: ClusterCommand,
}

#[derive(PartialEq, FromArgs)]
#[argh(subcommand)]
pub enum ClusterCommand {
    Status(ClusterStatus),
    Add(AddNode),
    Drain(DrainNode),
    Remove(RemoveNode),
    Rebalance(Rebalance),
    Recover(Recover),
}

command! {
    /// Show the nodes, as the one that is asked sees them.
    #[argh(subcommand, name = "status")]
    ClusterStatus {
        /// print JSON
        #[argh(switch)]
        pub json: bool,
    }
}

command! {
    /// Let a new node join. Start it before or after, with an empty data directory and all nodes in --peers.
    #[argh(subcommand, name = "add", example = "{command_name} d=10.0.0.4:25672")]
    AddNode {
        /// its entry of --peers, as NAME=HOST:PORT
        #[argh(positional)]
        pub node: Peer,
    }
}

command! {
    /// Take a node out of service until its next start, and wait until its clients have gone.
    #[argh(subcommand, name = "drain")]
    DrainNode {
        #[argh(positional)]
        pub name: NodeName,
        /// how long to wait (default 60)
        #[argh(option, arg_name = "SECONDS", default = "60")]
        pub timeout: u64,
    }
}

command! {
    /// Take a node out of the cluster for good, and delete its unreplicated queues. Ask another node than that one.
    #[argh(subcommand, name = "remove")]
    RemoveNode {
        #[argh(positional)]
        pub name: NodeName,
        /// give up the messages in its durable queues
        #[argh(switch)]
        pub force: bool,
        /// how long to wait (default 60)
        #[argh(option, arg_name = "SECONDS", default = "60")]
        pub timeout: u64,
    }
}

command! {
    /// Spread the leaders of replicated queues evenly over the nodes, as after a restart.
    #[argh(subcommand, name = "rebalance")]
    Rebalance {}
}

/// Go on after a majority is lost for good. It works on a stopped node's data, and by default only shows how recent that is.
#[derive(PartialEq, FromArgs)]
#[argh(subcommand, name = "recover", help_triggers("-h", "--help"))]
pub struct Recover {
    /// the node's data directory (default: the one that a broker would use)
    #[argh(option, arg_name = "DIR")]
    pub data_dir: Option<PathBuf>,
    /// the node's file of settings, to find its data directory
    #[argh(option, arg_name = "FILE")]
    pub config: Option<PathBuf>,
    /// make this node the only member of its cluster
    #[argh(switch)]
    pub yes: bool,
    /// make this node join anew at its next start, with its messages
    #[argh(switch)]
    pub rejoin: bool,
    /// with --rejoin, give up the messages of queues that the recovered cluster lacks
    #[argh(switch)]
    pub force: bool,
    /// show how recent it is as JSON
    #[argh(switch)]
    pub json: bool,
}
