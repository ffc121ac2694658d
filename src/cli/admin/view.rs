//! The commands that change nothing.

use std::cmp::Reverse;

use bytesize::ByteSize;
use serde_json::{Map, Value, json};
use ureq::http::Method;

use super::api::{encode, path};
use super::arguments::{Explain, List, Status};
use super::history;
use super::output::{self, cell, field, items, print_table, rows};
use crate::cli::print;
use crate::server::Error;

/// Where the API lists one vhost's objects of a kind.
enum Scope {
    /// `KIND/VHOST`
    After,
    /// `vhosts/VHOST/KIND`
    Before,
    /// It has no route for one vhost's.
    Filtered,
    Global,
}

/// Each kind, with the columns that its table has by default.
const KINDS: [(&str, Scope, &str); 21] = [
    (
        "queues",
        Scope::After,
        "vhost,name,messages_ready,messages_unacknowledged,consumers,durable,policy,latency.behind,latency.wait.p99",
    ),
    ("exchanges", Scope::After, "vhost,name,type,durable,auto_delete,internal,policy"),
    ("bindings", Scope::After, "vhost,source,destination_type,destination,routing_key,arguments"),
    ("connections", Scope::Before, "name,vhost,user,state,channels,ssl,client_properties.connection_name"),
    ("channels", Scope::Before, "name,vhost,user,consumer_count,prefetch_count,messages_unacknowledged"),
    (
        "consumers",
        Scope::After,
        "queue.vhost,queue.name,consumer_tag,prefetch_count,active,messages_unacknowledged,message_stats.deliver_get_details.rate,\
         latency.ack_time,latency.oldest_unacked_age,channel_details.name",
    ),
    ("users", Scope::Global, "name,tags"),
    ("vhosts", Scope::Global, "name,messages,description"),
    ("permissions", Scope::Before, "user,vhost,configure,write,read"),
    ("topic-permissions", Scope::Before, "user,vhost,exchange,write,read"),
    ("policies", Scope::After, "vhost,name,pattern,apply-to,priority,definition"),
    ("operator-policies", Scope::After, "vhost,name,pattern,apply-to,priority,definition"),
    (
        "history",
        Scope::After,
        "utc,rates.publish,rates.deliver_get,messages_ready,wait.p99,confirm.p99,socket_to_socket.max,sync.max,\
         worst_queue.name,worst_queue.behind",
    ),
    ("vhost-limits", Scope::After, "vhost,value"),
    ("user-limits", Scope::Global, "user,value"),
    ("shovels", Scope::After, "vhost,name,state,src_uri,dest_uri,forwarded,pending,reason"),
    ("federation-links", Scope::After, "vhost,id,exchange,queue,upstream,uri,status,forwarded,error"),
    ("parameters", Scope::Filtered, "vhost,component,name,value"),
    ("drops", Scope::After, "vhost,reason,count,returned,exchange,routing_key,queue,message_id,sender"),
    ("stalls", Scope::Global, "time,length,cause,reactor,queue,detail"),
    ("reactors", Scope::Global, "reactor,core,busy,connections,queues,turn.p99,socket_to_socket.p99,sync.p99"),
];

/// In a cluster, the usual table of these kinds also has the node.
const KINDS_ON_A_NODE: [&str; 7] =
    ["queues", "connections", "channels", "shovels", "federation-links", "reactors", "stalls"];

