//! Chooses each partition's homes: in proportion to capacity, in different zones, and moving as few as it can.

use std::collections::BTreeMap;

use headrace_proto::{Partition, placement::affinity};
use smallvec::SmallVec;

use super::Candidate;

pub(super) type Homes = SmallVec<u16, 3>;

/// A move must shrink the gap between two members, which takes a gap of more than one. The rest absorbs rounding.
const WORTHWHILE_GAP: f64 = 1.0 + 1e-6;

/// Changes `rows`, one per partition, until each is full and the load is even. Balanced rows stay as they are.
pub(super) fn balance(rows: &mut [Homes], members: &[Candidate], replicas: usize) {
    let mut table = Table::new(members, rows.len(), replicas);
    for row in rows.iter_mut() {
        for home in std::mem::take(row) {
            if row.len() < table.width && table.fits(row, home) {
                table.add(row, home);
            }
        }
    }
    table.fill(rows);
    table.level(rows);
    table.level_firsts(rows);
}

struct Table<'a> {
    members: &'a [Candidate],
    /// The members that take partitions.
    takers: Vec<u16>,
    /// How many homes each partition has.
    width: usize,
    zone_of: Vec<usize>,
    /// How many of a partition's homes may share a zone.
    per_zone: usize,
    quotas: Vec<f64>,
    loads: Vec<u32>,
}

impl<'a> Table<'a> {
    fn new(members: &'a [Candidate], partitions: usize, replicas: usize) -> Self {
        let all_drain = members.iter().all(|candidate| candidate.draining);
        let takers: Vec<_> =
            (0..members.len() as u16).filter(|&at| all_drain || !members[at as usize].draining).collect();
        let mut zones = BTreeMap::<_, Vec<usize>>::new();
        for &taker in &takers {
            zones.entry(&members[taker as usize].member.zone).or_default().push(taker.into());
        }
        let width = replicas.min(takers.len());
        let per_zone = width + 1 - zones.len().min(width);

        let capacity = |at: &usize| members[*at].member.capacity_bytes.max(1) as f64;
        let zone_claims = zones.values().map(|zone| (zone.iter().map(capacity).sum(), zone.len().min(per_zone) as f64));
        let (mut zone_of, mut quotas) = (vec![0; members.len()], vec![0.0; members.len()]);
        for (number, (zone, share)) in zones.values().zip(share_out(width as f64, zone_claims)).enumerate() {
            for (&at, share) in zone.iter().zip(share_out(share, zone.iter().map(|at| (capacity(at), 1.0)))) {
                (zone_of[at], quotas[at]) = (number, share * partitions as f64);
            }
        }
        Self { members, takers, width, zone_of, per_zone, quotas, loads: vec![0; members.len()] }
    }

    fn fits(&self, row: &[u16], member: u16) -> bool {
        let zone = self.zone_of[member as usize];
        self.quotas[member as usize] > 0.0
            && !row.contains(&member)
            && row.iter().filter(|&&home| self.zone_of[home as usize] == zone).count() < self.per_zone
    }

    fn add(&mut self, row: &mut Homes, member: u16) {
        row.push(member);
        self.loads[member as usize] += 1;
    }

    fn excess(&self, member: u16) -> f64 {
        f64::from(self.loads[member as usize]) - self.quotas[member as usize]
    }

    fn scatter(&self, number: usize, member: u16) -> u64 {
        affinity(Partition(number as u16), self.members[member as usize].member.id)
    }

    /// Gives each vacancy to the emptiest member. Ties fall at random, so that no two members share most partitions.
    fn fill(&mut self, rows: &mut [Homes]) {
        for (number, row) in rows.iter_mut().enumerate() {
            while row.len() < self.width {
                let mut best = (f64::INFINITY, None);
                for &taker in &self.takers {
                    let jitter = f64::from(self.scatter(number, taker) as u16) / 65536.0;
                    let fullness = (f64::from(self.loads[taker as usize]) + jitter) / self.quotas[taker as usize];
                    if fullness < best.0 && self.fits(row, taker) {
                        best = (fullness, Some(taker));
                    }
                }
                self.add(row, best.1.expect("the zones have room for a full row"));
            }
        }
    }

