//! Publishes one message without a channel, for the HTTP API.

use super::direct_reply;
use super::login::Login;
use super::publisher::{COLD_TARGET_COST, Publisher, Route};
use crate::amqp::{Exception, ReplyCode};
use crate::context::ShardContext;
use crate::context::meters::Stat;
use crate::message::{Message, PublishedProperties};
use crate::queue::Origin;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Routing,
    Routed,
    /// The index of the next queue in the route.
    Sending(usize),
    Sent,
}

pub struct SinglePublish {
    publisher: Publisher,
    login: Login,
    message: Message,
    stage: Stage,
}

impl SinglePublish {
    /// Checks a message, which has its properties as a client would send them. Nothing is sent yet.
    pub fn begin(given: &Message, login: &Login, shard: &mut ShardContext) -> Result<Self, Exception> {
        let (envelope, mut publisher) = (given.envelope(), Publisher::default());
        publisher.begin(envelope.exchange, envelope.routing_key, true, false);
        publisher.check_access(login, &shard.catalog)?;
        // There is no connection to block, and the caller should not wait without an end.
        let alarms = shard.backpressure.alarms;
        // Only the broker itself has the empty name, and its event of an alarm comes when that has begun.
        if alarms.any() && !(login.user.is_empty() && envelope.routing_key.starts_with(b"alarm.")) {
            return Err(ReplyCode::PreconditionFailed.because(format!("publishing is blocked: {}", alarms.reason())));
        }
        let properties = PublishedProperties::parse(envelope.properties)
            .map_err(|error| ReplyCode::PreconditionFailed.because(format!("invalid properties: {error}")))?;
        let mut partial = publisher.start_message(properties, None, given.body().len() as u64, login, shard)?;
        partial.append(given.body());
        shard.budget.spend(given.body().len() / 512);
        let message = partial.finish();
        let stage = if publisher.route(&message, login, shard)? { Stage::Routed } else { Stage::Routing };
        Ok(Self { publisher, login: login.clone(), message, stage })
    }

    pub fn is_sent(&self) -> bool {
        self.stage == Stage::Sent
    }

    /// Goes on routing the message, or sending it. The slice that sends the first copy returns how many results
    /// `origin` will get in all, which is none if the message is unroutable.
    pub fn send_slice(&mut self, origin: Origin, shard: &mut ShardContext) -> Result<Option<usize>, Exception> {
        let (mut next, results) = match self.stage {
            Stage::Routing => {
                if self.publisher.continue_routing(&self.message, &self.login, shard)? {
                    self.stage = Stage::Routed;
                }
                return Ok(None);
            }
            Stage::Routed => (0, Some(self.begin_sending(origin, shard))),
            Stage::Sending(next) => (next, None),
            Stage::Sent => unreachable!("a publish that has been sent gets no slice"),
        };
        let (&Route { ref queues, options, .. }, slice) = (self.publisher.last_route(), shard.budget.begin_slice());
        while next < queues.len() && shard.budget.is_within(slice) {
            shard.outboxes.publish(queues[next], self.message.clone().into(), options, origin);
            shard.budget.spend(COLD_TARGET_COST);
            next += 1;
        }
        self.stage = if next < queues.len() { Stage::Sending(next) } else { Stage::Sent };
        Ok(results)
    }

    /// Sends the direct replies, and returns how many targets there are with the queues.
    fn begin_sending(&self, origin: Origin, shard: &mut ShardContext) -> usize {
        let (Route { queues, extra_keys, .. }, vhost) = (self.publisher.last_route(), self.login.vhost);
        let replies = direct_reply::send_to_addresses(
            &self.message,
            extra_keys,
            vhost,
            origin,
            shard,
            |reactor, command, outboxes| outboxes.send(reactor, command),
        );
        shard.budget.spend(replies);
        if queues.len() + replies == 0 {
            shard.meters.count(vhost, Stat::ReturnedUnroutable, 1);
        }
        queues.len() + replies
    }
}