pub fn list(list: &List) -> Result<(), Error> {
    let (kind, scope, usual) =
        KINDS.iter().find(|(kind, ..)| *kind == list.kind.replace('_', "-")).ok_or_else(|| {
            Error::new(format!("cannot list '{}'; there are {}", list.kind, KINDS.map(|(kind, ..)| kind).join(", ")))
        })?;
    let route = match (list.vhost.as_deref(), scope) {
        (None, _) | (_, Scope::Filtered) => kind.to_string(),
        (Some(vhost), Scope::After) => path(kind, &[vhost]),
        (Some(vhost), Scope::Before) => format!("{}/{kind}", path("vhosts", &[vhost])),
        (Some(_), Scope::Global) => return Err(Error::new(format!("{kind} are in no vhost; leave out --vhost"))),
    };
    let mut columns: Vec<_> = list.columns.as_deref().unwrap_or(usual).split(',').map(str::trim).collect();
    let adds_node = list.columns.is_none() && KINDS_ON_A_NODE.contains(kind);
    columns.extend(adds_node.then_some("node"));
    // The field to sort by is fetched too, to see that it exists.
    let fields: Vec<_> = columns.iter().copied().chain(list.sort.as_deref().filter(|_| !list.json)).collect();
    let is_narrowed = (!list.json || list.columns.is_some()) && !matches!(scope, Scope::Filtered);
    let is_history = *kind == "history";
    let fetched = fields.join(",") + if is_history && !list.json { ",timestamp" } else { "" };
    let parameters =
        [("name", list.name.clone()), ("sort", list.sort.clone()), ("columns", is_narrowed.then_some(fetched))];
    let parameters = parameters.into_iter().chain(history::range(list, kind)?);
    let query: Vec<_> = parameters.filter_map(|(name, value)| Some(format!("{name}={}", encode(&value?)))).collect();
    let mut answer = list.target().connect()?.get(&format!("{route}?{}", query.join("&")))?;
    if let (Some(objects), Some(vhost), Scope::Filtered) = (answer.as_array_mut(), &list.vhost, scope) {
        objects.retain(|object| object["vhost"] == **vhost);
    }
    if let Some(objects) = answer.as_array_mut().filter(|_| list.reverse) {
        objects.reverse();
    }
    if list.json {
        return print(&output::json(&answer));
    }
    if is_history {
        history::add_times_of_day(&mut answer);
    }
    let objects = items(&answer);
    if adds_node && objects.iter().all(|object| object["node"].as_str().is_none_or(|node| node == "leveret@localhost"))
    {
        columns.pop();
    }
    let is_unknown = |name: &&&str| {
        !usual.split(',').chain(adds_node.then_some("node")).any(|known| known == **name)
            && objects.iter().all(|object| field(object, name).is_none())
    };
    if let Some(name) = fields.iter().find(is_unknown).filter(|_| !objects.is_empty()) {
        eprintln!("leveret: none of these {kind} has the field {name:?}; --json shows those that they have");
    }
    print_table(&rows(&columns, objects))
}

pub fn status(status: &Status) -> Result<(), Error> {
    let api = status.target().connect()?;
    let (overview, nodes) = (api.get("overview")?, api.get("nodes")?);
    let nodes = items(&nodes);
    let mut node = nodes.iter().find(|node| node["name"] == overview["node"]).cloned().unwrap_or_default();
    if node["mem_alarm"] == true {
        node["memory"] = api.get(&path("nodes", &[&cell(&node["name"]), "memory"]))?["memory"].take();
    }
    if status.json {
        print(&output::json(&json!({"overview": overview, "node": node})))?;
    } else {
        print_status(&overview, &node, nodes)?;
    }
    let with_alarm = nodes.iter().filter(|node| node["mem_alarm"] == true || node["disk_free_alarm"] == true);
    match with_alarm.map(summarise).collect::<Vec<_>>() {
        alarms if status.fail_on_alarm && !alarms.is_empty() => {
            Err(Error::new(format!("publishers are blocked: {}", alarms.join(", "))))
        }
        _ => Ok(()),
    }
}

fn print_status(overview: &Value, node: &Value, nodes: &[Value]) -> Result<(), Error> {
    let size = |name: &str| node[name].as_u64().map_or("-".into(), |bytes| ByteSize(bytes).to_string());
    let listener = |listener: &Value| format!("{} {}", cell(&listener["protocol"]), listener["port"]);
    let listeners = items(&overview["listeners"]).iter().filter(|listener| listener["node"] == node["name"]);
    let (up, totals) = (node["uptime"].as_u64().unwrap_or(0) / 1000, &overview["queue_totals"]);
    let alarms = ["memory", "disk"].into_iter().zip(["mem_alarm", "disk_free_alarm"]);
    let alarms: Vec<_> = alarms.filter(|(_, key)| node[key] == true).map(|(name, _)| name).collect();
    let mut lines = vec![
        ("version", format!("{} {}", cell(&overview["product_name"]), cell(&overview["product_version"]))),
        ("cluster", cell(&overview["cluster_name"])),
        ("uptime", format!("{}d {:02}:{:02}:{:02}", up / 86_400, up / 3600 % 24, up / 60 % 60, up % 60)),
        ("listeners", listeners.map(listener).collect::<Vec<_>>().join(", ")),
        ("memory", format!("{} used, limit {}", size("mem_used"), size("mem_limit"))),
        ("disk", format!("{} free, limit {}", size("disk_free"), size("disk_free_limit"))),
        ("alarms", if alarms.is_empty() { "none".into() } else { alarms.join(", ") + ": publishers are blocked" }),
        ("messages", format!("{} ready, {} unacked", totals["messages_ready"], totals["messages_unacknowledged"])),
    ];
    let counted = ["connections", "channels", "consumers", "exchanges", "queues"];
    lines.extend(counted.map(|name| (name, cell(&overview["object_totals"][name]))));
    if nodes.len() > 1 {
        lines.insert(2, ("node", cell(&node["name"])));
        lines.push(("nodes", nodes.iter().map(summarise).collect::<Vec<_>>().join(", ")));
    }
    let lines = lines.into_iter().map(|(name, text)| vec![name.into(), text]);
    print_table(&lines.chain(memory_holders(&node["memory"])).collect::<Vec<_>>())
}

