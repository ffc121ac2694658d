//! Finds the queues that a message reaches from an exchange.
//!
//! An exchange's router knows only its own bindings. This follows those that lead to other exchanges, falls back on an
//! alternate exchange where nothing matched, and makes sure that no queue gets two copies and no cycle is followed twice.
//!
//! Most messages have one key and pass one exchange, and are routed in one call. One with thousands of `CC` keys or
//! exchanges on its way can take longer than a turn. Its routing then stops between two keys or exchanges, and the
//! caller gets a [`Routing`] to resume in a later turn.
//!
//! The catalog may change in between. Starting again would never end on a broker whose queues come and go all the
//! time, so the routing goes on, and each key sees the bindings as they are when its turn comes. That alone could lose
//! a message when a queue is moved from one binding to another, even though the new one was made first: the new one
//! may come too late for one key, and the old one go too early for another. So if the catalog has changed by the end,
//! the exchanges are matched a second time. A queue therefore gets the message if a way to it lasts for the whole
//! routing, or is replaced once without a gap. As with any publish that races with a change, it may also get it by a
//! binding that was there for only part of the time.

use super::Catalog;
use super::records::{CachedAlternate, Destination, VhostRecord};
use crate::amqp::{Exception, Reader, ReplyCode};
use crate::collections::{BitSet, Key};
use crate::ids::{ExchangeKey, QueueAddress};
use crate::message::delay_of;
use crate::routing::{DESTINATIONS_PER_STEP, Gathered};

/// The steps of work that each exchange costs, and each key on it, before the bytes and destinations are counted.
const EXCHANGE_COST: usize = 2;
const KEY_COST: usize = 3;

/// The parts of a message that routing looks at.
#[derive(Clone, Copy, Debug, Default)]
pub struct RoutingInput<'a> {
    pub key: &'a [u8],
    /// The keys of the `CC` and `BCC` headers, as short strings.
    pub extra_keys: &'a [u8],
    pub properties: &'a [u8],
}

impl<'a> RoutingInput<'a> {
    pub fn keys(self) -> impl Iterator<Item = &'a [u8]> {
        let mut reader = Reader::new(self.extra_keys);
        std::iter::once(self.key).chain(std::iter::from_fn(move || reader.short_str().ok()))
    }
}

/// How far a routing has come.
#[derive(Debug)]
#[must_use]
pub enum Routed {
    /// All queues have been found. If it is cacheable, every message with the same keys reaches the same queues, for as
    /// long as the catalog stays as it is.
    Finished { is_cacheable: bool },
    /// The work allowed was not enough. Pass it to [`Catalog::resume_routing`], or drop it to give up.
    Unfinished(Box<Routing>),
}

/// An exchange that a message has reached, and how far its keys have been matched there.
#[derive(Clone, Copy, Debug)]
struct Visit {
    exchange: ExchangeKey,
    /// Where the next key starts among the extra keys. It is `None` while the routing key itself is next.
    next_extra_key: Option<usize>,
    /// Nothing has matched so far, so the message may have to go to the alternate exchange.
    needs_alternate: bool,
}

/// The routing of one message, in progress. The catalog keeps a finished one, so that the next allocates nothing.
#[derive(Debug, Default)]
pub struct Routing {
    /// The visit that was cut short, and those that have yet to begin.
    current: Option<Visit>,
    pending: Vec<Visit>,
    /// The exchanges whose visits have begun, in that order.
    visited: Vec<ExchangeKey>,
    /// The indexes of the keys of all that has been reached.
    reached_queues: BitSet,
    reached_exchanges: BitSet,
    /// What the keys so far have matched on the current exchange.
    gathered: Gathered,
    /// The version of the catalog when the first pass began. It is `None` in the second pass.
    first_pass_version: Option<u64>,
    is_cacheable: bool,
}

impl Routing {
    #[inline]
    fn reach(&mut self, destination: Destination, queues: &mut Vec<QueueAddress>) {
        match destination {
            Destination::Queue(queue) if self.reached_queues.insert(queue.key.slot().index) => queues.push(queue),
            Destination::Exchange(exchange) if self.reached_exchanges.insert(exchange.slot().index) => {
                self.pending.push(Visit { exchange, next_extra_key: None, needs_alternate: true });
            }
            _ => {}
        }
    }
}

