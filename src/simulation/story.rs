//! The course of one run: spells of trouble with restarts between them, and then the reckoning.

use std::hash::Hasher;
use std::time::Duration;

use super::channel::{Channel, Source};
use super::client::State;
use super::plan;
use super::reactor::Order;
use super::world::World;
use crate::amqp::ReplyCode;
use crate::amqp::method::BasicConsume;
use crate::broker::{Alarms, Mail, News};
use crate::store::Call;

const CLIENTS_MAX: usize = 4;
/// Longer than any delay, expiry or timeout of a run.
const A_WHILE: Duration = Duration::from_secs(25);

#[derive(Clone, Copy, Debug)]
enum Event {
    /// A client, a socket, a reactor or a storage thread takes a step.
    Ordinary,
    RunAlone,
    Lull,
    TimeJump,
    Move,
    Stall,
    Close,
    Vanish,
    Misbehave,
    Kick,
    Alarm,
    Policy,
    DiskFault,
    DiskFull,
    DiskHeals,
}

const EVENTS: &[(Event, usize)] = &[
    (Event::Ordinary, 2000),
    (Event::RunAlone, 20),
    (Event::Lull, 10),
    (Event::TimeJump, 20),
    (Event::Move, 50),
    (Event::Stall, 6),
    (Event::Close, 3),
    (Event::Vanish, 3),
    (Event::Misbehave, 1),
    (Event::Kick, 3),
    (Event::Alarm, 6),
    (Event::Policy, 3),
    (Event::DiskFault, 2),
    (Event::DiskFull, 1),
    (Event::DiskHeals, 4),
];

/// How much of each thing runs have done, which shows that they test something.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Outcome {
    pub confirmed: usize,
    pub delivered: usize,
    pub restarts: usize,
    pub digest: u64,
}

pub fn run(seed: u64) -> Outcome {
    let mut world = World::new(seed);
    world.start();
    let restarts = world.scene.dice.pick(&[0, 0, 1, 1, 2]);
    for _ in 0..restarts {
        world.make_trouble(true);
        world.restart();
    }
    world.make_trouble(false);
    world.calm_down();
    world.drain();
    world.scene.history.judge(&world.scene.plan);
    world.clear_away();
    world.stop();

    let history = &world.scene.history;
    let confirmed = history.publishes.iter().filter(|publish| publish.is_confirmed).count();
    Outcome { confirmed, delivered: history.takes.len(), restarts, digest: world.scene.digest.finish() }
}

impl World {
    /// A page that cannot be read is out of reach until the next start, so reads fail only if one will follow.
    fn make_trouble(&mut self, reads_may_fail: bool) {
        let dice = &mut self.scene.dice;
        let (events, steps) = (dice.skew(EVENTS), dice.pick(&[100, 400, 400, 1200]));
        let paces = [(0, 6), (1, 6), (2, 6), (3, dice.pick(&[3, 8, 20])), (4, dice.pick(&[1, 3, 10]))];
        for _ in 0..steps {
            match self.scene.dice.weighted(&events) {
                Event::Ordinary => self.take_step(&paces),
                event => self.befall(event, reads_may_fail),
            }
        }
    }

    fn take_step(&mut self, paces: &[(u8, usize)]) {
        let (scene, count) = (&mut self.scene, self.reactors.len());
        let (reactor, client) = (scene.dice.roll(..count), scene.dice.roll(..CLIENTS_MAX));
        let limit = if scene.dice.one_in(4) { scene.dice.roll(1..100) } else { usize::MAX };
        match (scene.dice.weighted(paces), self.clients.get_mut(client).filter(|it| it.state != State::Gone)) {
            (0, Some(client)) => (0..scene.dice.roll(1..4)).for_each(|_| client.act(scene)),
            (1, Some(client)) => _ = client.write(limit),
            (2, Some(client)) => _ = client.read(limit, scene),
            (0, None) => {
                let heartbeat = scene.dice.pick(&[0, 0, 0, 1]);
                self.connect(heartbeat);
            }
            (4, _) => _ = (0..count).any(|step| self.reactors[(reactor + step) % count].store_step()),
            _ => _ = (0..count).any(|step| self.turn((reactor + step) % count)),
        }
    }

