//! One channel: the order in which a client's operations are carried out and answered.
//!
//! A channel runs one operation at a time. While that waits for a fence, a queue or a change of definitions, the
//! channel [`is_waiting`](Channel::is_waiting), and its protocol must hold back all that the client sent after it.
//! The same holds while it has [`long_work`]. The children of this module have the operations themselves.

mod audit;
mod close;
mod commit;
mod consume;
mod declare;
mod deliver;
mod long_work;
mod publish;
mod review;
mod settle;
mod tracing;

use std::collections::VecDeque;

use self::declare::Unchanged;
use self::long_work::Work;
pub use self::review::Review;
use self::tracing::FollowedMessages;
use super::confirms::Confirms;
use super::consumers::Consumers;
use super::direct_reply::ReplyConsumer;
use super::operation::{Failure, Operation, OperationId, OperationRequest, Reply};
use super::output::Output;
use super::publisher::Publisher;
use super::release::Release;
use super::sender::Sender;
use super::transaction::Transaction;
use super::{Client, Context, limits};
use crate::amqp::{Exception, Name};
use crate::catalog::{LimitPermit, Outcome};
use crate::context::meters::{MessageStats, Stat};
use crate::context::{ChannelEvent, ReactorSet, ShardContext};
use crate::ids::{ChannelId, ConsumerKey, QueueAddress};
use crate::queue::{Answer, QueueCommand, ReplyTo, Request};

/// How many no-wait declarations may be on their way at once.
const PIPELINE_MAX: usize = 1024;
/// What an operation costs, in steps.
const OPERATION_COST: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Open,
    /// An error has closed it, and the client has yet to confirm that.
    Failed,
    /// Its connection is closing.
    Abandoned,
    /// The client is done with it, and the queues are letting go.
    Closing,
    Closed,
}

/// What the running operation needs before it can go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum WaitingFor {
    /// This many answers to the fence that comes before it.
    FenceBefore(u32),
    /// This many answers to the fence that comes after it, for an operation whose own commands no queue answers.
    FenceAfter(u32),
    Definition,
    /// The release of what this reactor's catalog had when the operation found nothing to change there.
    Release(Unchanged),
    Answer,
    /// The answer or the outcome that ends the deletion of a durable queue or exchange, which is logged.
    DurableDeletion,
    /// The answer to a consume or a get. `consumer` is absent for a get that needs no acknowledgement.
    Consumer {
        queue: QueueAddress,
        consumer: Option<ConsumerKey>,
    },
    /// The queues' results for the publishes of a commit.
    Results,
    /// Its next slice, since it is long work.
    Slice,
}

/// What an operation waits for next. With nothing, it is over and has been answered.
type Progress = Result<Option<WaitingFor>, Exception>;

pub struct Channel {
    pub stats: MessageStats,
    state: State,
    sender: Sender,
    running: Option<(OperationRequest, WaitingFor)>,
    /// The no-wait declarations that have not been answered, oldest first. They follow each other without waiting, so
    /// that they share syncs of the disk. Each has the queue that it names.
    pipeline: VecDeque<(OperationId, Option<Name>)>,
    work: Option<Work>,
    /// What it has yet to give up, once it is no longer open.
    release: Option<Box<Release>>,
    is_slice_requested: bool,
    last_queue: Option<Name>,
    /// The queue that its error is about, for the log.
    failed_queue: Option<Name>,

    publisher: Publisher,
    /// Its part of the client's unfinished bodies.
    unfinished_bytes: usize,
    confirms: Confirms,
    transaction: Option<Box<Transaction>>,

    consumers: Consumers,
    /// The consumer that had the last get. Further gets from the same queue use it again.
    last_getter: Option<ConsumerKey>,
    /// The tags of the consumers that the broker has cancelled, until the client is told.
    cancelled: Vec<Name>,
    reply_consumer: Option<Box<ReplyConsumer>>,
    followed: Option<Box<FollowedMessages>>,
    _permit: LimitPermit,
}

