//! A channel's part in declaring, binding, purging and deleting. The checks are in [`topology`].
//!
//! An operation that finds nothing to change is answered from this reactor's catalog. In a cluster, what it found there
//! may not have reached every node yet, and the client would take the reply to mean that it has. So the reply first
//! waits for that to be *released*, as `docs/peer-protocol.md` defines it under "Leases".

use super::{Channel, Progress, WaitingFor, audit};
use crate::amqp::{Exception, Name};
use crate::catalog::{Definition, DefinitionCommand, Outcome};
use crate::client::operation::{Operation, OperationRequest, Reply};
use crate::client::output::Output;
use crate::client::topology::{self, BindRequest, DeclaredQueue, ExchangeRequest, QueueRequest, Topology};
use crate::client::{Context, RESTORE_EXCHANGE, direct_reply};
use crate::context::{DirectReplyContent, PendingDefinition};
use crate::ids::QueueAddress;
use crate::queue::{Answer, Lease, Request};

/// What an operation has found that leaves it nothing to change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Unchanged {
    /// The exchange or the binding to add is there.
    Present,
    PresentQueue(QueueAddress),
    /// What it would delete is not there.
    Missing,
    /// The same, in a catalog that may be out of date, since the node had no lease.
    SeemsMissing,
}

impl<O> Context<'_, O> {
    pub(super) fn topology(&self) -> Result<Topology<'_>, Exception> {
        Ok(Topology { authorizer: self.authorizer()?, owner: Some(self.client.owner()), resolves_shards: true })
    }
}

impl Channel {
    fn define(&self, command: DefinitionCommand, cx: &mut Context<'_, impl Output>) -> Progress {
        cx.shard.outboxes.define(command, PendingDefinition::Channel(self.id()));
        Ok(Some(WaitingFor::Definition))
    }

    fn put(
        &mut self,
        request: &OperationRequest,
        definition: Definition,
        cx: &mut Context<'_, impl Output>,
    ) -> Progress {
        if !request.no_wait {
            return self.define(DefinitionCommand::Put(definition), cx);
        }
        self.pipeline.push_back((request.id, request.operation.queue().cloned()));
        cx.shard.outboxes.define(DefinitionCommand::Put(definition), PendingDefinition::Pipeline(self.id()));
        Ok(None)
    }

    fn leave_unchanged(
        &mut self,
        request: &OperationRequest,
        found: Unchanged,
        cx: &mut Context<'_, impl Output>,
    ) -> Progress {
        let is_released = cx.shard.cluster.as_ref().is_none_or(|cluster| cluster.is_catalog_released());
        let awaited = match (found, cx.shard.lease()) {
            (Unchanged::Missing, Lease::Lapsed) => Unchanged::SeemsMissing,
            // Clients begin with redeclares, and could otherwise not use the queues of a node that is cut off.
            (_, Lease::Lapsed) => return self.finish_unchanged(request, found, cx),
            _ if is_released => return self.finish_unchanged(request, found, cx),
            _ => found,
        };
        cx.shard.outboxes.await_release(PendingDefinition::Channel(self.id()));
        Ok(Some(WaitingFor::Release(awaited)))
    }

    fn finish_unchanged(
        &mut self,
        request: &OperationRequest,
        found: Unchanged,
        cx: &mut Context<'_, impl Output>,
    ) -> Progress {
        match (found, &request.operation) {
            (Unchanged::PresentQueue(queue), _) => {
                self.ask(queue, Request::Count, cx);
                Ok(Some(WaitingFor::Answer))
            }
            (Unchanged::SeemsMissing, _) => self.run(request, cx),
            (_, Operation::DeleteQueue { .. }) => self.reply(request, Reply::Removed(0), cx),
            _ => self.reply(request, Reply::Done, cx),
        }
    }

