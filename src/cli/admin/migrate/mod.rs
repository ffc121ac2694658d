//! `leveret migrate`: imports a running broker's definitions, and then moves its messages here.
//!
//! It works in *rounds*. A round lists the old broker's queues over HTTP, and has each vhost's moved over one pair of
//! AMQP connections. The command keeps no state of its own: what has not been moved is still in the old broker.

mod access;
mod definitions;
mod intake;
mod report;
mod rounds;
mod row;
mod stream;
mod stripper;
mod transfer;

use std::time::Duration;

use self::access::Side;
use self::definitions::Definitions;
use self::rounds::{Migration, Pace};
use super::arguments::Migrate;
use crate::cli::terminal::escape_controls;
use crate::server::Error;

/// A queue that is still not empty after this many rounds has publishers.
const ROUNDS_MAX: usize = 4;
/// How often `--follow` looks for new queues.
const FOLLOW_ROUND: Duration = Duration::from_secs(5);
/// How long it goes on moving messages once it has been told to stop following.
const LAST_ROUND: Duration = Duration::from_secs(10);

fn note(text: &str) {
    eprintln!("{}", escape_controls(text));
}

fn warn(text: &str) {
    note(&format!("leveret: warning: {text}"));
}

pub fn migrate(command: &Migrate) -> Result<(), Error> {
    if command.dry_run && command.follow {
        return Err(Error::new("give either --dry-run or --follow"));
    }
    let old =
        Side::old_broker(&command.from, command.amqp.as_deref()).map_err(|it| Error::new(format!("--from: {it}")))?;
    let new = Side::new_broker(command.target().connect()?, command.to_amqp.as_deref(), &old)?;
    let mut definitions = Definitions::fetch(&old)?;
    let mut migration = Migration::new(old, new)?;
    if definitions.has_delayed_exchanges() {
        warn(
            "messages that wait in a delayed exchange cannot be read or counted; --follow moves them as they fall due",
        );
    }
    if command.dry_run {
        let findings = definitions.dry_run(&migration.new)?;
        migration.survey(&definitions)?;
        return report::dry_run(&migration.rows(), &findings, definitions.has_links(), command.json);
    }

    definitions.import_new(&migration.new)?;
    note("The definitions are imported.");
    let moved = move_messages(command, &mut migration, &mut definitions);
    let cleaned = migration.remove_users();
    moved?;
    let rows = migration.rows();
    report::print_counts(&rows, command.json)?;
    cleaned?;
    match rows.iter().filter(|row| row.is_short()).count() {
        0 => definitions.import_held_back(&migration.new),
        count => {
            let links =
                if definitions.has_links() { ", and its shovels and upstreams are not yet imported" } else { "" };
            let queues = if count == 1 { "1 queue is".into() } else { format!("{count} queues are") };
            Err(Error::new(format!("{queues} short; the rest is still in the old broker{links}")))
        }
    }
}

fn move_messages(command: &Migrate, migration: &mut Migration, definitions: &mut Definitions) -> Result<(), Error> {
    if command.follow {
        migration.round(definitions, Pace::Once)?;
        note("Following the old broker. Stop with Ctrl-C once its publishers and consumers have gone.");
        while !migration.progress.is_cancelled() {
            let updated = definitions.refresh(&migration.old, &migration.new);
            // A definition that cannot be imported must not hold up the other queues' messages.
            let moved = migration.round(definitions, Pace::Repeat(FOLLOW_ROUND));
            if let Err(error) = updated.and(moved) {
                warn(&error.to_string());
                std::thread::sleep(Duration::from_secs(1));
            }
        }
        definitions.refresh(&migration.old, &migration.new)?;
        migration.round(definitions, Pace::Last(LAST_ROUND))?;
    } else {
        // It ends with a round that finds nothing, since dead letters reach queues that it has already emptied.
        for _ in 0..ROUNDS_MAX {
            if migration.round(definitions, Pace::Once)? == 0 || migration.progress.is_cancelled() {
                break;
            }
        }
    }
    migration.verify(definitions)
}
