//! From a publish's frames to mail for its queues.

use std::io::Write;
use std::mem;

use super::{Channel, reply_to};
use crate::amqp::frame::{BASIC_CLASS, ContentHeader};
use crate::amqp::method::BasicPublish;
use crate::amqp::{Exception, Properties, ReplyCode, text};
use crate::broker::mail::{Mail, Origin};
use crate::broker::meters::Event;
use crate::broker::rewrite;
use crate::broker::session::{Context, malformed};
use crate::catalog::{Address, Destination, Right};
use crate::collections::Key;
use crate::message::{Draft, Envelope, Message};
use crate::queue::Traits;

#[derive(Default)]
enum Incoming {
    #[default]
    Nothing,
    Header,
    Body(Draft),
}

/// The publish that is arriving, which is also the memory of the last: most channels publish to one place.
#[derive(Default)]
pub struct Publisher {
    incoming: Incoming,
    exchange_name: Vec<u8>,
    routing_key: Vec<u8>,
    route: Route,
    /// The catalog version at which the exchange was found and allowed. Zero if it has not been.
    checked_at: u64,
    exchange: Key,
    checks_topics: bool,
    /// The queues of `route` hold for the next message with the same key.
    is_routed: bool,
}

/// Where one message goes, and on what terms.
#[derive(Clone, Default)]
pub struct Route {
    pub queues: Vec<Destination>,
    pub more_keys: Vec<u8>,
    pub traits: Traits,
    pub mandatory: bool,
}

impl Publisher {
    #[inline]
    pub fn is_receiving(&self) -> bool {
        !matches!(self.incoming, Incoming::Nothing)
    }

    #[cold]
    pub fn unexpected(&self, got: &str) -> Exception {
        let expected = match self.incoming {
            Incoming::Nothing => "a method",
            Incoming::Header => "a content header",
            Incoming::Body(_) => "a content body",
        };
        ReplyCode::UnexpectedFrame.because(format!("expected {expected}, got {got}"))
    }

    #[inline]
    pub fn begin(&mut self, publish: BasicPublish<'_>) {
        if !is_same(&self.exchange_name, publish.exchange) {
            publish.exchange.clone_into(&mut self.exchange_name);
            self.checked_at = 0;
        }
        if !is_same(&self.routing_key, publish.routing_key) {
            publish.routing_key.clone_into(&mut self.routing_key);
            self.is_routed = false;
        }
        (self.route.mandatory, self.route.traits.immediate) = (publish.mandatory, publish.immediate);
        self.incoming = Incoming::Header;
    }

    #[inline]
    fn find_queues(&mut self, properties: &[u8], cx: &mut Context<'_>) -> Result<(), Exception> {
        if self.checked_at != cx.core.catalog.version {
            let guard = cx.guard()?;
            guard.exchange(Right::Write, &self.exchange_name)?;
            self.exchange = guard.catalog.publishable(guard.vhost, &self.exchange_name)?;
            self.checks_topics = guard.limits_topics(&self.exchange_name);
            (self.checked_at, self.is_routed) = (cx.core.catalog.version, false);
        }
        let Route { queues, more_keys, .. } = &mut self.route;
        if !self.is_routed || !more_keys.is_empty() {
            let address = Address { key: &self.routing_key, more_keys, properties };
            if self.checks_topics {
                address.keys().try_for_each(|key| cx.guard()?.topic(Right::Write, &self.exchange_name, key))?;
            }
            self.is_routed = cx.core.catalog.route(self.exchange, address, queues) && more_keys.is_empty();
            cx.core.spent += 2;
        }
        Ok(())
    }
}

/// Comparing two empty slices through `memcmp` is slow on some processors, since their pointers dangle.
#[inline]
fn is_same(a: &[u8], b: &[u8]) -> bool {
    a.len() == b.len() && (a.is_empty() || a == b)
}

impl Channel {
    #[inline]
    pub(super) fn on_header(&mut self, payload: &[u8], cx: &mut Context<'_>) -> Result<(), Exception> {
        if !matches!(self.publisher.incoming, Incoming::Header) {
            return Err(self.publisher.unexpected("a content header"));
        }
        let header = ContentHeader::parse(payload).map_err(malformed)?;
        if header.class != BASIC_CLASS {
            return Err(self.publisher.unexpected(&format!("one for class {}", header.class)));
        }
        let properties = Properties::parse(header.properties).map_err(malformed)?;
        if let Some(claimed) = properties.user_id.filter(|claimed| **claimed != *cx.link.user) {
            check_impersonator(claimed, cx)?;
        }
        let reply_to = match properties.reply_to {
            Some(reply_to::QUEUE) => Some(reply_to::address(self.reply_consumer.as_ref())?),
            _ => None,
        };
        let Publisher { exchange_name, routing_key, route, .. } = &mut self.publisher;
        let immediate = route.traits.immediate;
        route.traits = rewrite::traits(&properties)?;
        route.traits.immediate = immediate;
        let envelope =
            Envelope { exchange: exchange_name, routing_key, hidden_keys: &[], properties: header.properties };
        let draft = cx.core.scratch.draft(envelope, &properties, reply_to, header.body_size, &mut route.more_keys)?;
        self.continue_with(draft, cx)
    }

