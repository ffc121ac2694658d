//! A client of the HTTP API.

use std::io::Read;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use rustls::pki_types::CertificateDer;
use serde_json::Value;
use ureq::http::{Method, Request, Response, StatusCode, Uri};
use ureq::tls::{Certificate, ClientCert, PrivateKey, RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::password;
use crate::cli::environment::{secret, variable};
use crate::cli::settings;
use crate::server::{Error, tls};

const DEFAULT_URL: &str = "http://127.0.0.1:15672";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Long enough to import a million bindings.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(600);

/// What the flags say of the broker and the login.
pub struct Target<'a> {
    pub url: Option<&'a str>,
    pub user: Option<&'a str>,
}

pub struct Api {
    agent: Agent,
    /// Without credentials, so that errors can show it.
    pub base: String,
    pub user: String,
    pub password: String,
    authorization: String,
}

pub fn encode(name: &str) -> String {
    utf8_percent_encode(name, NON_ALPHANUMERIC).to_string()
}

/// The path under `/api/` that has these segments.
pub fn path(fixed: &str, names: &[&str]) -> String {
    names.iter().fold(fixed.into(), |path, name| format!("{path}/{}", encode(name)))
}

fn tls_config() -> Result<TlsConfig, Error> {
    let convert = |all: Vec<CertificateDer<'_>>| -> Vec<_> {
        all.iter().map(|certificate| Certificate::from_der(certificate).to_owned()).collect()
    };
    let roots = match variable("LEVERET_CA")? {
        Some(path) => tls::read_certificates(Path::new(&path))?,
        None => rustls_native_certs::load_native_certs().certs,
    };
    let identity = match (variable("LEVERET_CERTIFICATE")?, variable("LEVERET_KEY")?) {
        (Some(certificate), Some(key)) => {
            let identity = tls::Identity::read(Path::new(&certificate), Path::new(&key))?;
            let key = PrivateKey::from_pem(identity.key_as_pem().as_bytes()).map_err(Error::new)?;
            Some(ClientCert::new_with_certs(&convert(identity.chain), key))
        }
        (None, None) => None,
        _ => return Err(Error::new("LEVERET_CERTIFICATE and LEVERET_KEY go together")),
    };
    Ok(TlsConfig::builder()
        .unversioned_rustls_crypto_provider(tls::provider())
        .root_certs(RootCerts::new_with_certs(&convert(roots)))
        .client_cert(identity)
        .build())
}

/// The URL by which this machine reaches one of its own listeners.
pub fn local_url(mut listener: SocketAddr) -> String {
    match listener.ip() {
        IpAddr::V4(ip) if ip.is_unspecified() => listener.set_ip(Ipv4Addr::LOCALHOST.into()),
        // A container often has no loopback address of IPv6, and on Linux this listener takes both kinds.
        IpAddr::V6(ip) if ip.is_unspecified() && cfg!(target_os = "linux") => {
            listener.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        IpAddr::V6(ip) if ip.is_unspecified() => listener.set_ip(Ipv6Addr::LOCALHOST.into()),
        _ => {}
    }
    format!("http://{listener}")
}

/// The URL from the flag or its variable, if either has one.
pub fn given_url(flag: Option<&str>) -> Result<Option<String>, Error> {
    Ok(flag.map(String::from).or(variable("LEVERET_URL")?))
}

/// A broker's HTTP address.
pub struct Endpoint {
    pub agent: Agent,
    /// Without credentials, so that errors can show it.
    pub base: String,
    /// What the URL has before its `@`.
    login: String,
}

impl Endpoint {
    pub fn new(url: &str, timeout: Duration) -> Result<Self, Error> {
        let url = if url.contains("://") { url.parse::<Uri>() } else { format!("http://{url}").parse() };
        let url = url.unwrap_or_default();
        let (Some(scheme @ ("http" | "https")), Some(authority)) = (url.scheme_str(), url.authority()) else {
            return Err(Error::new(format!("the URL must be that of the HTTP API, as in {DEFAULT_URL}")));
        };
        let (login, host) = authority.as_str().rsplit_once('@').unwrap_or(("", authority.as_str()));
        let base = format!("{scheme}://{host}{}", url.path().trim_end_matches('/').trim_end_matches("/api"));
        // The password goes to the host that was named, and to no proxy or other place.
        let config = Agent::config_builder().proxy(None).max_redirects(0).http_status_as_error(false);
        let config = config.timeout_connect(Some(CONNECT_TIMEOUT)).timeout_global(Some(timeout));
        let config = if scheme == "https" { config.tls_config(tls_config()?) } else { config };
        Ok(Self { agent: config.build().into(), base, login: login.into() })
    }
}

pub fn unreachable(base: &str, error: ureq::Error) -> Error {
    let cause = if let ureq::Error::Io(error) = error { error.to_string() } else { error.to_string() };
    let hint = if cause.contains("UnknownIssuer") { "; LEVERET_CA can name its CA's file" } else { "" };
    Error::new(format!("no answer from an HTTP API at {base}: {cause}{hint}"))
}

impl Target<'_> {
    fn url(&self) -> Result<String, Error> {
        if let Some(url) = given_url(self.url)? {
            return Ok(url);
        }
        let listener = settings::own_broker()?.http.filter(|address| address.port() != 0);
        listener.map(local_url).ok_or_else(|| Error::new("the settings give http no fixed address; give --url"))
    }

    pub fn connect(&self) -> Result<Api, Error> {
        let Endpoint { agent, base, login } = Endpoint::new(&self.url()?, ANSWER_TIMEOUT)?;
        let mut login = login.splitn(2, ':').filter(|_| self.user.is_none() && !login.is_empty());
        let mut from_url = || login.next().map(|part| percent_decode_str(part).decode_utf8_lossy().into_owned());

        let named = self.user.map(String::from).or(from_url()).or(variable("LEVERET_USER")?);
        let (user, password) = match (named, from_url()) {
            (Some(user), Some(password)) => (user, password),
            (Some(user), None) => password::to_log_in(&user).map(|password| (user, password))?,
            (None, _) => {
                let first = settings::first_user(secret("LEVERET_PASSWORD")?)?;
                (first.name, first.password)
            }
        };
        let authorization = format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}")));
        Ok(Api { agent, base, user, password, authorization })
    }
}

