//! Clients that put, pin, evict and get objects. As in the SDK, the `Locator` and the map say which nodes they ask.
//!
//! A client learns of a new map only when a call fails, as one does that sleeps between its calls.

use std::sync::Arc;

use headrace_proto::{
    Error, Head, Kind, NodeId, Partition, Policy, Result, Version,
    locator::{Locator, Verdict},
    placement::{Map, MemberState},
};

use super::{
    history::Violation,
    machine::{Machine, head_key, partition_of},
    objects::{BUCKETS, CHUNK_BYTES, Chunk, Promise, SLOTS, bucket_of},
    store::{Held, Holdings},
    tasks::Task,
    world::{FAULTS_END, TIMING, World, ms},
};
use crate::{Condition, Heads, Outcome, Update, Write};

const TRIES: usize = 12;
const WAITS: usize = 40;

/// With the members that did not answer.
type Miss = (Verdict<Error>, Vec<u16>);

struct Client<'a> {
    task: &'a Task,
    map: Arc<Map>,
}

impl Task {
    fn client(&self) -> Client<'_> {
        Client { task: self, map: self.world().first_map.clone() }
    }

    pub async fn keep_writing(&self, bucket: usize) {
        let mut client = self.client();
        while self.world().now < FAULTS_END {
            self.sleep(ms(1500)).await;
            let (slot, choice) = {
                let rng = &mut self.world().rng;
                (rng.usize(..SLOTS), rng.u8(..3))
            };
            let old = self.world().objects.slots[bucket][slot];
            // A call that fails promises nothing.
            let _ = match (BUCKETS[bucket].policy.has_origin(), old.promise) {
                (true, Some(_)) if choice == 0 => client.evict(old.key).await,
                (false, Some(promise)) if choice == 0 => client.pin(old.key, promise).await,
                (has_origin, _) => {
                    let key = self.world().reuse_slot(bucket, slot);
                    let head = Head { version: Version(key as u128), expires_ms: key as u64, ..Head::default() };
                    let promise = Promise {
                        head,
                        from_losses: 0,
                        until_losses: usize::MAX,
                        is_with_owners: true,
                        replicas: u8::MAX,
                    };
                    if has_origin { client.pin(key, promise).await } else { client.put(key, head).await }
                }
            };
        }
    }

    pub async fn keep_reading(&self) {
        let mut client = self.client();
        loop {
            self.sleep(ms(600)).await;
            let key = {
                let world = &mut *self.world();
                // A get from an origin's bucket never misses.
                world.objects.slots[world.rng.usize(..2)][world.rng.usize(..SLOTS)].key
            };
            let Some(promise) = self.world().objects.promise(key) else { continue };
            match client.retry(async |client| client.get(key, promise).await).await {
                Ok(true) => self.world().tally.objects_found += 1,
                Ok(false) if self.world().objects.promise(key).is_some() => {
                    self.world().report(Violation::FalseMiss, key)
                }
                _ => {}
            }
        }
    }
}