impl Catalog {
    /// The exchange of that name, if clients may publish to it.
    pub fn exchange_for_publishing(&self, vhost: &VhostRecord, name: &[u8]) -> Result<ExchangeKey, Exception> {
        let key = *vhost.exchanges.get(name).ok_or_else(|| vhost.definition.missing("exchange", name))?;
        match self.exchange(key).map(|record| &record.definition).filter(|exchange| exchange.flags.internal) {
            Some(exchange) => Err(ReplyCode::AccessRefused.because(format!("cannot publish to internal {exchange}"))),
            None => Ok(key),
        }
    }

    /// Fills `queues` with the queues that a message reaches, each once. An exchange that is gone routes to none.
    ///
    /// It adds what it costs to `work`, in the steps of a turn's budget, and stops early once that has reached
    /// `work_max`. It matches at least one key in any case. The caller adds the cost of any routed message, and
    /// that of each queue that it sends the message to.
    #[inline]
    pub fn start_routing(
        &mut self,
        exchange: ExchangeKey,
        input: RoutingInput<'_>,
        queues: &mut Vec<QueueAddress>,
        work: &mut usize,
        work_max: usize,
    ) -> Routed {
        queues.clear();
        if let Some(record) = self.exchanges.get_mut(exchange)
            && input.extra_keys.is_empty()
        {
            if record.is_plain {
                let is_cacheable = record.depends_only_on_key;
                self.matched.clear();
                record.router.route(input.key, input.properties, &mut self.matched, work);
                if let [Destination::Queue(only)] = self.matched[..] {
                    queues.push(only);
                    return Routed::Finished { is_cacheable };
                }
                queues.extend(self.matched.iter().map(|destination| match destination {
                    Destination::Queue(queue) => *queue,
                    Destination::Exchange(_) => unreachable!("a plain exchange leads only to queues"),
                }));
                if !queues.is_empty() || self.alternate(exchange).is_none() {
                    return Routed::Finished { is_cacheable };
                }
            } else if record.definition.name.is_empty() {
                // The default exchange has no bindings and no alternate.
                let vhost = self.vhosts.get(record.vhost).expect("an exchange is deleted before its vhost");
                if let Some(queue) = vhost.queues_by_hash.get(input.key) {
                    queues.push(*queue);
                }
                return Routed::Finished { is_cacheable: true };
            }
        }
        let routing = self.new_routing(exchange, queues);
        self.resume_routing(routing, input, queues, work, work_max)
    }

    #[inline(never)]
    fn new_routing(&mut self, exchange: ExchangeKey, queues: &mut Vec<QueueAddress>) -> Box<Routing> {
        let mut routing = self.finished_routing.take().unwrap_or_default();
        routing.visited.clear();
        routing.reached_queues.clear();
        routing.reached_exchanges.clear();
        (routing.first_pass_version, routing.is_cacheable) = (Some(self.version), true);
        routing.reach(Destination::Exchange(exchange), queues);
        routing
    }

    /// Goes on with a routing, as [`Catalog::start_routing`] began it. `input` must be the same, and `queues` as it was
    /// left. Some of those queues may have been deleted by the time that it finishes.
    #[inline(never)]
    pub fn resume_routing(
        &mut self,
        mut routing: Box<Routing>,
        input: RoutingInput<'_>,
        queues: &mut Vec<QueueAddress>,
        work: &mut usize,
        work_max: usize,
    ) -> Routed {
        while let Some(visit) = routing.current.take().or_else(|| routing.pending.pop()) {
            routing.current = self.match_next_key(visit, &mut routing, input, queues, work);
            if routing.current.is_none() && routing.pending.is_empty() {
                if routing.first_pass_version.is_some_and(|version| version != self.version) {
                    self.begin_second_pass(&mut routing, work);
                } else {
                    break;
                }
            }
            if *work >= work_max {
                return Routed::Unfinished(routing);
            }
        }
        let is_cacheable = routing.is_cacheable;
        self.finished_routing = Some(routing);
        Routed::Finished { is_cacheable }
    }

