//! Feeds each simulated process's engine, and carries out its actions.

use std::time::Duration;

use headrace_proto::{
    Head,
    placement::{Map, Member, MemberState},
};

use super::{
    etcd::{ETCD, Reply, Request},
    machine::{Disk, Machine, Process, head_key, partition_of},
    store::Quota,
    tasks::Job,
    world::{Event, Input, TIMING, World, ms},
};
use crate::{Action, Engine, HeadKey, Heads, Identity, Mark, Timing, Usage, Usages, Write};

/// Lower tickets are the history's.
const FIRST_TASK_TICKET: u64 = 1 << 60;

/// A machine's store, as its engine sees it.
struct Stored<'a> {
    disk: &'a Disk,
    member: &'a Member,
    quotas: &'a [Quota],
    quota_bytes: u64,
}

impl Heads for Stored<'_> {
    fn head(&self, key: &HeadKey) -> Option<Head> {
        self.disk.head(key)
    }
}

impl Usages for Stored<'_> {
    fn usage(&self, map: &Map) -> Vec<Usage> {
        let me = map.index_of_incarnation(self.member.id, self.member.incarnation);
        self.disk.holdings.usage(self.quotas, self.quota_bytes, map, me)
    }
}

impl World {
    /// A node starts only if it can read etcd, and if forgotten only once the map has let it go.
    pub fn start(&mut self, index: usize) {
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
            quotas: Default::default(),
            revision: 0,
            stop_by: None,
        });
        for input in [Input::Tick, Input::PollEtcd] {
            self.schedule(Duration::ZERO, Event::Node { to: index, run: Some(run), input });
        }
        self.schedule(Duration::ZERO, Event::Spawn(Job::HandOver { machine: index, run }));
    }

    /// Starts a write on a running process. Its outcome appears in `outcomes`, under the ticket that is returned.
    pub fn write_for_task(&mut self, index: usize, write: Write) -> u64 {
        let (ticket, machine) = (FIRST_TASK_TICKET + self.history.moment(), &mut self.machines[index]);
        let now = machine.clock(self.now);
        machine.process.as_mut().expect("it runs").engine.write(now, ticket, write, &machine.disk);
        self.drive(index);
        ticket
    }

    pub fn deliver(&mut self, to: usize, run: Option<u64>, input: Input) {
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
                let is_absent = process.stop_by.is_some() || engine.is_cut_off();
                machine.first_missing_at = machine.first_missing_at.or(is_absent.then_some(self.now));
                let state = if is_absent { MemberState::Absent } else { MemberState::Up };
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
            Input::Scan { newcomer, partitions, after } => {
                let page = machine.disk.page(&partitions, after);
                return Some((self.up_to(ms(40)), Input::Scanned { newcomer, page }));
            }
            Input::Scanned { newcomer, page } => engine.scanned(newcomer, Some(page)),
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
    pub fn drive(&mut self, index: usize) -> Option<()> {
        let machine = &mut self.machines[index];
        let (now, is_disk_slow) = (machine.clock(self.now), self.now < machine.slow_disk_until);
        let process = machine.process.as_mut()?;
        let local = {
            let run = Some(process.run);
            move |input| Event::Node { to: index, run, input }
        };
        let (disk, member, quota_bytes) = (&machine.disk, &machine.member, self.objects.quota_bytes);
        for action in process.engine.poll(now, &Stored { disk, member, quotas: &process.quotas, quota_bytes }) {
            let machine = &mut self.machines[index];
            let process = machine.process.as_mut()?;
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
                Action::Finish { ticket: ticket @ FIRST_TASK_TICKET.., outcome } => {
                    _ = self.outcomes.insert(ticket, outcome)
                }
                Action::Finish { ticket, outcome } => {
                    self.history.end_write(self.now, ticket, outcome, &mut self.tally)
                }
                Action::Scan { newcomer, partitions, after } => {
                    let delay = self.up_to(ms(20));
                    self.schedule(delay, local(Input::Scan { newcomer, partitions, after }));
                }
                Action::CopyChunks(partitions) => {
                    let run = process.run;
                    for (partition, since) in partitions {
                        self.schedule(
                            Duration::ZERO,
                            Event::Spawn(Job::Copy { machine: index, run, partition, since }),
                        );
                    }
                }
                Action::Limit(limits) => {
                    for (bucket, limit) in limits {
                        let (bucket, holdings) = (bucket.0 as usize, &mut machine.disk.holdings);
                        process.quotas[bucket].limit = Some(limit);
                        // What cannot be evicted stays.
                        let _ = holdings.make_room(bucket, &process.quotas[bucket], 0);
                    }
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
