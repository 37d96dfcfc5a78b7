//! Group commit of small chunks: those that arrive while a bucket's writes are under way go into its next one.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use hashbrown::HashMap;
use headrace_fabric::{Buffer, Pool};
use headrace_proto::Kind;
use parking_lot::Mutex;

use crate::drive::load::SLOW_WRITE;
use crate::record::PAGE_BYTES;
use crate::store::Shared;
use crate::write::{LaneId, Pending};

/// Room for the records of one write, between the page that they continue and the page that they end in.
const MAX_PACK_BYTES: usize = (512 << 10) - 2 * PAGE_BYTES;
/// A bucket starts a further write only for a full pack or beside a slow write, and has at most so many under way.
const MAX_FLUSHERS: usize = 16;

pub struct Packer {
    /// Apart from the transfer pool, which the waiting chunks may have emptied.
    pool: Pool,
    /// The transfer pool bounds these, since each chunk holds a lease.
    lanes: Mutex<HashMap<LaneId, Lane>>,
}

#[derive(Default)]
struct Lane {
    waiting: VecDeque<(Pending, Buffer)>,
    waiting_bytes: usize,
    /// When each took its pack.
    flushers: [Option<Instant>; MAX_FLUSHERS],
}

impl Packer {
    pub fn new(memory: Buffer) -> Self {
        Self { pool: Pool::new(memory, PAGE_BYTES), lanes: Mutex::default() }
    }

    /// The next pack. An empty one retires the flusher.
    fn take(&self, id: LaneId, flusher: usize) -> Vec<(Pending, Buffer)> {
        let mut lanes = self.lanes.lock();
        let lane = lanes.get_mut(&id).expect("a lane outlives its flushers");
        let (mut pack, mut bytes) = (Vec::new(), 0);
        while let Some(next) = lane.waiting.pop_front_if(|(_, record)| bytes + record.len() <= MAX_PACK_BYTES) {
            bytes += next.1.len();
            pack.push(next);
        }
        lane.waiting_bytes -= bytes;
        lane.flushers[flusher] = (!pack.is_empty()).then(Instant::now);
        if lane.flushers.iter().all(Option::is_none) {
            lanes.remove(&id);
        }
        pack
    }
}

impl Shared {
    pub fn pack(self: &Arc<Self>, pending: Pending, record: Buffer) {
        let id = pending.lane();
        let mut lanes = self.packer.lanes.lock();
        let lane = lanes.entry(id).or_default();
        lane.waiting_bytes += record.len();
        lane.waiting.push_back((pending, record));
        let moving = lane.flushers.iter().flatten().filter(|since| since.elapsed() < SLOW_WRITE).count();
        if lane.waiting_bytes > moving * MAX_PACK_BYTES
            && let Some(flusher) = lane.flushers.iter().position(Option::is_none)
        {
            lane.flushers[flusher] = Some(Instant::now());
            // It starts after the tasks that are ready, so a batch of puts lands in one pack.
            headrace_ring::spawn(self.clone().flush(id, flusher)).detach();
        }
    }

    async fn flush(self: Arc<Self>, id: LaneId, flusher: usize) {
        loop {
            let mut packs = vec![self.packer.take(id, flusher)];
            if packs[0].is_empty() {
                return;
            }
            while let Some(mut pack) = packs.pop() {
                let bytes = pack.iter().map(|(_, record)| record.len()).sum::<usize>();
                let buffer = self.packer.pool.lease(bytes + 2 * PAGE_BYTES).await;
                let fill = |buffer: &mut [u8], mut at: usize| {
                    for (_, record) in &pack {
                        buffer[at..at + record.len()].copy_from_slice(record);
                        at += record.len();
                    }
                };
                let written = self.append(id, bytes, true, buffer, fill).await.1;
                match written {
                    // Some of them may still fit.
                    Err(error) if error.kind() == Kind::Full && pack.len() > 1 => {
                        packs.extend([pack.split_off(pack.len() / 2), pack]);
                    }
                    written => self.enter(written, pack),
                }
            }
        }
    }
}
