//! `leveret cluster recover`: lets a cluster go on after its majority is lost for good.
//!
//! It alone of the commands needs no broker. It works on the data directory of a node that has been stopped.

use std::sync::Arc;

use serde_json::json;

use super::arguments::Recover;
use super::output::{self, cell, print_table};
use crate::cli::log::recovery::{Recovery, leave_note};
use crate::cli::{print, settings};
use crate::server::{Error, random, startup};
use crate::store::{Disk, Inspection};

pub fn recover(command: &Recover) -> Result<(), Error> {
    if command.yes && command.rejoin {
        return Err(Error::new("give --yes on one survivor, and --rejoin on each of the others"));
    } else if command.force && !command.rejoin {
        return Err(Error::new("--force goes with --rejoin"));
    }
    let path = settings::data_dir(command.data_dir.clone(), command.config.as_deref())?;
    // An inspection would create it.
    path.read_dir().map_err(|error| Error::in_file(&path, error))?;
    let inspection = Inspection::new(Arc::new(Disk), &path).map_err(Error::new)?;
    let (identity, last) = (inspection.identity().map_err(Error::new)?.clone(), inspection.state.last());
    let name = &identity.name;
    if command.yes && startup::is_recovered(&inspection)? {
        print(&format!("There is nothing to do: node {name} has been recovered already, and can be started."))
    } else if command.yes {
        startup::recover_cluster(inspection, &mut random)?;
        leave_note(&path, Recovery::OnlyMember, name)?;
        print(&format!(
            "Node {name} is now the only member of its cluster, and can be started.\n\
             Before any other node runs again, give it --rejoin or an empty data directory."
        ))
    } else if command.rejoin {
        inspection.rejoin(command.force).map_err(Error::new)?;
        leave_note(&path, Recovery::Rejoin { force: command.force }, name)?;
        print(&format!("Node {name} will join its cluster anew, with its messages, when it is started."))
    } else {
        let cluster = format!("{:032x}", identity.cluster.0);
        let state = json!({"node": **name, "cluster": cluster, "term": last.term, "index": last.index});
        if command.json {
            return print(&output::json(&state));
        }
        let mut table = ["node", "cluster", "term", "index"].map(|key| vec![key.into(), cell(&state[key])]).to_vec();
        let advice =
            "Nothing was changed. Add --yes on the survivor with the highest term, and of those the highest index.";
        table.extend([Vec::new(), vec![advice.into()]]);
        print_table(&table)
    }
}
