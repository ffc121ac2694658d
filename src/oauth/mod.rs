//! Logins with OAuth 2: turns a JWT into the [`Token`](crate::catalog::Token) that says what its holder may do.
//!
//! The `verifier` is the thread that does so for the reactors and the HTTP API. It takes the JWT apart (`jwt`), checks
//! the signature with the issuer's `keys`, which `fetch` gets, and reads the `claims` and their `scopes`.
//!
//! No error here quotes any part of a JWT, since errors are logged.

mod claims;
mod fetch;
mod jwt;
mod keys;
mod scopes;
mod verifier;

use std::path::PathBuf;

pub use self::fetch::KeySource;
pub use self::verifier::{Verifier, VerifierThread};

#[derive(Clone, Debug)]
pub struct OAuthConfig {
    /// What a token's `iss` must be.
    pub issuer: String,
    /// What its `aud` must hold. With a dot, it is also the prefix of the scopes that count.
    pub audience: String,
    pub jwks_url: String,
    /// The authorities of the server at `jwks_url`, in place of the system's.
    pub ca: Option<PathBuf>,
}
