//! Joins sightings into the *journeys* of single messages, and writes each step as the API shows it.
//!
//! Sightings of one message have the same digest. So do those of messages that are exactly alike, which are taken to
//! pass through each queue in the order of their publishes.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::fast::FixedState;
use serde_json::{Value, json};

use super::timeline::TimedStep;
use crate::context::tracer::{Action, Place, PlaceKind, Subject};
use crate::time::Time;

/// Beyond this many entries in all, the older half of the journeys is forgotten.
const REMEMBERED_MAX: usize = 60_000;

/// How a message stands with one queue.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    OnItsWay,
    Waiting,
    /// It has been there, and may be delivered again.
    Known,
}

/// A hash of a message's digest and a queue.
type Spot = u64;

fn spot(digest: u64, place: &Place) -> Spot {
    FixedState::default().hash_one((digest, place))
}

struct Journey {
    digest: u64,
    message_id: Option<String>,
    began: Time,
    latest: Time,
}

#[derive(Clone)]
struct Sighting {
    journey: u64,
    place: Option<Place>,
    time: Time,
}

#[derive(Default)]
pub struct Journeys {
    /// By their numbers, which count from 1.
    journeys: BTreeMap<u64, Journey>,
    pub count: u64,
    sightings: BTreeMap<(u64, Arc<str>), Sighting>,
    /// For each journey that is at a stage, since when.
    stages: BTreeMap<(Spot, Stage, u64), Time>,
    /// The lines that have not been taken yet. The timeline has a publish early, so its line waits here for the others.
    lines: Vec<(Time, Value)>,
    /// The steps whose sightings had been forgotten.
    pub left_out: u64,
}

fn micros(later: Time, earlier: Time) -> Value {
    ((later - earlier).as_micros() as u64).into()
}

fn put_targets(line: &mut Value, targets: &[Place]) {
    let names = |are_delayed| -> Vec<_> {
        let chosen = targets.iter().filter(|it| (it.kind == PlaceKind::DelayedExchange) == are_delayed);
        chosen.map(|it| &it.name).collect()
    };
    line["queues"] = json!(names(false));
    if let exchanges @ [_, ..] = &names(true)[..] {
        line["delayed_exchanges"] = json!(exchanges);
    }
}

impl Journeys {
    /// Takes steps in the order of the timeline.
    pub fn follow(&mut self, steps: impl Iterator<Item = TimedStep>) {
        for step in steps {
            self.follow_one(step);
            if self.journeys.len() + self.sightings.len() + self.stages.len() > REMEMBERED_MAX {
                self.forget_older_half();
            }
        }
    }

    /// The lines up to a time, in the order of their times.
    pub fn take_lines(&mut self, until: Time) -> Vec<(Time, Value)> {
        self.lines.sort_by_key(|(time, _)| *time);
        let end = self.lines.partition_point(|(time, _)| *time <= until);
        self.lines.drain(..end).collect()
    }

