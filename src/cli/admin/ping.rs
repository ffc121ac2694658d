//! Asks whether a broker serves clients, without a login.

use std::time::Duration;

use ureq::http::StatusCode;

use super::api::{self, Endpoint};
use super::arguments::Ping;
use crate::cli::{print, settings};
use crate::server::Error;

/// The broker itself gives up on a reactor that hangs after half of this.
const TIMEOUT: Duration = Duration::from_secs(10);

fn own_url() -> Result<String, Error> {
    let broker = settings::own_broker()?;
    let listener = [broker.http, broker.metrics].into_iter().flatten().find(|address| address.port() != 0);
    let listener = listener.ok_or_else(|| Error::new("the settings give neither http nor metrics a fixed address"))?;
    Ok(api::local_url(listener))
}

pub fn ping(ping: &Ping) -> Result<(), Error> {
    let url = api::given_url(ping.url.as_deref())?.map_or_else(own_url, Ok)?;
    let Endpoint { agent, base, .. } = Endpoint::new(&url, TIMEOUT)?;
    let mut answer = agent.get(format!("{base}/health/ready")).call().map_err(|it| api::unreachable(&base, it))?;
    match answer.status() {
        // Many another server answers every path with 200.
        StatusCode::OK if answer.body_mut().read_to_string().is_ok_and(|text| text == "ok\n") => print("ready"),
        StatusCode::SERVICE_UNAVAILABLE => Err(Error::new(format!("{base} is not ready to serve clients"))),
        status => Err(Error::new(format!("{base} answered {status}, and not as Leveret does"))),
    }
}