impl Channel {
    /// If the new channel [is waiting](Channel::is_waiting), other nodes are being asked about a limit, and it answers
    /// `operation` itself. Otherwise the protocol does.
    pub fn open(
        id: ChannelId,
        operation: OperationId,
        client: &Client,
        shard: &mut ShardContext,
    ) -> Result<Self, Exception> {
        let (permit, has_claim) = limits::admit_channel(id, &client.login, shard)?;
        let request = OperationRequest { id: operation, operation: Operation::Noop, no_wait: false };
        shard.meters.churn.channels_opened += 1;
        client.announce_channel("channel.created", id, shard);
        Ok(Self {
            stats: MessageStats::default(),
            state: State::Open,
            sender: Sender::new(id),
            running: has_claim.then_some((request, WaitingFor::Answer)),
            pipeline: VecDeque::new(),
            work: None,
            release: None,
            is_slice_requested: false,
            last_queue: None,
            failed_queue: None,
            publisher: Publisher::new(client.options.is_link),
            unfinished_bytes: 0,
            confirms: Confirms::default(),
            transaction: None,
            consumers: Consumers::default(),
            last_getter: None,
            cancelled: Vec::new(),
            reply_consumer: None,
            followed: None,
            _permit: permit,
        })
    }

    #[inline]
    pub fn id(&self) -> ChannelId {
        self.sender.channel
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        self.state == State::Open
    }

    pub fn has_failed(&self) -> bool {
        self.state == State::Failed
    }

    pub fn is_closing(&self) -> bool {
        self.state == State::Closing
    }

    /// Nothing is left of it, and its protocol can drop it.
    pub fn is_closed(&self) -> bool {
        self.state == State::Closed
    }

    #[inline]
    pub fn is_waiting(&self) -> bool {
        self.is_in_operation() || self.has_other_work()
    }

    #[inline]
    fn has_other_work(&self) -> bool {
        self.work.is_some() || self.release.is_some()
    }

    /// Whether an event could end its waiting. Long work ends in [`Channel::continue_work`].
    #[inline]
    pub fn is_in_operation(&self) -> bool {
        self.running.is_some() || !self.pipeline.is_empty()
    }

    /// Whether it can take one more no-wait declaration, even though it is waiting for earlier ones.
    pub fn can_pipeline(&self) -> bool {
        self.running.is_none() && !self.has_other_work() && self.pipeline.len() < PIPELINE_MAX
    }

    fn is_committing(&self) -> bool {
        let running = self.running.as_ref().map(|(request, waiting_for)| (&request.operation, waiting_for));
        matches!(running, Some((Operation::Commit, WaitingFor::Slice | WaitingFor::Results)))
    }

    pub fn is_transactional(&self) -> bool {
        self.transaction.is_some()
    }

    /// The last queue that it declared.
    pub fn last_queue(&self) -> Option<&Name> {
        self.last_queue.as_ref()
    }

    pub fn failed_queue(&self) -> Option<&Name> {
        self.failed_queue.as_ref()
    }

    pub fn consumers(&self) -> &Consumers {
        &self.consumers
    }

    /// How many publishes wait for their confirms, if it is in confirm mode.
    pub fn unconfirmed(&self) -> Option<usize> {
        self.confirms.is_selected().then(|| self.confirms.pending())
    }

    /// How many publishes and settlements wait for a commit, if it is in transaction mode.
    pub fn uncommitted(&self) -> Option<(usize, usize)> {
        self.transaction.as_ref().map(|transaction| transaction.uncommitted())
    }

    pub fn transaction_bytes(&self) -> usize {
        self.transaction.as_ref().map_or(0, |transaction| transaction.memory_bytes())
    }

    /// What has arrived of a body that is not whole yet.
    pub fn unfinished_bytes(&self) -> usize {
        self.unfinished_bytes
    }

    pub(super) fn unfenced_reactors(&self) -> ReactorSet {
        self.sender.unfenced()
    }

    /// Starts an operation. The channel is open, and is not waiting unless the operation can be pipelined.
    pub fn start(&mut self, request: OperationRequest, cx: &mut Context<'_, impl Output>) -> Result<(), Failure> {
        debug_assert!(self.is_open() && self.running.is_none());
        cx.shard.budget.spend(OPERATION_COST);
        let progress = if self.sender.unfenced().is_empty() {
            self.run(&request, cx)
        } else {
            Ok(Some(WaitingFor::FenceBefore(self.sender.fence(&mut cx.shard.outboxes))))
        };
        self.note_progress(request, progress, cx)
    }

