//! The entries for policies and parameters. RabbitMQ keeps operator policies and the limits of vhosts as parameters.

use serde_json::Value;

use super::file::pairs_to_object;
use super::{Import, Outcome, differences, limits, links, numbers};
use crate::amqp::Name;
use crate::catalog::{Definition, Parameter};
use crate::links::settings::{self, SHOVEL, UPSTREAM};
use crate::management::definitions::read;
use crate::management::definitions::report::FindingKind::{Differs, Invalid};
use crate::management::definitions::write::{OPERATOR_POLICY, VHOST_LIMITS};
use crate::management::http::error::Result;
use crate::management::http::input::{Input, required};
use crate::time::MILLIS_MAX;

pub fn global(import: &mut Import<'_>, entry: Input) -> Result<Outcome> {
    let name = entry.required_name("name")?;
    let Some(json) = entry.0.get("value").map(Value::to_string) else {
        return import.skip("it has no 'value', and is passed over");
    };
    import.put(Definition::Parameter(Parameter::global(name, json).into()))
}

pub fn of_vhost(import: &mut Import<'_>, mut entry: Input) -> Result<Outcome> {
    let (vhost, name) = (import.target_vhost(&entry)?, entry.required_name("name")?);
    let component = entry.required_name("component")?;
    if ![OPERATOR_POLICY, VHOST_LIMITS].iter().any(|known| known.as_bytes() == &*component) {
        if [SHOVEL, UPSTREAM].iter().any(|known| known.as_bytes() == &*component) {
            pairs_to_object(&mut entry, "value");
        }
        let value = required("value", entry.get("value"))?;
        let mut parameter =
            Parameter { vhost: vhost.name.clone(), component, name, json: value.to_string(), grant: None };
        let component = &parameter.component;
        match settings::is_of_links(component).then(|| settings::check(component, &vhost.name, value)) {
            None => {
                import.report(Differs, format!("this '{component}' parameter is kept for export, and has no effect"))
            }
            Some(Err(mistake)) => {
                import.report(Differs, format!("this '{component}' is kept, and stays paused: {mistake}"))
            }
            Some(Ok(vhosts)) => parameter = links::enable(import, parameter, &vhosts)?,
        }
        return import.put(Definition::Parameter(parameter.into()));
    }
    pairs_to_object(&mut entry, "value");
    let value = required("value", entry.object("value")?)?;
    if *component == *OPERATOR_POLICY.as_bytes() {
        put_policy(import, vhost.name.clone(), name, true, value)
    } else {
        limits::read_parameter(import, &vhost, &value)
    }
}

pub fn policy(import: &mut Import<'_>, entry: Input) -> Result<Outcome> {
    let vhost = import.target_vhost(&entry)?.name.clone();
    put_policy(import, vhost, entry.required_name("name")?, false, entry)
}

fn put_policy(
    import: &mut Import<'_>,
    vhost: Name,
    name: Name,
    is_operator: bool,
    mut input: Input,
) -> Result<Outcome> {
    pairs_to_object(&mut input, "definition");
    if let Some(Value::Object(definition)) = input.0.get_mut("definition") {
        numbers::make_integers(definition);
        // Without the key the policy might be empty, and another would take its place.
        if let Some(timeout) = definition.get_mut("consumer-timeout").filter(|timeout| **timeout == 0) {
            *timeout = MILLIS_MAX.into();
            import.report(Differs, "a 'consumer-timeout' of 0 is loaded as ten years");
        }
    }
    if let Some(priority) = input.get("priority").and_then(Value::as_f64).filter(|it| it.fract() != 0.0) {
        input.0.insert("priority".into(), priority.ceil().into());
        import.report(Differs, format!("its priority of {priority} is rounded up to a whole number"));
    }
    let policy = read::policy(vhost.clone(), name.clone(), is_operator, &input)?;
    let mistakes = policy.mistakes();
    if !mistakes.is_empty() {
        mistakes.into_iter().for_each(|mistake| import.report(Invalid, mistake));
        return Ok(Outcome::NotLoaded);
    }
    let differences = differences::of_policy(&policy, import.dry_run.catalog());
    differences.into_iter().for_each(|difference| import.report(Differs, difference));
    import.policies.insert((vhost, name));
    import.put(Definition::Policy(policy.into()))
}