    fn befall(&mut self, event: Event, reads_may_fail: bool) {
        let (scene, count) = (&mut self.scene, self.reactors.len());
        scene.trace(format_args!("{event:?}"));
        let (reactor, client) = (scene.dice.roll(..count), scene.dice.any(&mut self.clients));
        let connection = scene.dice.any(self.reactors[reactor].sockets.iter().map(|(_, socket)| socket.id));
        match (event, client, connection) {
            (Event::RunAlone, ..) => self.run_alone(reactor),
            (Event::Lull, ..) => self.run_for(Duration::ZERO, false),
            (Event::TimeJump, ..) => {
                let most = scene.dice.weighted(&[(10, 30), (100, 8), (3000, 1), (12_000, 1)]);
                scene.now = scene.now + scene.dice.millis(..most);
            }
            (Event::Move, _, Some(id)) => {
                let to = scene.dice.roll(..count) as u16;
                let visit = Mail::Visit(Box::new(move |broker| broker.move_connection(id, to)));
                self.doors[reactor].inbox.push_back(Order::Mail(visit));
            }
            (Event::Stall, Some(client), _) => client.is_stalled = !client.is_stalled,
            (Event::Close, Some(client), _) => client.close(scene),
            (Event::Vanish, Some(client), _) => client.vanish(scene),
            (Event::Misbehave, Some(client), _) => client.misbehave(scene),
            (Event::Kick, _, Some(id)) => {
                let close = News::Close(ReplyCode::ConnectionForced.because("an operator said so"));
                self.doors[usize::from(id.birth)].inbox.push_back(Order::Mail(Mail::News(id.channel(0, 0), close)));
            }
            (Event::Alarm, ..) => {
                let alarms = Alarms { memory: scene.dice.one_in(3), disk: scene.dice.one_in(6) };
                self.tell_all(|| Mail::Alarms(alarms));
            }
            (Event::Policy, ..) => {
                let change = plan::policy_change(&mut scene.dice);
                self.define(vec![change]);
            }
            (Event::DiskFault, ..) => {
                let calls = [Call::Write, Call::Sync, Call::SyncDir, Call::Name, Call::Read];
                let call = scene.dice.pick(&calls[..if reads_may_fail { 5 } else { 3 }]);
                let part = scene.dice.pick(&["log", "log", "segments", "definitions"]);
                self.disk.fail(call, part, scene.dice.pick(&[1, 1, 3, 50]));
                scene.history.note_disk_trouble();
            }
            (Event::DiskFull, ..) => {
                self.disk.leave_free(scene.dice.roll(..4000) as u64);
                scene.history.note_disk_trouble();
            }
            (Event::DiskHeals, ..) => self.heal_disk(),
            _ => {}
        }
    }

    fn restart(&mut self) {
        let how = self.scene.dice.roll(..6);
        self.scene.trace(format_args!("the end of a process, in way {how}"));
        let mut may_repeat = true;
        match how {
            0 | 1 => {
                self.stop();
                may_repeat =
                    self.scene.history.has_disk_trouble() || self.reactors.iter().any(|it| it.broker.is_handing_off());
            }
            2 => self.disk.kill(),
            3 => {
                // The power goes in the middle of a batch.
                self.disk.crash_after(self.scene.dice.roll(..8) as u64);
                self.reactors.iter_mut().for_each(|reactor| _ = reactor.store_step());
            }
            _ => {}
        }
        if how != 2 {
            self.disk.cut_power();
        }
        self.bury(may_repeat);
        self.scene.now = self.scene.now + self.scene.dice.millis(..30);
        self.start();
    }

    /// A clean stop ends soon, whatever the clients do.
    pub(super) fn stop(&mut self) {
        self.tell_all(|| Mail::Stop);
        for _ in 0..self.scene.dice.roll(..60) {
            self.take_step(&[(1, 1), (2, 1), (3, 4), (4, 1)]);
        }
        self.run_for(Duration::from_secs(2), false);
        assert!(self.doors.iter().all(|door| door.has_exited), "the broker does not stop");
    }

    /// With the troubles over and the clients acknowledging all they get, everybody is served.
    fn calm_down(&mut self) {
        self.scene.trace(format_args!("the troubles end"));
        self.heal_disk();
        self.tell_all(|| Mail::Alarms(Alarms::default()));
        self.clients.iter_mut().for_each(|client| client.is_stalled = false);
        self.run_for(A_WHILE, true);
        self.check_at_rest();
        self.close_clients();
    }

    fn check_at_rest(&mut self) {
        self.check_jobs_answered();
        self.clients.iter().for_each(|client| client.check_at_rest());
        self.reactors.iter().for_each(|reactor| reactor.broker.check_at_rest());
    }

    fn close_clients(&mut self) {
        self.clients.iter_mut().for_each(|client| client.close(&mut self.scene));
        self.run_for(A_WHILE, false);
        self.check_at_rest();
        assert!(self.clients.iter().all(|client| client.state == State::Gone));
        self.reactors.iter().for_each(|reactor| reactor.broker.check_has_no_clients());
    }

    /// One last client takes all that the kept queues have.
    fn drain(&mut self) {
        self.connect(0);
        let (client, scene) = (self.clients.last_mut().unwrap(), &mut self.scene);
        let mut channel = Channel::open_plain(1, &mut client.unsent, scene);
        for kept in 0..scene.plan.queues.len() {
            let name = scene.plan.queues[kept].name.clone();
            let method = BasicConsume { queue: name.as_bytes(), ..Default::default() };
            channel.subscribe(method, Source { kept: Some(kept), no_ack: false }, &mut client.unsent, scene);
        }
        client.channels.insert(1, channel);
        self.run_for(A_WHILE, true);
        self.check_at_rest();
        self.close_clients();
    }

    /// Without its vhost, the broker is as it began.
    fn clear_away(&mut self) {
        let deletion = self.reactors[0].broker.deletion_of_vhosts();
        self.define(deletion);
        self.run_for(Duration::from_secs(200), false);
        self.check_at_rest();
        self.reactors.iter().for_each(|reactor| reactor.broker.check_is_empty());
        let gauges = self.reactors.iter().map(|reactor| reactor.broker.gauges());
        assert_eq!(gauges.fold([0; 2], |sum, it| [sum[0] + it[0], sum[1] + it[1]]), [0; 2]);
    }
}
