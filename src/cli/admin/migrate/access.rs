//! How the command reaches each broker, and with which login.
//!
//! An administrator need not have permissions in any vhost, and the import may change those that they have here. So
//! the command makes a user of its own with a random password, and removes it at the end. On the old broker it does
//! that only for the vhosts whose queues the given login may not read.

use std::collections::BTreeSet;
use std::path::PathBuf;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde_json::{Value, json};
use ureq::http::Uri as Url;
use xxhash_rust::xxh3::xxh3_64;

use crate::cli::admin::api::{Api, Target, encode, path};
use crate::cli::admin::output::items;
use crate::cli::environment::{secret, variable};
use crate::links::client::Uri;
use crate::server::Error;

/// The start of the names of the command's own users.
pub const USER_PREFIX: &str = "leveret-migrate-";

pub struct Side {
    pub api: Api,
    /// With the login that was given.
    pub amqp: Uri,
    /// The name is the same in each run, so the next removes the user of one that was killed.
    own_user: String,
    own_password: Option<String>,
    own_tags: &'static str,
    own_vhosts: BTreeSet<String>,
}

/// The AMQP listener of the node that answers, on the host of its HTTP API.
fn find_amqp(api: &Api, given: Option<&str>, flag: &str) -> Result<Uri, Error> {
    let text = match given {
        Some(text) => text.into(),
        None => {
            let (overview, url) = (api.get("overview")?, api.base.parse::<Url>().map_err(Error::new)?);
            let mut schemes = [("amqp", "amqp"), ("amqps", "amqp/ssl")];
            if url.scheme_str() == Some("https") {
                schemes.reverse();
            }
            let listeners = items(&overview["listeners"]).iter().filter(|it| it["node"] == overview["node"]);
            let port = |protocol: &str| listeners.clone().find(|it| it["protocol"] == protocol)?["port"].as_u64();
            let found = schemes.into_iter().find_map(|(scheme, protocol)| Some((scheme, port(protocol)?)));
            let (scheme, port) = found.ok_or_else(|| {
                Error::new(format!("{} shows no AMQP listener to user '{}'; give {flag}", api.base, api.user))
            })?;
            format!("{scheme}://{}:{port}", url.host().unwrap_or_default())
        }
    };
    let mut uri = Uri::parse(&text).map_err(|cause| Error::new(format!("{flag} is not a valid URI: {cause}")))?;
    if uri.is_local() {
        return Err(Error::new(format!("{flag} needs a host")));
    }
    if let Some(tls) = uri.tls.as_mut().filter(|_| given.is_none()) {
        let file = |name| variable(name).map(|path| path.map(PathBuf::from));
        (tls.ca, tls.certificate, tls.key) = (file("LEVERET_CA")?, file("LEVERET_CERTIFICATE")?, file("LEVERET_KEY")?);
    }
    if uri.user.is_none() {
        (uri.user, uri.password) = (Some(api.user.clone().into()), Some(api.password.clone().into()));
    }
    // It names a broker, and every vhost is visited.
    uri.vhost = None;
    Ok(uri)
}

impl Side {
    fn new(api: Api, amqp: Uri, own_user: String, own_tags: &'static str) -> Self {
        Self { api, amqp, own_user, own_password: None, own_tags, own_vhosts: BTreeSet::new() }
    }

    /// The variables that hold the login for this broker must not reach the old one, so its URL is given a whole login.
    pub fn old_broker(url: &str, amqp: Option<&str>) -> Result<Self, Error> {
        let (scheme, rest) = url.split_once("://").unwrap_or(("http", url));
        let (login, address) = rest.rsplit_once('@').unwrap_or(("guest", rest));
        let login = match (login.contains(':'), secret("LEVERET_FROM_PASSWORD")?) {
            (true, _) => login.into(),
            (false, Some(password)) => format!("{login}:{}", encode(&password)),
            (false, None) if login == "guest" => "guest:guest".into(),
            (false, None) => return Err(Error::new("it needs a password, in the URL or in LEVERET_FROM_PASSWORD")),
        };
        if login.contains(['/', '?', '#']) {
            return Err(Error::new("percent-encode each '/', '?' and '#' in its login"));
        }
        let api = Target { url: Some(&format!("{scheme}://{login}@{address}")), user: None }.connect()?;
        let amqp = find_amqp(&api, amqp, "--amqp")?;
        Ok(Self::new(api, amqp, format!("{USER_PREFIX}reader"), ""))
    }

    /// Migrations from several brokers may run at once, so each has its own user.
    pub fn new_broker(api: Api, amqp: Option<&str>, old: &Self) -> Result<Self, Error> {
        let (amqp, from) = (find_amqp(&api, amqp, "--to-amqp")?, &old.api.base);
        Ok(Self::new(api, amqp, format!("{USER_PREFIX}{:08x}", xxh3_64(from.as_bytes()) as u32), "administrator"))
    }

    /// A login of the command's own user for this vhost.
    pub fn own_login(&mut self, vhost: &str) -> Result<Uri, Error> {
        if self.own_password.is_none() {
            let mut secret = [0; 24];
            getrandom::fill(&mut secret).map_err(Error::new)?;
            let password = BASE64_URL_SAFE_NO_PAD.encode(secret);
            self.api.put(&path("users", &[&self.own_user]), &json!({"password": password, "tags": self.own_tags}))?;
            self.own_password = Some(password);
        }
        if !self.own_vhosts.contains(vhost) {
            let write = if self.own_tags.is_empty() { "" } else { ".*" };
            // Some releases of RabbitMQ count a queue's messages only for those who may configure it.
            let permission: Value = json!({"configure": ".*", "write": write, "read": ".*"});
            self.api.put(&path("permissions", &[vhost, &self.own_user]), &permission)?;
            self.own_vhosts.insert(vhost.into());
        }
        Ok(self.amqp.with_login(&self.own_user, self.own_password.as_deref().unwrap_or_default()))
    }

    /// Removes its own user, also if an earlier run has left that.
    pub fn remove_user(&mut self) -> Result<(), Error> {
        let route = path("users", &[&self.own_user]);
        self.api.find(&route)?.map_or(Ok(()), |_| self.api.delete(&route))
    }
}
