//! The issuer's public keys, read from a JWKS (RFC 7517). `ring` checks signatures with them.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use ring::signature::{self, RsaPublicKeyComponents, UnparsedPublicKey, VerificationAlgorithm};
use serde_json::Value;

use super::jwt::{Algorithm, Jwt};

/// A token that names no key is tried with each.
const KEYS_MAX: usize = 100;

enum Material {
    Rsa(RsaPublicKeyComponents<Vec<u8>>),
    /// A point on a curve, which is good for one algorithm.
    Point(Algorithm, &'static dyn VerificationAlgorithm, Vec<u8>),
}

struct Key {
    id: Option<String>,
    /// The only one that it may be used with, if the issuer says so.
    algorithm: Option<Algorithm>,
    material: Material,
}

impl Key {
    /// There is none for a key that is for encryption, is symmetric, or is of an unknown kind.
    fn read(jwk: &Value) -> Option<Self> {
        let text = |field: &str| jwk[field].as_str();
        let bytes = |field: &str| BASE64_URL_SAFE_NO_PAD.decode(text(field)?.trim_end_matches('=')).ok();
        // Some issuers write a leading zero, which `ring` refuses.
        let number = |field: &str| bytes(field).map(|it| Vec::from_iter(it.into_iter().skip_while(|byte| *byte == 0)));
        let uncompressed = || Some([vec![4], bytes("x")?, bytes("y")?].concat());
        if text("use").is_some_and(|purpose| purpose != "sig")
            || jwk["key_ops"].as_array().is_some_and(|all| !all.iter().any(|it| it == "verify"))
        {
            return None;
        }
        let material = match (text("kty")?, text("crv")) {
            ("RSA", _) => Material::Rsa(RsaPublicKeyComponents { n: number("n")?, e: number("e")? }),
            ("EC", Some("P-256")) => {
                Material::Point(Algorithm::Es256, &signature::ECDSA_P256_SHA256_FIXED, uncompressed()?)
            }
            ("EC", Some("P-384")) => {
                Material::Point(Algorithm::Es384, &signature::ECDSA_P384_SHA384_FIXED, uncompressed()?)
            }
            ("OKP", Some("Ed25519")) => Material::Point(Algorithm::Ed25519, &signature::ED25519, bytes("x")?),
            _ => return None,
        };
        let algorithm = match text("alg") {
            Some(name) => Some(Algorithm::named(name)?),
            None => None,
        };
        Some(Self { id: text("kid").map(String::from), algorithm, material })
    }

    fn has_signed(&self, jwt: &Jwt<'_>) -> bool {
        if self.algorithm.is_some_and(|own| own != jwt.algorithm) {
            return false;
        }
        match &self.material {
            Material::Point(algorithm, check, point) => {
                *algorithm == jwt.algorithm
                    && UnparsedPublicKey::new(*check, point).verify(jwt.signed, &jwt.signature).is_ok()
            }
            Material::Rsa(components) => {
                let parameters = match jwt.algorithm {
                    Algorithm::Rs256 => &signature::RSA_PKCS1_2048_8192_SHA256,
                    Algorithm::Rs384 => &signature::RSA_PKCS1_2048_8192_SHA384,
                    Algorithm::Rs512 => &signature::RSA_PKCS1_2048_8192_SHA512,
                    Algorithm::Ps256 => &signature::RSA_PSS_2048_8192_SHA256,
                    Algorithm::Ps384 => &signature::RSA_PSS_2048_8192_SHA384,
                    Algorithm::Ps512 => &signature::RSA_PSS_2048_8192_SHA512,
                    Algorithm::Es256 | Algorithm::Es384 | Algorithm::Ed25519 => return false,
                };
                components.verify(parameters, jwt.signed, &jwt.signature).is_ok()
            }
        }
    }
}

pub enum Signature {
    Valid,
    Invalid,
    /// It may be valid by a key that the issuer has added since.
    UnknownKey,
}

#[derive(Default)]
pub struct Keys(Vec<Key>);

impl Keys {
    pub fn read(json: &[u8]) -> Result<Self, String> {
        let document: Value = serde_json::from_slice(json).unwrap_or_default();
        let listed =
            document["keys"].as_array().ok_or("the answer is not a JWKS, which is JSON with a list of 'keys'")?;
        let keys: Vec<_> = listed.iter().filter_map(Key::read).collect();
        if keys.len() > KEYS_MAX {
            return Err(format!("there are {} keys, and the limit is {KEYS_MAX}", keys.len()));
        }
        Ok(Self(keys))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn check(&self, jwt: &Jwt<'_>) -> Signature {
        let named = || self.0.iter().filter(|key| jwt.key_id.is_none() || key.id == jwt.key_id);
        if named().any(|key| key.has_signed(jwt)) {
            Signature::Valid
        } else if jwt.key_id.is_some() && named().next().is_some() {
            Signature::Invalid
        } else {
            Signature::UnknownKey
        }
    }
}
