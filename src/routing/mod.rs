//! Matches a message against the bindings of one exchange.
//!
//! Each exchange in a reactor's catalog has a [`Router`], which indexes its bindings in the way that suits its type.
//! The router answers with *destinations*: small keys that stand for the queues and exchanges that the matching
//! bindings lead to. It knows nothing else about them. Following a message through further exchanges is the catalog's job.
//!
//! Matching adds what it costs to a count of *work*, in the steps that a reactor's turn is budgeted in. A step is about
//! 50 ns. The ordinary cost of a key, and of appending the destinations that it returns, is for the caller to add.
//!
//! A router is plain data, with no I/O, clock or thread. The same calls give the same results in the same order, which
//! the simulation relies on.

mod canonical;
mod destinations;
mod direct;
mod federation;
mod gathered;
mod headers;
mod load_balancer;
#[cfg(test)]
mod tests;
mod topic;

use std::hash::Hash;

use self::destinations::Destinations;
use self::direct::Direct;
use self::federation::HopFilter;
pub use self::gathered::Gathered;
use self::headers::{Headers, MatchMode};
use self::load_balancer::{HashSource, LoadBalancer, Strategy};
use self::topic::Topic;
use crate::amqp::{Properties, Table, text};

/// How many destinations are copied, compared or hashed in one step of work.
pub const DESTINATIONS_PER_STEP: usize = 4;

/// An exchange's type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExchangeType {
    Direct,
    Fanout,
    Topic,
    Headers,
    ConsistentHash,
    ModulusHash,
    Random,
    /// Picks among the queues on the publisher's node, and among all if that has none.
    LocalRandom,
    FederationUpstream,
}

impl ExchangeType {
    /// Those for applications. Only other brokers declare the last type.
    pub const ALL: [Self; 8] = [
        Self::Direct,
        Self::Fanout,
        Self::Topic,
        Self::Headers,
        Self::ConsistentHash,
        Self::ModulusHash,
        Self::Random,
        Self::LocalRandom,
    ];

    pub fn parse(name: &[u8]) -> Option<Self> {
        Self::ALL.into_iter().chain([Self::FederationUpstream]).find(|kind| kind.name().as_bytes() == name)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Direct => "direct",
            Self::Fanout => "fanout",
            Self::Topic => "topic",
            Self::Headers => "headers",
            Self::ConsistentHash => "x-consistent-hash",
            Self::ModulusHash => "x-modulus-hash",
            Self::Random => "x-random",
            Self::LocalRandom => "x-local-random",
            Self::FederationUpstream => "x-federation-upstream",
        }
    }

    /// Whether the keys of the `CC` and `BCC` headers count beside the routing key.
    pub fn reads_every_key(self) -> bool {
        matches!(self, Self::Direct | Self::Topic)
    }

    /// Checks the exchange arguments that this type reads. An error names the argument and what was expected.
    pub fn check_arguments(self, arguments: Table<'_>) -> Result<(), String> {
        match self {
            Self::ConsistentHash => HashSource::parse(arguments).map(drop),
            Self::FederationUpstream => HopFilter::parse(arguments).map(drop),
            _ => Ok(()),
        }
    }

    /// Checks a binding's key and arguments. An error names the wrong one and says what was expected.
    pub fn check_binding(self, key: &[u8], arguments: Table<'_>) -> Result<(), String> {
        match self {
            Self::Headers => MatchMode::parse(arguments).map(drop),
            Self::ConsistentHash => load_balancer::parse_weight(key).map(drop),
            Self::LocalRandom if !key.is_empty() => {
                Err(format!("invalid binding key: expected an empty one, got '{}'", text(key)))
            }
            _ => Ok(()),
        }
    }
}

/// The bindings of one exchange, arranged for matching. `D` is a small key that names a queue or an exchange.
#[derive(Debug)]
pub struct Router<D>(Matcher<D>);

