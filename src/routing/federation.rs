//! The exchange type `x-federation-upstream`, which a downstream broker declares here. It is a fanout that holds back
//! the messages which have made all their hops, or which have come from that downstream.

use crate::amqp::{Name, Table, Value};

#[derive(Debug)]
pub struct HopFilter {
    max_hops: i64,
    /// The cluster name and the vhost of the downstream. An old RabbitMQ gives neither.
    downstream: Option<(Name, Name)>,
}

impl HopFilter {
    pub fn parse(arguments: Table<'_>) -> Result<Self, String> {
        let max_hops = arguments.get("x-max-hops").and_then(Value::as_int).ok_or("'x-max-hops' must be an integer")?;
        let name = |key| arguments.get(key).and_then(Value::as_str).map(Name::from);
        Ok(Self { max_hops, downstream: name("x-downstream-name").zip(name("x-downstream-vhost")) })
    }

    #[inline(never)]
    pub fn passes(&self, properties: &[u8]) -> bool {
        let headers = super::decode(properties).headers.unwrap_or_default();
        let Some(hops) = headers.get("x-received-from").and_then(Value::as_array) else { return true };
        let is_downstream = |hop: Table<'_>| {
            self.downstream.as_ref().is_some_and(|(name, vhost)| {
                hop.get("cluster-name") == Some(Value::Str(name)) && hop.get("vhost") == Some(Value::Str(vhost))
            })
        };
        (hops.iter().count() as i64) < self.max_hops && !hops.iter().filter_map(Value::as_table).any(is_downstream)
    }
}