impl Client<'_> {
    async fn retry<T>(&mut self, call: impl AsyncFn(&Self) -> Result<T>) -> Result<T> {
        for _ in 1..TRIES {
            match call(self).await {
                Err(error) if matches!(error.kind(), Kind::Moved | Kind::Unavailable) => {}
                outcome => return outcome,
            }
            self.task.sleep(ms(200)).await;
            let world = &mut *self.task.world();
            let source = &world.machines[world.rng.usize(..world.installed)];
            if source.process.is_some() && source.map().epoch > self.map.epoch {
                self.map = source.map().clone();
            }
        }
        call(self).await
    }

    fn past_losses(&self) -> usize {
        let world = self.task.world();
        world.objects.past_losses(world.now)
    }

    fn id(&self, member: u16) -> NodeId {
        self.map.member(member).id
    }

    fn owners(&self, partition: Partition) -> Vec<u16> {
        self.map.owners(partition).iter().map(|owner| owner.member).collect()
    }

    async fn ask<T>(&self, member: u16, serve: impl FnOnce(&mut World, usize) -> Result<T>) -> Result<T> {
        self.task.ask(None, self.id(member), serve).await
    }

    /// Returns false for a miss that the promise does not allow.
    async fn get(&self, key: usize, promise: Promise) -> Result<bool> {
        let (policy, partition) = (BUCKETS[bucket_of(key)].policy, partition_of(key));
        let has_head = |world: &World, machine: &Machine| match policy.is_ordered() {
            true if machine.serves(world.now, partition) => Ok(machine.disk.head(&head_key(key)).is_some()),
            true => Err(Error::unavailable("it does not serve the key")),
            false if machine.disk.holdings.heads.contains_key(&key) => Ok(true),
            false => machine.check_miss(world.now, &self.map).map(|()| false),
        };
        if let Some((verdict, silent)) = self.search(Locator::head(&self.map, policy, partition), has_head).await {
            let is_away = !silent.is_empty() || self.is_away(&silent, |held| held.heads.contains_key(&key));
            return verdict.into_result().map(|()| !policy.is_ordered() && (is_away || !promise.is_with_owners));
        }
        for chunk in Chunk::all(key) {
            if let Some((verdict, silent)) = self.find(policy, chunk).await {
                let is_away = self.is_away(&silent, |held| held.chunks.contains_key(&chunk));
                // Readers count on a copy for each replica. Until a stand-in hands over, no lost one is made again.
                let may_lack_copies = !policy.is_ordered()
                    || promise.replicas < self.map.replicas
                    || promise.from_losses < self.task.world().objects.losses;
                return verdict.into_result().map(|()| may_lack_copies && is_away);
            }
        }
        Ok(true)
    }

    /// Whether only nodes that are away have it. An immutable key then misses, so that it can be put again.
    fn is_away(&self, silent: &[u16], has_it: impl Fn(&Holdings) -> bool) -> bool {
        let world = self.task.world();
        let mut holders = world.machines.iter().filter(|machine| has_it(&machine.disk.holdings)).peekable();
        let is_away = |member| silent.contains(&member) || self.map.member(member).state == MemberState::Absent;
        holders.peek().is_some() && holders.all(|machine| self.map.index_of(machine.member.id).is_none_or(is_away))
    }

    async fn find(&self, policy: Policy, chunk: Chunk) -> Option<Miss> {
        let has_chunk = |world: &World, machine: &Machine| match machine.disk.holdings.chunks.contains_key(&chunk) {
            true => Ok(true),
            false => machine.check_miss(world.now, &self.map).map(|()| false),
        };
        self.search(Locator::chunk(&self.map, policy, chunk.partition()), has_chunk).await
    }

    /// `None` if it is found.
    async fn search(&self, mut locator: Locator, has_it: impl Fn(&World, &Machine) -> Result<bool>) -> Option<Miss> {
        let mut silent = Vec::new();
        while let Some(member) = locator.next(&self.map) {
            match self.ask(member, |world, at| has_it(world, &world.machines[at])).await {
                Ok(true) => return None,
                Ok(false) => locator.missed(),
                Err(error) => {
                    silent.push(member);
                    locator.failed(error);
                }
            }
        }
        Some((locator.verdict(&self.map), silent))
    }

    async fn put(&mut self, key: usize, head: Head) -> Result<()> {
        let (policy, losses) = (BUCKETS[bucket_of(key)].policy, self.past_losses());
        let held = Held { is_pinned: false, expires_ms: head.expires_ms, arrived: 0 };
        let (mut copies, mut replicas) = (usize::MAX, u8::MAX);
        for chunk in Chunk::all(key) {
            copies = copies.min(self.retry(async |client| client.write_copies(policy, chunk, held).await).await?);
            replicas = replicas.min(self.map.replicas);
        }
        let (head_copies, is_with_owners) =
            self.retry(async |client| client.write_head(policy, key, head).await).await?;
        let world = &mut *self.task.world();
        let until_losses = losses + copies.min(head_copies);
        world.objects.slot(key).promise =
            Some(Promise { head, from_losses: losses, until_losses, is_with_owners, replicas });
        world.tally.objects_put += 1;
        Ok(())
    }

    /// Returns how many copies count.
    async fn write_copies(&self, policy: Policy, chunk: Chunk, held: Held) -> Result<usize> {
        let (partition, mut copies, mut failure) = (chunk.partition(), 0, None);
        for member in self.owners(partition) {
            match self.write_chunk(member, chunk, held).await {
                Ok(()) => copies += 1,
                Err(error) if error.kind() == Kind::Unavailable => failure = Some(error),
                Err(error) => return Err(error),
            }
        }
        let needed = self.map.copies_needed(policy, partition, copies);
        for member in self.map.stand_ins(partition) {
            if failure.is_some() && copies < self.map.copies_wanted(partition) {
                copies += usize::from(self.write_chunk(member, chunk, held).await.is_ok());
            }
        }
        match failure {
            Some(error) if copies < needed => Err(error),
            _ => Ok(self.lasting(partition, copies)),
        }
    }

    /// Copies beyond the replicas, and those on newcomers, may be dropped by the next map.
    fn lasting(&self, partition: Partition, copies: usize) -> usize {
        let complete = self.map.owners(partition).iter().filter(|owner| owner.complete).count();
        copies.min(complete).min(self.map.replicas.into())
    }

    async fn write_chunk(&self, member: u16, chunk: Chunk, held: Held) -> Result<()> {
        let write = |world: &mut World, at: usize| {
            world.machines[at].check_write(world.now, &self.map, chunk.partition())?;
            world.write_chunk(at, chunk, held)
        };
        for _ in 0..WAITS {
            if self.ask(member, write).await? {
                return Ok(());
            }
            self.task.sleep(TIMING.fence / 8).await;
        }
        Err(Error::new(Kind::TimedOut, "it waits for its quota"))
    }

    /// Returns how many copies count, and whether every owner has one.
    async fn write_head(&self, policy: Policy, key: usize, head: Head) -> Result<(usize, bool)> {
        let partition = partition_of(key);
        let (owners, mut takers, mut failure) = (self.owners(partition), Vec::new(), None);
        if policy.is_ordered() {
            return self.write_ordered(owners[0], key, head).await.map(|copies| (copies, true));
        }
        let write = |world: &mut World, at: usize| {
            world.machines[at].check_write(world.now, &self.map, partition)?;
            world.machines[at].disk.holdings.heads.insert(key, head);
            Ok(())
        };
        for member in self.map.head_takers(policy, partition) {
            match self.ask(member, write).await {
                Ok(()) => takers.push(member),
                // A pin is for every owner.
                Err(error) if error.kind() == Kind::Moved || head.pinned => return Err(error),
                Err(error) => failure = Some(error),
            }
            if takers.len() == owners.len() {
                break;
            }
        }
        match failure {
            Some(error) if takers.is_empty() => Err(error),
            _ => Ok((self.lasting(partition, takers.len()), takers == owners)),
        }
    }

    /// Through the first owner's engine. Returns how many complete owners have it.
    async fn write_ordered(&self, first: u16, key: usize, head: Head) -> Result<usize> {
        let partition = partition_of(key);
        let start = |world: &mut World, at: usize| {
            world.machines[at].check_write(world.now, &self.map, partition)?;
            let map = world.machines[at].map();
            let complete = map.owners(partition).iter().filter(|owner| owner.complete).count().min(map.replicas.into());
            let update = Update { key: head_key(key), head: Some(head) };
            Ok((complete, world.write_for_task(at, Write { partition, update, condition: Condition::Always })))
        };
        let (copies, ticket) = self.ask(first, start).await?;
        for _ in 0..WAITS {
            self.task.sleep(ms(40)).await;
            match self.task.world().outcomes.remove(&ticket) {
                Some(Outcome::Done { .. }) => return Ok(copies),
                Some(Outcome::NotServing | Outcome::Backlog) => return Err(Error::unavailable("it does not serve")),
                Some(Outcome::Unknown) => break,
                None => {}
            }
        }
        Err(Error::new(Kind::Unconfirmed, "it may still take effect"))
    }

    /// Every owner gets each chunk pinned, from the origin or from another node, and then the head.
    async fn pin(&mut self, key: usize, mut promise: Promise) -> Result<()> {
        let (policy, losses) = (BUCKETS[bucket_of(key)].policy, self.past_losses());
        let (head, mut copies) = (Head { pinned: true, ..promise.head }, usize::MAX);
        for chunk in Chunk::all(key) {
            let hold = async |client: &Self| {
                if !policy.has_origin() && client.find(policy, chunk).await.is_some() {
                    return Err(Error::new(Kind::Gone, "no node has sent the chunk"));
                }
                let owners = client.owners(chunk.partition());
                for &member in &owners {
                    client
                        .write_chunk(member, chunk, Held { is_pinned: true, expires_ms: head.expires_ms, arrived: 0 })
                        .await?;
                }
                Ok(client.lasting(chunk.partition(), owners.len()))
            };
            copies = copies.min(self.retry(hold).await?);
        }
        let (head_copies, _) = self.retry(async |client| client.write_head(policy, key, head).await).await?;
        promise.until_losses = promise.until_losses.min(losses + copies.min(head_copies));
        self.task.world().objects.slot(key).promise = Some(Promise { head, ..promise });
        Ok(())
    }

    /// No member may keep a copy that it had before.
    async fn evict(&mut self, key: usize) -> Result<()> {
        let began = self.task.world().history.moment();
        self.task.world().objects.slot(key).promise = None;
        let evict = async |client: &Self| {
            let evict = |world: &mut World, at: usize| {
                world.machines[at].check_miss(world.now, &client.map)?;
                let holdings = &mut world.machines[at].disk.holdings;
                holdings.heads.remove(&key);
                holdings.chunks.retain(|chunk, _| chunk.key != key);
                Ok(())
            };
            for member in 0..client.map.members.len() as u16 {
                client.ask(member, evict).await?;
            }
            Ok(())
        };
        self.retry(evict).await?;
        let world = &mut *self.task.world();
        let Some(map) = world.etcd.map.clone() else { return Ok(()) };
        let is_kept = |chunk: Chunk| {
            let first = &world.machines[Machine::index_of(map.first_owner(chunk.partition()).id)];
            first.disk.holdings.chunks.get(&chunk).is_some_and(|held| held.arrived < began)
        };
        if Chunk::all(key).any(is_kept) {
            world.report(Violation::NotEvicted, key);
        }
        Ok(())
    }
}

impl World {
    /// Returns false if the write must wait for a limit.
    fn write_chunk(&mut self, at: usize, chunk: Chunk, held: Held) -> Result<bool> {
        let (arrived, machine) = (self.history.moment(), &mut self.machines[at]);
        let (now, bucket) = (machine.clock(self.now), bucket_of(chunk.key));
        let (holdings, process) = (&mut machine.disk.holdings, machine.process.as_mut().expect("it has answered"));
        if let Some(present) = holdings.chunks.get_mut(&chunk) {
            present.is_pinned |= held.is_pinned;
            return Ok(true);
        }
        let fits = holdings.make_room(bucket, &process.quotas[bucket], CHUNK_BYTES);
        process.quotas[bucket].is_wanted = fits == Ok(false);
        if fits? {
            holdings.chunks.insert(chunk, Held { arrived, ..held });
            return Ok(true);
        }
        process.engine.want_quota(now);
        self.drive(at);
        Ok(false)
    }
}
