//! The `leveret` command.
//!
//! Without a subcommand it runs a broker: [`settings`] merges the flags, the environment and the config file into a
//! [`Config`](crate::Config), and [`serve`] starts a [`Server`](crate::Server) with it. The subcommands are in
//! [`admin`], and manage a running broker through its HTTP API.

mod admin;
mod client_settings;
mod cluster_settings;
mod config_file;
mod environment;
mod log;
mod oauth_settings;
mod serve;
mod settings;
mod terminal;
mod values;

use std::env;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use argh::{EarlyExit, FromArgs};

use self::cluster_settings::{NodeName, Peers};
use self::values::Address;
pub use self::values::Cores;
use crate::server::Error;
pub use crate::server::tls::client_config as tls_client_config;

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// An AMQP 0-9-1 message broker that stands in for RabbitMQ. With no flags, it serves
/// amqp://guest:guest@127.0.0.1:5672 to this machine. The commands manage a broker that is running.
#[derive(Default, PartialEq, FromArgs)]
#[argh(
    help_triggers("-h", "--help", "help"),
    example = "{command_name} --cores 2,3 --data-dir /var/lib/leveret",
    example = "{command_name} list queues"
)]
struct Flags {
    /// where to serve AMQP (default 127.0.0.1:5672)
    #[argh(option, arg_name = "ADDR")]
    amqp: Option<Address>,
    /// where to serve the HTTP API, the metrics and the console, or off (default: the AMQP port plus 10000)
    #[argh(option, arg_name = "ADDR")]
    http: Option<Address>,
    /// where to store definitions and messages (default: leveret in the user's data directory)
    #[argh(option, arg_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// run one reactor pinned to each of these cores, as in 2,3 or 2-5 or all (default: one, unpinned)
    #[argh(option, arg_name = "LIST")]
    cores: Option<Cores>,
    /// spin for this many microseconds before sleeping (default 0)
    #[argh(option, arg_name = "MICROS")]
    busy_poll: Option<u64>,
    /// this node's name in its cluster
    #[argh(option, arg_name = "NAME")]
    node: Option<NodeName>,
    /// the nodes of the cluster, this one too, as in a=HOST:PORT,b=HOST:PORT; needs LEVERET_CLUSTER_SECRET
    #[argh(option, arg_name = "LIST")]
    peers: Option<Peers>,
    /// a TOML file of settings (default: LEVERET_CONFIG); variables such as LEVERET_LOG_LEVEL win over it, and flags over
    /// those
    #[argh(option, arg_name = "FILE")]
    config: Option<PathBuf>,
    /// check the settings and the files that they name, and exit
    #[argh(switch)]
    check: bool,
    /// print the version
    #[argh(switch, short = 'V')]
    version: bool,
    #[argh(subcommand)]
    command: Option<admin::Command>,
}

/// Prints to standard output. It is no error if the reader closes the pipe early, as `head` does.
fn print(text: &str) -> Result<(), Error> {
    match writeln!(io::stdout(), "{}", text.trim_end()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(Error::new(format!("cannot write: {error}"))),
        _ => Ok(()),
    }
}

/// Splits each `--flag=value` into two words, since argh takes only `--flag value`. A word of that form may also be the
/// value of another flag, or a positional argument. Only argh can tell, so each one is tried on it first.
fn split_at_equals<'a, T: FromArgs>(program: &str, arguments: &'a [String]) -> Vec<&'a str> {
    let mut words = Vec::new();
    for argument in arguments {
        let wants_value = |flag| {
            let outcome = T::from_args(&[program], &[&words[..], &[flag]].concat());
            outcome.is_err_and(|exit| exit.output.starts_with("No value provided"))
        };
        match argument.split_once('=') {
            Some((flag, value)) if flag.starts_with("--") && wants_value(flag) => words.extend([flag, value]),
            _ => words.push(argument),
        }
    }
    words
}

/// The program's flags, or `None` if they asked for help and that has been printed.
pub fn read_flags<T: FromArgs>(program: &str) -> Result<Option<T>, Error> {
    let arguments: Result<Vec<_>, _> = env::args_os().skip(1).map(|argument| argument.into_string()).collect();
    let arguments = arguments.map_err(|argument| Error::new(format!("{} is not UTF-8", argument.display())))?;
    match T::from_args(&[program], &split_at_equals::<T>(program, &arguments)) {
        Ok(flags) => Ok(Some(flags)),
        Err(EarlyExit { output, status: Ok(()) }) => print(&output).map(|()| None),
        Err(EarlyExit { output, .. }) => {
            Err(Error::new(output.split_whitespace().collect::<Vec<_>>().join(" ") + " (see --help)"))
        }
    }
}

fn run(release_freed_memory: fn()) -> Result<(), Error> {
    let Some(mut flags) = read_flags::<Flags>("leveret")? else { return Ok(()) };
    match flags.command.take() {
        _ if flags.version => print(&format!("leveret {VERSION}")),
        None if flags.check => serve::check(flags),
        None => serve::serve(flags, release_freed_memory),
        Some(command) if flags == Flags::default() => command.run(),
        Some(_) => Err(Error::new("the flags before a command are for running a broker; a command finds one by --url")),
    }
}

/// Runs the command. `release_freed_memory` makes the program's allocator return its free memory to the system.
pub fn main(release_freed_memory: fn()) -> ExitCode {
    let Err(error) = run(release_freed_memory) else { return ExitCode::SUCCESS };
    let _ = writeln!(io::stderr(), "leveret: {}", terminal::escape_controls(&error.to_string()));
    ExitCode::FAILURE
}