impl Api {
    fn request<'a>(&self, method: Method, path: &str, body: &'a str) -> Result<Request<&'a str>, Error> {
        let request = Request::builder().method(method).uri(format!("{}/api/{path}", self.base));
        let request = request.header("authorization", &self.authorization).header("content-type", "application/json");
        request.body(body).map_err(Error::new)
    }

    fn read(&self, mut response: Response<Body>) -> Result<(StatusCode, Vec<u8>), Error> {
        Ok((
            response.status(),
            response.body_mut().with_config().read_to_vec().map_err(|it| unreachable(&self.base, it))?,
        ))
    }

    fn exchange(&self, method: Method, path: &str, body: &str) -> Result<(StatusCode, Vec<u8>), Error> {
        self.read(self.agent.run(self.request(method, path, body)?).map_err(|error| unreachable(&self.base, error))?)
    }

    fn interpret(&self, (status, body): (StatusCode, Vec<u8>)) -> Result<Value, Error> {
        let value = if body.is_empty() { Some(Value::Null) } else { serde_json::from_slice(&body).ok() };
        let reason = value.as_ref().and_then(|value| value["reason"].as_str().map(String::from));
        match (value, reason) {
            (Some(value), _) if status.is_success() => Ok(value),
            (_, Some(reason)) if status == StatusCode::UNAUTHORIZED => {
                Err(Error::new(format!("refused for user '{}': {reason}", self.user)))
            }
            (_, Some(reason)) => Err(Error::new(reason)),
            (None, None) => Err(Error::new(format!("{} answered {status}, and not in JSON", self.base))),
            (Some(_), None) => Err(Error::new(format!("{} answered {status}", self.base))),
        }
    }

    pub fn send(&self, method: Method, path: &str, body: &str) -> Result<Value, Error> {
        self.interpret(self.exchange(method, path, body)?)
    }

    pub fn get(&self, path: &str) -> Result<Value, Error> {
        self.send(Method::GET, path, "")
    }

    /// Who it logs in as, unless the password is a token. The name then means nothing, and may be somebody else's.
    pub fn stored_user(&self) -> Result<Option<&str>, Error> {
        Ok((self.get("whoami")?["is_internal_user"] != false).then_some(&self.user))
    }

    /// Gives nothing, and no error, for what does not exist.
    pub fn find(&self, path: &str) -> Result<Option<Value>, Error> {
        let answer = self.exchange(Method::GET, path, "")?;
        (answer.0 != StatusCode::NOT_FOUND).then(|| self.interpret(answer)).transpose()
    }

    /// The inner error is a 503, which may pass.
    pub fn post_if_available(&self, path: &str, body: &Value) -> Result<Result<Value, Error>, Error> {
        let answer = self.exchange(Method::POST, path, &body.to_string())?;
        if answer.0 == StatusCode::SERVICE_UNAVAILABLE {
            Ok(self.interpret(answer))
        } else {
            self.interpret(answer).map(Ok)
        }
    }

    /// The body of an answer that may be of any size, and take any time.
    pub fn download(&self, path: &str) -> Result<impl Read + use<>, Error> {
        self.stream(Method::GET, path, "")
    }

    /// The same for a POST.
    pub fn follow(&self, path: &str, body: &Value) -> Result<impl Read + Send + use<>, Error> {
        self.stream(Method::POST, path, &body.to_string())
    }

    fn stream(&self, method: Method, path: &str, body: &str) -> Result<impl Read + Send + use<>, Error> {
        let request = self.agent.configure_request(self.request(method, path, body)?).timeout_global(None).build();
        let response = self.agent.run(request).map_err(|error| unreachable(&self.base, error))?;
        if response.status() == StatusCode::OK {
            return Ok(response.into_body().into_reader());
        }
        let status = response.status();
        self.interpret(self.read(response)?).and(Err(Error::new(format!("{} answered {status}", self.base))))
    }

    pub fn put(&self, path: &str, body: &Value) -> Result<(), Error> {
        self.send(Method::PUT, path, &body.to_string()).map(drop)
    }

    pub fn delete(&self, path: &str) -> Result<(), Error> {
        self.send(Method::DELETE, path, "").map(drop)
    }
}