    fn note_progress(
        &mut self,
        request: OperationRequest,
        progress: Progress,
        cx: &mut Context<'_, impl Output>,
    ) -> Result<(), Failure> {
        let operation = Some(request.id);
        match progress {
            Ok(Some(waiting_for)) => {
                self.running = Some((request, waiting_for));
                self.request_slice(cx);
            }
            Ok(None) => self.send_cancels(cx),
            Err(_) => {
                self.failed_queue = request.operation.queue().cloned();
                self.send_cancels(cx);
            }
        }
        progress.map(drop).map_err(|error| Failure { error, operation })
    }

    /// Carries out an operation. It is run again from the start if its queue was deleted while it waited.
    fn run(&mut self, request: &OperationRequest, cx: &mut Context<'_, impl Output>) -> Progress {
        match &request.operation {
            Operation::DeclareExchange(exchange) => self.declare_exchange(request, exchange, cx),
            Operation::CheckExchange(name) => self.check_exchange(request, name, cx),
            Operation::DeleteExchange { name, if_unused } => self.delete_exchange(request, name, *if_unused, cx),
            Operation::DeclareQueue(queue) => self.declare_queue(request, queue, cx),
            Operation::CheckQueue(name) => self.check_queue(request, name, cx),
            &Operation::DeleteQueue { ref name, if_unused, if_empty } => {
                self.delete_queue(request, name, Request::Delete { if_unused, if_empty }, cx)
            }
            Operation::Purge(name) => self.purge(name, cx),
            Operation::Bind(binding) => self.bind(request, binding, cx),
            Operation::Unbind(binding) => self.unbind(binding, cx),

            Operation::SetPrefetch { count, global } => self.set_prefetch(request, *count, *global, cx),
            Operation::Consume(consume) => self.consume(request, consume, cx),
            Operation::Cancel(tag) | Operation::Revoke(tag) => self.cancel(request, tag, cx),
            Operation::Get { queue, no_ack } => self.get(queue, *no_ack, cx),
            Operation::Recover => self.recover(request, cx),

            Operation::SelectConfirms => self.select_confirms(request, cx),
            Operation::SelectTransactions => self.select_transactions(request, cx),
            Operation::Commit => self.commit(request, cx),
            Operation::Rollback => self.roll_back(request, cx),
            Operation::Noop => self.reply(request, Reply::Done, cx),
            Operation::Close => self.close(cx),
        }
    }

    /// Ends an operation.
    fn reply(&mut self, request: &OperationRequest, reply: Reply<'_>, cx: &mut Context<'_, impl Output>) -> Progress {
        if !request.no_wait {
            // The client takes a reply to mean that all before it has been dealt with.
            self.flush_confirms(&mut cx.output);
            cx.output.reply(request.id, reply);
        }
        Ok(None)
    }

    fn ask(&self, queue: QueueAddress, request: Request, cx: &mut Context<'_, impl Output>) {
        cx.shard.outboxes.send_to_queue(queue, QueueCommand::Request(ReplyTo::Channel(self.id()), request));
    }

    #[inline]
    fn count(&mut self, stat: Stat, count: u64, cx: &mut Context<'_, impl Output>) {
        self.stats.add(stat, count);
        cx.shard.meters.count(cx.client.login.vhost, stat, count);
    }

    #[inline(always)]
    pub fn on_event(&mut self, event: ChannelEvent, cx: &mut Context<'_, impl Output>) -> Result<(), Failure> {
        match event {
            ChannelEvent::Deliver(consumer, delivery) => self.deliver(consumer, delivery, cx),
            ChannelEvent::Enqueued(numbers, result) if self.transaction.is_none() => {
                self.on_enqueued(numbers, result, cx)
            }
            other => return self.on_rare_event(other, cx),
        }
        Ok(())
    }

    #[inline(never)]
    fn on_rare_event(&mut self, event: ChannelEvent, cx: &mut Context<'_, impl Output>) -> Result<(), Failure> {
        let unprompted = |error| Failure { error, operation: None };
        match event {
            ChannelEvent::Deliver(..) => unreachable!("a delivery is no rare event"),
            ChannelEvent::Enqueued(numbers, result) => {
                self.on_enqueued(numbers, result, cx);
                if self.confirms.pending() == 0 && matches!(self.running, Some((_, WaitingFor::Results))) {
                    self.resume(cx, |this, request, _, cx| this.commit(request, cx))
                } else {
                    Ok(())
                }
            }
            ChannelEvent::Fenced => self.resume(cx, Self::on_fenced),
            ChannelEvent::Answer(answer) => {
                self.resume(cx, |this, request, waited_for, cx| this.on_answer(request, waited_for, answer, cx))
            }
            ChannelEvent::Defined(outcome) => {
                self.resume(cx, |this, request, waited_for, cx| this.on_defined(request, waited_for, *outcome, cx))
            }
            ChannelEvent::PipelinedDefined(outcome) => self.on_pipelined(*outcome),
            ChannelEvent::DirectReply(reply) => self.on_direct_reply(reply, cx).map_err(unprompted),
            ChannelEvent::Consumer(..) | ChannelEvent::Woken if !self.is_open() => Ok(()),
            ChannelEvent::Consumer(consumer, event) => self.on_consumer_event(consumer, event, cx).map_err(unprompted),
            ChannelEvent::Woken => {
                self.consumers.on_woken(&mut self.sender, &mut cx.shard.outboxes);
                Ok(())
            }
        }
    }

