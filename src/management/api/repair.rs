//! The routes that find, move, discard and redrive messages. Each request does a stretch, on the node that has the queue.

use axum::http::StatusCode;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, Value, json};

use super::messages::PayloadFormat;
use super::request::ApiRequest;
use super::{gather, peek, queues};
use crate::amqp::Name;
use crate::catalog::Right;
use crate::ids::QueueAddress;
use crate::logging::audit;
use crate::management::groups;
use crate::management::http::error::{Error, Reply, Result, ok};
use crate::management::http::input::Input;
use crate::management::peers::question::{Repair, Topic};
use crate::management::repair::task::{self, Action, Cursor, Progress};
use crate::management::repair::{Found, ServedQueue};
use crate::message::Filter;
use crate::queue::MessageState;

/// A request may have to fit in a frame to the queue's node.
const BODY_MAX: usize = 256 << 10;
const COUNT: usize = 100;
const COUNT_MAX: usize = 1000;
/// An answer takes no more messages once it has this much.
const BYTES_MAX: usize = 1 << 20;

impl Repair {
    /// Any other is refused. A misspelt `match` would otherwise move every message.
    fn fields(self) -> &'static [&'static str] {
        match self {
            Self::Find => &["match", "cursor", "count", "truncate", "encoding"],
            Self::Move => &["match", "cursor", "destination"],
            Self::Discard | Self::Redrive => &["match", "cursor"],
        }
    }
}

/// A request that has been checked.
struct Order {
    source: QueueAddress,
    filter: Filter,
    cursor: Option<Cursor>,
    destination: Name,
    count: usize,
    format: PayloadFormat,
}

fn conditions(input: &Input) -> Result<Vec<String>> {
    match input.get("match") {
        None => Ok(Vec::new()),
        Some(Value::String(condition)) => Ok(vec![condition.clone()]),
        Some(list) => {
            serde::Deserialize::deserialize(list).map_err(|_| Error::bad("'match' must be a list of strings"))
        }
    }
}

/// It needs what the gets and the publishes would need: to read the queue, and to write to the default exchange.
fn check_permissions(request: &ApiRequest, repair: Repair) -> Result<QueueAddress> {
    let source = queues::find_readable(request)?;
    if matches!(repair, Repair::Move | Repair::Redrive) {
        request.check(|topology| topology.authorizer.exchange(Right::Write, b""))?;
    }
    Ok(source)
}

fn read_order(request: &ApiRequest, repair: Repair, input: &Input) -> Result<Order> {
    let source = check_permissions(request, repair)?;
    if let Some(field) = input.0.keys().find(|field| !repair.fields().contains(&field.as_str())) {
        let field = &field[..field.floor_char_boundary(60)];
        return Err(Error::bad(format!("there is no field '{field}'; there are {}", repair.fields().join(", "))));
    }
    let (conditions, count) = (conditions(input)?, input.integer("count")?.unwrap_or(COUNT));
    if repair == Repair::Discard && conditions.is_empty() {
        return Err(Error::bad("a discard needs a match; a purge removes all messages"));
    }
    if !(1..=COUNT_MAX).contains(&count) {
        return Err(Error::bad(format!("'count' must be from 1 to {COUNT_MAX}, got {count}")));
    }
    let destination = if repair == Repair::Move { input.required_name("destination")? } else { Name::default() };
    if repair == Repair::Move {
        let catalog = request.node.catalog();
        let (_, vhost) = request.vhost(&catalog)?;
        match vhost.queues.get(&destination) {
            None => return Err(Error::from(vhost.definition.missing("queue", &destination)).never_missing()),
            Some(address) if address.key == source.key => return Err(Error::bad("a queue cannot be moved to itself")),
            Some(_) => {}
        }
    }
    let (filter, cursor) = (Filter::parse(&conditions).map_err(Error::bad)?, input.text("cursor")?.map(Cursor::parse));
    let format = PayloadFormat::read(input, peek::TRUNCATE)?;
    Ok(Order { source, filter, cursor: cursor.transpose()?, destination, count, format })
}

