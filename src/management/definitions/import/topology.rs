//! The entries for queues, exchanges and bindings. A queue or an exchange that exists stays as it is.

use serde_json::{Map, Value};

use super::{Import, Outcome, differences, existing, is_built_in, is_shard, numbers};
use crate::amqp::{Name, Table};
use crate::catalog::QueueType;
use crate::catalog::check_arguments;
use crate::catalog::{Binding, DELAYED_TYPE, Definition, Exchange, Flags, Queue, Vhost};
use crate::management::definitions::read;
use crate::management::definitions::report::FindingKind::{Differs, Invalid, Kept, Skipped};
use crate::management::http::error::{Error, Result};
use crate::management::http::input::Input;
use crate::management::http::json::to_table;

/// RabbitMQ 4.2 loads a queue with any value in these, so a bad one costs only the argument.
const UNCHECKED_ARGUMENTS: [&str; 7] = [
    "x-consumer-timeout",
    "x-delivery-limit",
    "x-queue-master-locator",
    "x-delayed-retry-type",
    "x-delayed-retry-min",
    "x-delayed-retry-max",
    "x-delayed-retry-multiplier",
];

/// The exchange types of RabbitMQ's plugins that are missing here. Any other unknown type is taken for a typing mistake.
const PLUGIN_EXCHANGE_TYPES: [&str; 6] =
    ["x-jms-topic", "x-lvc", "x-management", "x-message-deduplication", "x-recent-history", "x-rtopic"];

/// RabbitMQ's plugins and settings make these, so a file binds to them without defining them.
const PLUGIN_EXCHANGES: [&[u8]; 2] = [b"amq.rabbitmq.event", b"amq.rabbitmq.log"];

/// Warns if the entry for a queue or an exchange that exists says something else. RabbitMQ does not even check it.
fn keep(import: &mut Import<'_>, wanted: Result<Definition>) -> Result<Outcome> {
    let changes = wanted.map_or_else(|error| Some(error.reason), |it| existing::changes(import.dry_run.catalog(), &it));
    let Some(changes) = changes else { return Ok(Outcome::Loaded) };
    import.report(Kept, format!("it exists with other settings, and stays as it is: {changes}"));
    Ok(Outcome::NotLoaded)
}

pub fn queue(import: &mut Import<'_>, entry: Input) -> Result<Outcome> {
    let (vhost, name) = (import.target_vhost(&entry)?, entry.required_name("name")?);
    let qualified = (vhost.name.clone(), name.clone());
    import.queues.entry(qualified.clone()).or_insert(import.subject.index);
    if import.dry_run.catalog().queue_named(&vhost.name, &name).is_some() {
        let wanted = read_queue(import, &vhost, name, &entry, false);
        return keep(import, wanted.map(|queue| Definition::Queue(queue.into())));
    }
    let outcome = reason_to_skip_queue(import, &name, &entry).and_then(|reason| {
        if let Some(reason) = reason {
            import.skipped_queues.insert(qualified.clone());
            return import.skip(format!("it is passed over, since {reason}"));
        }
        let queue = read_queue(import, &vhost, name.clone(), &entry, true)?;
        import.put(Definition::Queue(queue.into()))
    });
    // The bindings of a refused queue are still checked, and are not refused for the want of that queue.
    if outcome.is_err() {
        let stand_in = Queue::new(&vhost, name, Flags::default(), None, Table::default())?;
        import.dry_run.put_unchecked(Definition::Queue(stand_in.into()));
    }
    outcome
}

