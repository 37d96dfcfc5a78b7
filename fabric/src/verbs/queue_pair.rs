//! A reliable connection: an ordered byte stream each way, and one-sided transfers that own their memory.

use std::collections::VecDeque;
use std::fmt::Display;
use std::mem::MaybeUninit;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use rdma_mummy_sys::{ibv_send_flags, ibv_send_wr, ibv_sge, ibv_wc, ibv_wc_status, ibv_wr_opcode, rdma_t};
use sideway::ibverbs::completion::WorkCompletionStatus;

use super::device_queue::{DeviceQueue, SEND_QUEUE_DEPTH, WakeOn};
use super::messages::{Messages, SLOTS};
use super::{Endpoint, Error, Events, Nic, PeerAccess, Remote};
use crate::Scatter;

/// Work requests per doorbell, and completions per poll.
const BATCH: usize = 32;
/// A completion also retires all requests before it, so few need one. This many in a row go without at most, which
/// leaves the rest of the send slots free.
const MOST_UNSIGNALLED: usize = SLOTS / 2;
/// Letting go of the sources of writes is not worth an interrupt up to this size.
const UNHURRIED_BYTES: usize = 16 << 10;
/// Receives have their slot as id. Other requests count up from here.
const FIRST_SEND_ID: u64 = SLOTS as u64;
const NO_MEMORY: ibv_sge = ibv_sge { addr: 0, length: 0, lkey: 0 };

/// One side of a reliable connection. Calls queue work and [`Self::poll`] posts it, in order and in batches.
///
/// After an error the connection is useless: [`Self::close`] it and make another. Dropping or closing it ends every
/// transfer in both directions before any memory is released. Its queues grow with what the caller asks of it, so the
/// protocol above must bound its requests in flight.
pub struct QueuePair {
    // Drops first: until it is gone, the NIC may use the memory that the other fields own.
    device: DeviceQueue,
    messages: Messages,
    /// Oldest first. The first `posted` are with the NIC.
    work: VecDeque<Work>,
    posted: usize,
    oldest_id: u64,
    unsignalled: usize,
    sources_held: usize,
    spares_events: bool,
    finished_reads: VecDeque<(u64, Scatter)>,
    failure: Option<Error>,
}

struct Work {
    operation: Operation,
    local: ibv_sge,
    /// The last request of a transfer holds the memory of them all, since requests complete in order.
    owned: Owned,
}

#[derive(Clone, Copy)]
enum Operation {
    Send,
    Write(rdma_t),
    Read(rdma_t),
}

enum Owned {
    Nothing,
    SendSlot,
    Source { _until_written: Bytes },
    Destination { tag: u64, memory: Scatter },
}

impl QueuePair {
    /// `near` chooses the local address, as in [`Nic::gid`]. `access` limits what the peer may do, within what the
    /// NIC allows. This makes system calls that can take milliseconds.
    pub fn new(nic: &Arc<Nic>, near: IpAddr, access: PeerAccess) -> Result<Self, Error> {
        let messages = Messages::new(nic)?;
        let mut new = Self {
            device: DeviceQueue::new(nic, near, access, SLOTS)?,
            messages,
            work: VecDeque::new(),
            posted: 0,
            oldest_id: FIRST_SEND_ID,
            unsignalled: 0,
            sources_held: 0,
            spares_events: false,
            finished_reads: VecDeque::new(),
            failure: None,
        };
        (0..SLOTS).for_each(|slot| new.post_receive(slot));
        new.messages.take_credits_owed(); // The peer starts with them.
        new.failure.clone().map_or(Ok(new), Err)
    }

    pub fn endpoint(&self) -> Endpoint {
        self.device.endpoint
    }

    /// Blocks for up to a second while the kernel finds the peer's link address. Success does not yet prove a path.
    pub fn connect(&mut self, peer: &Endpoint) -> Result<(), Error> {
        self.device.connect(peer)
    }

    pub fn nic(&self) -> &Arc<Nic> {
        &self.device.nic
    }

    pub fn events(&self) -> Events {
        self.device.events.clone()
    }

    /// From now on, the end of a few small sends or writes raises no event, and on some devices nor does their failure.
    /// The caller polls now and then for as long as they [hold their sources](Self::sources_held).
    pub fn spare_events(&mut self) {
        self.spares_events = true;
    }

