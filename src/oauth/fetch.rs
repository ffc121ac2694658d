//! Gets the issuer's keys over HTTPS.

use std::sync::Arc;
use std::time::Duration;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::CertificateDer;
use ureq::Agent;
use ureq::tls::{Certificate, RootCerts, TlsConfig};

use super::keys::Keys;

/// A login that waits for a fetch must have time left for the rest of its handshake.
pub const FETCH_TIMEOUT: Duration = Duration::from_secs(5);
const ANSWER_BYTES_MAX: u64 = 1 << 20;

#[derive(Clone)]
pub struct KeySource {
    agent: Agent,
    url: String,
}

impl KeySource {
    pub fn new(url: String, authorities: &[CertificateDer<'_>], provider: Arc<CryptoProvider>) -> Self {
        let roots: Vec<_> = authorities.iter().map(|it| Certificate::from_der(it).to_owned()).collect();
        let tls = TlsConfig::builder().unversioned_rustls_crypto_provider(provider);
        let tls = tls.root_certs(RootCerts::new_with_certs(&roots)).build();
        // The keys come from the address that the operator has named, and from no other.
        let config = Agent::config_builder().https_only(true).proxy(None).max_redirects(0).http_status_as_error(false);
        let config = config.max_idle_connections(0).timeout_global(Some(FETCH_TIMEOUT)).tls_config(tls);
        Self { agent: config.build().into(), url }
    }

    /// It blocks.
    pub(super) fn fetch(&self) -> Result<Keys, String> {
        let request = self.agent.get(&self.url).header("accept", "application/json");
        let mut response = request.call().map_err(|error| error.to_string())?;
        if response.status() != 200 {
            return Err(format!("the answer has status {}", response.status()));
        }
        let body = response.body_mut().with_config().limit(ANSWER_BYTES_MAX).read_to_vec();
        Keys::read(&body.map_err(|error| error.to_string())?)
    }
}
