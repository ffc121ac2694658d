//! A range of time, for `list history` and `list stalls`, and the time of day. That is in UTC, like the log.

use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::Value;

use super::arguments::List;
use super::output::time_of_day;
use crate::server::Error;

const DAY_MILLIS: u64 = 86_400_000;
/// A table without a range would have a day of rows.
const USUAL_SINCE: &str = "1m";

/// The milliseconds since midnight, from `14:03` or `14:03:20`.
fn parse_time_of_day(text: &str) -> Option<u64> {
    let parts = text.split(':').map(|part| part.parse::<u64>().ok()).collect::<Option<Vec<_>>>()?;
    let (hour, minute, second) = match parts[..] {
        [hour, minute] => (hour, minute, 0),
        [hour, minute, second] => (hour, minute, second),
        _ => return None,
    };
    (hour < 24 && minute < 60 && second < 60).then(|| ((hour * 60 + minute) * 60 + second) * 1000)
}

/// Milliseconds since 1970. A time of day is the first such after `earliest`.
fn parse_time(text: &str, now: u64, earliest: u64) -> Option<u64> {
    if let Some(millis) = parse_time_of_day(text) {
        return Some(earliest + 1 + (millis + DAY_MILLIS - (earliest + 1) % DAY_MILLIS) % DAY_MILLIS);
    }
    let mut units = [('s', 1000), ('m', 60_000), ('h', 3_600_000)].into_iter();
    match units.find_map(|(unit, millis)| Some((text.strip_suffix(unit)?, millis))) {
        Some((count, millis)) => Some(now.saturating_sub(count.parse::<u64>().ok()?.saturating_mul(millis))),
        // A smaller number is likely to be an age without its unit.
        None => text.parse().ok().filter(|timestamp| *timestamp > DAY_MILLIS),
    }
}

/// The query's parameters for the range that `list` asks for.
pub fn range(list: &List, kind: &str) -> Result<[(&'static str, Option<String>); 3], Error> {
    let has_range = list.since.is_some() || list.until.is_some();
    let is_history = kind == "history";
    if !is_history && (list.step.is_some() || (has_range && kind != "stalls")) {
        return Err(Error::new(
            "--since and --until are only for `list history` and `list stalls`, and --step for the first",
        ));
    }
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64;
    let parse = |flag, text: &str, earliest| {
        parse_time(text, now, earliest).ok_or_else(|| {
            Error::new(format!(
                "--{flag} takes a time in UTC like 14:03, an age like 90s, 10m or 2h, or a timestamp; got {text:?}"
            ))
        })
    };
    let needs_limit = is_history && !has_range && list.step.is_none() && !list.json;
    let a_day_ago = now.saturating_sub(DAY_MILLIS);
    let since = list.since.as_deref().or(needs_limit.then_some(USUAL_SINCE));
    let since = since.map(|text| parse("since", text, a_day_ago)).transpose()?;
    let until =
        list.until.as_deref().map(|text| parse("until", text, since.unwrap_or(a_day_ago).min(now))).transpose()?;
    Ok([("since", since), ("until", until), ("step", list.step)].map(|(name, it)| (name, it.map(|it| it.to_string()))))
}

/// Gives each sample the field `utc`.
pub fn add_times_of_day(samples: &mut Value) {
    for sample in samples.as_array_mut().into_iter().flatten() {
        if let Some(millis) = sample["timestamp"].as_u64() {
            sample["utc"] = time_of_day(millis).into();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_of_the_last_day_or_an_age_or_a_timestamp() {
        let (today, hour) = (20_000 * DAY_MILLIS, 3_600_000);
        let now = today + 12 * hour;
        let parse = |text| parse_time(text, now, now - DAY_MILLIS);
        assert_eq!(parse("11:00:30"), Some(today + 11 * hour + 30_000));
        assert_eq!(parse("12:00"), Some(now));
        assert_eq!(parse("14:00"), Some(today - 10 * hour));
        assert_eq!(parse("2h"), Some(now - 2 * hour));
        assert_eq!(parse("1798269600000"), Some(1_798_269_600_000));
        assert_eq!(["24:00", "1:2:3:4", "10", "m", "-1s", ""].map(parse), [None; 6]);
        assert_eq!(parse_time("12:05", now, now - hour), Some(now + hour / 12));
    }
}
