//! The route that lists the recent stalls of all nodes. RabbitMQ has no such route.

use std::sync::Arc;

use super::gather;
use super::request::ApiRequest;
use crate::catalog::Queue;
use crate::management::http::error::{Reply, Result};
use crate::management::http::fields::Fields;
use crate::management::peers::question::Topic;
use crate::stalls::Stall;
use crate::time::WallTime;

pub struct Row {
    stall: Stall,
    is_ongoing: bool,
    began: WallTime,
    time: String,
    detail: String,
    /// It has none if the stall's queue has been deleted.
    queue: Option<Arc<Queue>>,
    /// Only a cluster names it.
    node: Option<Arc<str>>,
}

impl Row {
    fn ended_millis(&self) -> u64 {
        self.began.unix_millis() + self.stall.length.as_millis() as u64
    }
}

impl gather::Row for Row {
    fn order(&self) -> ([&[u8]; 3], u64) {
        ([&[]; 3], u64::MAX - self.ended_millis())
    }

    fn names(&self) -> [&[u8]; 3] {
        [self.stall.cause.name().as_bytes(), self.detail.as_bytes(), self.time.as_bytes()]
    }

    fn write(&self, out: &mut Fields<'_>) {
        let Stall { length, cause, .. } = &self.stall;
        out.put("timestamp", self.began.unix_millis()).put("time", &self.time);
        out.put("length", length.as_micros() as u64).put("ongoing", self.is_ongoing);
        out.put("cause", cause.name()).put("detail", &self.detail).put("reactor", cause.reactor());
        out.put("vhost", self.queue.as_ref().map(|it| &it.vhost)).put("queue", self.queue.as_ref().map(|it| &it.name));
        if let Some(node) = &self.node {
            out.put("node", &**node);
        }
    }
}

/// The one that ended last comes first.
pub fn own_rows(request: &ApiRequest) -> Result<Vec<Row>> {
    let node = &request.node;
    let since = request.query.integer::<u64>("since")?.unwrap_or(0);
    let until = request.query.integer::<u64>("until")?.unwrap_or(u64::MAX);
    let row = |(stall, is_ongoing): (Stall, bool)| {
        let began = node.wall_clock.at(stall.began);
        let queue = stall.queue.and_then(|id| node.queue(id.0)).map(|(_, queue)| queue);
        let (detail, node) = (stall.cause.detail(), node.peers.is_some().then(|| node.name.clone()));
        Row { stall, is_ongoing, began, time: began.to_string(), detail, queue, node }
    };
    let rows = node.stalls.list(node.clock.now()).into_iter().map(row);
    let mut rows: Vec<_> = rows.filter(|row| row.ended_millis() >= since && row.began.unix_millis() <= until).collect();
    rows.sort_by_key(|row| u64::MAX - row.ended_millis());
    Ok(rows)
}

pub async fn list(request: ApiRequest) -> Reply {
    gather::list(&request, own_rows(&request)?, Topic::Stalls).await
}
