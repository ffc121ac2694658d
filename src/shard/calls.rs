//! Calls from other threads, such as the HTTP API's, that wait for an answer.
//!
//! The caller's callback stays here, on the reactor that took the call. Only a key for it travels with the commands,
//! which therefore stay plain data.

use std::collections::VecDeque;

use crate::amqp::{Exception, ReplyCode};
use crate::catalog::{DefinitionCommand, Job, Outcome};
use crate::client::login::Login;
use crate::client::{EnqueueOutcome, EnqueueResults, FirehoseCopy, SinglePublish};
use crate::collections::{ChunkedVec, SlotMap};
use crate::context::{Command, PendingDefinition, ShardContext};
use crate::ids::{CallId, CallKey, QueueAddress, QueueKey};
use crate::logging::Actor;
use crate::message::{Message, PublishOptions};
use crate::queue::{Answer, EnqueueResult, Lease, Origin, QueueCommand, ReplyTo, Request};

pub type Callback<T> = Box<dyn FnOnce(T) + Send>;

const ANSWERED_ONCE: &str = "a call is answered once";

struct Publish {
    results: EnqueueResults,
    reply: Callback<Result<bool, Exception>>,
}

/// The answer to a publish that reaches no queue. Without a lease, its queue may have been declared on the other nodes.
fn unrouted(shard: &ShardContext) -> Result<bool, Exception> {
    if shard.lease() == Lease::Lapsed {
        let reason = "the message was refused: it reaches no queue that this node knows, and this node has no majority";
        return Err(ReplyCode::InternalError.because(reason));
    }
    Ok(false)
}

#[derive(Default)]
pub struct Calls {
    definitions: SlotMap<CallKey, (Callback<Outcome>, Option<Actor>)>,
    requests: SlotMap<CallKey, Callback<Answer>>,
    publishes: SlotMap<CallKey, Publish>,
    /// The publishes that have yet to be sent to all their queues. They take turns.
    unsent: VecDeque<(CallKey, SinglePublish)>,
}

impl Calls {
    /// Without an actor, the broker itself is behind it.
    pub fn define(
        &mut self,
        actor: Option<Actor>,
        commands: ChunkedVec<DefinitionCommand>,
        declarer: Option<u16>,
        reply: Callback<Outcome>,
    ) -> Command {
        let waiter = PendingDefinition::Call(self.definitions.insert((reply, actor)));
        Command::Define(Box::new(Job { commands, declarer, waiter }))
    }

    /// Who has asked for a change of definitions that has not been answered yet.
    pub fn actor(&self, key: CallKey) -> Option<&Actor> {
        self.definitions.get(key)?.1.as_ref()
    }

    pub fn on_defined(&mut self, key: CallKey, outcome: Outcome) {
        let (reply, _) = self.definitions.remove(key).expect(ANSWERED_ONCE);
        reply(outcome);
    }

    pub fn request(&mut self, queue: QueueKey, request: Request, reply: Callback<Answer>, reactor: u16) -> Command {
        Command::Queue(queue, QueueCommand::Request(self.reply_to(reply, reactor), request))
    }

    pub fn reply_to(&mut self, reply: Callback<Answer>, reactor: u16) -> ReplyTo {
        ReplyTo::Call(CallId { reactor, key: self.requests.insert(reply) })
    }

    pub fn on_answer(&mut self, key: CallKey, answer: Answer) {
        self.requests.remove(key).expect(ANSWERED_ONCE)(answer);
    }

    pub fn publish(
        &mut self,
        login: &Login,
        message: &Message,
        reply: Callback<Result<bool, Exception>>,
        shard: &mut ShardContext,
    ) {
        match SinglePublish::begin(message, login, shard) {
            Ok(publish) => {
                let key = self.publishes.insert(Publish { results: EnqueueResults::expect(0), reply });
                self.send_slice(key, publish, shard);
            }
            Err(error) => reply(Err(error)),
        }
    }

    pub fn enqueue(
        &mut self,
        queue: QueueAddress,
        message: Message,
        options: PublishOptions,
        reply: Callback<Result<bool, Exception>>,
        shard: &mut ShardContext,
    ) {
        let key = self.publishes.insert(Publish { results: EnqueueResults::expect(1), reply });
        let origin = Origin::Call(CallId { reactor: shard.reactor(), key });
        shard.outboxes.publish(queue, message.into(), options, origin);
    }

    pub fn send_copy(&mut self, copy: &FirehoseCopy, shard: &mut ShardContext) {
        for queue in &copy.queues {
            self.enqueue(*queue, copy.message.clone(), FirehoseCopy::OPTIONS, Box::new(drop), shard);
        }
    }

    /// A call has no connection that could be paused, so it looks at the outboxes itself.
    #[inline]
    pub fn can_continue(&self, shard: &ShardContext) -> bool {
        !self.unsent.is_empty() && !shard.outboxes.is_any_congested()
    }

    /// Gives a slice to the publish that has waited longest. False if none can go on.
    pub fn continue_next(&mut self, shard: &mut ShardContext) -> bool {
        if !self.can_continue(shard) {
            return false;
        }
        let (key, publish) = self.unsent.pop_front().expect("one can go on");
        self.send_slice(key, publish, shard);
        true
    }

    fn send_slice(&mut self, key: CallKey, mut publish: SinglePublish, shard: &mut ShardContext) {
        let origin = Origin::Call(CallId { reactor: shard.reactor(), key });
        let sent = publish.send_slice(origin, shard);
        if let Some(copy) = matches!(sent, Ok(Some(_))).then(|| publish.trace(shard)).flatten() {
            self.send_copy(&copy, shard);
        }
        match sent {
            Err(error) => return (self.publishes.remove(key).expect(ANSWERED_ONCE).reply)(Err(error)),
            Ok(Some(0)) => return (self.publishes.remove(key).expect(ANSWERED_ONCE).reply)(unrouted(shard)),
            Ok(Some(count)) => {
                self.publishes.get_mut(key).expect(ANSWERED_ONCE).results = EnqueueResults::expect(count)
            }
            Ok(None) => {}
        }
        if !publish.is_sent() {
            self.unsent.push_back((key, publish));
        }
    }

    pub fn on_enqueued(&mut self, key: CallKey, result: EnqueueResult) {
        let Some(outcome) = self.publishes.get_mut(key).expect(ANSWERED_ONCE).results.add(result) else { return };
        let refuse = |cause| Err(ReplyCode::PreconditionFailed.because(format!("the message was refused: {cause}")));
        (self.publishes.remove(key).expect(ANSWERED_ONCE).reply)(match outcome {
            EnqueueOutcome::NoTarget => Ok(false),
            EnqueueOutcome::Accepted => Ok(true),
            EnqueueOutcome::Unavailable => {
                Err(ReplyCode::InternalError.because("the message was refused: a queue that it reaches is unavailable"))
            }
            EnqueueOutcome::StoreFailed => refuse("it could not be stored"),
            EnqueueOutcome::QueueFull => refuse("a queue that it reaches is full"),
        });
    }

    pub fn is_publishing(&self) -> bool {
        !self.publishes.is_empty()
    }
}
