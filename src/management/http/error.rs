//! Errors as HTTP clients see them: a status, and `{"error", "reason"}`.

use std::fmt::Display;

use axum::Json;
use axum::http::header::{CACHE_CONTROL, WWW_AUTHENTICATE, X_CONTENT_TYPE_OPTIONS};
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use serde_json::json;

use crate::amqp::{Exception, ReplyCode};

pub type Result<T> = std::result::Result<T, Error>;
pub type Reply = Result<Response>;

#[derive(Debug)]
pub struct Error {
    pub status: StatusCode,
    pub reason: String,
    /// A change was refused because another node had changed what it read. It can be tried again.
    pub is_stale_read: bool,
}

impl Error {
    pub fn new(status: StatusCode, reason: impl Display) -> Self {
        Self { status, reason: reason.to_string(), is_stale_read: false }
    }

    pub fn bad(reason: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, reason)
    }

    /// RabbitMQ's clients expect 401 for a missing right too.
    pub fn refused(reason: impl Display) -> Self {
        Self::new(StatusCode::UNAUTHORIZED, reason)
    }

    /// The reason is "no" and then `object`, as in "no queue 'jobs'".
    pub fn missing(object: impl Display) -> Self {
        Self::new(StatusCode::NOT_FOUND, format!("no {object}"))
    }

    /// For a queue that was deleted while the request was under way.
    pub fn queue_gone() -> Self {
        Self::missing("such queue any more")
    }

    pub fn internal(reason: impl Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, reason)
    }

    pub fn unavailable(reason: impl Display) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, reason)
    }

    pub fn stale_read(reason: impl Display) -> Self {
        Self { is_stale_read: true, ..Self::new(StatusCode::CONFLICT, reason) }
    }

    /// Turns 404 into 400, for a missing object that the body names. A client would take 404 to be about the path.
    pub fn never_missing(self) -> Self {
        if self.status == StatusCode::NOT_FOUND { Self::bad(self.reason) } else { self }
    }
}

impl From<Exception> for Error {
    fn from(Exception { code, reason }: Exception) -> Self {
        match code {
            ReplyCode::NotFound | ReplyCode::ConnectionForced => Self::new(StatusCode::NOT_FOUND, reason),
            ReplyCode::AccessRefused => Self::refused(reason),
            ReplyCode::InternalError => Self::internal(reason),
            _ => Self::bad(reason),
        }
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let error = match self.status {
            StatusCode::UNAUTHORIZED => "not_authorized".into(),
            status => status.canonical_reason().unwrap_or_default().to_lowercase().replace(' ', "_"),
        };
        (self.status, Json(json!({"error": error, "reason": self.reason}))).into_response()
    }
}

pub fn ok(body: impl serde::Serialize) -> Reply {
    Ok(Json(body).into_response())
}

pub fn done() -> Reply {
    Ok(StatusCode::NO_CONTENT.into_response())
}

/// Adds the headers that every answer has. A page has its own login form, so its 401 must not make the browser ask.
pub fn finish(reply: Reply, is_from_page: bool) -> Response {
    let mut response = reply.into_response();
    if response.status() == StatusCode::UNAUTHORIZED && !is_from_page {
        response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Basic realm=\"Leveret\""));
    }
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}
