//! The bytes of decisions, and how a batch of them is cut into parts.

use std::collections::BTreeSet;

use super::model::{Model, entry, holder};
use super::*;
use crate::seeded::rng::Rng;
use crate::store::groups::decision::{Decision, Encoder, PART_BYTES_MAX, decode, fuzz, read_message, read_part};
use crate::time::Time;

fn join(encoder: &mut Encoder) -> Vec<u8> {
    let parts: Vec<_> = encoder.finish().collect();
    assert!(encoder.is_empty() && parts.iter().all(|part| (2..=PART_BYTES_MAX).contains(&part.len())));
    let pieces = parts.iter().enumerate().map(|(number, part)| {
        let (piece, is_last) = read_part(part).unwrap();
        assert_eq!(is_last, number + 1 == parts.len());
        piece
    });
    pieces.collect::<Vec<_>>().concat()
}

#[test]
fn runs_are_joined_wherever_a_part_ends() {
    for len in PART_BYTES_MAX - 150..PART_BYTES_MAX {
        let (mut encoder, sent) = (Encoder::default(), entry(4, len));
        encoder.append(&sent, sent.loaded_message(), OFFSET);
        (0..300).for_each(|seq| encoder.lend(holder(0), seq, (seq + 1).try_into().unwrap()));
        encoder.push(&Decision::Remove { first_seq: 0, count: 300 });
        let batch = join(&mut encoder);
        let (mut lent, mut removed) = (Vec::new(), Vec::new());
        for decision in decode(&batch) {
            match decision.unwrap() {
                Decision::Append { entry, message } => {
                    assert_eq!((entry.enqueued, entry.expires), (OFFSET.to_queue(sent.enqueued), Time::NEVER));
                    assert_eq!(read_message(message).ok(), sent.message);
                }
                Decision::Lend { first_seq, count, .. } => lent.extend(first_seq..first_seq + u64::from(count)),
                Decision::Remove { first_seq, count } => removed.extend(first_seq..first_seq + u64::from(count)),
                other => panic!("{other:?}"),
            }
        }
        assert!(lent == removed && lent.into_iter().eq(0..300) && decode(&batch).count() <= 4);
    }
}

#[test]
fn only_what_an_encoder_writes_is_decoded() {
    let (mut rng, mut model, mut encoder) = (Rng::new(1), Model::default(), Encoder::default());
    for _ in 0..400 {
        model.decide(&BTreeSet::new(), &mut rng, &mut encoder);
        let mut batch = join(&mut encoder);
        assert!(decode(&batch).all(|decision| decision.is_ok()));
        fuzz(&batch);
        if let Some(at) = rng.any(0..batch.len()) {
            fuzz(&batch[..at]);
            batch[at] = rng.in_range(0..256) as u8;
            fuzz(&batch);
        }
    }
    assert!(read_part(&[]).is_err() && read_part(&[2, 0]).is_err());
}

#[test]
fn no_offset_makes_or_moves_an_end_of_time() {
    for offset in [i64::MIN, -9, 9, i64::MAX].map(ClockOffset) {
        for shift in [ClockOffset::to_local, ClockOffset::to_queue] {
            let times = [0, 1, u64::MAX - 1, u64::MAX].map(|time| shift(offset, Time(time)));
            assert!(times[0] == Time::EARLIEST && times[3] == Time::NEVER);
            assert!(times[1..3].iter().all(|time| times[0] < *time && *time < times[3]));
        }
    }
}
