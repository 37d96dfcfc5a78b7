//! The simulation's event loop: the clock, the network, the clients, and the driver of each engine.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use headrace_proto::{
    ClusterId, Head, Partition, Version,
    placement::{Map, Member, MemberState},
};

use super::{
    etcd::{ETCD, Etcd, Reply, Request},
    faults::{Fault, Weather},
    history::{History, Tally, Violation},
    machine::{Machine, Process, head_key, partition_of},
};
use crate::{
    Action, Condition, Engine, HeadKey, Heads, Identity, Mark, Message, Page, Timing, Update, Write,
    placement::first_map,
};

pub const MACHINES: usize = 6;
pub const PARTITIONS: usize = 4;
pub const KEYS: usize = 12;
pub const TIMING: Timing = Timing { lease: ms(1000), fence: ms(900), grace: ms(5000) };
const FAULTS_END: Duration = ms(16_000);
const RECOVERY_LIMIT: Duration = ms(120_000);

const fn ms(count: u64) -> Duration {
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
}

pub enum Input {
    Tick,
    PollEtcd,
    Etcd(Reply),
    Message(Message),
    Fetch { by: usize },
    Map { era: u64, map: Arc<Map> },
    Synced(usize),
    Scan { scan: u64, partition: Partition, after: Option<HeadKey> },
    Scanned { scan: u64, page: Page },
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
    pub history: History,
    pub tally: Tally,
    pub loss_percent: u8,
    events: BTreeMap<(Duration, u64), Box<Event>>,
    repertoire: Vec<Fault>,
    last_seen: [Version; KEYS],
    last_served: [Duration; PARTITIONS],
}

impl World {
    pub fn new(seed: u64, weather: Weather) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let machines: Vec<_> = (0..MACHINES).map(|index| Machine::new(index, MACHINES, &mut rng)).collect();
        let map = first_map(ClusterId(1), rng.u8(1..=3), machines[0].member.clone(), PARTITIONS);
        Self {
            weather,
            now: Duration::ZERO,
            machines,
            installed: rng.usize(2..MACHINES),
            etcd: Etcd { map: Some(map.into()), ..Etcd::default() },
            history: History::new(KEYS),
            tally: Tally::default(),
            loss_percent: if weather == Weather::Calm { 0 } else { [0, 1, 5][rng.usize(..3)] },
            events: BTreeMap::new(),
            repertoire: Fault::repertoire(weather, &mut rng),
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
        self.run_until(FAULTS_END);
        self.heal();
        while self.trouble().is_some() && self.now < RECOVERY_LIMIT {
            self.run_until(self.now + TIMING.lease);
        }
        let trouble = self.trouble();
        *tally = self.tally;
        self.history.check()?;
        trouble.map_or(Ok(()), |trouble| Err(Violation::Stuck(trouble)))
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
        if !machines.iter().all(|machine| machine.process.as_ref().is_some_and(is_at_rest)) {
            Some("a node has not caught up")
        } else if !map.placements.iter().all(|row| row.owners.len() == row.homes.len()) {
            Some("a partition has not reached its homes")
        } else if !Partition::all().take(PARTITIONS).all(is_served) {
            Some("a partition is not served")
        } else {
            None
        }
    }