/// The topic and headers matchers are large, so they exist only while they have bindings. Every vhost has five
/// built-in exchanges of those types, and most stay unused.
#[derive(Debug)]
enum Matcher<D> {
    Direct(Direct<D>),
    /// The set, and what it has allocated.
    Fanout(Destinations<D>, usize),
    /// A fanout behind a filter.
    Federation(Box<(HopFilter, Router<D>)>),
    Topic(Option<Box<Topic<D>>>),
    Headers(Option<Box<Headers<D>>>),
    LoadBalancer(LoadBalancer<D>),
}

impl<D: Copy + Eq + Ord + Hash> Router<D> {
    /// `arguments` have passed [`ExchangeType::check_arguments`].
    pub fn new(kind: ExchangeType, arguments: Table<'_>) -> Self {
        let balanced = |strategy| Matcher::LoadBalancer(LoadBalancer::new(strategy));
        Self(match kind {
            ExchangeType::Direct => Matcher::Direct(Direct::new()),
            ExchangeType::Fanout => Matcher::Fanout(Destinations::Empty, 0),
            ExchangeType::Topic => Matcher::Topic(None),
            ExchangeType::Headers => Matcher::Headers(None),
            ExchangeType::ConsistentHash => {
                balanced(Strategy::Consistent(HashSource::parse(arguments).expect("the arguments were checked")))
            }
            ExchangeType::ModulusHash => balanced(Strategy::Modulus),
            ExchangeType::Random | ExchangeType::LocalRandom => balanced(Strategy::random()),
            ExchangeType::FederationUpstream => {
                let filter = HopFilter::parse(arguments).expect("the arguments were checked");
                Matcher::Federation(Box::new((filter, Self::new(ExchangeType::Fanout, arguments))))
            }
        })
    }

    /// Adds a binding that has passed [`ExchangeType::check_binding`] and is not there yet. `name` is the destination's name,
    /// which the hash exchanges need so that their choice is the same after a restart.
    pub fn bind(&mut self, key: &[u8], arguments: Table<'_>, destination: D, name: &[u8]) {
        match &mut self.0 {
            Matcher::Direct(direct) => direct.bind(key, destination),
            Matcher::Fanout(destinations, heap_bytes) => destinations.add(destination, heap_bytes),
            Matcher::Federation(it) => it.1.bind(key, arguments, destination, name),
            Matcher::Topic(topic) => topic.get_or_insert_with(|| Box::new(Topic::new())).bind(key, destination),
            Matcher::Headers(headers) => {
                headers.get_or_insert_with(|| Box::new(Headers::new())).bind(arguments, destination);
            }
            Matcher::LoadBalancer(balancer) => balancer.bind(key, destination, name),
        }
    }

    /// Like [`Router::bind`] on a load balancing type, for a destination that is chosen only while there is no other.
    pub fn bind_as_fallback(&mut self, destination: D, name: &[u8]) {
        let Matcher::LoadBalancer(balancer) = &mut self.0 else { unreachable!("only a load balancer chooses") };
        balancer.bind_as_fallback(destination, name);
    }

    /// Removes a binding that is there. The parameters must be those that [`Router::bind`] was given.
    pub fn unbind(&mut self, key: &[u8], arguments: Table<'_>, destination: D, name: &[u8]) {
        match &mut self.0 {
            Matcher::Direct(direct) => direct.unbind(key, destination),
            Matcher::Fanout(destinations, heap_bytes) => destinations.remove(destination, heap_bytes),
            Matcher::Federation(it) => it.1.unbind(key, arguments, destination, name),
            Matcher::Topic(topic) => {
                topic.take_if(|topic| {
                    topic.unbind(key, destination);
                    topic.is_empty()
                });
            }
            Matcher::Headers(headers) => {
                headers.take_if(|headers| {
                    headers.unbind(arguments, destination);
                    headers.is_empty()
                });
            }
            Matcher::LoadBalancer(balancer) => balancer.unbind(key, destination, name),
        }
    }

