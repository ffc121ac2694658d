//! Checks a publish and finds its queues, for a channel or for the HTTP API.
//!
//! A publish comes in three steps, since its body may arrive in pieces: [`Publisher::begin`] takes where it goes,
//! [`Publisher::start_message`] its properties, and [`Publisher::route`] the whole message. Routing that is too much
//! for one slice goes on in [`Publisher::continue_routing`].
//!
//! A *repeat* is a publish that comes right behind another, and differs from it only in its body and in properties that
//! the broker does not act on. It needs none of these steps again, and joins the other's run.

use std::sync::Arc;

use super::direct_reply;
use super::login::Login;
use super::topology::Topology;
use crate::amqp::{Exception, Name, Reader, ReplyCode, text};
use crate::catalog::{Catalog, EVENT_EXCHANGE, Right, Routed, Routing, RoutingInput};
use crate::context::ShardContext;
use crate::context::meters::Stat;
use crate::ids::{ExchangeKey, QueueAddress};
use crate::message::{Envelope, IdCheck, Message, PartialMessage, PublishOptions, PublishedProperties, Run};

/// No exchange has this name. Binding a queue to it makes the channel *restore* messages, as `leveret migrate` does: from
/// then on each publish goes to that queue alone, and keeps whatever exchange and routing key it names.
pub const RESTORE_EXCHANGE: &[u8] = b"amq.leveret.restore";
/// What sending a message to one of very many queues costs, in steps. Such a queue is seldom in the processor's cache.
pub const COLD_TARGET_COST: usize = 4;
/// What matching one key against a topic permission costs, in steps.
const KEY_CHECK_COST: usize = if cfg!(test) { 4 } else { 8 };

/// Where one message goes, and on what terms.
#[derive(Default)]
pub struct Route {
    pub queues: Vec<QueueAddress>,
    pub extra_keys: Vec<u8>,
    pub options: PublishOptions,
    pub mandatory: bool,
}

/// A [`Route`] that is kept for later. Those that have the same queues share one list.
pub struct SavedRoute {
    pub queues: Arc<[QueueAddress]>,
    pub extra_keys: Vec<u8>,
    pub options: PublishOptions,
    pub mandatory: bool,
}

