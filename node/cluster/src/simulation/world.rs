//! The simulation's event loop: the clock, the network and the clients.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use headrace_proto::{ClusterId, Head, NodeId, Partition, Version, locator::HandOver, placement::Map};

use super::{
    etcd::{Etcd, Reply, Request},
    faults::{Fault, Weather},
    history::{History, Tally, Violation},
    machine::{Machine, Process, head_key, partition_of},
    objects::{BUCKETS, Objects},
    tasks::{Job, Tasks},
};
use crate::{Condition, HeadKey, Message, Outcome, Page, Timing, Update, Write, placement::first_map};

pub const MACHINES: usize = 6;
pub const PARTITIONS: usize = 4;
pub const KEYS: usize = 12;
pub const TIMING: Timing = Timing { lease: ms(1000), fence: ms(900), grace: ms(5000) };
pub const FAULTS_END: Duration = ms(16_000);
const RECOVERY_LIMIT: Duration = ms(120_000);

pub const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub enum Event {
    /// For one process if `run` names it, and otherwise for whichever is running.
    Node {
        to: usize,
        run: Option<u64>,
        input: Input,
    },
    Etcd {
        from: usize,
        run: u64,
        request: Request,
    },
    Start(usize),
    Client,
    Fault,
    Refill,
    Spawn(Job),
    Wake(u64),
}

pub enum Input {
    Tick,
    PollEtcd,
    Etcd(Reply),
    Message(Message),
    Fetch { by: usize },
    Map { era: u64, map: Arc<Map> },
    Synced(usize),
    Scan { newcomer: NodeId, partitions: Vec<Partition>, after: Option<HeadKey> },
    Scanned { newcomer: NodeId, page: Page },
    ChunksCopied { partition: Partition, since: u64 },
    Get { key: usize, began: u64 },
    Write { ticket: u64, write: Write },
}

pub struct World {
    pub rng: fastrand::Rng,
    pub weather: Weather,
    pub now: Duration,
    pub machines: Vec<Machine>,
    /// How many of `machines` are in use.
    pub installed: usize,
    pub etcd: Etcd,
    /// Every client starts with the first.
    pub first_map: Arc<Map>,
    /// The newest, even if etcd has lost it.
    pub last_map: Arc<Map>,
    pub history: History,
    pub objects: Objects,
    /// Of tasks' writes, by ticket.
    pub outcomes: BTreeMap<u64, Outcome>,
    pub tally: Tally,
    pub loss_percent: u8,
    events: BTreeMap<(Duration, u64), Box<Event>>,
    repertoire: Vec<Fault>,
    pub last_seen: [Version; KEYS],
    last_served: [Duration; PARTITIONS],
}

