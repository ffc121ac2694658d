//! Checks the claims of a JWT whose signature is valid, and reads who holds it.

use serde_json::Value;

use super::jwt::Claims;
use super::{OAuthConfig, scopes};
use crate::catalog::Token;
use crate::time::WallTime;

/// A time in nanoseconds since 1970. The claim is in seconds, and may have a fraction.
fn time(claims: &Claims, name: &str) -> Result<Option<u64>, String> {
    let Some(value) = claims.get(name) else { return Ok(None) };
    let seconds = value.as_f64().ok_or_else(|| format!("the token's {name} is not a number"))?;
    // The cast saturates at both ends.
    Ok(Some((seconds * 1e9) as u64))
}

pub fn read(claims: &Claims, config: &OAuthConfig, now: WallTime) -> Result<Token, String> {
    let text = |name: &str| claims.get(name).and_then(Value::as_str);
    if text("iss") != Some(&config.issuer) {
        return Err(format!("the token's iss is not '{}'", config.issuer));
    }
    let is_ours = |audience: &Value| audience.as_str() == Some(&config.audience);
    if !claims.get("aud").is_some_and(|aud| aud.as_array().map_or(is_ours(aud), |all| all.iter().any(is_ours))) {
        return Err(format!("the token's aud does not hold '{}'", config.audience));
    }
    let expiry = time(claims, "exp")?.ok_or("the token has no exp")?;
    if expiry <= now.0 {
        return Err("the token has expired".into());
    }
    if time(claims, "nbf")?.is_some_and(|start| start > now.0) {
        return Err("the token is not valid yet, by its nbf".into());
    }
    let user = text("sub").or(text("client_id")).filter(|name| (1..=255).contains(&name.len()));
    let user = user.ok_or("the token needs a sub or a client_id of 1 to 255 bytes")?;
    let (tags, scopes) = scopes::read(claims, &config.audience)?;
    Ok(Token { user: user.into(), tags, scopes, expiry })
}