    pub(super) fn on_defined(
        &mut self,
        request: &OperationRequest,
        waited_for: WaitingFor,
        outcome: Outcome,
        cx: &mut Context<'_, impl Output>,
    ) -> Progress {
        audit::on_defined(&request.operation, waited_for, &outcome, cx.client);
        if let WaitingFor::Release(found) = waited_for
            && self.is_open()
        {
            return match (outcome, found) {
                (Ok(_), _) => self.finish_unchanged(request, found, cx),
                // The lease has lapsed meanwhile, so a redeclare need no longer wait.
                (Err(_), Unchanged::Present | Unchanged::PresentQueue(_)) if cx.shard.lease() == Lease::Lapsed => {
                    self.finish_unchanged(request, found, cx)
                }
                (Err(refusal), _) => Err(refusal.error),
            };
        }
        match (outcome, &request.operation) {
            _ if !self.is_open() => Ok(None),
            (Err(refusal), _) => Err(refusal.error),
            // Another channel declared it first, so it may have messages.
            (Ok(false), Operation::DeclareQueue(_)) => self.run(request, cx),
            (Ok(true), Operation::DeclareQueue(_)) => {
                self.on_queue_counted(request, Answer::Counts { messages: 0, consumers: 0 }, cx)
            }
            (Ok(_), _) => self.reply(request, Reply::Done, cx),
        }
    }

    pub(super) fn declare_exchange(
        &mut self,
        request: &OperationRequest,
        exchange: &ExchangeRequest,
        cx: &mut Context<'_, impl Output>,
    ) -> Progress {
        match cx.topology()?.declare_exchange(exchange)? {
            Some(definition) => self.put(request, definition, cx),
            None => self.leave_unchanged(request, Unchanged::Present, cx),
        }
    }

    pub(super) fn check_exchange(
        &mut self,
        request: &OperationRequest,
        name: &[u8],
        cx: &mut Context<'_, impl Output>,
    ) -> Progress {
        cx.topology()?.check_exchange(name)?;
        self.reply(request, Reply::Done, cx)
    }

    pub(super) fn delete_exchange(
        &mut self,
        request: &OperationRequest,
        name: &[u8],
        if_unused: bool,
        cx: &mut Context<'_, impl Output>,
    ) -> Progress {
        match cx.topology()?.delete_exchange(name, if_unused)? {
            Some(command) => {
                let exchange = cx.shard.catalog.exchange_named(&cx.client.vhost_name, name);
                let is_durable = exchange.is_some_and(|it| it.definition.flags.durable);
                let waiting_for = self.define(command, cx)?;
                Ok(if is_durable { Some(WaitingFor::DurableDeletion) } else { waiting_for })
            }
            None => self.leave_unchanged(request, Unchanged::Missing, cx),
        }
    }

    pub(super) fn declare_queue(
        &mut self,
        request: &OperationRequest,
        queue: &QueueRequest,
        cx: &mut Context<'_, impl Output>,
    ) -> Progress {
        if queue.name.starts_with(direct_reply::QUEUE) {
            return self.check_reply_address(request, &queue.name, cx);
        }
        topology::check_not_reserved("queue", &queue.name)?;
        let name = if queue.name.is_empty() { cx.shard.secrets.name("amq.gen") } else { queue.name.clone() };
        let declared = cx.topology()?.declare_queue(&name, queue)?;
        cx.shard.meters.churn.queues_declared += 1;
        self.last_queue = Some(name);
        match declared {
            DeclaredQueue::Existing(address) => self.leave_unchanged(request, Unchanged::PresentQueue(address), cx),
            DeclaredQueue::New(definition) => {
                if queue.exclusive {
                    cx.client.note_exclusive_queue(cx.shard);
                }
                self.put(request, definition, cx)
            }
        }
    }

