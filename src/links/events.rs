//! What links report for the event exchange, under RabbitMQ's routing keys.

use super::plan::{Kind, Plan};
use super::status::State;
use crate::amqp::{TableBuilder, Value};
use crate::context::events::Event;

fn write_identity(plan: &Plan, out: &mut TableBuilder) {
    let (name, remote_name) = (Value::Str(&plan.subject.name), Value::Str(&plan.remote_name));
    let upstream = Value::Str(&plan.parameter.name);
    out.put("vhost", Value::Str(&plan.subject.vhost));
    match plan.subject.kind {
        Kind::Shovel => out.put("name", name),
        Kind::Exchange => {
            out.put("type", "exchange").put("exchange", name).put("upstream", upstream);
            out.put("upstream_exchange", remote_name)
        }
        Kind::Queue => {
            out.put("type", "queue").put("queue", name).put("upstream", upstream).put("upstream_queue", remote_name)
        }
    };
}

pub fn status(plan: &Plan, state: &State) -> Event {
    let is_shovel = plan.subject.kind == Kind::Shovel;
    Event::ready(if is_shovel { "shovel.worker.status" } else { "federation.link.status" }, |out| {
        write_identity(plan, out.put("status", state.name(is_shovel)));
        if let Some(reason) = state.reason() {
            out.put(if is_shovel { "reason" } else { "error" }, reason);
        }
    })
}

pub fn removed(plan: &Plan) -> Event {
    let key = if plan.subject.kind == Kind::Shovel { "shovel.worker.removed" } else { "federation.link.removed" };
    Event::ready(key, |out| write_identity(plan, out))
}