    /// Matches one key on one exchange. Returns the visit if it has more keys to match.
    fn match_next_key(
        &mut self,
        mut visit: Visit,
        routing: &mut Routing,
        input: RoutingInput<'_>,
        queues: &mut Vec<QueueAddress>,
        work: &mut usize,
    ) -> Option<Visit> {
        *work += KEY_COST;
        // It may have been deleted since the caller looked it up, or since an earlier turn reached it.
        let record = self.exchanges.get_mut(visit.exchange)?;
        let extra_keys = if record.definition.kind.reads_every_key() { input.extra_keys } else { &[] };
        let (key, later_keys) = if let Some(start) = visit.next_extra_key {
            let mut reader = Reader::new(&extra_keys[start..]);
            (reader.short_str().expect("the extra keys are short strings"), reader.rest())
        } else {
            let reads_properties = !record.depends_only_on_key || record.delay_queue.is_some();
            *work += EXCHANGE_COST + if reads_properties { input.properties.len() / 64 } else { 0 };
            routing.is_cacheable &= !reads_properties;
            routing.visited.push(visit.exchange);
            if let Some(delay_queue) = record.delay_queue.filter(|_| delay_of(input.properties).is_some()) {
                routing.reach(Destination::Queue(delay_queue), queues);
                return None;
            }
            if !extra_keys.is_empty() {
                routing.gathered.clear();
            }
            (input.key, extra_keys)
        };

        self.matched.clear();
        if record.definition.name.is_empty() {
            let vhost = self.vhosts.get(record.vhost).expect("an exchange is deleted before its vhost");
            self.matched.extend(vhost.queues_by_hash.get(key).copied().map(Destination::Queue));
        } else if extra_keys.is_empty() {
            record.router.route(key, input.properties, &mut self.matched, work);
        } else {
            record.router.gather(key, &mut routing.gathered, &mut self.matched, work);
        }
        *work += key.len() / 8 + self.matched.len() / DESTINATIONS_PER_STEP;
        visit.needs_alternate &= self.matched.is_empty();
        self.matched.iter().for_each(|destination| routing.reach(*destination, queues));

        if !later_keys.is_empty() {
            return Some(Visit { next_extra_key: Some(extra_keys.len() - later_keys.len()), ..visit });
        }
        if let Some(alternate) = visit.needs_alternate.then(|| self.alternate(visit.exchange)).flatten() {
            routing.reach(Destination::Exchange(alternate), queues);
        }
        None
    }

    /// The first pass has settled whether each exchange's alternate gets the message, and what each load balancer
    /// chose. To ask those again could send the message to two queues where it must go to one.
    #[cold]
    fn begin_second_pass(&self, routing: &mut Routing, work: &mut usize) {
        (routing.first_pass_version, routing.is_cacheable) = (None, false);
        *work += routing.visited.len() / DESTINATIONS_PER_STEP;
        // The index of a deleted exchange may belong to a new one by now.
        routing.reached_exchanges.clear();
        for exchange in routing.visited.drain(..) {
            let Some(record) = self.exchange(exchange) else { continue };
            routing.reached_exchanges.insert(exchange.slot().index);
            if !record.router.is_load_balancer() {
                routing.pending.push(Visit { exchange, next_extra_key: None, needs_alternate: false });
            }
        }
    }

    /// Routes a message to the end in one call, and tells `visit` of each exchange on the way. `queues` must be empty.
    pub fn route_through(
        &mut self,
        exchange: ExchangeKey,
        input: RoutingInput<'_>,
        queues: &mut Vec<QueueAddress>,
        visit: impl FnMut(ExchangeKey),
    ) {
        let routing = self.new_routing(exchange, queues);
        let _ = self.resume_routing(routing, input, queues, &mut 0, usize::MAX);
        self.finished_routing.as_ref().expect("the work had no limit").visited.iter().copied().for_each(visit);
    }

    /// The exchange that gets what this one cannot route, if it names one that exists.
    pub fn alternate(&mut self, exchange: ExchangeKey) -> Option<ExchangeKey> {
        let record = self.exchanges.get_mut(exchange)?;
        let vhost = self.vhosts.get(record.vhost).expect("an exchange is deleted before its vhost");
        let policy_version = self.policy_version;
        record.alternate.take_if(|cached| cached.policy_version != policy_version);
        let cached = (record.alternate)
            .get_or_insert_with(|| CachedAlternate { policy_version, name: vhost.alternate_name(&record.definition) });
        vhost.exchanges.get(cached.name.as_ref()?).copied()
    }
}
