//! The command line. Flags have the names that RabbitMQ PerfTest gives them, where it has them.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::str::FromStr;

use argh::FromArgs;
use leveret::cli::Cores;

/// Loads an AMQP 0-9-1 broker, checks every message, and reports throughput and latency.
#[derive(FromArgs)]
#[argh(
    help_triggers("-h", "--help", "help"),
    example = "Latency at 10,000 msg/s:  {command_name} --autoack --rate 10000 --size 256",
    example = "Peak with confirms:       {command_name} --confirm 1000 --flag persistent --size 1024"
)]
pub struct Flags {
    /// amqp://USER:PASSWORD@HOST:PORT/VHOST, or relay://HOST:PORT (default amqp://127.0.0.1:5672)
    #[argh(option, default = "String::from(\"amqp://127.0.0.1:5672\")")]
    pub uri: String,
    /// publishing connections (default 1)
    #[argh(option, short = 'x', default = "1")]
    pub producers: u16,
    /// consuming connections, which share out the queues (default 1)
    #[argh(option, short = 'y', default = "1")]
    pub consumers: u16,
    /// number of queues (default 1)
    #[argh(option, default = "1")]
    pub queues: usize,
    /// the queue's name, or the prefix of several; one that exists is used as it is, and left
    #[argh(option, short = 'u')]
    pub queue: Option<String>,
    /// exchange type: default, direct, fanout, topic or headers (default: the default exchange)
    #[argh(option, short = 't', long = "type", default = "ExchangeType::Default")]
    pub exchange_type: ExchangeType,
    /// bindings of a direct, topic or headers exchange (default: one per queue)
    #[argh(option)]
    pub bindings: Option<usize>,
    /// distinct routing keys, each of which matches one binding (default: one per binding)
    #[argh(option)]
    pub keys: Option<usize>,
    /// body size in bytes, at least 16 (default 16)
    #[argh(option, short = 's', default = "16")]
    pub size: usize,
    /// messages a second from each producer, timed from when they are due (default: find the peak)
    #[argh(option, short = 'r')]
    pub rate: Option<f64>,
    /// run once at each of these rates, such as 1000,10000,100000
    #[argh(option)]
    pub sweep: Option<Rates>,
    /// seconds to measure for (default 10, or until --pmessages or --expect is reached)
    #[argh(option, short = 'z')]
    pub time: Option<f64>,
    /// seconds of load before measuring (default 1, or 0 with --pmessages or --expect)
    #[argh(option)]
    pub warmup: Option<f64>,
    /// stop after this many messages from each producer
    #[argh(option, short = 'C')]
    pub pmessages: Option<u64>,
    /// with no producers, stop once this many messages have come; fewer count as lost
    #[argh(option)]
    pub expect: Option<u64>,
    /// use publisher confirms, with at most this many outstanding for each producer
    #[argh(option, short = 'c')]
    pub confirm: Option<usize>,
    /// consume without acknowledgements (default: one for each message)
    #[argh(switch, short = 'a')]
    pub autoack: bool,
    /// acknowledge this many messages at a time
    #[argh(option, short = 'A')]
    pub multi_ack_every: Option<u64>,
    /// prefetch count of each consumer (default: unlimited)
    #[argh(option, short = 'q')]
    pub qos: Option<u16>,
    /// persistent or mandatory; may be repeated
    #[argh(option, short = 'f')]
    pub flag: Vec<MessageFlag>,
    /// queue arguments, such as x-max-priority=5,x-overflow=reject-publish
    #[argh(option)]
    pub queue_args: Option<String>,
    /// declare quorum queues
    #[argh(switch)]
    pub quorum_queue: bool,
    /// have consumers answer each message, and measure the round trip
    #[argh(switch)]
    pub request_reply: bool,
    /// most deliveries on their way at once (default: 2 MiB of them; one per producer for --request-reply at no rate)
    #[argh(option)]
    pub in_flight: Option<u64>,
    /// seconds without progress after which missing messages count as lost (default 10)
    #[argh(option, default = "10.0")]
    pub patience: f64,
    /// leave the queues, with what they hold, on the broker
    #[argh(switch)]
    pub keep: bool,
    /// run one worker pinned to each of these cores, such as 2,3 or 2-5 (default: one, not pinned)
    #[argh(option)]
    pub cores: Option<Cores>,
    /// write each second's latencies, in nanoseconds, to this HdrHistogram log
    #[argh(option)]
    pub hdr_log: Option<PathBuf>,
    /// print the result as JSON
    #[argh(switch)]
    pub json: bool,
    #[argh(subcommand)]
    pub command: Option<Command>,
}

#[derive(FromArgs)]
#[argh(subcommand)]
pub enum Command {
    Relay(RelayFlags),
    Plot(PlotFlags),
}

/// Serve as the floor: copy bytes between pairs of sockets. Load it with --uri relay://HOST:PORT.
#[derive(FromArgs)]
#[argh(subcommand, name = "relay")]
pub struct RelayFlags {
    /// the address to listen on (default: a free port of 127.0.0.1)
    #[argh(option, default = "SocketAddr::from(([127, 0, 0, 1], 0))")]
    pub listen: SocketAddr,
    /// the core to pin to
    #[argh(option)]
    pub core: Option<usize>,
}

/// Draw percentile curves from --hdr-log files, or latency against throughput from the .json of sweeps.
#[derive(FromArgs)]
#[argh(subcommand, name = "plot")]
pub struct PlotFlags {
    /// the SVG file to write
    #[argh(option, short = 'o')]
    pub output: PathBuf,
    /// the heading
    #[argh(option, default = "String::from(\"Latency\")")]
    pub title: String,
    /// one file for each curve, which is named after it
    #[argh(positional)]
    pub files: Vec<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, Eq, argh::FromArgValue)]
pub enum ExchangeType {
    Default,
    Direct,
    Fanout,
    Topic,
    Headers,
}

#[derive(Clone, Copy, PartialEq, Eq, argh::FromArgValue)]
pub enum MessageFlag {
    Persistent,
    Mandatory,
}

pub struct Rates(pub Vec<f64>);

impl FromStr for Rates {
    type Err = String;

    fn from_str(list: &str) -> Result<Self, String> {
        let rate = |item: &str| item.parse().map_err(|_| format!("'{item}' is not a rate"));
        list.split(',').map(rate).collect::<Result<_, _>>().map(Self)
    }
}