    /// Moves partitions from members above their quota to those below, one to each per round.
    fn level(&mut self, rows: &mut [Homes]) {
        let mut held = vec![Vec::new(); self.members.len()];
        for (number, row) in rows.iter().enumerate() {
            row.iter().for_each(|&home| held[home as usize].push(number));
        }
        // For each taker, the donors that have no partition that it could hold.
        let mut blocked = vec![Vec::new(); self.members.len()];
        let mut by_excess = self.takers.clone();
        loop {
            by_excess.sort_by(|&a, &b| self.excess(a).total_cmp(&self.excess(b)));
            let (needy, donors) = by_excess.split_at(by_excess.partition_point(|&member| self.excess(member) < 0.0));
            let mut donors = donors.to_vec();
            let mut has_moved = false;
            for &taker in needy {
                for at in (0..donors.len()).rev() {
                    let donor = donors[at];
                    if self.excess(donor) - self.excess(taker) <= WORTHWHILE_GAP {
                        break;
                    }
                    let blocked = &mut blocked[taker as usize];
                    blocked.resize(self.members.len(), false);
                    if !blocked[donor as usize] && self.move_one(rows, &mut held, donor, taker) {
                        donors.remove(at);
                        let excess = self.excess(donor);
                        if excess > 0.0 {
                            donors.insert(donors.partition_point(|&other| self.excess(other) < excess), donor);
                        }
                        has_moved = true;
                        break;
                    }
                    blocked[donor as usize] = true;
                }
            }
            if !has_moved {
                return;
            }
        }
    }

    fn move_one(&mut self, rows: &mut [Homes], held: &mut [Vec<usize>], donor: u16, taker: u16) -> bool {
        let offered = &held[donor as usize];
        let start = self.scatter(offered.len(), taker) as usize % offered.len().max(1);
        let Some(at) = (start..offered.len()).chain(0..start).find(|&at| {
            let others: Homes = rows[offered[at]].iter().copied().filter(|&home| home != donor).collect();
            self.fits(&others, taker)
        }) else {
            return false;
        };
        let number = held[donor as usize].swap_remove(at);
        held[taker as usize].push(number);
        rows[number].iter_mut().filter(|home| **home == donor).for_each(|home| *home = taker);
        self.loads[donor as usize] -= 1;
        self.loads[taker as usize] += 1;
        true
    }

    /// First owners serve all heads, so that role is evened out too. It moves no data.
    fn level_firsts(&self, rows: &mut [Homes]) {
        let mut excess: Vec<_> = self.loads.iter().map(|&load| -f64::from(load) / self.width as f64).collect();
        rows.iter().for_each(|row| excess[row[0] as usize] += 1.0);
        let mut changed = true;
        while std::mem::take(&mut changed) {
            for row in rows.iter_mut() {
                for other in 1..row.len() {
                    let (from, to) = (row[0] as usize, row[other] as usize);
                    if excess[from] - excess[to] > WORTHWHILE_GAP {
                        row.swap(0, other);
                        excess[from] -= 1.0;
                        excess[to] += 1.0;
                        changed = true;
                    }
                }
            }
        }
    }
}

/// Divides `total` among claims of (weight, limit) in proportion to their weights, giving none more than its limit.
fn share_out(mut total: f64, claims: impl Iterator<Item = (f64, f64)>) -> Vec<f64> {
    let mut claims: Vec<_> = claims.enumerate().collect();
    claims.sort_by(|(_, a), (_, b)| (a.1 / a.0).total_cmp(&(b.1 / b.0)));
    let mut weights: f64 = claims.iter().map(|(_, (weight, _))| weight).sum();
    let mut shares = vec![0.0; claims.len()];
    for (at, (weight, limit)) in claims {
        shares[at] = limit.min(total * weight / weights.max(weight));
        total -= shares[at];
        weights -= weight;
    }
    shares
}
