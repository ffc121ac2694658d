//! Sets up logins with OAuth 2: where the keys come from, and how a reactor has a token checked.

use std::sync::Arc;

use super::{Error, tls};
use crate::context::TokenChecker;
use crate::oauth::{KeySource, OAuthConfig, Verifier};
use crate::reactor::ReactorHandle;
use crate::shard::ExternalCommand;

/// It reads the authorities, and fetches nothing: a broker starts while its issuer is down.
pub fn key_source(config: &OAuthConfig) -> Result<KeySource, Error> {
    let authorities = match &config.ca {
        Some(path) => tls::read_certificates(path)?,
        None => rustls_native_certs::load_native_certs().certs,
    };
    Ok(KeySource::new(config.jwks_url.clone(), &authorities, tls::provider()))
}

pub fn checker(verifier: Verifier, reactor: Arc<ReactorHandle>) -> TokenChecker {
    Box::new(move |connection, jwt| {
        let reactor = reactor.clone();
        verifier.verify(jwt, move |verdict| reactor.send_to_shard(ExternalCommand::TokenChecked(connection, verdict)));
    })
}