    fn run_until(&mut self, end: Duration) {
        while let Some(next) = self.events.first_entry().filter(|next| next.key().0 <= end) {
            self.now = next.key().0;
            match *next.remove() {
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
            }
        }
        self.now = end;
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

    fn transmit(&mut self, from: usize, to: usize, input: Input) {
        if let Some(delay) = self.transit(from, to) {
            self.schedule(delay, Event::Node { to, run: None, input });
        }
    }

    /// A node starts only if it can read etcd, and if forgotten only once the map has let it go.
    fn start(&mut self, index: usize) {
        let machine = &mut self.machines[index];
        let is_marked = self.etcd.marks.get(&machine.member.id) == Some(&Mark::Forget);
        let map = match &self.etcd.map {
            Some(map) => Some(map).filter(|map| !is_marked || map.index_of(machine.member.id).is_none()),
            None => machine.disk.saved.map.as_ref().filter(|_| !machine.is_forgotten),
        };
        let Some(map) = map.filter(|_| self.now >= self.etcd.down_until.max(machine.muted_until[ETCD])) else {
            return self.schedule(TIMING.lease / 2, Event::Start(index));
        };
        let run = self.rng.u64(..);
        let me = Identity { node: machine.member.id, incarnation: machine.member.incarnation, run };
        machine.process = Some(Process {
            run,
            engine: Engine::new(machine.clock(self.now), me, TIMING, machine.disk.saved.clone(), map.clone()),
            access: Default::default(),
            unsynced: Default::default(),
            is_syncing: false,
            revision: 0,
            stop_by: None,
        });
        for input in [Input::PollEtcd, Input::Tick] {
            self.schedule(Duration::ZERO, Event::Node { to: index, run: Some(run), input });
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

    fn deliver(&mut self, to: usize, run: Option<u64>, input: Input) {
        let machine = &self.machines[to];
        let Some(process) = machine.process.as_ref().filter(|process| run.is_none_or(|run| run == process.run)) else {
            return;
        };
        let (run, paused_for) = (process.run, machine.paused_until.saturating_sub(self.now));
        if !paused_for.is_zero() {
            let delay = paused_for + self.up_to(ms(20));
            return self.schedule(delay, Event::Node { to, run: Some(run), input });
        }
        if let Some((delay, input)) = self.handle(to, input) {
            self.schedule(delay, Event::Node { to, run: Some(run), input });
        }
        self.drive(to);
    }

    /// Feeds one input to a running process. Returns what that process is to get later as a result.
    fn handle(&mut self, index: usize, input: Input) -> Option<(Duration, Input)> {
        let machine = &mut self.machines[index];
        let now = machine.clock(self.now);
        let process = machine.process.as_mut()?;
        let engine = &mut process.engine;
        match input {
            Input::Tick if process.stop_by.is_some_and(|by| by <= self.now || engine.has_handed_over()) => {
                let node = machine.member.id;
                self.crash_for(index, TIMING.fence);
                self.revoke(node);
            }
            Input::Tick => {
                engine.tick(now);
                return Some((Timing::TICK, Input::Tick));
            }
            Input::PollEtcd => {
                let state = if process.stop_by.is_some() { MemberState::Absent } else { MemberState::Up };
                let member = Member { state, ..machine.member.clone() };
                let left = machine.disk.saved.map.as_ref().filter(|map| map.index_of(member.id).is_none());
                machine.is_forgotten &= left.is_none();
                let request = Request::Poll { member, asked_at: now, left_in: left.map(|map| map.epoch) };
                self.ask_etcd(index, request);
                return Some((TIMING.confirm_period(), Input::PollEtcd));
            }
            Input::Etcd(Reply { era, revision, map, view, asked_at }) if era == self.etcd.era => {
                map.into_iter().for_each(|map| engine.adopt(now, map));
                asked_at.into_iter().for_each(|asked_at| engine.confirm(asked_at, view.epoch, 0));
                if revision > process.revision {
                    process.revision = revision;
                    engine.observe(now, view);
                }
            }
            Input::Map { era, map } if era == self.etcd.era => engine.adopt(now, map),
            Input::Etcd(_) | Input::Map { .. } => {}
            Input::Message(message) => engine.receive(now, message),
            Input::Fetch { by } => {
                let input = Input::Map { era: self.etcd.era, map: engine.map().clone() };
                self.transmit(index, by, input);
            }
            Input::Synced(count) => {
                process.unsynced.drain(..count).for_each(|write| machine.disk.apply(write));
                process.is_syncing = false;
                engine.synced(count);
            }
            Input::Scan { scan, partition, after } => {
                let page = machine.disk.page(partition, after);
                return Some((self.up_to(ms(40)), Input::Scanned { scan, page }));
            }
            Input::Scanned { scan, page } => engine.scanned(scan, Some(page)),
            Input::ChunksCopied { partition, since } => engine.chunks_copied(partition, since),
            Input::Write { ticket, write } => {
                self.history.set_term(ticket, engine.map().placement(write.partition).term);
                engine.write(now, ticket, write, &machine.disk);
            }
            Input::Get { key, began } => {
                if machine.serves(self.now, partition_of(key)) {
                    let version = machine.disk.head(&head_key(key)).map(|head| head.version);
                    self.history.end_get(self.now, key, began, version);
                    self.last_seen[key] = version?;
                    self.tally.hits += 1;
                }
            }
        }
        None
    }

    fn ask_etcd(&mut self, from: usize, request: Request) {
        if let (Some(delay), Some(process)) = (self.transit(from, ETCD), &self.machines[from].process) {
            self.schedule(delay, Event::Etcd { from, run: process.run, request });
        }
    }

    /// Carries out what a process's engine asks for.
    fn drive(&mut self, index: usize) -> Option<()> {
        let machine = &mut self.machines[index];
        let (now, is_disk_slow) = (machine.clock(self.now), self.now < machine.slow_disk_until);
        let process = machine.process.as_mut()?;
        let local = {
            let run = Some(process.run);
            move |input| Event::Node { to: index, run, input }
        };
        for action in process.engine.poll(now, &machine.disk) {
            let process = self.machines[index].process.as_mut()?;
            match action {
                Action::Serve(partition, access) => process.access[partition.index()] = access,
                Action::Disk(write) => process.unsynced.push_back(write),
                Action::Send(to, message) => {
                    if self.rng.u8(..100) < self.loss_percent {
                        let (delay, input) = (self.up_to(TIMING.fence * 4), Input::Message(message.clone()));
                        self.schedule(delay, Event::Node { to: Machine::index_of(to), run: None, input });
                    }
                    self.transmit(index, Machine::index_of(to), Input::Message(message));
                }
                Action::Finish { ticket, outcome } => {
                    self.history.end_write(self.now, ticket, outcome, &mut self.tally)
                }
                Action::Scan { scan, partition, after } => {
                    let delay = self.up_to(ms(20));
                    self.schedule(delay, local(Input::Scan { scan, partition, after }));
                }
                Action::CopyChunks { partition, since } => {
                    let delay = self.up_to(ms(100));
                    self.schedule(delay, local(Input::ChunksCopied { partition, since }));
                }
                Action::Fetch(from) => self.transmit(index, Machine::index_of(from), Input::Fetch { by: index }),
                Action::Propose(map) => self.ask_etcd(index, Request::Propose(map.into())),
            }
        }
        let process = self.machines[index].process.as_mut()?;
        if !process.is_syncing && !process.unsynced.is_empty() {
            process.is_syncing = true;
            let count = self.rng.usize(1..=process.unsynced.len());
            let delay = self.up_to(if is_disk_slow { TIMING.fence } else { ms(5) });
            self.schedule(delay, local(Input::Synced(count)));
        }
        Some(())
    }
}
