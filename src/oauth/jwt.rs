//! The three parts of a signed JWT, as RFC 7515 has them.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Map, Value};

pub type Claims = Map<String, Value>;

/// Only the algorithms of public keys are here. With `none` or an HMAC, anybody could make a token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    Rs256,
    Rs384,
    Rs512,
    Ps256,
    Ps384,
    Ps512,
    Es256,
    Es384,
    Ed25519,
}

impl Algorithm {
    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "RS256" => Self::Rs256,
            "RS384" => Self::Rs384,
            "RS512" => Self::Rs512,
            "PS256" => Self::Ps256,
            "PS384" => Self::Ps384,
            "PS512" => Self::Ps512,
            "ES256" => Self::Es256,
            "ES384" => Self::Es384,
            "EdDSA" | "Ed25519" => Self::Ed25519,
            _ => return None,
        })
    }
}

/// Fields such as `jku` and `jwk` are not read: a token has no say in where its key comes from.
#[derive(Deserialize)]
struct Header {
    alg: String,
    kid: Option<String>,
    crit: Option<IgnoredAny>,
}

/// Nothing in it can be trusted before its signature has been checked.
pub struct Jwt<'a> {
    pub algorithm: Algorithm,
    pub key_id: Option<String>,
    /// The bytes that the signature is of.
    pub signed: &'a [u8],
    pub signature: Vec<u8>,
    claims: &'a [u8],
}

impl<'a> Jwt<'a> {
    pub fn parse(text: &'a [u8]) -> Result<Self, &'static str> {
        const MALFORMED: &str = "the token is not a signed JWT";
        let parts: Vec<_> = text.splitn(4, |byte| *byte == b'.').collect();
        let [header, claims, signature] = parts[..] else { return Err(MALFORMED) };
        let decode = |part: &[u8]| BASE64_URL_SAFE_NO_PAD.decode(part).map_err(|_| MALFORMED);
        let Header { alg, kid, crit } = serde_json::from_slice(&decode(header)?).map_err(|_| MALFORMED)?;
        if crit.is_some() {
            return Err("the token needs an extension (crit), and none is supported");
        }
        let algorithm = Algorithm::named(&alg).ok_or("the token is not signed with RSA, ES256, ES384 or Ed25519")?;
        let signed = &text[..header.len() + 1 + claims.len()];
        Ok(Self { algorithm, key_id: kid, signed, signature: decode(signature)?, claims })
    }

    pub fn claims(&self) -> Result<Claims, &'static str> {
        let json = BASE64_URL_SAFE_NO_PAD.decode(self.claims).unwrap_or_default();
        serde_json::from_slice(&json).map_err(|_| "the token's claims are not a JSON object")
    }
}
