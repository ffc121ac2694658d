//! The table `[oauth]`, which lets clients log in with tokens.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use ureq::http::Uri;

use crate::oauth::OAuthConfig;
use crate::server::Error;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an [oauth] table")]
pub struct OAuthSettings {
    issuer: String,
    audience: String,
    jwks_url: String,
    ca: Option<PathBuf>,
}

impl OAuthSettings {
    pub fn resolve(self, config_dir: &Path) -> Result<OAuthConfig, Error> {
        let Self { issuer, audience, jwks_url, ca } = self;
        if issuer.is_empty() {
            return Err(Error::new("issuer may not be empty, in [oauth]"));
        }
        if audience.is_empty() || audience.contains(' ') {
            return Err(Error::new(
                "audience may not be empty or have a space, in [oauth], since it begins each scope",
            ));
        }
        // Whoever can change the keys on their way can log in as anybody. The URL is logged, so it may hold no password.
        let url = jwks_url.parse::<Uri>().unwrap_or_default();
        let has_bare_host = url.authority().is_some_and(|it| !it.host().is_empty() && !it.as_str().contains('@'));
        if url.scheme_str() != Some("https") || !has_bare_host {
            return Err(Error::new("jwks_url must be an https:// URL without a user or a password, in [oauth]"));
        }
        Ok(OAuthConfig { issuer, audience, jwks_url, ca: ca.map(|path| config_dir.join(path)) })
    }
}
