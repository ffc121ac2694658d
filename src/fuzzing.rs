//! What the targets in `fuzz/` call. Each takes any bytes, and panics only if it finds a fault.

use std::io::IoSlice;
use std::time::Duration;

use crate::amqp::frame::{self, ContentHeader, END, Frame, Kind, PROTOCOL_HEADER};
use crate::amqp::method::*;
use crate::amqp::{Properties, Table, TableBuilder};
use crate::ids::ConnectionId;
use crate::protocol::SocketAction;
use crate::shard::{ExternalCommand, Shard, samples};
use crate::store::{Loaded, Op};
use crate::time::Time;
use crate::{catalog, cluster, queue, shard};

/// Frames, and the methods and properties in them.
pub fn frames(mut bytes: &[u8]) {
    payload(bytes);
    while let Ok(Some(frame)) = Frame::parse(bytes, 4096) {
        let mut written = Vec::new();
        frame.write(&mut written);
        assert_eq!(frame::missing(bytes), 0);
        assert_eq!(Some(&written[..]), bytes.split_off(..frame.wire_len()));
        payload(frame.payload);
    }
}

fn payload(bytes: &[u8]) {
    if let Ok(method) = Method::parse(bytes) {
        assert_eq!(method.id(), peek_id(bytes));
    }
    if let Ok(properties) = ContentHeader::parse(bytes).and_then(|header| Properties::parse(header.properties)) {
        let mut written = Vec::new();
        properties.write(&mut written);
        assert_eq!(Properties::parse(&written), Ok(properties));
    }
}

/// A table that is accepted can be shown, sorted and written again.
pub fn table(bytes: &[u8]) {
    let Ok(table) = Table::parse(bytes) else { return };
    let mut copy = TableBuilder::default();
    for (key, value) in table.iter() {
        assert!(table.get(key).is_some());
        std::hint::black_box(value.to_string());
        copy.put(key, value);
    }
    assert_eq!(Table::parse(copy.view().bytes()).map(|copy| copy.iter().count()), Ok(table.iter().count()));
    let sorted = table.sorted();
    assert!(Table::parse(sorted.view().bytes()).is_ok_and(|sorted| sorted.iter().is_sorted_by_key(|(key, _)| key)));
}

/// A stored definition, or the records of a log.
pub fn records(bytes: &[u8]) {
    match bytes {
        [0, len, rest @ ..] => {
            let (key, value) = rest.split_at(rest.len().min(usize::from(*len)));
            drop(catalog::load(&[(key.into(), value.into())], 1));
        }
        [mode, rest @ ..] => crate::store::replay_any(rest, mode % 2 == 0),
        [] => {}
    }
}

/// The files of the group store: its log, its checkpoints, and its blocks with their indexes.
pub fn groups(bytes: &[u8]) {
    crate::store::groups::fuzzing::recover_and_read(bytes);
}

/// What another node sends. The first byte chooses the decoder that gets the rest.
pub fn peer(bytes: &[u8]) {
    const DECODERS: &[fn(&[u8])] = &[
        cluster::fuzzing::stranger,
        cluster::fuzzing::first_frame,
        cluster::fuzzing::framing,
        cluster::raft::arbitrary::drive,
        control_or_catalog_frame,
        catalog::fuzz_replica,
        queue::remote::fuzz,
        crate::store::groups::fuzz,
        cluster::queue_groups::fuzz,
    ];
    if let Some((choice, rest)) = bytes.split_first() {
        DECODERS[usize::from(*choice) % DECODERS.len()](rest);
    }
}

fn control_or_catalog_frame(bytes: &[u8]) {
    // The text of a much longer Verdict would be cut when it is written again.
    match &bytes[..bytes.len().min(4096)] {
        [frame_type @ (21 | 22), fields @ ..] => shard::fuzz_count_frame(*frame_type, fields),
        [frame_type, fields @ ..] => cluster::group::fuzz_frame(*frame_type, fields),
        [] => {}
    }
}

/// All that a client sends. The first byte says whether it logs in first, how it frames the rest and how that is cut.
pub fn connection(bytes: &[u8]) {
    let Some((&mode, bytes)) = bytes.split_first() else { return };
    let mut rig = Rig::new();
    if mode % 8 != 0 {
        rig.send(&greeting());
    }
    let stream = if mode % 8 < 2 { bytes.into() } else { framed(bytes) };
    for piece in stream.chunks([usize::MAX, 64, 16, 5][usize::from(mode >> 6)]) {
        rig.send(piece);
    }
    rig.pass(Duration::from_secs(3));
    rig.shard.hang_up(rig.id);
    rig.pass(Duration::from_secs(3));

    let mut output = rig.output.strip_prefix(PROTOCOL_HEADER).unwrap_or(&rig.output);
    while !output.is_empty() {
        let frame = Frame::parse(output, usize::MAX).expect("the broker writes frames").expect("and whole ones");
        assert!(frame.kind != Kind::Method || Method::parse(frame.payload).is_ok());
        output = &output[frame.wire_len()..];
    }
    rig.shard.receive_external(ExternalCommand::Stop);
    rig.pass(Duration::from_secs(1));
    assert!(rig.shard.has_stopped());
}

