//! The audit lines of a client's purges and deletions. They are logged when the answer comes, even if the channel has
//! closed meanwhile.

use super::WaitingFor;
use crate::amqp::{Name, ReplyCode};
use crate::catalog::Outcome;
use crate::client::Client;
use crate::client::operation::Operation;
use crate::context::ShardContext;
use crate::logging::{Actor, Via, audit, target};
use crate::queue::Answer;

#[derive(Default)]
struct Details<'a> {
    queue: Option<&'a Name>,
    exchange: Option<&'a Name>,
    messages: Option<u64>,
    /// These two are for a request that is in doubt.
    request: Option<&'a str>,
    error: Option<&'a str>,
}

fn log(client: &Client, event: &str, details: Details<'_>) {
    let (user, options) = (client.login.user.clone(), &client.options);
    audit!(
        target: target::AUDIT_OF_CLIENTS,
        Actor { user, has_token: client.login.token.is_some(), via: Via::Amqp, from: Some(options.from), cause: None },
        event,
        vhost = client.vhost_name.to_string(),
        queue = details.queue.map(Name::to_string),
        exchange = details.exchange.map(Name::to_string),
        messages = details.messages,
        request = details.request,
        error = details.error,
        connection = &*options.connection_name,
        connection_name = options.own_name.as_ref().map(Name::to_string),
    );
}

pub(super) fn on_answer(
    operation: &Operation,
    waited_for: WaitingFor,
    answer: &Answer,
    client: &Client,
    shard: &ShardContext,
) {
    let (event, request, queue) = match (operation, waited_for) {
        (Operation::Purge(name), _) => ("queue.purged", "queue.purge", Some(name)),
        (Operation::DeleteQueue { name, .. }, WaitingFor::DurableDeletion) => {
            ("queue.deleted", "queue.delete", Some(name))
        }
        _ => return,
    };
    let error = match answer {
        Answer::Removed(count) => {
            return log(client, event, Details { queue, messages: Some(*count), ..Details::default() });
        }
        // Only between nodes can the answer to something that was done get lost.
        _ if shard.cluster.is_none() => return,
        Answer::Gone if waited_for == WaitingFor::DurableDeletion => "the queue has gone",
        Answer::Refused(error) if matches!(error.code, ReplyCode::NotFound | ReplyCode::InternalError) => {
            &*error.reason
        }
        _ => return,
    };
    log(
        client,
        "request.in_doubt",
        Details { queue, request: Some(request), error: Some(error), ..Details::default() },
    );
}

pub(super) fn on_defined(operation: &Operation, waited_for: WaitingFor, outcome: &Outcome, client: &Client) {
    let (Operation::DeleteExchange { name, .. }, WaitingFor::DurableDeletion) = (operation, waited_for) else { return };
    let details = Details { exchange: Some(name), ..Details::default() };
    match outcome {
        Ok(_) => log(client, "exchange.deleted", details),
        Err(refusal) if refusal.may_take_effect() => {
            let (request, error) = (Some("exchange.delete"), Some(&*refusal.error.reason));
            log(client, "request.in_doubt", Details { request, error, ..details });
        }
        Err(_) => {}
    }
}
