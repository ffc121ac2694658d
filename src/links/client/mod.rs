//! An AMQP 0-9-1 client with one channel on each connection, which is all that a link needs.

mod connection;
mod dial;
mod message;
mod operations;
mod tls;
mod uri;

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

pub use self::connection::{Connection, Event, Failure};
pub use self::dial::{Dialler, Login};
pub use self::message::Message;
pub use self::tls::TlsLoader;
pub use self::uri::{Uri, without_password};

/// The result of whichever ends first. The other is dropped.
pub async fn race<T>(first: impl Future<Output = T>, second: impl Future<Output = T>) -> T {
    let (mut first, mut second) = (pin!(first), pin!(second));
    poll_fn(|cx| match first.as_mut().poll(cx) {
        Poll::Pending => second.as_mut().poll(cx),
        ready => ready,
    })
    .await
}