/// The whole messages that a client has sent next, with the exchange, routing key and flags of its last publish.
pub trait SameDestination {
    /// Shows `accept` the next one's properties and body. It is taken only if that makes a message of it.
    fn next_if(&mut self, accept: impl FnOnce(PublishedProperties<'_>, &[u8]) -> Option<Message>) -> Option<Message>;
}

/// An exchange that the user may publish to, as of one version of the catalog.
#[derive(Clone, Copy)]
struct CheckedExchange {
    key: ExchangeKey,
    catalog_version: u64,
    /// A topic permission limits the user's routing keys on it, or the channel restores messages. One flag stands for
    /// both, so that other publishes pay for one test.
    is_restricted: bool,
}

/// What a message's routing goes on with in its next slice.
enum Unfinished {
    /// Checking its extra keys against a topic permission, from this offset among them.
    Checking(usize),
    Routing(Box<Routing>),
}

/// It remembers the last publish, with its checks and its queues, since most clients publish to the same place again.
#[derive(Default)]
pub struct Publisher {
    exchange_name: Vec<u8>,
    routing_key: Vec<u8>,
    exchange: Option<CheckedExchange>,
    route: Route,
    /// The queues of `route` hold for the next message with the same key.
    is_route_current: bool,
    unfinished: Option<Unfinished>,
    /// It passes on the messages of others. If its user is an administrator, they keep their `user_id`.
    is_forwarding: bool,
    /// The queue that it restores messages to, with its name.
    restored: Option<Box<(QueueAddress, Name)>>,
}

/// Comparing two empty slices through `memcmp` is slow on some processors, since their pointers dangle.
#[inline]
fn is_same(a: &[u8], b: &[u8]) -> bool {
    a.len() == b.len() && (a.is_empty() || a == b)
}

impl Publisher {
    pub fn new(is_forwarding: bool) -> Self {
        Self { is_forwarding, ..Self::default() }
    }

    pub fn restore_to(&mut self, queue: QueueAddress, name: Name) {
        (self.restored, self.is_forwarding, self.exchange) = (Some(Box::new((queue, name))), true, None);
    }

    #[inline(always)]
    pub fn begin(&mut self, exchange: &[u8], routing_key: &[u8], mandatory: bool, immediate: bool) {
        if !is_same(&self.exchange_name, exchange) {
            exchange.clone_into(&mut self.exchange_name);
            self.exchange = None;
        }
        if !is_same(&self.routing_key, routing_key) {
            routing_key.clone_into(&mut self.routing_key);
            self.is_route_current = false;
        }
        (self.route.mandatory, self.route.options.immediate) = (mandatory, immediate);
    }

    /// `reply_to`, if given, replaces that property. A repeat does not come here, so [`Publisher::repeat_envelope`] must
    /// rule out whatever this checks. Only the limit on the body's size needs nothing there: a repeat fits in one frame.
    #[inline(always)]
    pub fn start_message(
        &mut self,
        properties: PublishedProperties<'_>,
        reply_to: Option<&[u8]>,
        body_size: u64,
        login: &Login,
        shard: &mut ShardContext,
    ) -> Result<PartialMessage, Exception> {
        if let Some(claimed) = properties.user_id.filter(|claimed| **claimed != *login.user) {
            check_impersonator(claimed, self.is_forwarding, login, &shard.catalog)?;
        }
        let Self { exchange_name, routing_key, route, .. } = self;
        route.options = properties.options(route.options.immediate)?;
        let PublishedProperties { encoded, headers_with_keys, .. } = properties;
        let envelope = Envelope { exchange: exchange_name, routing_key, annotations: &[], properties: encoded };
        shard.rewriter.start_message(envelope, headers_with_keys, reply_to, body_size, &mut route.extra_keys)
    }

    /// Checks the user's permissions, finds the message's queues, and counts it as published. Returns whether it has
    /// found them all.
    #[inline(always)]
    pub fn route(&mut self, message: &Message, login: &Login, shard: &mut ShardContext) -> Result<bool, Exception> {
        let exchange = match self.exchange {
            Some(exchange) if exchange.catalog_version == shard.catalog.version => exchange,
            _ => self.check_exchange(login, &shard.catalog)?,
        };
        let is_cached = self.is_route_current && self.route.extra_keys.is_empty();
        if !is_cached && !self.find_queues(exchange, message, login, shard)? {
            return Ok(false);
        }
        shard.meters.count_size(message.body().len());
        self.count_published(exchange, 1, login, shard);
        Ok(true)
    }

    /// Adds up to `limit` repeats to the run of the message that has just been routed.
    #[inline(never)]
    pub fn add_repeats(
        &self,
        run: &mut Run,
        limit: usize,
        following: &mut impl SameDestination,
        login: &Login,
        shard: &mut ShardContext,
    ) {
        let Some(exchange) = self.exchange.filter(|_| self.is_route_current) else { return };
        let (mut count, mut bytes) = (0, 0);
        while count < limit
            && let Some(message) = following.next_if(
                #[inline(always)]
                |properties, body| {
                    let envelope = self.repeat_envelope(properties, login)?;
                    shard.meters.count_size(body.len());
                    bytes += body.len();
                    Some(Message::new(envelope, body))
                },
            )
        {
            run.push(message);
            count += 1;
        }
        shard.budget.spend(count + bytes / 512);
        self.count_published(exchange, count as u64, login, shard);
    }

    /// The envelope for a publish with these properties, if they make it a repeat. One that has an error is none.
    #[inline(always)]
    fn repeat_envelope<'a>(&'a self, properties: PublishedProperties<'a>, login: &Login) -> Option<Envelope<'a>> {
        let PublishedProperties { encoded, headers_with_keys, reply_to, user_id, .. } = properties;
        let is_repeat = headers_with_keys.is_none()
            && reply_to != Some(direct_reply::QUEUE)
            && user_id.is_none_or(|claimed| *claimed == *login.user)
            && properties.options(false).is_ok_and(|options| options == self.route.options);
        let Self { exchange_name, routing_key, .. } = self;
        is_repeat.then_some(Envelope { exchange: exchange_name, routing_key, annotations: &[], properties: encoded })
    }

    /// Does another slice of what [`Publisher::route`] left unfinished. Returns whether that was the last.
    pub fn continue_routing(
        &mut self,
        message: &Message,
        login: &Login,
        shard: &mut ShardContext,
    ) -> Result<bool, Exception> {
        let exchange = self.exchange.expect("it was checked before the routing began");
        let has_finished = match self.unfinished.take().expect("a routing is under way") {
            Unfinished::Checking(offset) => {
                self.check_extra_keys(offset, login, shard)? && self.start_routing(exchange, message, shard)
            }
            Unfinished::Routing(routing) => {
                let Route { queues, extra_keys, .. } = &mut self.route;
                let input =
                    RoutingInput { key: &self.routing_key, extra_keys, properties: message.envelope().properties };
                let routed =
                    shard.budget.run_slice(|work, end| shard.catalog.resume_routing(routing, input, queues, work, end));
                self.note_routed(routed)
            }
        };
        if has_finished {
            shard.meters.count_size(message.body().len());
            self.count_published(exchange, 1, login, shard);
        }
        Ok(has_finished)
    }

    /// Returns whether the routing has finished.
    #[inline(always)]
    fn note_routed(&mut self, routed: Routed) -> bool {
        match routed {
            Routed::Finished { is_cacheable } => {
                self.is_route_current = is_cacheable && self.route.extra_keys.is_empty();
                true
            }
            Routed::Unfinished(routing) => {
                (self.is_route_current, self.unfinished) = (false, Some(Unfinished::Routing(routing)));
                false
            }
        }
    }

    #[inline(always)]
    fn count_published(&self, exchange: CheckedExchange, count: u64, login: &Login, shard: &mut ShardContext) {
        let copies = count * self.route.queues.len() as u64;
        shard.meters.count(login.vhost, Stat::Published, count);
        shard.meters.count(login.vhost, Stat::Routed, copies);
        if let Some(record) = shard.catalog.exchanges.get_mut(exchange.key) {
            record.published_in += count;
            record.published_out += copies;
        }
    }

    /// For the last message, whose publisher would not hear of a refusal.
    pub fn check_id_leniently(&mut self) {
        self.route.options.id_check = IdCheck::Lenient;
    }

    /// Has the next publish checked anew, since the user's rights have changed while the catalog has not.
    pub fn forget_checks(&mut self) {
        // A routing that is under way still needs the exchange's key.
        self.exchange.iter_mut().for_each(|exchange| exchange.catalog_version = u64::MAX);
    }

    /// Fails if the user may not publish to the exchange. [`Publisher::route`] checks that too.
    pub fn check_access(&mut self, login: &Login, catalog: &Catalog) -> Result<(), Exception> {
        self.check_exchange(login, catalog).map(drop)
    }

    #[inline(never)]
    fn check_exchange(&mut self, login: &Login, catalog: &Catalog) -> Result<CheckedExchange, Exception> {
        let authorizer = login.authorizer(catalog)?;
        let name = match self.restored.as_deref() {
            None => &self.exchange_name[..],
            Some((queue, name)) => {
                let topology = Topology { authorizer, owner: None, resolves_shards: false };
                if topology.queue_to_restore(name)? != *queue {
                    return Err(topology.missing("queue", name));
                }
                // It is checked and counted like a publish to the default exchange.
                &[]
            }
        };
        authorizer.exchange(Right::Write, name)?;
        // The event exchange is internal, and the broker itself publishes to it.
        let events =
            authorizer.vhost.exchanges.get(name).filter(|_| login.user.is_empty() && name == EVENT_EXCHANGE.as_bytes());
        let key = events.map_or_else(|| catalog.exchange_for_publishing(authorizer.vhost, name), |key| Ok(*key))?;
        let is_restricted = self.restored.is_some() || authorizer.limits_topics(name);
        self.is_route_current = false;
        Ok(*self.exchange.insert(CheckedExchange { key, catalog_version: catalog.version, is_restricted }))
    }

    #[inline(never)]
    fn find_queues(
        &mut self,
        exchange: CheckedExchange,
        message: &Message,
        login: &Login,
        shard: &mut ShardContext,
    ) -> Result<bool, Exception> {
        if exchange.is_restricted {
            if let Some(restored) = &self.restored {
                self.route.queues.clear();
                self.route.queues.push(restored.0);
                self.route.extra_keys.clear();
                // The old broker has taken it, so it is no duplicate.
                self.route.options.id_check = IdCheck::Skip;
                return Ok(true);
            }
            shard.budget.spend(KEY_CHECK_COST);
            login.authorizer(&shard.catalog)?.topic(Right::Write, &self.exchange_name, &self.routing_key)?;
            if !self.check_extra_keys(0, login, shard)? {
                return Ok(false);
            }
        }
        Ok(self.start_routing(exchange, message, shard))
    }

    /// Checks a slice of the extra keys against the user's topic permission. Returns whether that was the last.
    fn check_extra_keys(&mut self, offset: usize, login: &Login, shard: &mut ShardContext) -> Result<bool, Exception> {
        let (authorizer, slice) = (login.authorizer(&shard.catalog)?, shard.budget.begin_slice());
        let mut keys = Reader::new(&self.route.extra_keys[offset..]);
        while let Ok(key) = keys.short_str() {
            authorizer.topic(Right::Write, &self.exchange_name, key)?;
            shard.budget.spend(KEY_CHECK_COST);
            // A pattern that backtracks can make a whole slice too long, so the budget's time counts as well.
            if !keys.rest().is_empty() && (!shard.budget.is_within(slice) || shard.budget.is_spent()) {
                let offset = self.route.extra_keys.len() - keys.rest().len();
                (self.is_route_current, self.unfinished) = (false, Some(Unfinished::Checking(offset)));
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Returns whether the routing has finished.
    #[inline(always)]
    fn start_routing(&mut self, exchange: CheckedExchange, message: &Message, shard: &mut ShardContext) -> bool {
        let Route { queues, extra_keys, .. } = &mut self.route;
        let input = RoutingInput { key: &self.routing_key, extra_keys, properties: message.envelope().properties };
        shard.budget.spend(2);
        let routed =
            shard.budget.run_slice(|work, end| shard.catalog.start_routing(exchange.key, input, queues, work, end));
        self.note_routed(routed)
    }

    /// The route of the last message.
    #[inline]
    pub(super) fn last_route(&self) -> &Route {
        &self.route
    }

    /// Whether the last message is a direct reply, which needs no queue.
    pub(super) fn has_reply_address(&self) -> bool {
        let input = RoutingInput { key: &self.routing_key, extra_keys: &self.route.extra_keys, properties: &[] };
        self.exchange_name.is_empty() && input.keys().any(|key| key.starts_with(direct_reply::QUEUE))
    }

    /// Takes up a route that was found earlier, for a message of a transaction.
    pub(super) fn set_route(&mut self, saved: SavedRoute) {
        let SavedRoute { queues, extra_keys, options, mandatory } = saved;
        (*queues).clone_into(&mut self.route.queues);
        (self.route.extra_keys, self.route.options, self.route.mandatory) = (extra_keys, options, mandatory);
        self.is_route_current = false;
    }
}

#[cold]
fn check_impersonator(claimed: &[u8], is_forwarding: bool, login: &Login, catalog: &Catalog) -> Result<(), Exception> {
    let authorizer = login.authorizer(catalog)?;
    let is_impersonator = !login.user.is_empty() && authorizer.has_tag("impersonator");
    if is_impersonator || (is_forwarding && authorizer.has_tag("administrator")) {
        return Ok(());
    }
    let reason = format!("user_id property set to '{}' but authenticated user was '{}'", text(claimed), login.user);
    Err(ReplyCode::PreconditionFailed.because(reason))
}
