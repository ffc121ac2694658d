//! `GET /api/backup`: the node's data directory as a tar archive, which begins with an account of what it holds.
//!
//! The broker only sends it. A path from a request would let an administrator write anywhere that the broker can.

use std::collections::BTreeMap;
use std::io::{self, BufWriter, ErrorKind, Read, Write};
use std::path::Path;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::thread;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::http::StatusCode;
use axum::http::header::{CONTENT_DISPOSITION, CONTENT_TYPE};
use axum::response::IntoResponse;
use bytes::Bytes;
use hyper::body::Frame;
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep};

use super::request::ApiRequest;
use crate::catalog::Queue;
use crate::logging::audit;
use crate::management::groups::{self, Group};
use crate::management::http::error::{Error, Reply, Result};
use crate::management::node::Node;
use crate::store::backup::{Backup, LiveDisk};

/// The archive's first file.
pub const MANIFEST: &str = "backup.json";
/// How long this node's members have to get what their groups had committed.
const CATCH_UP_WAIT: Duration = Duration::from_secs(10);
const CATCH_UP_POLL: Duration = Duration::from_millis(50);
const PIECE_BYTES: usize = 256 << 10;
const PIECES_AHEAD: usize = 4;

/// Why a backup lacks messages of a replicated queue, or `None` if it has all up to the `target` index. That is set when
/// the leader first answers.
fn shortfall(node: &Node, group: &Group, target: &mut Option<u64>) -> Option<&'static str> {
    let own = group.members.iter().find(|member| Some(member.node) == node.number());
    match (own, group.report.as_ref().filter(|_| group.leader.is_some())) {
        (None, _) => Some("no_member"),
        (Some(_), None) => Some("no_leader"),
        (Some(own), Some(report)) => {
            let target = *target.get_or_insert(report.commit);
            let has_all = own.is_voter && own.lag.is_some_and(|lag| report.commit.saturating_sub(lag) >= target);
            (!has_all).then_some("behind")
        }
    }
}

/// Waits until this node has all that was confirmed so far, and lists the durable queues for which it has not.
async fn wait_for_members(node: &Node) -> Result<Vec<Value>> {
    let describe = |queue: &Queue, reason: &str| json!({"vhost": queue.vhost, "name": queue.name, "reason": reason});
    let (mut open, others): (Vec<_>, Vec<_>) =
        node.queues_where(|it| it.definition.is_stored()).into_iter().partition(|it| it.replication().is_some());
    let remote = others.iter().filter(|queue| !queue.is_local());
    let mut lacking: Vec<_> = remote.map(|queue| describe(queue, "other_node")).collect();
    let (deadline, mut targets) = (Instant::now() + CATCH_UP_WAIT, BTreeMap::new());
    loop {
        let (groups, is_late) = (groups::find(node, &open).await?, Instant::now() > deadline);
        open.retain(|queue| {
            let id = queue.id().0;
            let Some(reason) = shortfall(node, &groups[&id], targets.entry(id).or_default()) else { return false };
            let is_wanted = queue.replication().zip(node.number()).is_some_and(|(row, own)| row.wanted.contains(&own));
            let is_final = is_late || (reason == "no_member" && !is_wanted);
            lacking.extend(is_final.then(|| describe(queue, reason)));
            !is_final
        });
        if open.is_empty() {
            return Ok(lacking);
        }
        sleep(CATCH_UP_POLL).await;
    }
}

/// The thread's end of the answer's body.
struct Pipe(mpsc::Sender<io::Result<Bytes>>);

impl Write for Pipe {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.blocking_send(Ok(Bytes::copy_from_slice(bytes))).map_err(|_| ErrorKind::BrokenPipe)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Pieces(mpsc::Receiver<io::Result<Bytes>>);

impl HttpBody for Pieces {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        self.0.poll_recv(context).map(|piece| Some(piece?.map(Frame::data)))
    }
}

fn write_archive(backup: Backup, mut manifest: Value, pipe: Pipe) -> io::Result<()> {
    let mut archive = tar::Builder::new(BufWriter::with_capacity(PIECE_BYTES, pipe));
    let time = manifest["time"].as_u64().unwrap_or_default() / 1000;
    let mut append = |name: &Path, size, contents: &mut dyn Read| {
        let mut header = tar::Header::new_gnu();
        header.set_size(size);
        header.set_mode(0o600);
        header.set_mtime(time);
        archive.append_data(&mut header, name, io::BufReader::with_capacity(PIECE_BYTES, contents))
    };
    manifest["bytes"] = backup.bytes().into();
    let manifest = format!("{manifest:#}\n");
    append(Path::new(MANIFEST), manifest.len() as u64, &mut manifest.as_bytes())?;
    backup.read(append)?;
    archive.into_inner()?.flush()
}

/// Runs on a thread of its own, until the client has all or has gone. One that stops reading loses its connection.
fn send(disk: &LiveDisk, manifest: Value, begun: oneshot::Sender<Result<()>>, pipe: Pipe) {
    let backup = match Backup::begin(disk) {
        Ok(Some(backup)) => backup,
        Ok(None) => return drop(begun.send(Err(Error::new(StatusCode::CONFLICT, "another backup is under way")))),
        Err(error) => return drop(begun.send(Err(Error::internal(format!("cannot begin a backup: {error}"))))),
    };
    let (_, sender) = (begun.send(Ok(())), pipe.0.clone());
    match write_archive(backup, manifest, pipe) {
        Ok(()) => tracing::info!("a backup has been sent"),
        Err(error) => {
            tracing::warn!("a backup was cut short: {error}");
            // This breaks the connection off, so that the client does not take the part for the whole.
            let _ = sender.blocking_send(Err(error));
        }
    }
}

pub async fn download(request: ApiRequest) -> Reply {
    let node = &request.node;
    let (time, has_lease) = (node.timestamp(node.clock.now()), node.peers.as_ref().map(|it| it.status.has_lease()));
    let manifest = json!({
        "version": env!("CARGO_PKG_VERSION"),
        "time": time,
        "node": *node.name,
        "in_cluster": node.peers.is_some(),
        "has_all_definitions": has_lease.unwrap_or(true),
        "incomplete_queues": wait_for_members(node).await?,
    });
    let ((begun, outcome), (pipe, pieces)) = (oneshot::channel(), mpsc::channel(PIECES_AHEAD));
    let disk = node.disk.clone();
    let thread = thread::Builder::new().name("backup".into());
    thread.spawn(move || send(&disk, manifest, begun, Pipe(pipe))).map_err(Error::internal)?;
    outcome.await.map_err(Error::internal)??;
    audit!(request.actor(), "backup.begun");
    let headers = [(CONTENT_TYPE, "application/x-tar"), (CONTENT_DISPOSITION, "attachment; filename=leveret.tar")];
    Ok((headers, Body::new(Pieces(pieces))).into_response())
}