    /// Appends the matching destinations, each once. `properties` are a message's checked property bytes.
    #[inline(always)]
    pub fn route(&mut self, key: &[u8], properties: &[u8], out: &mut Vec<D>, work: &mut usize) {
        match &mut self.0 {
            Matcher::Direct(direct) => direct.route(key, out),
            Matcher::Fanout(destinations, _) => destinations.append_to(out),
            Matcher::Federation(it) => it.1.route_if(it.0.passes(properties), out),
            Matcher::Topic(Some(topic)) => topic.route(key, out, work),
            Matcher::Headers(Some(headers)) => headers.route(properties, out, work),
            Matcher::Topic(None) | Matcher::Headers(None) => {}
            Matcher::LoadBalancer(balancer) => out.extend(balancer.choose(key, properties, work)),
        }
    }

    #[inline(never)]
    fn route_if(&mut self, passes: bool, out: &mut Vec<D>) {
        if passes {
            self.route(&[], &[], out, &mut 0);
        }
    }

    /// Like [`Router::route`], for one of several keys of a message, on a type that [reads every key]. It may leave
    /// out destinations that an earlier key appended, and may append one more than once.
    ///
    /// [reads every key]: ExchangeType::reads_every_key
    pub fn gather(&mut self, key: &[u8], gathered: &mut Gathered, out: &mut Vec<D>, work: &mut usize) {
        match &mut self.0 {
            Matcher::Direct(direct) => direct.gather(key, gathered, out),
            Matcher::Topic(Some(topic)) => topic.gather(key, gathered, out, work),
            Matcher::Topic(None) => {}
            _ => unreachable!("this type of exchange reads only one key"),
        }
    }

    /// Whether it chooses one of its destinations for each message. Asking it again may give another.
    pub fn is_load_balancer(&self) -> bool {
        matches!(self.0, Matcher::LoadBalancer(_))
    }

    /// An estimate of what it has allocated for its bindings.
    pub fn memory_bytes(&self) -> usize {
        match &self.0 {
            Matcher::Direct(direct) => direct.memory_bytes(),
            Matcher::Fanout(_, heap_bytes) => *heap_bytes,
            Matcher::Federation(it) => size_of_val(&**it) + it.1.memory_bytes(),
            Matcher::Topic(Some(topic)) => topic.memory_bytes(),
            Matcher::Headers(Some(headers)) => headers.memory_bytes(),
            Matcher::Topic(None) | Matcher::Headers(None) => 0,
            Matcher::LoadBalancer(balancer) => balancer.memory_bytes(),
        }
    }

    /// Whether the result depends on the routing key and the bindings alone, so that a caller may cache it.
    pub fn depends_only_on_key(&self) -> bool {
        match &self.0 {
            Matcher::Direct(_) | Matcher::Fanout(..) | Matcher::Topic(_) => true,
            Matcher::Headers(_) | Matcher::Federation(_) => false,
            Matcher::LoadBalancer(balancer) => balancer.depends_only_on_key(),
        }
    }
}

/// Decodes a message's properties, which were checked when it was published.
fn decode(properties: &[u8]) -> Properties<'_> {
    let decoded = Properties::parse_trusted(properties);
    debug_assert!(decoded.is_ok(), "a message with malformed properties was routed");
    decoded.unwrap_or_default()
}

/// Whether one binding matches a message, for explaining a route. It is `None` for the load balancing types, where
/// the answer depends on the other bindings.
pub fn binding_matches(
    kind: ExchangeType,
    binding_key: &[u8],
    arguments: Table<'_>,
    key: &[u8],
    properties: &[u8],
) -> Option<bool> {
    // That one's answer depends on the arguments of its exchange.
    if kind == ExchangeType::FederationUpstream {
        return None;
    }
    let mut router = Router::new(kind, Table::default());
    if router.is_load_balancer() {
        return None;
    }
    let mut matched = Vec::new();
    router.bind(binding_key, arguments, (), b"");
    router.route(key, properties, &mut matched, &mut 0);
    Some(!matched.is_empty())
}
