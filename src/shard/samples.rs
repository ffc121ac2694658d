//! The first steps of a test or a fuzzer that drives shards by hand.

use std::net::{Ipv4Addr, SocketAddr};

use super::{ExternalCommand, Shard};
use crate::amqp::method::{ConnectionOpen, ConnectionStartOk, ConnectionTuneOk, Encode, LongStr};
use crate::catalog::{self, DefinitionsWriter};
use crate::protocol::SocketInfo;

/// Has the first of so many shards serve the definitions, and asks it for the vhost `/` and its user `guest`. If there are
/// several, each queue will be on the one after its declarer's.
pub fn serve_guest(first: &mut Shard, shards: u16) {
    first.serve_definitions(DefinitionsWriter::new(&[], 1, shards, shards > 1), Box::new(drop));
    let commands = catalog::samples::guest().into();
    first.receive_external(ExternalCommand::Define { commands, declarer: None, reply: Box::new(drop) });
}

pub fn local_socket() -> SocketInfo {
    let address = SocketAddr::from((Ipv4Addr::LOCALHOST, 5672));
    SocketInfo { remote: address, local: address, tls: None, reached_file_limit: None }
}

/// The frames with which `guest` opens a connection, after the protocol's header.
pub fn write_login(tune: ConnectionTuneOk, out: &mut Vec<u8>) {
    ConnectionStartOk { mechanism: b"PLAIN", response: LongStr(b"\0guest\0guest"), ..Default::default() }.write(out, 0);
    tune.write(out, 0);
    ConnectionOpen { vhost: b"/", ..Default::default() }.write(out, 0);
}