async fn carry_out(request: &ApiRequest, repair: Repair, order: Order) -> Result<Value> {
    let queue = ServedQueue::open(&request.node, order.source).await?;
    let (mut messages, mut bytes) = (Vec::new(), 0);
    let mut show = |state, found: &Found| {
        bytes += order.format.size(found.entry.loaded_message());
        let mut message = peek::describe(&request.node, state, &found.entry, &order.format);
        if queue.is_stream() {
            message["offset"] = found.entry.seq.into();
        }
        messages.push(message);
        messages.len() < order.count && bytes < BYTES_MAX
    };
    let action = match repair {
        Repair::Find => Action::Find(&mut show),
        Repair::Move => {
            let may_claim_any = ["administrator", "impersonator"].into_iter().any(|tag| request.user.has_tag(tag));
            let only_user = (!may_claim_any).then(|| request.user.name.clone());
            Action::Move { destination: order.destination.clone(), only_user }
        }
        Repair::Discard => Action::Discard,
        Repair::Redrive => Action::Redrive,
    };
    let Progress { total, examined, count, not_dead, queue_gone, next, stopped } =
        task::run(&queue, action, &order.filter, order.cursor).await?;
    let next = next.map(|cursor| cursor.to_string());
    let mut answer = json!({"total": total, "examined": examined, "count": count, "next": next, "stopped": stopped});
    if repair == Repair::Find {
        answer["messages"] = messages.into();
        return Ok(answer);
    }
    answer["unacked"] = queue.count(MessageState::Unacked).into();
    if repair == Repair::Redrive {
        (answer["not_dead"], answer["queue_gone"]) = (not_dead.into(), queue_gone.into());
    }
    Ok(answer)
}

pub async fn own_part(request: &ApiRequest, repair: Repair, input: Map<String, Value>) -> Result<Value> {
    carry_out(request, repair, read_order(request, repair, &Input(input))?).await
}

async fn reply(request: ApiRequest, repair: Repair) -> Reply {
    if request.body.len() > BODY_MAX {
        return Err(Error::new(StatusCode::PAYLOAD_TOO_LARGE, format!("the body has over {BODY_MAX} bytes")));
    }
    let input = request.input()?;
    let order = read_order(&request, repair, &input)?;
    let (destination, is_first) = (order.destination.clone(), order.cursor.is_none());
    let answer: Box<RawValue> =
        match groups::wait_for_server(&request.node, &request.node.definition(order.source)?).await? {
            None => to_raw_value(&carry_out(&request, repair, order).await?).map_err(Error::internal)?,
            Some(server) => gather::from_server(&request, server, Topic::Repair { repair, input: input.0 }).await?,
        };
    log_stretch(&request, repair, &destination, is_first, &answer);
    ok(answer)
}

/// The conditions are left out, since they may quote a message.
fn log_stretch(request: &ApiRequest, repair: Repair, destination: &Name, is_first: bool, answer: &RawValue) {
    #[derive(serde::Deserialize)]
    struct Counted {
        count: u64,
    }
    let event = match repair {
        Repair::Find => return,
        Repair::Move => "messages.moved",
        Repair::Discard => "messages.discarded",
        Repair::Redrive => "messages.redriven",
    };
    let count = serde_json::from_str::<Counted>(answer.get()).map_or(0, |answer| answer.count);
    if count > 0 || is_first {
        let (vhost, queue) = (request.logged("vhost"), request.logged("queue"));
        let destination = (repair == Repair::Move).then(|| destination.to_string());
        audit!(request.actor(), event, vhost = vhost, queue = queue, destination = destination, messages = count);
    }
}

pub async fn find(request: ApiRequest) -> Reply {
    reply(request, Repair::Find).await
}

pub async fn move_to(request: ApiRequest) -> Reply {
    reply(request, Repair::Move).await
}

pub async fn discard(request: ApiRequest) -> Reply {
    reply(request, Repair::Discard).await
}

pub async fn redrive(request: ApiRequest) -> Reply {
    reply(request, Repair::Redrive).await
}
