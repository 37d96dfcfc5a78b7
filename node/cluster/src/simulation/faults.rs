//! What goes wrong, and what the operator does.

use std::time::Duration;

use super::{
    etcd::ETCD,
    world::{Event, MACHINES, TIMING, World},
};
use crate::{
    Mark,
    placement::{check_drain, check_replicas},
};

#[derive(Clone, Copy, PartialEq)]
pub enum Weather {
    /// Nothing fails. An operator adds, drains and restarts nodes, one at a time.
    Calm,
    Stormy,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    Crash,
    CrashAll,
    LoseDisk,
    Stop,
    Pause,
    SlowDisk,
    Isolate,
    /// Isolated, and its lease ends at once. No promise may rest on a lease lasting longer than the fence.
    Vanish,
    Split,
    CutLink,
    EtcdOutage,
    EtcdRevokesLeases,
    EtcdEmptied,
    Join,
    Drain,
    Forget,
    SetReplicas,
}

impl Fault {
    /// Each seed draws from a few kinds only, which reaches corners that a mix of all seldom does.
    pub fn repertoire(weather: Weather, rng: &mut fastrand::Rng) -> Vec<Self> {
        use Fault::*;
        if weather == Weather::Calm {
            return vec![Stop, Join, Drain];
        }
        let all = [
            Crash,
            Crash,
            CrashAll,
            LoseDisk,
            Stop,
            Pause,
            Pause,
            SlowDisk,
            Isolate,
            Vanish,
            Vanish,
            Split,
            CutLink,
            EtcdOutage,
            EtcdRevokesLeases,
            EtcdEmptied,
            Join,
            Drain,
            Forget,
            SetReplicas,
        ];
        (0..rng.usize(2..10)).map(|_| all[rng.usize(..all.len())]).collect()
    }
}

impl World {
    /// From shorter than the fence to longer than the grace period.
    fn fault_length(&mut self) -> Duration {
        let longest = [TIMING.fence, TIMING.lease * 3, TIMING.lease * 3, TIMING.grace * 3 / 2][self.rng.usize(..4)];
        self.up_to(longest)
    }

    pub fn strike(&mut self, fault: Fault) {
        let (target, length) = (self.rng.usize(..self.installed), self.fault_length());
        let (node, until) = (self.machines[target].member.id, self.now + length);
        match fault {
            Fault::Crash => self.crash_for(target, length),
            Fault::CrashAll => (0..self.installed).for_each(|machine| {
                let length = self.fault_length();
                self.crash_for(machine, length);
            }),
            Fault::LoseDisk => {
                self.crash_for(target, length);
                self.machines[target].disk = Default::default();
                self.objects.losses += 1;
                self.machines[target].member.incarnation += 1;
            }
            Fault::Stop if self.weather == Weather::Calm && !self.can_spare(target) => {}
            Fault::Stop => {
                self.machines[target].first_missing_at.get_or_insert(self.now);
                if let Some(process) = &mut self.machines[target].process {
                    process.stop_by.get_or_insert(self.now + TIMING.lease * 3);
                }
            }
            Fault::Pause => self.machines[target].paused_until = until,
            Fault::SlowDisk => self.machines[target].slow_disk_until = until,
            Fault::Isolate => (0..=ETCD).for_each(|other| self.cut(target, other, until)),
            Fault::Vanish => {
                (0..=ETCD).for_each(|other| self.cut(target, other, until));
                self.revoke(node);
            }
            Fault::Split => {
                let sides = self.rng.u8(..);
                for (a, b) in (0..MACHINES).flat_map(|a| (a..=ETCD).map(move |b| (a, b))) {
                    if (sides >> a ^ sides >> b) & 1 == 1 {
                        self.cut(a, b, until);
                    }
                }
            }
            Fault::CutLink => self.machines[target].muted_until[self.rng.usize(..=ETCD)] = until,
            Fault::EtcdOutage => self.etcd.down_until = until,
            Fault::EtcdRevokesLeases => {
                for machine in 0..self.installed {
                    self.revoke(self.machines[machine].member.id);
                }
            }
            Fault::EtcdEmptied => {
                self.etcd.map = None;
                self.etcd.marks.clear();
                self.etcd.replicas = None;
                self.strike(Fault::EtcdRevokesLeases);
                self.schedule(length, Event::Refill);
            }
            Fault::Join if self.installed < MACHINES => {
                self.installed += 1;
                self.schedule(Duration::ZERO, Event::Start(self.installed - 1));
            }
            Fault::Join => {}
            Fault::Drain => {
                let may_drain = self.etcd.map.as_ref().is_some_and(|map| check_drain(map, node, &[], false).is_ok());
                match self.etcd.marks.get(&node) {
                    Some(Mark::Drain | Mark::Drained) => _ = self.etcd.marks.remove(&node),
                    None if may_drain => _ = self.etcd.marks.insert(node, Mark::Drain),
                    _ => {}
                }
                self.announce();
            }
            Fault::SetReplicas => {
                let replicas = self.rng.u8(1..=3);
                if self.etcd.map.as_ref().is_some_and(|map| check_replicas(map, replicas, &[]).is_ok()) {
                    self.etcd.replicas = Some(replicas);
                    self.announce();
                }
            }
            Fault::Forget => {
                self.crash_for(target, length);
                if self.etcd.map.is_some() && self.etcd.leases.len() > 1 {
                    self.machines[target].is_forgotten = true;
                    self.etcd.marks.insert(node, Mark::Forget);
                    self.revoke(node);
                }
            }
        }
    }

    fn can_spare(&self, machine: usize) -> bool {
        let Some(map) = &self.etcd.map else { return false };
        let index = map.index_of(self.machines[machine].member.id);
        map.placements.iter().all(|placement| placement.owners.iter().any(|owner| Some(owner.member) != index))
    }

    fn cut(&mut self, a: usize, b: usize, until: Duration) {
        self.machines[a].muted_until[b] = until;
        if b != ETCD {
            self.machines[b].muted_until[a] = until;
        }
    }

    /// Kills a process. Any number of its unsynced writes, from the oldest on, reach the disk.
    pub fn crash_for(&mut self, index: usize, length: Duration) {
        let machine = &mut self.machines[index];
        let Some(process) = machine.process.take() else { return };
        process.engine.doubted_keys().for_each(|key| self.history.lose_doubt(key.bucket.0 as usize));
        let surviving = self.rng.usize(..=process.unsynced.len());
        process.unsynced.into_iter().take(surviving).for_each(|write| machine.disk.apply(write));
        if self.rng.bool() {
            machine.member.address = process.run.to_string();
        }
        self.schedule(length, Event::Start(index));
    }

    pub fn heal(&mut self) {
        self.loss_percent = 0;
        self.etcd.down_until = Duration::ZERO;
        for machine in &mut self.machines {
            (machine.paused_until, machine.slow_disk_until) = (Duration::ZERO, Duration::ZERO);
            machine.muted_until.fill(Duration::ZERO);
        }
    }
}
