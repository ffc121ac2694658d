//! Reads RabbitMQ's scopes: `AUDIENCE.tag:NAME`, and `AUDIENCE.RIGHT:VHOST/NAME` with an optional `/KEY`.

use std::collections::BTreeSet;

use percent_encoding::percent_decode_str;
use serde_json::Value;

use super::jwt::Claims;
use crate::catalog::{JWT_LEN_MAX, Literal, Right, Scope, Wildcard};

/// Each check of a permission may go through them all, on a reactor.
const SCOPES_MAX: usize = 2048;

/// A list of scopes is an array, or one text with spaces.
fn words(list: &Value) -> impl Iterator<Item = &str> {
    let texts = list.as_array().map_or(std::slice::from_ref(list), Vec::as_slice);
    texts.iter().filter_map(Value::as_str).flat_map(|text| text.split(' '))
}

struct Reader<'a> {
    claims: &'a Claims,
    /// The bytes that variables have stood for. A short token could otherwise take much memory.
    expanded: usize,
}

impl Reader<'_> {
    /// The value of a variable stands for itself, even if it has a `*`. There is no text if a claim is missing.
    fn literal(&mut self, mut text: &str) -> Option<Literal> {
        let decode = |text: &str| Vec::from_iter(percent_decode_str(&text.replace('+', " ")));
        let (mut pieces, mut piece) = (Vec::new(), Vec::new());
        while let Some((before, rest)) = text.split_once('{') {
            let (variable, after) = rest.split_once('}')?;
            piece.extend(decode(before));
            if variable == "vhost" {
                pieces.push(std::mem::take(&mut piece));
            } else {
                let value = self.claims.get(variable)?.as_str()?;
                self.expanded += value.len();
                piece.extend((self.expanded <= JWT_LEN_MAX).then_some(value.as_bytes())?);
            }
            text = after;
        }
        piece.extend(decode(text));
        pieces.push(piece);
        Some(Literal(pieces))
    }

    fn wildcard(&mut self, pattern: &str) -> Option<Wildcard> {
        pattern.split('*').map(|text| self.literal(text)).collect::<Option<_>>().map(Wildcard)
    }

    fn scope(&mut self, text: &str) -> Option<Scope> {
        let (right, patterns) = match text.split_once(':')? {
            ("configure", patterns) => (Right::Configure, patterns),
            ("write", patterns) => (Right::Write, patterns),
            ("read", patterns) => (Right::Read, patterns),
            _ => return None,
        };
        let mut patterns = patterns.split('/').map(|it| self.wildcard(it)).collect::<Option<Vec<_>>>()?.into_iter();
        let scope = Scope { right, vhost: patterns.next()?, name: patterns.next()?, key: patterns.next() };
        patterns.next().is_none().then_some(scope)
    }
}

/// Returns the tags and the permissions. A scope that is malformed, or is for another audience, grants nothing.
pub fn read(claims: &Claims, audience: &str) -> Result<(Vec<String>, Vec<Scope>), String> {
    // Keycloak puts those of a requesting party token here.
    let permissions = claims.get("authorization").and_then(|it| it["permissions"].as_array()).into_iter().flatten();
    let lists = claims.get("scope").into_iter().chain(permissions.map(|it| &it["scopes"]));
    let own: BTreeSet<_> =
        lists.flat_map(words).filter_map(|it| it.strip_prefix(audience)?.strip_prefix('.')).collect();
    if own.len() > SCOPES_MAX {
        return Err(format!("the token has over {SCOPES_MAX} scopes"));
    }
    let mut reader = Reader { claims, expanded: 0 };
    let scopes = own.iter().filter_map(|text| reader.scope(text)).collect();
    if reader.expanded > JWT_LEN_MAX {
        return Err(format!("the variables in the token's scopes stand for over {JWT_LEN_MAX} bytes"));
    }
    Ok((own.iter().filter_map(|text| text.strip_prefix("tag:")).map(String::from).collect(), scopes))
}
