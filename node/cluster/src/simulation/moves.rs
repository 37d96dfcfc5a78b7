//! How a simulated node fetches the partitions that it gains, and hands over what it holds of the others.

use std::sync::Arc;

use headrace_proto::{
    Error, Partition, Result,
    locator::HandOver,
    placement::{Map, MemberState},
};

use super::{
    objects::{CHUNK_BYTES, bucket_of},
    store::{Held, Holdings},
    tasks::Task,
    world::{Event, Input, PARTITIONS, World, ms},
};
use crate::Mark;

impl Task {
    /// `None` once that process has ended.
    fn own_map(&self, machine: usize, run: u64) -> Option<Arc<Map>> {
        let world = self.world();
        let process = world.machines[machine].process.as_ref().filter(|process| process.run == run)?;
        Some(process.engine.map().clone())
    }

    pub async fn copy(&self, machine: usize, run: u64, partition: Partition, since: u64) -> Option<()> {
        loop {
            let map = self.own_map(machine, run)?;
            let me = self.world().machines[machine].index_in(&map);
            map.placement(partition).owner(me).filter(|owner| owner.since == since && !owner.complete)?;
            let list = |world: &mut World, at: usize| {
                let (source, own) = (&world.machines[at], world.machines[at].map());
                let is_complete = own.placement(partition).owner(source.index_in(own)).is_some_and(|it| it.complete);
                if own.epoch < map.epoch || !is_complete {
                    return Err(Error::unavailable("it does not have the partition"));
                }
                Ok(source.disk.holdings.of_partition(partition))
            };
            let listed = self.ask(Some(machine), map.first_owner(partition).id, list).await;
            self.sleep(ms(100)).await;
            self.own_map(machine, run)?;
            if let Ok(listed) = listed {
                let world = &mut *self.world();
                world.take(machine, &listed);
                let input = Input::ChunksCopied { partition, since };
                world.schedule(ms(0), Event::Node { to: machine, run: Some(run), input });
                return Some(());
            }
        }
    }

    pub async fn keep_handing_over(&self, machine: usize, run: u64) -> Option<()> {
        loop {
            self.sleep(ms(1000)).await;
            let map = self.own_map(machine, run)?;
            let (id, mut is_all) = (self.world().machines[machine].member.id, true);
            for partition in Partition::all().take(PARTITIONS) {
                let held = self.world().machines[machine].disk.holdings.of_partition(partition);
                match map.hand_over(partition, map.index_of(id)) {
                    _ if held.is_empty() => {}
                    HandOver::Keep => {}
                    HandOver::Wait => is_all = false,
                    HandOver::To(homes) => {
                        let is_taken = self.offer(machine, &map, homes, &held).await.is_ok();
                        let current = self.own_map(machine, run)?;
                        if is_taken && current.hand_over(partition, current.index_of(id)) != HandOver::Keep {
                            let holdings = &mut self.world().machines[machine].disk.holdings;
                            holdings.chunks.retain(|chunk, _| !held.chunks.contains_key(chunk));
                            holdings.heads.retain(|key, _| !held.heads.contains_key(key));
                        }
                        is_all &= is_taken;
                    }
                }
            }
            let is_drained = is_all && map.owns_nothing(id) && self.own_map(machine, run)?.epoch == map.epoch;
            let is_draining = map.index_of(id).is_some_and(|me| map.member(me).state == MemberState::Draining);
            let world = &mut *self.world();
            if is_drained && is_draining && world.etcd.marks.get(&id) == Some(&Mark::Drain) {
                world.etcd.marks.insert(id, Mark::Drained);
                world.announce();
            }
        }
    }

    async fn offer(&self, machine: usize, map: &Map, homes: &[u16], held: &Holdings) -> Result<()> {
        for &home in homes {
            let take = |world: &mut World, at| {
                world.take(at, held);
                Ok(())
            };
            self.ask(Some(machine), map.member(home).id, take).await?;
        }
        Ok(())
    }
}

impl World {
    /// What a node is given with a partition takes no quota, and keeps its pin and expiry.
    fn take(&mut self, at: usize, offered: &Holdings) {
        let (arrived, machine, objects) = (self.history.moment(), &mut self.machines[at], &self.objects);
        let (holdings, process) = (&mut machine.disk.holdings, machine.process.as_mut().expect("it runs"));
        for (&chunk, held) in offered.chunks.iter().filter(|(chunk, _)| objects.is_in_use(chunk.key)) {
            let present = holdings.chunks.entry(chunk).or_insert_with(|| {
                process.quotas[bucket_of(chunk.key)].copied_bytes += CHUNK_BYTES;
                Held { arrived, ..*held }
            });
            present.is_pinned |= held.is_pinned;
        }
        for (&key, head) in offered.heads.iter().filter(|(key, _)| objects.is_in_use(**key)) {
            holdings.heads.entry(key).or_insert(*head).pinned |= head.pinned;
        }
    }
}