/// Frames each line, whose first byte has the kind and the channel, since mutation seldom gets a length right.
fn framed(bytes: &[u8]) -> Vec<u8> {
    let mut stream = Vec::new();
    for (first, payload) in bytes.split(|byte| *byte == END).filter_map(<[u8]>::split_first) {
        let kind = [Kind::Heartbeat, Kind::Method, Kind::Header, Kind::Body][usize::from(first % 4)];
        Frame { kind, channel: u16::from(first >> 4) % 4, payload }.write(&mut stream);
    }
    stream
}

fn greeting() -> Vec<u8> {
    let mut out = Vec::from(PROTOCOL_HEADER);
    samples::write_login(ConnectionTuneOk { channel_max: 2, frame_max: 4096, heartbeat: 10 }, &mut out);
    (1..=2).for_each(|channel| ChannelOpen::default().write(&mut out, channel));
    QueueDeclare { queue: b"q", durable: true, ..Default::default() }.write(&mut out, 1);
    out
}

/// One reactor with one connection, and a disk that takes everything but pages.
struct Rig {
    shard: Shard,
    id: ConnectionId,
    now: Time,
    output: Vec<u8>,
}

impl Rig {
    fn new() -> Self {
        let now = Time(1 << 60);
        let mut shard = Shard::new(0, 1, [0; 32], now);
        samples::serve_guest(&mut shard, 1);
        let id = shard.accept(samples::local_socket(), 0);
        let mut rig = Self { shard, id, now, output: Vec::new() };
        rig.pass(Duration::ZERO);
        rig
    }

    fn send(&mut self, bytes: &[u8]) {
        if self.shard.socket_action(self.id) == SocketAction::Read {
            self.shard.receive(self.id, bytes);
        }
        self.pass(Duration::from_millis(1));
    }

    fn pass(&mut self, time: Duration) {
        self.now = self.now + time;
        for _ in 0..100_000 {
            self.shard.begin_turn(self.now);
            self.shard.run_background();
            while let Some((id, _)) = self.shard.next_to_flush() {
                self.shard.flush(id, |output| {
                    let mut slices = [IoSlice::new(&[]); 1024];
                    let (count, before) = (output.gather(&mut slices, usize::MAX), self.output.len());
                    slices[..count].iter().for_each(|slice| self.output.extend_from_slice(slice));
                    output.advance(self.output.len() - before);
                });
            }
            if let Some(mut batch) = self.shard.take_batch() {
                for op in batch.ops.drain(..) {
                    if let Op::Spill { queue, entries } = op {
                        batch.unspilled.push(Loaded { queue, first_seq: entries[0].seq, entries });
                        batch.spill_fault = Some("there is no disk".into());
                    }
                }
                self.shard.finish_batch(batch);
            } else if !self.shard.has_work() && self.shard.next_deadline() > self.now {
                return;
            }
        }
        panic!("the broker spins");
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::seeded::rng::Rng;
    use crate::seeded::seeds;

    /// Lengths, kinds and flags are mostly small numbers, so evenly random bytes would not get far.
    fn feed(target: fn(&[u8]), runs: usize, len_max: usize, rng: &mut Rng) {
        for _ in 0..runs {
            let odds = rng.pick(&[1, 2, 8]);
            let len = rng.in_range(..=len_max);
            let byte = |_| if rng.one_in(odds) { rng.u64() as u8 } else { rng.pick(&[0, 0, 0, 1, 2, 3, 255]) };
            target(&(0..len).map(byte).collect::<Vec<_>>());
        }
    }

    #[test]
    fn every_target_takes_random_bytes() {
        let run = |seed| {
            let rng = &mut Rng::new(seed);
            feed(frames, 100, 64, rng);
            feed(table, 100, 64, rng);
            feed(records, 2, 200, rng);
            feed(groups, 20, 24, rng);
            feed(peer, 40, 200, rng);
            feed(connection, 5, 200, rng);
        };
        seeds::run_all(0..4, run, drop);
    }
}