impl World {
    pub fn new(seed: u64, weather: Weather) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let machines: Vec<_> = (0..MACHINES).map(|index| Machine::new(index, MACHINES, &mut rng)).collect();
        let map = Arc::new(first_map(ClusterId(1), rng.u8(1..=3), machines[0].member.clone(), PARTITIONS));
        let repertoire = Fault::repertoire(weather, &mut rng);
        Self {
            weather,
            now: Duration::ZERO,
            machines,
            installed: rng.usize(2..MACHINES),
            etcd: Etcd { map: Some(map.clone()), ..Etcd::default() },
            objects: Objects::new(if repertoire.contains(&Fault::SetReplicas) { 3 } else { map.replicas }),
            outcomes: BTreeMap::new(),
            first_map: map.clone(),
            last_map: map,
            history: History::new(KEYS),
            tally: Tally::default(),
            loss_percent: if weather == Weather::Calm { 0 } else { [0, 1, 5][rng.usize(..3)] },
            events: BTreeMap::new(),
            repertoire,
            last_seen: [Version(0); KEYS],
            last_served: [Duration::ZERO; PARTITIONS],
            rng,
        }
    }

    /// Runs with faults, then without until the cluster has recovered.
    pub fn run(mut self, tally: &mut Tally) -> Result<(), Violation> {
        self.tally = std::mem::take(tally);
        (0..self.installed).for_each(|machine| self.schedule(Duration::ZERO, Event::Start(machine)));
        self.schedule(TIMING.lease, Event::Client);
        self.schedule(TIMING.lease * 2, Event::Fault);
        for job in (0..BUCKETS.len()).map(|bucket| Job::Write { bucket }).chain([Job::Read, Job::Read]) {
            self.schedule(TIMING.lease / 2, Event::Spawn(job));
        }
        let mut tasks = Tasks::new(self);
        tasks.run_until(FAULTS_END);
        tasks.world().heal();
        let mut end = FAULTS_END;
        while tasks.world().trouble().is_some() && end < RECOVERY_LIMIT {
            end += TIMING.lease;
            tasks.run_until(end);
        }
        let world = &mut *tasks.world();
        let trouble = world.trouble();
        if let (None, Some(map)) = (trouble, world.etcd.map.clone()) {
            world.check_objects(&map);
        }
        *tally = std::mem::take(&mut world.tally);
        world.history.check()?;
        world.objects.violation.take().or(trouble.map(Violation::Stuck)).map_or(Ok(()), Err)
    }

    /// What keeps the cluster from being whole and at rest.
    fn trouble(&self) -> Option<&'static str> {
        let Some(map) = &self.etcd.map else {
            // Once etcd and every data folder are lost, so is the cluster.
            let is_member = |machine: &Machine| {
                let saved = machine.disk.saved.map.as_ref();
                !machine.is_forgotten && saved.is_some_and(|map| map.index_of(machine.member.id).is_some())
            };
            return self.machines.iter().any(is_member).then_some("etcd is empty");
        };
        let is_at_rest = |process: &Process| {
            let engine = &process.engine;
            process.stop_by.is_none() && engine.map() == map && engine.is_caught_up()
        };
        let machines = &self.machines[..self.installed];
        let is_served = |partition| machines.iter().any(|machine| machine.serves(self.now, partition));
        let has_strays = |machine: &Machine| {
            let is_others = |partition: &Partition| map.hand_over(*partition, machine.index_in(map)) != HandOver::Keep;
            let mut others = Partition::all().take(PARTITIONS).filter(is_others);
            others.any(|partition| !machine.disk.holdings.of_partition(partition).is_empty())
        };
        if !machines.iter().all(|machine| machine.process.as_ref().is_some_and(is_at_rest)) {
            Some("a node has not caught up")
        } else if !map.placements.iter().all(|row| row.owners.len() == row.homes.len()) {
            Some("a partition has not reached its homes")
        } else if !Partition::all().take(PARTITIONS).all(is_served) {
            Some("a partition is not served")
        } else if machines.iter().any(has_strays) {
            Some("a node has not handed over")
        } else {
            None
        }
    }

    /// Moves the clock on to the next event, or else to `end`.
    pub fn next_event(&mut self, end: Duration) -> Option<Event> {
        let next = self.events.first_entry().filter(|next| next.key().0 <= end);
        self.now = next.as_ref().map_or(end, |next| next.key().0);
        Some(*next?.remove())
    }

    pub fn handle_event(&mut self, event: Event) {
        match event {
            Event::Node { to, run, input } => self.deliver(to, run, input),
            Event::Etcd { from, run, request } => self.serve_etcd(from, run, request),
            Event::Start(machine) => self.start(machine),
            Event::Client => self.call(),
            Event::Fault if self.now < FAULTS_END => {
                let fault = self.repertoire[self.rng.usize(..self.repertoire.len())];
                if self.weather == Weather::Stormy || self.trouble().is_none() {
                    self.strike(fault);
                }
                let pause = self.up_to(ms(1800));
                self.schedule(pause, Event::Fault);
            }
            Event::Refill if self.etcd.map.is_none() => {
                self.refill();
                self.schedule(Timing::TICK, Event::Refill);
            }
            Event::Fault | Event::Refill => {}
            Event::Spawn(_) | Event::Wake(_) => unreachable!("those are for the tasks"),
        }
    }

    pub fn schedule(&mut self, delay: Duration, event: Event) {
        self.events.insert((self.now + delay, self.history.moment()), Box::new(event));
    }

    pub fn up_to(&mut self, longest: Duration) -> Duration {
        Duration::from_micros(self.rng.u64(..=longest.as_micros() as u64))
    }

    /// How long a message takes, unless it is lost. A few are very late.
    pub fn transit(&mut self, from: usize, to: usize) -> Option<Duration> {
        if self.now < self.machines[from].muted_until[to] || self.rng.u8(..100) < self.loss_percent {
            return None;
        }
        Some(match self.weather {
            Weather::Calm => ms(1),
            _ if self.rng.u8(..100) < self.loss_percent => self.up_to(TIMING.fence * 4),
            _ => self.up_to(ms(4)),
        })
    }

    pub fn transmit(&mut self, from: usize, to: usize, input: Input) {
        if let Some(delay) = self.transit(from, to) {
            self.schedule(delay, Event::Node { to, run: None, input });
        }
    }

    /// A burst of calls on one key. Each goes to any node that believes it serves the key, as a stale client's might.
    fn call(&mut self) {
        let key = self.rng.usize(..KEYS);
        let partition = partition_of(key);
        let serving: Vec<_> = (0..MACHINES).filter(|&at| self.machines[at].serves(self.now, partition)).collect();
        for _ in 0..self.rng.usize(1..4) {
            let to = self.rng.choice(&serving).copied().unwrap_or_else(|| self.rng.usize(..self.installed));
            let head = Head { version: Version(self.history.moment().into()), ..Head::default() };
            let write = match self.rng.u8(..12) {
                0..3 => Some((Some(head), Condition::Always)),
                3 => Some((Some(head), Condition::Absent)),
                4 => Some((None, Condition::Always)),
                5 => Some((None, Condition::Version(self.last_seen[key]))),
                _ => None,
            };
            let input = match write {
                Some((head, condition)) => Input::Write {
                    ticket: self.history.begin_write(key, head.map(|head| head.version), condition),
                    write: Write { partition, update: Update { key: head_key(key), head }, condition },
                },
                None => Input::Get { key, began: self.history.moment() },
            };
            let delay = self.up_to(ms(3));
            self.schedule(delay, Event::Node { to, run: None, input });
        }
        if self.weather == Weather::Calm {
            self.measure_gaps();
        }
        let pause = self.up_to(ms(if self.now < FAULTS_END { 50 } else { 200 }));
        self.schedule(pause, Event::Client);
    }

    fn measure_gaps(&mut self) {
        for (partition, last_served) in Partition::all().zip(&mut self.last_served) {
            if last_served.is_zero() || self.machines.iter().any(|machine| machine.serves(self.now, partition)) {
                *last_served = self.now;
            }
            self.tally.longest_gap = self.tally.longest_gap.max(self.now - *last_served);
        }
    }
}
