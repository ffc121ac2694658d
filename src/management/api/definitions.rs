//! The routes that export and import definitions files. The work is done in [`definitions`].

use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use bytes::Bytes;
use memchr::memmem;
use serde_json::json;

use super::request::ApiRequest;
use super::{import_effects, parameters};
use crate::logging::audit;
use crate::management::definitions::{self, Import, Plan};
use crate::management::http::error::{Error, Reply, Result, done, ok};

pub async fn export(request: ApiRequest) -> Reply {
    audit!(request.actor(), "definitions.exported", vhost = request.logged("vhost"));
    let file = match (request.optional("vhost"), &*request.node.catalog()) {
        (Some(_), catalog) => definitions::export::vhost(request.vhost(catalog)?.1, catalog),
        (None, catalog) => definitions::export::all(catalog),
    };
    let text = file.into_text(request.node.reactors.priority.slices()).await;
    Ok(([(CONTENT_TYPE, "application/json")], text).into_response())
}

/// The body, or the part named `file` if it is an upload from a form.
fn document(request: &ApiRequest) -> Result<&[u8]> {
    let kind = request.headers.get(CONTENT_TYPE).and_then(|kind| kind.to_str().ok()).unwrap_or_default();
    let Some((_, boundary)) = kind.strip_prefix("multipart/form-data").and_then(|it| it.split_once("boundary=")) else {
        return Ok(&request.body);
    };
    let boundary = format!("--{}", boundary.split(';').next().unwrap_or_default().trim_matches('"'));
    let starts: Vec<_> = memmem::find_iter(&request.body, &boundary).collect();
    let file = starts.windows(2).map(|ends| &request.body[ends[0]..ends[1]]).find_map(|part| {
        let (headers, content) = part.split_at(memmem::find(part, b"\r\n\r\n")?);
        memmem::find(headers, b" name=\"file\"").map(|_| content.trim_ascii())
    });
    file.ok_or_else(|| Error::bad("the form has no part named 'file'"))
}

fn plan_request(request: &ApiRequest) -> Result<Plan> {
    let (target, importer) = (request.optional("vhost"), parameters::link_creator(request)?);
    Import::plan(document(request)?, &request.node.catalog(), target, Some(&importer), request.node.definitions_limit)
}

/// It has a route of its own, since a broker that did not know a query parameter for it would import the file.
pub async fn dry_run(request: ApiRequest) -> Reply {
    let Plan { commands, report, .. } = plan_request(&request)?;
    if !request.query.is_set("effects")? {
        return ok(report);
    }
    let (mut answer, node) = (json!(report), &request.node);
    answer["changed_queues"] = import_effects::changed_queues(&commands, &node.catalog(), node.definitions_limit)?;
    ok(answer)
}

/// Scripts expect RabbitMQ's 204, so the report is in the answer only when the query asks for it.
pub async fn import(mut request: ApiRequest) -> Reply {
    let wants_report = request.query.is_set("report")?;
    let Plan { commands, entries, report } = plan_request(&request)?;
    report.check().map_err(Error::bad)?;
    // The text may be as large as all that is made of it.
    request.body = Bytes::new();
    if let Err(refusal) = request.node.define_as(Some(request.actor().importing()), commands).await? {
        let status = Error::from(refusal.error.clone()).never_missing().status;
        return Err(Error::new(status, entries.explain(&refusal)));
    }
    report.log(&request.actor(), request.optional("vhost"), None);
    if wants_report { ok(report) } else { done() }
}
