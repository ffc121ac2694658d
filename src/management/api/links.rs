//! The status of shovels and federation links. In a cluster, each node lists those that it runs.

use std::sync::Arc;
use std::time::SystemTime;

use x509_cert::der::DateTime;

use super::gather::{self, PeerRow};
use super::parameters;
use super::request::ApiRequest;
use crate::amqp::Name;
use crate::links::settings::SHOVEL;
use crate::links::{Kind, Plan, Report, State, Work};
use crate::logging::audit;
use crate::management::auth::role::Role;
use crate::management::http::error::{Error, Reply, Result, done};
use crate::management::http::fields::Fields;
use crate::management::peers::question::{LinkList, Topic};

struct Row(Report, Arc<str>);

/// In UTC, in RabbitMQ's form.
fn timestamp(time: SystemTime) -> String {
    let text = DateTime::from_system_time(time).map(|it| it.to_string()).unwrap_or_default();
    text.replace('T', " ").replace('Z', "")
}

fn id(plan: &Plan) -> String {
    format!("{:016x}", plan.id)
}

impl gather::Row for Row {
    fn order(&self) -> ([&[u8]; 3], u64) {
        let plan = &self.0.plan;
        ([&plan.subject.vhost, &plan.subject.name, &plan.parameter.name], plan.id)
    }

    fn names(&self) -> [&[u8]; 3] {
        let plan = &self.0.plan;
        [&plan.subject.name, &plan.parameter.name, &plan.remote_name]
    }

    fn write(&self, out: &mut Fields<'_>) {
        let Report { plan, status } = &self.0;
        out.put("vhost", &plan.subject.vhost).put("node", &*self.1).with("timestamp", || timestamp(status.since));
        out.put("forwarded", status.forwarded).put("pending", status.held);
        let is_shovel = plan.subject.kind == Kind::Shovel;
        out.put(if is_shovel { "state" } else { "status" }, status.state.name(is_shovel));
        status.state.reason().inspect(|reason| _ = out.put(if is_shovel { "reason" } else { "error" }, *reason));

        let source = status.source_uri.as_deref().or(plan.transfer.sources.first().map(|uri| uri.shown()));
        if !is_shovel {
            let kind = if plan.subject.kind == Kind::Queue { "queue" } else { "exchange" };
            out.put("type", kind).put(kind, &plan.subject.name).put(&format!("upstream_{kind}"), &plan.remote_name);
            out.put("upstream", &plan.parameter.name).put("id", id(plan)).put("uri", source.unwrap_or_default());
            return;
        }
        out.put("name", &plan.subject.name).put("type", "dynamic");
        if let Work::Shovel(shovel) = &plan.work {
            let first = plan.transfer.destinations.first().map(|uri| uri.shown());
            out.put("src_uri", source).put("dest_uri", status.destination_uri.as_deref().or(first));
            out.put("src_protocol", "amqp091").put("dest_protocol", "amqp091");
            shovel.ends().for_each(|(key, name)| _ = out.put(&key.replace('-', "_"), name));
            out.with("remaining", || status.remaining.map_or("unlimited".into(), serde_json::Value::from));
        }
    }
}

/// A policymaker sees the links of their own vhosts, since they may make them.
fn own_rows(request: &ApiRequest, list: LinkList) -> Result<Vec<Row>> {
    if !request.is(Role::Policymaker) {
        Role::Monitoring.check(&request.user)?;
    }
    request.node.update_links();
    let catalog = request.node.catalog();
    let vhosts: Vec<_> = request.vhosts(&catalog).into_iter().map(|(_, vhost)| &vhost.definition.name).collect();
    let is_listed = |it: &Report| {
        let is_down = !matches!(it.status.state, State::Starting | State::Running);
        (it.plan.subject.kind == Kind::Shovel) == (list == LinkList::Shovels)
            && (is_down || list != LinkList::FederationDown)
            && vhosts.binary_search(&&it.plan.subject.vhost).is_ok()
    };
    let reports = request.node.links().reports().into_iter().filter(is_listed);
    let mut rows: Vec<_> = reports.map(|it| Row(it, request.node.name.clone())).collect();
    rows.sort_by(|a, b| gather::Row::order(a).cmp(&gather::Row::order(b)));
    Ok(rows)
}

pub fn own_part(request: &ApiRequest, list: LinkList) -> Result<Vec<PeerRow>> {
    PeerRow::list(request, &own_rows(request, list)?)
}

async fn list(request: ApiRequest, list: LinkList) -> Reply {
    gather::list(&request, own_rows(&request, list)?, Topic::Links(list)).await
}

pub async fn shovels(request: ApiRequest) -> Reply {
    list(request, LinkList::Shovels).await
}

pub async fn federation(request: ApiRequest) -> Reply {
    list(request, LinkList::Federation).await
}

pub async fn federation_down(request: ApiRequest) -> Reply {
    list(request, LinkList::FederationDown).await
}

fn as_parameter(mut request: ApiRequest) -> ApiRequest {
    request.parts.push(("component".into(), SHOVEL.into()));
    request
}

pub async fn show_shovel(request: ApiRequest) -> Reply {
    parameters::show_without_passwords(&as_parameter(request))
}

pub async fn delete_shovel(request: ApiRequest) -> Reply {
    parameters::delete(as_parameter(request)).await
}

/// The path names a shovel by its name, or a federation link by its id.
pub fn restart_own(request: &ApiRequest) -> Result<()> {
    let is_named = |plan: &Plan| {
        let (part, name) = match plan.subject.kind {
            Kind::Shovel => ("name", plan.subject.name.clone()),
            Kind::Exchange | Kind::Queue => ("id", Name::from(&*id(plan))),
        };
        request.optional("vhost") == Some(&plan.subject.vhost) && request.optional(part) == Some(&name)
    };
    request.node.update_links();
    if request.node.links().restart(is_named) { Ok(()) } else { Err(Error::missing("such link")) }
}

pub async fn restart(request: ApiRequest) -> Reply {
    gather::or_from_peer(&request, restart_own(&request), Topic::RestartLink).await?;
    let link = request.logged("name").or_else(|| request.logged("id"));
    audit!(request.actor(), "link.restarted", vhost = request.logged("vhost"), link = link);
    done()
}