/// A node's name, and what is wrong with it.
fn summarise(node: &Value) -> String {
    let troubles =
        [("running", false, "down"), ("mem_alarm", true, "memory alarm"), ("disk_free_alarm", true, "disk alarm")];
    let troubles = troubles.into_iter().filter(|(key, when, _)| node[key] == *when);
    troubles.fold(cell(&node["name"]), |text, (.., trouble)| format!("{text} ({trouble})"))
}

/// Tables of who holds the memory, each after an empty row. There are none without a breakdown.
fn memory_holders(memory: &Value) -> Vec<Vec<String>> {
    let size = |bytes: &Value| ByteSize(bytes.as_u64().unwrap_or(0)).to_string();
    let mut accounts: Vec<_> =
        memory["accounts"].as_object().into_iter().flatten().filter(|(_, it)| **it != 0).collect();
    accounts.sort_by_key(|(_, bytes)| Reverse(bytes.as_u64()));
    let accounts = accounts.into_iter().map(|(name, bytes)| vec![name.clone(), size(bytes)]);
    let largest = |list: &str, detail: &str| -> Vec<_> {
        let row = |holder: &Value| vec![cell(&holder["name"]), cell(&holder[detail]), size(&holder["memory"])];
        items(&memory[list]).iter().map(row).collect()
    };
    let tables: [(&[&str], Vec<_>); 3] = [
        (&["account", "memory"], accounts.collect()),
        (&["queue", "vhost", "memory"], largest("largest_queues", "vhost")),
        (&["connection", "user", "memory"], largest("largest_connections", "user")),
    ];
    let mut rows = Vec::new();
    for (heading, body) in tables.into_iter().filter(|(_, body)| !body.is_empty()) {
        rows.extend([Vec::new(), heading.iter().map(ToString::to_string).collect()]);
        rows.extend(body);
    }
    rows
}

fn header(given: &str) -> Result<(String, Value), Error> {
    let refuse = |cause: String| Error::new(format!("the header {given} {cause}"));
    let (name, value) = given.split_once('=').ok_or_else(|| refuse("must be NAME=TEXT or NAME:=JSON".into()))?;
    let Some(name) = name.strip_suffix(':') else { return Ok((name.into(), value.into())) };
    Ok((name.into(), serde_json::from_str(value).map_err(|error| refuse(format!("is not JSON: {error}")))?))
}

pub fn explain(explain: &Explain) -> Result<(), Error> {
    let headers = explain.header.iter().map(|given| header(given)).collect::<Result<Map<_, _>, _>>()?;
    let question = json!({"routing_key": explain.routing_key.as_deref().unwrap_or(""), "headers": headers});
    let exchange = if explain.exchange.is_empty() { "amq.default" } else { &explain.exchange };
    let route = path("exchanges", &[&explain.vhost, exchange, "explain"]);
    let answer = explain.target().connect()?.send(Method::POST, &route, &question.to_string())?;
    if explain.json {
        return print(&output::json(&answer));
    }
    let verdict = if answer["routed"] == true {
        format!("Routed to: {}", cell(&answer["queues"]))
    } else {
        format!("Not routed: {}", cell(&answer["reason"]))
    };
    let mut table = vec![vec![verdict], vec![]];
    table.extend(rows(&["name", "type", "outcome", "alternate_exchange"], items(&answer["exchanges"])));
    if let bindings @ [_, ..] = items(&answer["bindings"]) {
        table.push(vec![]);
        table.extend(rows(
            &["matched", "source", "routing_key", "arguments", "destination_type", "destination"],
            bindings,
        ));
    }
    print_table(&table)
}
