//! The routes that show and change the level of this node's log.

use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use super::request::ApiRequest;
use crate::logging::level::Level;
use crate::management::http::error::{Error, Reply, Result, done, ok};

fn current() -> Result<Level> {
    Level::current().ok_or_else(|| Error::new(StatusCode::CONFLICT, "the program that embeds this broker has the log"))
}

pub async fn show(request: ApiRequest) -> Reply {
    ok(json!({"node": *request.node.name, "level": current()?.name()}))
}

pub async fn set(request: ApiRequest) -> Reply {
    current()?;
    let level = Level::deserialize(Value::from(request.input()?.required_text("level")?));
    level.map_err(|_| Error::bad("'level' must be off, error, warn, info or debug"))?.change(&request.actor());
    done()
}