    pub(super) fn check_queue(
        &mut self,
        request: &OperationRequest,
        name: &Name,
        cx: &mut Context<'_, impl Output>,
    ) -> Progress {
        if name.starts_with(direct_reply::QUEUE) {
            return self.check_reply_address(request, name, cx);
        }
        let queue = cx.topology()?.check_queue(name)?;
        self.last_queue = Some(name.clone());
        self.ask(queue, Request::Count, cx);
        Ok(Some(WaitingFor::Answer))
    }

    /// Declaring a direct reply-to address tells whether its requester is still there.
    fn check_reply_address(
        &mut self,
        request: &OperationRequest,
        name: &[u8],
        cx: &mut Context<'_, impl Output>,
    ) -> Progress {
        if name == direct_reply::QUEUE {
            return self.reply(request, Reply::Queue { name, messages: 0, consumers: 1 }, cx);
        }
        let probe = || DirectReplyContent::Probe(self.id());
        let Some((reactor, command)) = direct_reply::command_for(name, cx.client.login.vhost, probe, cx.shard) else {
            return Err(cx.topology()?.missing("queue", name));
        };
        cx.shard.outboxes.send(reactor, command);
        Ok(Some(WaitingFor::Answer))
    }

    /// Ends the declare of a queue or of a reply address.
    pub(super) fn on_queue_counted(
        &mut self,
        request: &OperationRequest,
        answer: Answer,
        cx: &mut Context<'_, impl Output>,
    ) -> Progress {
        let name = match &request.operation {
            Operation::DeclareQueue(queue) if queue.name.is_empty() => {
                self.last_queue.clone().expect("it has been named")
            }
            Operation::DeclareQueue(QueueRequest { name, .. }) | Operation::CheckQueue(name) => name.clone(),
            other => unreachable!("{answer:?} is no answer to {other:?}"),
        };
        match answer {
            Answer::Counts { messages, consumers } => {
                self.reply(request, Reply::Queue { name: &name, messages, consumers }, cx)
            }
            _ => Err(cx.topology()?.missing("queue", &name)),
        }
    }

    pub(super) fn delete_queue(
        &mut self,
        request: &OperationRequest,
        name: &[u8],
        deletion: Request,
        cx: &mut Context<'_, impl Output>,
    ) -> Progress {
        let Some(queue) = cx.topology()?.queue_to_delete(name)? else {
            return self.leave_unchanged(request, Unchanged::Missing, cx);
        };
        cx.client.report_deleting(name, true, cx.shard);
        self.ask(queue, deletion, cx);
        let is_durable = cx.shard.catalog.queues.get(queue.key).is_some_and(|it| it.definition.is_stored());
        Ok(Some(if is_durable { WaitingFor::DurableDeletion } else { WaitingFor::Answer }))
    }

    pub(super) fn purge(&mut self, name: &[u8], cx: &mut Context<'_, impl Output>) -> Progress {
        self.ask(cx.topology()?.queue_to_purge(name)?, Request::Purge, cx);
        Ok(Some(WaitingFor::Answer))
    }

    pub(super) fn bind(
        &mut self,
        request: &OperationRequest,
        binding: &BindRequest,
        cx: &mut Context<'_, impl Output>,
    ) -> Progress {
        if *binding.source == *RESTORE_EXCHANGE && !binding.to_exchange {
            let queue = cx.topology()?.queue_to_restore(&binding.destination)?;
            self.publisher.restore_to(queue, binding.destination.clone());
            return self.reply(request, Reply::Done, cx);
        }
        let binding = cx.topology()?.binding(binding)?;
        // In a cluster, a job would fail without a lease.
        if cx.shard.cluster.is_some() && cx.shard.catalog.has_binding(&binding) {
            return self.leave_unchanged(request, Unchanged::Present, cx);
        }
        self.put(request, Definition::Binding(binding), cx)
    }

    pub(super) fn unbind(&mut self, binding: &BindRequest, cx: &mut Context<'_, impl Output>) -> Progress {
        self.define(DefinitionCommand::Delete(Definition::Binding(cx.topology()?.binding(binding)?)), cx)
    }
}