    /// Takes the running operation a step further.
    fn resume<'a, O: Output>(
        &mut self,
        cx: &mut Context<'a, O>,
        step: impl FnOnce(&mut Self, &OperationRequest, WaitingFor, &mut Context<'a, O>) -> Progress,
    ) -> Result<(), Failure> {
        let (request, waited_for) = self.running.take().expect("a channel gets only the answers that it waits for");
        let progress = step(self, &request, waited_for, cx);
        self.note_progress(request, progress, cx)
    }

    fn on_fenced(
        &mut self,
        request: &OperationRequest,
        waited_for: WaitingFor,
        cx: &mut Context<'_, impl Output>,
    ) -> Progress {
        let is_close = matches!(request.operation, Operation::Close);
        match (waited_for, self.state) {
            (WaitingFor::FenceBefore(count @ 2..), _) => Ok(Some(WaitingFor::FenceBefore(count - 1))),
            (WaitingFor::FenceAfter(count @ 2..), _) => Ok(Some(WaitingFor::FenceAfter(count - 1))),
            (WaitingFor::FenceBefore(_), State::Open) => self.run(request, cx),
            (WaitingFor::FenceAfter(_), State::Open) => self.reply(request, Reply::Done, cx),
            (WaitingFor::FenceAfter(_), State::Closing) => {
                self.state = State::Closed;
                self.reply(request, Reply::Done, cx)
            }
            // The client's close and ours have crossed, and each needs its answer.
            (WaitingFor::FenceBefore(_), State::Failed) if is_close => self.reply(request, Reply::Done, cx),
            (WaitingFor::FenceBefore(_) | WaitingFor::FenceAfter(_), _) => Ok(None),
            _ => unreachable!("a channel that has sent a fence waits for it"),
        }
    }

    fn on_answer(
        &mut self,
        request: &OperationRequest,
        waited_for: WaitingFor,
        answer: Answer,
        cx: &mut Context<'_, impl Output>,
    ) -> Progress {
        if let WaitingFor::Consumer { queue, consumer } = waited_for {
            return self.on_consumer_answer(request, queue, consumer, answer, cx);
        }
        audit::on_answer(&request.operation, waited_for, &answer, cx.client, cx.shard);
        match (&request.operation, &answer) {
            (Operation::DeleteQueue { name, .. }, _) => cx.client.report_deleting(name, false, cx.shard),
            (Operation::Purge(name), Answer::Removed(count)) => cx.client.announce_purge(name, *count, cx.shard),
            _ => {}
        }
        match (answer, &request.operation) {
            _ if !self.is_open() => Ok(None),
            (Answer::Refused(error), _) => Err(error),
            (Answer::Gone, _) => self.run(request, cx),
            (Answer::Done, Operation::Cancel(tag) | Operation::Revoke(tag)) => self.on_cancel_done(request, tag, cx),
            // The claim that it made when it opened.
            (Answer::Done, Operation::Noop) => self.reply(request, Reply::Done, cx),
            (Answer::Removed(count), _) => self.reply(request, Reply::Removed(count), cx),
            (answer, _) => self.on_queue_counted(request, answer, cx),
        }
    }

    fn on_pipelined(&mut self, outcome: Outcome) -> Result<(), Failure> {
        let (operation, queue) = self.pipeline.pop_front().unzip();
        if outcome.is_err() {
            self.failed_queue = queue.flatten();
        }
        debug_assert!(operation.is_some(), "an outcome came for no declaration");
        outcome.map(drop).map_err(|refusal| Failure { error: refusal.error, operation })
    }
}
