//! A byte stream in each direction, cut into messages that fit the peer's receive slots.
//!
//! A message may be sent only against a credit, which stands for one empty slot of the peer. Every message returns the
//! credits for the slots that its sender has emptied, so a slow reader stops its peer without stalling the NIC.

use std::collections::VecDeque;
use std::sync::Arc;

use rdma_mummy_sys::ibv_sge;
use sideway::ibverbs::memory_region::MemoryRegion;

use super::fork::ProcessBound;
use super::{Error, Nic, PeerAccess};
use crate::Buffer;

/// Slots in each direction. Both sides must agree on this and on `SLOT_BYTES`, so they are part of the wire format.
pub(super) const SLOTS: usize = 32;
const SLOT_BYTES: usize = 2048;
/// A credit that data may not use, so that credits can always be returned.
const RESERVED_CREDITS: usize = 1;

pub(super) struct Messages {
    // Drops before the slots, whose memory it pins.
    pinned: ProcessBound<Arc<MemoryRegion>>,
    send_slots: Vec<Buffer>,
    receive_slots: Vec<Buffer>,
    next_send_slot: usize,
    send_slots_in_use: usize,
    credits: usize,
    credits_owed: usize,
    /// Slots that hold unread bytes, oldest first, and how many.
    unread: VecDeque<(usize, usize)>,
}

impl Messages {
    pub fn new(nic: &Nic) -> Result<Self, Error> {
        let mut memory = Buffer::from(vec![0; 2 * SLOTS * SLOT_BYTES]);
        // SAFETY: the slots keep the memory alive, and drop after `pinned`.
        let pinned = unsafe { nic.pin(memory.region().addresses(), PeerAccess::None.flags()) }?;
        let mut slots = || (0..SLOTS).map(|_| memory.split_to(SLOT_BYTES)).collect();
        Ok(Self {
            pinned: ProcessBound::new(pinned),
            send_slots: slots(),
            receive_slots: slots(),
            next_send_slot: 0,
            send_slots_in_use: 0,
            credits: SLOTS,
            credits_owed: 0,
            unread: VecDeque::with_capacity(SLOTS),
        })
    }

    /// Spends a credit on an empty message in the next send slot, if there is one of each.
    pub fn start_message(&mut self) -> Option<ibv_sge> {
        if self.credits <= RESERVED_CREDITS || self.send_slots_in_use == SLOTS {
            return None;
        }
        let slot = &self.send_slots[self.next_send_slot];
        self.credits -= 1;
        self.send_slots_in_use += 1;
        self.next_send_slot = (self.next_send_slot + 1) % SLOTS;
        Some(ibv_sge { addr: slot.address() as u64, length: 0, lkey: self.pinned.lkey() })
    }

    /// Adds what fits of `bytes` to `message`, which is the newest and not yet posted. Returns how much that was.
    pub fn extend(&mut self, message: &mut ibv_sge, bytes: &[u8]) -> usize {
        let room = &mut self.send_slots[(self.next_send_slot + SLOTS - 1) % SLOTS][message.length as usize..];
        let taken = room.len().min(bytes.len());
        room[..taken].copy_from_slice(&bytes[..taken]);
        message.length += taken as u32;
        taken
    }

    pub fn oldest_message_sent(&mut self) {
        self.send_slots_in_use -= 1;
    }

    /// Spends a credit on a message without data, if the peer might otherwise run out of credits.
    pub fn start_credit_message(&mut self) -> bool {
        let is_due = self.credits_owed >= SLOTS / 2 && self.credits > 0;
        self.credits -= usize::from(is_due);
        is_due
    }

    /// The credits to return with a message that is being posted.
    pub fn take_credits_owed(&mut self) -> u32 {
        std::mem::take(&mut self.credits_owed) as u32
    }

    pub fn receive_slot(&self, slot: usize) -> ibv_sge {
        ibv_sge { addr: self.receive_slots[slot].address() as u64, length: SLOT_BYTES as u32, lkey: self.pinned.lkey() }
    }

    pub fn receive_slot_reposted(&mut self) {
        self.credits_owed += 1;
    }

    pub fn received(&mut self, slot: usize, len: usize, credits: u32) {
        self.credits = (self.credits + credits as usize).min(SLOTS);
        if len > 0 {
            self.unread.push_back((slot, len));
        }
    }

    /// The oldest unread message and its slot, which stays the caller's until it is posted again.
    pub fn take_unread(&mut self) -> Option<(usize, &[u8])> {
        let (slot, len) = self.unread.pop_front()?;
        Some((slot, &self.receive_slots[slot][..len]))
    }
}