    fn follow_one(&mut self, TimedStep { time, node, step }: TimedStep) {
        let (key, action, mut waited_since) = ((step.sighting, node.clone()), step.action, None);
        if let Some(subject) = &step.subject {
            let journey;
            (journey, waited_since) = self.find(subject, &action, time);
            self.sightings.insert(key.clone(), Sighting { journey, place: subject.place.clone(), time });
        }
        let Some(Sighting { journey: number, place, time: sighted }) = self.sightings.get(&key).cloned() else {
            return self.left_out += 1;
        };
        let journey = self.journeys.get_mut(&number).expect("it is forgotten together with its sightings");
        // Two nodes' clocks may disagree a little.
        let time = time.max(journey.latest);
        let mut line = json!(action);
        (line["message"], line["message_id"], line["node"]) = (number.into(), json!(journey.message_id), json!(*node));
        (line["elapsed"], line["since_previous"]) = (micros(time, journey.began), micros(time, journey.latest));
        journey.latest = time;
        let digest = journey.digest;

        if let Some(place) = &place {
            line[if place.kind == PlaceKind::DelayedExchange { "delayed_exchange" } else { "queue" }] =
                json!(place.name);
            let waiting = (spot(digest, place), Stage::Waiting, number);
            match action {
                Action::Queued => _ = self.stages.insert(waiting, time),
                Action::Refused { .. } | Action::Duplicate => _ = self.stages.remove(&waiting),
                // Its dead letter or its drop follows.
                Action::Expired => {
                    waited_since.into_iter().for_each(|since| line["waited"] = micros(time, since));
                    self.stages.insert(waiting, waited_since.unwrap_or(time));
                }
                Action::Acked => line["held"] = micros(time, sighted),
                Action::Requeued { .. } | Action::Rejected => {
                    line["held"] = micros(time, sighted);
                    self.stages.insert(waiting, time);
                }
                _ => waited_since.into_iter().for_each(|since| line["waited"] = micros(time, since)),
            }
        }
        let Some(subject) = step.subject else { return self.lines.push((time, line)) };
        for target in &subject.targets {
            let stages = [Stage::OnItsWay, Stage::Waiting].map(|stage| ((spot(digest, target), stage, number), time));
            self.stages.extend(stages);
        }
        let routed = matches!(action, Action::Published(_)).then(|| {
            let common = ["message", "message_id", "node", "elapsed", "since_previous"];
            let mut routed = json!(Action::Routed);
            common.into_iter().for_each(|field| routed[field] = line[field].clone());
            put_targets(&mut routed, &subject.targets);
            routed
        });
        if matches!(action, Action::Routed | Action::DeadLettered { .. }) {
            put_targets(&mut line, &subject.targets);
        }
        (line["exchange"], line["routing_key"]) = (subject.exchange.into(), subject.routing_key.into());
        line["payload_bytes"] = subject.payload_bytes.into();
        self.lines.extend([Some(line), routed].into_iter().flatten().map(|line| (time, line)));
    }

    /// The journey of a new sighting, and since when the message had waited in that queue, if that is known.
    fn find(&mut self, subject: &Subject, action: &Action, time: Time) -> (u64, Option<Time>) {
        let Some(place) = &subject.place else { return (self.begin(subject, time), None) };
        let (stage, may_be_again) = match action {
            Action::Queued | Action::Refused { .. } | Action::Duplicate => (Stage::OnItsWay, false),
            Action::Delivered(it) | Action::Got(it) => {
                (Stage::Waiting, it.redelivered || place.kind == PlaceKind::Stream)
            }
            _ => (Stage::Waiting, false),
        };
        let spot = spot(subject.digest, place);
        let at = |stage| (spot, stage, 0)..=(spot, stage, u64::MAX);
        let oldest = self.stages.extract_if(at(stage), |_, _| true).next();
        let known = || self.stages.range(at(Stage::Known)).next_back().filter(|_| may_be_again);
        let found = oldest.map(|((.., number), since)| (number, Some(since).filter(|_| stage == Stage::Waiting)));
        let found = found.or_else(|| known().map(|((.., number), _)| (*number, None)));
        let (number, since) = found.unwrap_or_else(|| (self.begin(subject, time), None));
        self.stages.insert((spot, Stage::Known, number), time);
        (number, since)
    }

    fn begin(&mut self, subject: &Subject, time: Time) -> u64 {
        self.count += 1;
        let (digest, message_id) = (subject.digest, subject.message_id.clone());
        self.journeys.insert(self.count, Journey { digest, message_id, began: time, latest: time });
        self.count
    }

    fn forget_older_half(&mut self) {
        let first_kept = self.count + 1 - self.journeys.len() as u64 / 2;
        self.journeys = self.journeys.split_off(&first_kept);
        self.sightings.retain(|_, sighting| sighting.journey >= first_kept);
        self.stages.retain(|(.., journey), _| *journey >= first_kept);
    }
}
