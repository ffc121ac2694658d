//! The `leveret` command.

use std::io::Write;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use argh::FromArgs;
use bytesize::ByteSize;
use serde::Deserialize;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::reactor::system;
use crate::server::{Config, Error, Server};

/// An AMQP 0-9-1 message broker that stands in for RabbitMQ. With no flags, it serves
/// amqp://guest:guest@127.0.0.1:5672 to this machine.
#[derive(FromArgs)]
#[argh(help_triggers("-h", "--help"), example = "{command_name} --cores 2,3 --data-dir /var/lib/leveret")]
struct Flags {
    /// where to serve AMQP (default 127.0.0.1:5672)
    #[argh(option, arg_name = "ADDR")]
    amqp: Option<SocketAddr>,
    /// where to serve the HTTP API, the metrics and the console (default: the AMQP port plus 10000)
    #[argh(option, arg_name = "ADDR")]
    http: Option<SocketAddr>,
    /// where to store definitions and messages (default: leveret in the user's data directory)
    #[argh(option, arg_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// run one reactor pinned to each of these cores, as in 2,3 or 2-5 or all (default: one, unpinned)
    #[argh(option, arg_name = "LIST", from_str_fn(parse_cores))]
    cores: Option<Vec<usize>>,
    /// spin for this many microseconds before sleeping (default 0)
    #[argh(option, arg_name = "MICROS")]
    busy_poll: Option<u64>,
    /// a TOML file of settings; flags win over it
    #[argh(option, arg_name = "FILE")]
    config: Option<PathBuf>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    memory_limit: Option<ByteSize>,
    disk_free_limit: Option<ByteSize>,
}

fn parse_cores(list: &str) -> Result<Vec<usize>, String> {
    if list == "all" {
        return Ok(system::allowed_cores());
    }
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.trim().parse::<u16>().ok()?..=last.trim().parse().ok()?).filter(|range| !range.is_empty())
    };
    let ranges: Option<Vec<_>> = list.split(',').map(range).collect();
    Ok(ranges.ok_or("expected cores as in 2,3 or 2-5 or all")?.into_iter().flatten().map(usize::from).collect())
}

fn configure(flags: Flags) -> Result<Config, Error> {
    let read = |path: PathBuf| {
        let text =
            std::fs::read_to_string(&path).map_err(|error| Error::new(format!("{}: {error}", path.display())))?;
        toml::from_str::<File>(&text).map_err(|error| Error::new(format!("{}: {error}", path.display())))
    };
    let file = flags.config.map(read).transpose()?.unwrap_or_default();
    let data_dir = flags.data_dir.or_else(|| Some(dirs::data_dir()?.join("leveret")));
    let mut config = Config::new(data_dir.ok_or_else(|| Error::new("this user has no home; give --data-dir"))?);
    config.amqp = flags.amqp.unwrap_or(SocketAddr::new(config.amqp.ip(), 5672));
    let http_port = config.amqp.port().checked_add(10_000).filter(|_| config.amqp.port() != 0);
    config.http = Some(flags.http.unwrap_or(SocketAddr::new(config.amqp.ip(), http_port.unwrap_or(0))));
    config.cores = flags.cores.unwrap_or_default();
    config.busy_poll = Duration::from_micros(flags.busy_poll.unwrap_or(0));
    config.memory_limit = file.memory_limit.map(|size| size.as_u64());
    config.disk_free_limit = file.disk_free_limit.map_or(config.disk_free_limit, |size| size.as_u64());
    config.places_remotely = std::env::var_os("LEVERET_PLACEMENT").is_some_and(|placement| placement == "remote");
    Ok(config)
}

fn serve(flags: Flags) -> Result<(), Error> {
    let config = configure(flags)?;
    // Reactors only queue their log lines. Another thread writes them.
    let (writer, _flush_at_exit) = tracing_appender::non_blocking::NonBlockingBuilder::default()
        .buffered_lines_limit(4096)
        .finish(std::io::stderr());
    tracing_subscriber::fmt().with_target(false).with_writer(writer).init();
    system::raise_descriptor_limit();
    let mut signals = Signals::new([SIGTERM, SIGINT]).map_err(Error::new)?;
    let server = Server::start(&config)?;
    println!("Leveret {} is listening on amqp://{}", env!("CARGO_PKG_VERSION"), server.amqp_address());
    if let Some(address) = server.http_address() {
        // Whoever waited for the first line may have closed the pipe.
        let _ = writeln!(std::io::stdout(), "Management is on http://{address}");
    }
    signals.forever().next();
    server.stop();
    Ok(())
}

pub fn main() -> ExitCode {
    let report = std::panic::take_hook();
    // A broker with one thread gone would hang its clients. One that has ended can be started again.
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
    match serve(argh::from_env()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("leveret: {error}");
            ExitCode::FAILURE
        }
    }
}