fn reason_to_skip_queue(import: &Import<'_>, name: &[u8], entry: &Input) -> Result<Option<&'static str>> {
    let (flags, arguments) = (read::flags(entry)?, entry.object("arguments")?.unwrap_or_default());
    let is_lasting = flags.durable && !flags.auto_delete;
    Ok(match arguments.text("x-queue-type")? {
        _ if name.is_empty() => Some("its name is empty"),
        _ if name.starts_with(b"amq.") && !import.is_own_export => {
            Some("names that begin with 'amq.' are the broker's, as on RabbitMQ")
        }
        _ if is_shard(name) => Some("it is a shard, and its exchange's policy makes new ones"),
        Some("stream") if !is_lasting => Some("a stream must be durable and not auto-delete, as on RabbitMQ"),
        Some("quorum") if !is_lasting => Some("a quorum queue must be durable and not auto-delete, as on RabbitMQ"),
        _ => None,
    })
}

/// For a new queue it reports each bad argument and goes on. For one that exists, the first is the error.
fn read_queue(import: &mut Import<'_>, vhost: &Vhost, name: Name, entry: &Input, is_new: bool) -> Result<Queue> {
    let (flags, mut arguments) = (read::flags(entry)?, entry.object("arguments")?.unwrap_or_default().0);
    numbers::make_integers(&mut arguments);
    if entry.is_set("exclusive")? {
        // All that the flag does on RabbitMQ is to keep the queue from taking the vhost's default type.
        arguments.entry("x-queue-type").or_insert(QueueType::Classic.name().into());
        import.report(Skipped, "'exclusive' is passed over, as on RabbitMQ: only a connection can own a queue");
    }
    let default_type = import.before.node_settings.default_queue_type;
    let build = |arguments: &Map<String, Value>| -> Result<Queue> {
        Ok(Queue::with_default_type(default_type, vhost, name.clone(), flags, None, to_table(arguments)?.view())?)
    };
    let queue = match build(&arguments) {
        Err(_) if is_new => {
            let kind = QueueType::from_arguments(to_table(&arguments)?.view()).unwrap_or(build(&Map::new())?.kind);
            remove_bad_arguments(import, kind, &mut arguments)?;
            build(&arguments)?
        }
        built => built?,
    };
    if entry.get("type").is_some_and(|named| named != "" && named != queue.kind.name()) {
        let message = "'type' is passed over, as on RabbitMQ: by 'x-queue-type' or the vhost's default, this is a";
        import.report(Skipped, format!("{message} {}", queue.kind.noun()));
    }
    Ok(queue)
}

fn remove_bad_arguments(import: &mut Import<'_>, kind: QueueType, arguments: &mut Map<String, Value>) -> Result<()> {
    while let Err(bad) = check_arguments(kind, to_table(arguments)?.view()) {
        let message = format!("invalid arg '{}': {}", bad.name, bad.cause);
        // Without its type, or an argument that another needs, the rest would be refused for no fault of their own.
        if ["x-queue-type", "x-dead-letter-exchange"].contains(&bad.name) || arguments.remove(bad.name).is_none() {
            return Err(Error::bad(message));
        }
        let is_for_other_type = bad.name == "x-queue-master-locator" && kind != QueueType::Classic;
        if UNCHECKED_ARGUMENTS.contains(&bad.name) && !is_for_other_type {
            import.report(Skipped, format!("the argument '{}' is passed over: {}", bad.name, bad.cause));
        } else {
            import.report(Invalid, message);
        }
    }
    Ok(())
}

pub fn exchange(import: &mut Import<'_>, entry: Input) -> Result<Outcome> {
    let (vhost, name) = (import.target_vhost(&entry)?.name.clone(), entry.required_name("name")?);
    if let Some(current) = import.dry_run.catalog().exchange_named(&vhost, &name) {
        // `rabbitmqctl export_definitions` leaves this flag out, so its absence says nothing.
        let entry = entry.or("internal", current.definition.flags.internal);
        return keep(import, read::exchange(&vhost, &name, &entry).map(|it| Definition::Exchange(it.into())));
    }
    let outcome = put_exchange(import, &vhost, &name, entry);
    // The bindings of a refused exchange are still checked, and are not refused for the want of that exchange.
    if outcome.is_err() && import.dry_run.catalog().exchange_named(&vhost, &name).is_none() {
        let stand_in = Exchange::new(&vhost, &name, b"fanout", Flags::default(), Table::default())?;
        import.dry_run.put_unchecked(Definition::Exchange(stand_in.into()));
    }
    outcome
}

fn put_exchange(import: &mut Import<'_>, vhost: &Name, name: &Name, mut entry: Input) -> Result<Outcome> {
    let mut arguments = entry.object("arguments")?.unwrap_or_default();
    let routing = match entry.text("type")? {
        Some(DELAYED_TYPE) => arguments.text("x-delayed-type")?,
        other => other,
    };
    let reason = match routing.filter(|kind| PLUGIN_EXCHANGE_TYPES.contains(kind)) {
        _ if is_built_in(name) => Some("names that begin with 'amq.' are the broker's, as on RabbitMQ".into()),
        kind => kind.map(|kind| format!("the type '{kind}' is not supported")),
    };
    if let Some(reason) = reason {
        import.skipped_exchanges.insert((vhost.clone(), name.clone()));
        return import.skip(format!("it is passed over, since {reason}"));
    }
    if let Err(error) = arguments.text("alternate-exchange") {
        import.report(Skipped, format!("an argument is passed over: {}", error.reason));
        arguments.0.remove("alternate-exchange");
        entry.0.insert("arguments".into(), arguments.0.into());
    }
    let exchange = read::exchange(vhost, name, &entry)?;
    if let Some(difference) = differences::of_exchange(&exchange) {
        import.report(Differs, difference);
    }
    import.put(Definition::Exchange(exchange.into()))
}

pub fn binding(import: &mut Import<'_>, entry: Input) -> Result<Outcome> {
    let vhost = import.target_vhost(&entry)?.name.clone();
    let to_exchange = match entry.required_text("destination_type")? {
        "queue" => false,
        "exchange" => true,
        other => return Err(Error::bad(format!("'destination_type' must be queue or exchange, got '{other}'"))),
    };
    let (source, destination) = (entry.required_name("source")?, entry.required_name("destination")?);
    let ends = Binding { vhost, source, to_exchange, destination, key: Name::default(), arguments: Default::default() };
    let mut binding = read::binding(ends, &entry, import.before)?;
    if let Some(reason) = reason_to_skip_binding(import, &binding) {
        return import.skip(format!("it is passed over, since {reason}"));
    }
    // The default exchange routes by the names of queues, as if it had this binding.
    if binding.source.is_empty() {
        return Ok(Outcome::Loaded);
    }
    // One that exists needs no command. The plan would grow with it, though the limit on definitions does not count it.
    if import.dry_run.has_binding(&binding) {
        return Ok(Outcome::Loaded);
    }
    import.dry_run.catalog().share_names(&mut binding);
    import.put(Definition::Binding(binding))
}

fn reason_to_skip_binding(import: &Import<'_>, binding: &Binding) -> Option<&'static str> {
    let Binding { vhost, source, destination, to_exchange, .. } = binding;
    let catalog = import.dry_run.catalog();
    let lacks_exchange = |name: &Name| {
        (PLUGIN_EXCHANGES.contains(&&**name) || import.skipped_exchanges.contains(&(vhost.clone(), name.clone())))
            && catalog.exchange_named(vhost, name).is_none()
    };
    let lacks_queue = |name: &Name| {
        import.skipped_queues.contains(&(vhost.clone(), name.clone())) && catalog.queue_named(vhost, name).is_none()
    };
    let lacks_destination =
        if *to_exchange { lacks_exchange(destination) } else { is_shard(destination) || lacks_queue(destination) };
    let is_implicit = !to_exchange && binding.key == *destination;
    if (source.is_empty() && !is_implicit) || (*to_exchange && destination.is_empty()) {
        Some("a binding of the default exchange routes nothing, as on RabbitMQ")
    } else if lacks_exchange(source) {
        Some("its source is passed over or not supported")
    } else if lacks_destination {
        Some("its destination is passed over")
    } else {
        None
    }
}