    #[inline]
    pub(super) fn on_body(&mut self, payload: &[u8], cx: &mut Context<'_>) -> Result<(), Exception> {
        let mut draft = match mem::take(&mut self.publisher.incoming) {
            Incoming::Body(draft) => draft,
            // Some clients send an empty frame for an empty body.
            Incoming::Nothing if payload.is_empty() => return Ok(()),
            other => {
                self.publisher.incoming = other;
                return Err(self.publisher.unexpected("a content body"));
            }
        };
        if payload.len() > draft.missing() {
            return Err(ReplyCode::FrameError.because("the body is longer than its content header announced"));
        }
        draft.append(payload);
        cx.core.spent += payload.len() / 512;
        self.continue_with(draft, cx)
    }

    #[inline]
    fn continue_with(&mut self, draft: Draft, cx: &mut Context<'_>) -> Result<(), Exception> {
        if draft.missing() > 0 {
            self.publisher.incoming = Incoming::Body(draft);
            return Ok(());
        }
        self.publisher.incoming = Incoming::Nothing;
        let message = draft.finish();
        self.publisher.find_queues(message.envelope().properties, cx)?;
        self.traffic.add(Event::Published, 1);
        cx.core.count_publish(
            cx.link.vhost,
            self.publisher.exchange,
            message.body().len(),
            self.publisher.route.queues.len(),
        );
        if let Some(transaction) = &mut self.transaction {
            return transaction.stage(message, self.publisher.route.clone());
        }
        let route = mem::take(&mut self.publisher.route);
        self.dispatch(message, &route, cx);
        self.publisher.route = route;
        Ok(())
    }

    /// Sends a message to its queues, and notes the receipts that they owe.
    #[inline]
    pub(super) fn dispatch(&mut self, message: Message, route: &Route, cx: &mut Context<'_>) {
        let Route { queues, traits, mandatory, .. } = route;
        let may_be_reply = (queues.is_empty() || !route.more_keys.is_empty()) && message.envelope().exchange.is_empty();
        let is_tracked =
            self.confirms.is_on() || self.transaction.is_some() || traits.immediate || (may_be_reply && *mandatory);
        let number = if is_tracked { self.next_receipt(cx) } else { 0 };
        let origin = Origin::Channel(self.id, number);
        let replies = if may_be_reply { self.send_replies(&message, &route.more_keys, origin, cx) } else { 0 };

        if queues.len() + replies == 0 {
            return self.on_unroutable(&message, route, number, cx);
        }
        if is_tracked {
            let code = if traits.immediate { ReplyCode::NoConsumers } else { ReplyCode::NoRoute };
            let is_returnable = traits.immediate || (*mandatory && queues.is_empty());
            self.confirms.expect(number, queues.len() + replies, is_returnable.then(|| (message.clone(), code)));
        }
        let Some((last, others)) = queues.split_last() else { return };
        for queue in others {
            self.send_to(*queue, message.clone(), *traits, origin, cx);
        }
        self.send_to(*last, message, *traits, origin, cx);
    }

    #[inline(always)]
    fn send_to(&mut self, queue: Destination, message: Message, traits: Traits, origin: Origin, cx: &mut Context<'_>) {
        self.post(queue.reactor, Mail::Publish { queue: queue.key, message, traits, origin }, cx.core);
        cx.link.affinity.count(queue.reactor, cx.core.post.reactor);
        if queue.reactor != cx.core.post.reactor && cx.core.post.is_congested(queue.reactor) && !cx.link.is_throttled {
            cx.link.is_throttled = true;
            cx.link.pauses += 1;
            cx.core.throttled.push(cx.link.id);
        }
    }

    #[cold]
    fn on_unroutable(&mut self, message: &Message, route: &Route, number: u64, cx: &mut Context<'_>) {
        if route.mandatory || route.traits.immediate {
            self.count(Event::ReturnedUnroutable, cx);
            self.send_return(message, if route.mandatory { ReplyCode::NoRoute } else { ReplyCode::NoConsumers }, cx);
        } else {
            self.count(Event::DroppedUnroutable, cx);
            let dropped = cx.core.meters.note_drop(cx.core.now, cx.link.vhost, "unroutable", message.envelope());
            // Writing to a vector cannot fail.
            let _ = write!(dropped.sender, "{} on {}", cx.link.user, cx.link.name);
        }
        self.confirm(number, self.confirms.is_settled(), cx);
    }
}

#[cold]
fn check_impersonator(claimed: &[u8], cx: &Context<'_>) -> Result<(), Exception> {
    if cx.core.catalog.users.get(&cx.link.user).is_some_and(|user| user.has_tag("impersonator")) {
        return Ok(());
    }
    let reason = format!("user_id property set to '{}' but authenticated user was '{}'", text(claimed), cx.link.user);
    Err(ReplyCode::PreconditionFailed.because(reason))
}
