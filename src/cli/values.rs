//! Parses addresses, lists of cores, sizes and secrets. A flag and the config file write each in the same way.

use std::net::{SocketAddr, ToSocketAddrs};

use serde::Deserialize;

use crate::system;

/// Where to listen, or `off`.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct Address(pub Option<SocketAddr>);

impl std::str::FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text == "off" {
            return Ok(Self(None));
        }
        let is_host_and_port =
            |(host, port): (&str, &str)| !host.is_empty() && !host.contains('/') && port.parse::<u16>().is_ok();
        if !text.rsplit_once(':').is_some_and(is_host_and_port) {
            return Err(format!(
                "expected HOST:PORT, as in \"127.0.0.1:5672\" or \"[::]:5672\", or \"off\", not {text}"
            ));
        }
        let addresses = text.to_socket_addrs().map_err(|error| format!("cannot resolve {text}: {error}"))?;
        // Prefer IPv4: every client that resolves the same name tries it, but not every one tries IPv6.
        let address = addresses.min_by_key(SocketAddr::is_ipv6);
        address.map(|address| Self(Some(address))).ok_or_else(|| format!("{text} has no address"))
    }
}

impl TryFrom<toml::Value> for Address {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        as_flag_text(&value).parse()
    }
}

/// The numbers of processor cores, written as in `2,3`, `2-5` or `all`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct Cores(pub Vec<usize>);

impl std::str::FromStr for Cores {
    type Err = String;

    fn from_str(list: &str) -> Result<Self, String> {
        if list == "all" {
            return Ok(Self(system::allowed_cores()));
        }
        let range = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            Some(first.trim().parse::<u16>().ok()?..=last.trim().parse().ok()?).filter(|range| !range.is_empty())
        };
        let ranges: Option<Vec<_>> = list.split(',').map(range).collect();
        let ranges = ranges.ok_or_else(|| format!("expected cores as in \"2,3\" or \"2-5\" or \"all\", not {list}"))?;
        Ok(Self(ranges.into_iter().flatten().map(usize::from).collect()))
    }
}

impl TryFrom<toml::Value> for Cores {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        match value {
            toml::Value::Array(cores) if cores.is_empty() => Ok(Self::default()),
            toml::Value::Array(cores) => cores.iter().map(as_flag_text).collect::<Vec<_>>().join(",").parse(),
            value => as_flag_text(&value).parse(),
        }
    }
}

/// A number of bytes, plain or with a unit.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct Size(pub u64);

impl TryFrom<toml::Value> for Size {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        let text = as_flag_text(&value);
        text.trim()
            .parse::<bytesize::ByteSize>()
            .map(|size| Self(size.as_u64()))
            .map_err(|_| format!("expected a number of bytes, or a size as in \"512 MiB\" or \"1.5 GB\", not {text}"))
    }
}

/// A size, or a share of the memory that the process may have.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub enum SizeOrShare {
    Size(u64),
    Share(f64),
}

impl TryFrom<toml::Value> for SizeOrShare {
    type Error = String;

    /// A number with a point is a share, as in RabbitMQ's `vm_memory_high_watermark.relative`.
    fn try_from(value: toml::Value) -> Result<Self, String> {
        let text = as_flag_text(&value);
        let share = match text.trim().strip_suffix('%') {
            Some(percent) => percent.trim().parse::<f64>().ok().map(|percent| percent / 100.0),
            None => text.trim().parse().ok().filter(|_| text.contains('.')),
        };
        match (share, Size::try_from(value)) {
            (Some(share), _) if share > 0.0 && share <= 1.0 => Ok(Self::Share(share)),
            (Some(_), _) => Err(format!("a share must be above 0 and at most 1.0 or 100%, not {text}")),
            (None, Ok(Size(bytes))) => Ok(Self::Size(bytes)),
            (None, Err(_)) => Err(format!(
                "expected a number of bytes, a size as in \"512 MiB\", or a share as in \"60%\" or 0.6, not {text}"
            )),
        }
    }
}

/// A password or the like. It has its own type because serde's error for a value of the wrong type would
/// quote that value.
#[derive(Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct SecretText(pub String);

impl TryFrom<toml::Value> for SecretText {
    type Error = &'static str;

    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        value.as_str().map(|text| Self(text.into())).ok_or("a password or a secret must be text in quotes")
    }
}

/// The value as it would be given to a flag.
pub fn as_flag_text(value: &toml::Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read<T: serde::de::DeserializeOwned>(toml: &str) -> Option<T> {
        toml.parse::<toml::Value>().unwrap().try_into().ok()
    }

    #[test]
    fn addresses_are_numbers_or_names_with_a_port() {
        for (given, meant) in [("'localhost:5672'", "127.0.0.1:5672"), ("'[::]:0'", "[::]:0")] {
            assert_eq!(read(given), Some(Address(meant.parse().ok())));
        }
        assert_eq!(read("'off'"), Some(Address(None)));
        for wrong in ["5672", "':5672'", "'localhost'", "'127.0.0.1:65536'", "'amqp://localhost:5672'", "true"] {
            assert_eq!(read::<Address>(wrong), None, "{wrong}");
        }
    }

    #[test]
    fn cores_are_lists_ranges_or_arrays() {
        for given in ["'2,3,4'", "'2-4'", "'2, 3-4'", "[2, 3, 4]", "[2, '3-4']"] {
            assert_eq!(read(given), Some(Cores(vec![2, 3, 4])), "{given}");
        }
        for wrong in ["''", "'4-2'", "-1", "'2;3'", "2.3"] {
            assert_eq!(read::<Cores>(wrong), None, "{wrong}");
        }
    }

    #[test]
    fn a_share_is_a_percentage_or_has_a_point() {
        for given in ["0.5", "'0.5'", "'.5'", "'50%'", "'50 %'", "'50.0%'"] {
            assert_eq!(read(given), Some(SizeOrShare::Share(0.5)), "{given}");
        }
        assert_eq!(read("1.0"), Some(SizeOrShare::Share(1.0)));
        assert_eq!(read("'1.5 GB'"), Some(SizeOrShare::Size(1_500_000_000)));
        assert_eq!(read("1000"), Some(SizeOrShare::Size(1000)));
        for wrong in ["0.0", "1.5", "'0%'", "'101%'", "'-5%'", "'0,6'", "'nan%'", "'%'"] {
            assert_eq!(read::<SizeOrShare>(wrong), None, "{wrong}");
        }
    }

    #[test]
    fn sizes_are_bytes_or_have_a_unit() {
        for (given, bytes) in [("1_000", 1000), ("'1000'", 1000), ("'1.5 GB'", 1_500_000_000), ("'2MiB'", 2 << 20)] {
            assert_eq!(read(given), Some(Size(bytes)), "{given}");
        }
        for wrong in ["0.6", "'0.6'", "'60%'", "-1", "'1,5 GB'", "''"] {
            assert_eq!(read::<Size>(wrong), None, "{wrong}");
        }
    }
}