    /// Copies the front of `bytes` into the stream and returns how much there was room for. Room returns in `poll`.
    pub fn send(&mut self, bytes: &[u8]) -> usize {
        let mut taken = 0;
        while taken < bytes.len() {
            if self.work.len() > self.posted
                && let Some(Work { local, owned: Owned::SendSlot, .. }) = self.work.back_mut()
            {
                taken += self.messages.extend(local, &bytes[taken..]);
            }
            if taken < bytes.len() {
                let Some(local) = self.messages.start_message() else { break };
                self.work.push_back(Work { operation: Operation::Send, local, owned: Owned::SendSlot });
            }
        }
        taken
    }

    /// Hands the stream's next piece to `reader`, if one has arrived. The peer stops when 64 KiB are unread.
    pub fn receive<T>(&mut self, reader: impl FnOnce(&[u8]) -> T) -> Option<T> {
        let (slot, bytes) = self.messages.take_unread()?;
        let result = reader(bytes);
        self.post_receive(slot);
        Some(result)
    }

    /// Writes registered `source` across the front of `destination`. By the time that the peer receives bytes that are
    /// [sent](Self::send) after this call, the write has landed.
    pub fn write(&mut self, source: Bytes, destination: impl IntoIterator<Item = Remote>) -> Result<(), Error> {
        if self.queue_transfer([&source[..]], destination, Operation::Write)? {
            self.hold(Owned::Source { _until_written: source });
            self.sources_held += 1;
        }
        Ok(())
    }

    /// How many of the latest writes still hold their sources.
    pub fn sources_held(&self) -> usize {
        self.sources_held
    }

    /// Fills all of registered `memory` from the front of `source`. It comes back with its tag from
    /// [`Self::finished_read`] or [`Self::close`], or here if it is refused.
    pub fn read(
        &mut self,
        tag: u64,
        memory: Scatter,
        source: impl IntoIterator<Item = Remote>,
    ) -> Result<(), (Scatter, Error)> {
        match self.queue_transfer(memory.slices(memory.len()), source, Operation::Read) {
            Ok(true) => self.hold(Owned::Destination { tag, memory }),
            Ok(false) => self.finished_reads.push_back((tag, memory)),
            Err(error) => return Err((memory, error)),
        }
        Ok(())
    }

    pub fn finished_read(&mut self) -> Option<(u64, Scatter)> {
        self.finished_reads.pop_front()
    }

    /// Takes completions and posts queued work. Returns whether anything completed.
    pub fn poll(&mut self) -> Result<bool, Error> {
        let mut space = [MaybeUninit::uninit(); BATCH];
        let completions = self.device.poll(&mut space).unwrap_or_else(|error| {
            self.fail(error);
            &[]
        });
        if !completions.is_empty() {
            self.device.nic.counters().completions.fetch_add(completions.len() as u64, Relaxed);
            completions.iter().for_each(|completion| self.complete(completion));
        }

        // A message that is still queued returns the credits anyway.
        if self.work.len() == self.posted && self.messages.start_credit_message() {
            self.work.push_back(Work { operation: Operation::Send, local: NO_MEMORY, owned: Owned::Nothing });
        }
        while self.failure.is_none() && self.posted < self.work.len().min(SEND_QUEUE_DEPTH) {
            self.post_batch();
        }
        self.failure.clone().map_or(Ok(!completions.is_empty()), Err)
    }

    /// Call this when `poll` found nothing. If it returns true, [`Self::events`] will become readable at the next
    /// completion. Otherwise it has polled one, to be dealt with first.
    pub fn may_wait(&mut self) -> Result<bool, Error> {
        if let Err(error) = self.device.arm(self.wake_on()) {
            self.fail(error);
        }
        self.poll().map(|completed| !completed)
    }

    /// Call this when [`Self::events`] has become readable, and then poll.
    pub fn take_event(&mut self) {
        self.device.nic.counters().wakeups.fetch_add(1, Relaxed);
        if let Err(error) = self.device.take_event() {
            self.fail(error);
        }
    }

    /// Destroys the queue pair, so that neither side's transfers touch local memory any more, and then gives back the
    /// memory of all reads that were not collected. Its contents mean nothing.
    pub fn close(self) -> impl Iterator<Item = (u64, Scatter)> {
        drop(self.device);
        self.finished_reads.into_iter().chain(self.work.into_iter().filter_map(|work| match work.owned {
            Owned::Destination { tag, memory } => Some((tag, memory)),
            _ => None,
        }))
    }

