//! What the policies of a definitions file would do to the queues that exist. A new limit drops messages at once, and
//! the file need not even name those queues.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::queues::settings::write_settings;
use crate::catalog::{Catalog, Definition, DefinitionCommand, DryRun, MemoryLimit, Settings};
use crate::management::http::error::Result;
use crate::management::http::fields::Fields;

/// Queues past this many are only counted.
const LISTED_MAX: usize = 200;

pub fn changed_queues(commands: &[DefinitionCommand], before: &Catalog, limit: MemoryLimit) -> Result<Value> {
    let (mut dry_run, mut vhosts) = (DryRun::new(before, limit), BTreeSet::new());
    for command in commands {
        if let DefinitionCommand::Put(Definition::Policy(policy)) = command
            && before.vhost_named(&policy.vhost).is_some()
        {
            dry_run.put(Definition::Policy(policy.clone()))?;
            vhosts.insert(&policy.vhost);
        }
    }
    let (after, mut count, mut items) = (dry_run.catalog(), 0, Vec::new());
    let describe = |settings: &Settings| Fields::all(|out| write_settings(settings, out));
    for (old, new) in vhosts.into_iter().filter_map(|name| before.vhost_named(name).zip(after.vhost_named(name))) {
        for queue in old.queues.values().filter_map(|it| before.queues.get(it.key)).map(|it| &it.definition) {
            let settings = [old, new].map(|vhost| vhost.settings(queue));
            if settings[0] == settings[1] {
                continue;
            }
            count += 1;
            if items.len() < LISTED_MAX {
                let [before, after] = settings.each_ref().map(describe);
                items.push(json!({"vhost": queue.vhost, "name": queue.name, "before": before, "after": after}));
            }
        }
    }
    Ok(json!({"count": count, "items": items}))
}