    fn wake_on(&self) -> WakeOn {
        let add_written = |written: usize, work: &Work| match work.operation {
            Operation::Send => Some(written),
            Operation::Write(_) => Some(written + work.local.length as usize),
            Operation::Read(_) => None,
        };
        // With more work than slots, some of it may be waiting for room.
        let is_unhurried = self.spares_events
            && self.work.len() < SLOTS
            && self.work.iter().try_fold(0, add_written).is_some_and(|written| written <= UNHURRIED_BYTES);
        if is_unhurried { WakeOn::Messages } else { WakeOn::Anything }
    }

    /// Queues a request for each stretch that is contiguous on both sides, or none on error. Returns whether any.
    fn queue_transfer<'a>(
        &mut self,
        local: impl IntoIterator<Item = &'a [u8]>,
        remote: impl IntoIterator<Item = Remote>,
        operation: fn(rdma_t) -> Operation,
    ) -> Result<bool, Error> {
        let (nic, before) = (&self.device.nic, self.work.len());
        let mut ranges = remote.into_iter().filter(|range| range.len > 0);
        let mut range = Remote { key: 0, address: 0, len: 0 };
        let queued = local.into_iter().filter(|piece| !piece.is_empty()).try_for_each(|mut piece| {
            let (lkey, _) = nic.keys(piece).ok_or_else(|| Error::Unregistered(nic.name().into()))?;
            while !piece.is_empty() {
                if range.len == 0 {
                    range = ranges.next().ok_or(Error::RemoteTooShort)?;
                }
                let length = piece.len().min(range.len as usize) as u32;
                self.work.push_back(Work {
                    operation: operation(rdma_t { remote_addr: range.address, rkey: range.key }),
                    local: ibv_sge { addr: piece.as_ptr().addr() as u64, length, lkey },
                    owned: Owned::Nothing,
                });
                piece = &piece[length as usize..];
                range.address = range.address.wrapping_add(length.into());
                range.len -= length;
            }
            Ok(())
        });
        queued.inspect_err(|_| self.work.truncate(before))?;
        Ok(self.work.len() > before)
    }

    fn hold(&mut self, memory: Owned) {
        self.work.back_mut().expect("a transfer was just queued").owned = memory;
    }

    fn post_batch(&mut self) {
        let count = (self.work.len().min(SEND_QUEUE_DEPTH) - self.posted).min(BATCH);
        let mut requests = [const { MaybeUninit::<ibv_send_wr>::uninit() }; BATCH];
        let mut memories = [NO_MEMORY; BATCH];
        let (requests, memories) = (requests.as_mut_ptr().cast::<ibv_send_wr>(), memories.as_mut_ptr());
        let mut holds_source = false;
        for (position, work) in self.work.range(self.posted..self.posted + count).enumerate() {
            let is_last = position + 1 == count;
            // SAFETY: the C struct holds only integers and pointers, for which zero is valid.
            let mut request: ibv_send_wr = unsafe { std::mem::zeroed() };
            request.wr_id = self.oldest_id + (self.posted + position) as u64;
            request.num_sge = (work.local.length > 0).into();
            match work.operation {
                Operation::Write(remote) => {
                    (request.opcode, request.wr.rdma) = (ibv_wr_opcode::IBV_WR_RDMA_WRITE, remote)
                }
                Operation::Read(remote) => {
                    (request.opcode, request.wr.rdma) = (ibv_wr_opcode::IBV_WR_RDMA_READ, remote)
                }
                Operation::Send => {
                    request.opcode = ibv_wr_opcode::IBV_WR_SEND_WITH_IMM;
                    request.send_flags = ibv_send_flags::IBV_SEND_SOLICITED.0;
                    request.imm_data_invalidated_rkey_union.imm_data = self.messages.take_credits_owed().to_be();
                    if (1..=self.device.inline_bytes).contains(&work.local.length) {
                        request.send_flags |= ibv_send_flags::IBV_SEND_INLINE.0;
                    }
                }
            }

            // A read is awaited. A write only has to let go of its source, which one completion per batch does.
            holds_source |= matches!(work.owned, Owned::Source { .. });
            self.unsignalled += 1;
            let is_awaited = matches!(work.owned, Owned::Destination { .. });
            if is_awaited || (is_last && holds_source) || self.unsignalled > MOST_UNSIGNALLED {
                request.send_flags |= ibv_send_flags::IBV_SEND_SIGNALED.0;
                (self.unsignalled, holds_source) = (0, false);
            }
            // SAFETY: `position` is below `count`, which is at most the length of both arrays.
            unsafe {
                request.sg_list = memories.add(position);
                request.sg_list.write(work.local);
                if !is_last {
                    request.next = requests.add(position + 1);
                }
                requests.add(position).write(request);
            }
        }
        self.posted += count;
        self.device.nic.counters().posted.fetch_add(count as u64, Relaxed);
        self.device.nic.counters().doorbells.fetch_add(1, Relaxed);
        // SAFETY: the chain was just written. `work` and `messages` own the memory that it names until a completion
        // retires it, and outlive `device`.
        if let Err(error) = unsafe { self.device.post_sends(requests) } {
            self.fail(error);
        }
    }

    fn post_receive(&mut self, slot: usize) {
        // SAFETY: `messages` outlives `device`, and leaves the slot alone until its completion.
        match unsafe { self.device.post_receive(slot as u64, self.messages.receive_slot(slot)) } {
            Ok(()) => self.messages.receive_slot_reposted(),
            Err(error) => self.fail(error),
        }
    }

    fn complete(&mut self, completion: &ibv_wc) {
        if completion.status != ibv_wc_status::IBV_WC_SUCCESS {
            return self.fail(explain(completion.status));
        }
        if completion.wr_id >= FIRST_SEND_ID {
            return self.retire_through(completion.wr_id);
        }
        self.device.nic.counters().receives.fetch_add(1, Relaxed);
        // SAFETY: both members of the union are plain integers.
        let credits = u32::from_be(unsafe { completion.imm_data_invalidated_rkey_union.imm_data });
        let slot = completion.wr_id as usize;
        // A peer's WRITE with immediate data reports the length of that write instead; nothing lies in the slot.
        let len = completion.byte_len.min(self.messages.receive_slot(slot).length) as usize;
        self.messages.received(slot, len, credits);
        if len == 0 {
            self.post_receive(slot);
        }
    }

    fn retire_through(&mut self, id: u64) {
        let count = (id + 1 - self.oldest_id) as usize;
        (self.oldest_id, self.posted) = (id + 1, self.posted - count);
        let counters = self.device.nic.counters();
        for work in self.work.drain(..count) {
            let (requests, bytes) = match work.operation {
                Operation::Send => (&counters.sends, &counters.sent_bytes),
                Operation::Write(_) => (&counters.writes, &counters.written_bytes),
                Operation::Read(_) => (&counters.reads, &counters.read_bytes),
            };
            requests.fetch_add(1, Relaxed);
            bytes.fetch_add(work.local.length.into(), Relaxed);
            match work.owned {
                Owned::SendSlot => self.messages.oldest_message_sent(),
                Owned::Destination { tag, memory } => self.finished_reads.push_back((tag, memory)),
                Owned::Source { .. } => self.sources_held -= 1,
                Owned::Nothing => {}
            }
        }
    }

    /// Keeps the first cause: one error flushes every other request with an error of its own.
    fn fail(&mut self, cause: impl Display) {
        self.failure
            .get_or_insert_with(|| Error::Broken { nic: self.device.nic.name().into(), cause: cause.to_string() });
    }
}

fn explain(status: ibv_wc_status::Type) -> String {
    match status {
        ibv_wc_status::IBV_WC_RETRY_EXC_ERR => {
            "the peer does not answer; check both links, and that the network carries RDMA between them".into()
        }
        ibv_wc_status::IBV_WC_REM_ACCESS_ERR | ibv_wc_status::IBV_WC_REM_INV_REQ_ERR => {
            "the peer refused access to its memory".into()
        }
        ibv_wc_status::IBV_WC_WR_FLUSH_ERR => "the NIC stopped it after a fault or a refused request".into(),
        known if known <= ibv_wc_status::IBV_WC_GENERAL_ERR => format!("{:?}", WorkCompletionStatus::from(known)),
        other => format!("completion status {other}"),
    }
}
