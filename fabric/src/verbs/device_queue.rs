//! The verbs objects of one reliable connection: creating and connecting them, and the raw calls on them.
//! What is posted, and who owns its memory, is [`super::QueuePair`]'s business.

use std::hash::{BuildHasher, RandomState};
use std::mem::MaybeUninit;
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::{io, ptr};

use rdma_mummy_sys as sys;
use serde::{Deserialize, Serialize};
use sideway::ibverbs::AccessFlags;
use sideway::ibverbs::address::AddressHandleAttribute;
use sideway::ibverbs::completion::{BasicCompletionQueue, CompletionChannel, CompletionQueue};
use sideway::ibverbs::device_context::Mtu;
use sideway::ibverbs::queue_pair::{BasicQueuePair, QueuePair, QueuePairAttribute, QueuePairState};
use tokio::io::{Interest, unix::AsyncFd};

use super::fork::ProcessBound;
use super::{Error, Gid, Nic};

/// Work requests that the send queue holds; more wait in memory.
pub(super) const SEND_QUEUE_DEPTH: usize = 128;
/// Sizes of inline data to ask for, in turn: no device reports its limit.
const INLINE_SIZES: [u32; 3] = [220, 64, 0];
/// Wait 4.096 µs × 2¹⁶ = 268 ms for an acknowledgement, seven times, so a dead path is noticed in about 2 s.
const ACK_TIMEOUT: u8 = 16;
/// Soft-RoCE takes 7 to mean forever.
const RETRIES: u8 = 6;
/// Credits keep a peer's receive queue from running empty, so only a faulty peer needs these. 7 would mean forever.
const NOT_READY_RETRIES: u8 = 6;
/// 0.64 ms.
const NOT_READY_PAUSE: u8 = 12;
const HOP_LIMIT: u8 = 64;

/// What one side's peer may do to memory that is registered for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PeerAccess {
    None,
    Read,
    ReadWrite,
}

impl PeerAccess {
    pub(super) fn flags(self) -> AccessFlags {
        match self {
            Self::None => AccessFlags::LocalWrite,
            Self::Read => AccessFlags::LocalWrite | AccessFlags::RemoteRead,
            Self::ReadWrite => AccessFlags::LocalWrite | AccessFlags::RemoteRead | AccessFlags::RemoteWrite,
        }
    }
}

/// What two queue pairs must tell each other, by some other means, to connect.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Endpoint {
    pub gid: Gid,
    lid: u16,
    queue_pair: u32,
    first_packet: u32,
    mtu: Mtu,
    read_depth: u8,
    traffic_class: Option<u8>,
}

/// A descriptor that becomes readable when a queue pair needs polling. See [`super::QueuePair::may_wait`].
#[derive(Clone)]
pub struct Events(Arc<ProcessBound<Arc<CompletionChannel>>>);

impl Events {
    /// Registers the descriptor with the current Tokio runtime.
    pub fn in_tokio(self) -> io::Result<AsyncFd<Self>> {
        // SAFETY: `self` keeps the channel, whose descriptor never changes, open for as long as it lives.
        Ok(unsafe { AsyncFd::register_with_interest(self, Interest::READABLE) }?)
    }
}

impl AsRawFd for Events {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

impl AsFd for Events {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel owns the descriptor, and `self` keeps the channel alive.
        unsafe { BorrowedFd::borrow_raw(self.as_raw_fd()) }
    }
}

/// The completions that raise an event.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum WakeOn {
    Messages,
    Anything,
}

pub(super) struct DeviceQueue {
    // Each field drops before those below it, which it uses.
    queue_pair: ProcessBound<BasicQueuePair>,
    completions: ProcessBound<Arc<BasicCompletionQueue>>,
    pub events: Events,
    pub nic: Arc<Nic>,
    pub endpoint: Endpoint,
    pub inline_bytes: u32,
    gid_index: u8,
    armed: Option<WakeOn>,
}

impl DeviceQueue {
    pub fn new(nic: &Arc<Nic>, near: IpAddr, access: PeerAccess, receive_depth: usize) -> Result<Self, Error> {
        let (port, address) = nic.route(near)?;
        let random = RandomState::new().hash_one(());

        let channel = nic.context.create_comp_channel().map_err(Error::verbs("make an event channel", nic.name()))?;
        channel.set_nonblocking(true).map_err(Error::verbs("set up an event channel", nic.name()))?;
        let completions = (nic.context.create_cq_builder())
            .setup_cqe((SEND_QUEUE_DEPTH + receive_depth) as u32)
            .setup_comp_channel(&channel, (random >> 32) as u32 % nic.limits.completion_vectors)
            .build()
            .map_err(Error::verbs("make a completion queue", nic.name()))?;

        let mut builder = nic.domain.create_qp_builder();
        builder.setup_send_cq(completions.clone()).setup_recv_cq(completions.clone());
        builder.setup_max_send_wr(SEND_QUEUE_DEPTH as u32).setup_max_recv_wr(receive_depth as u32);
        let mut build = |size| builder.setup_max_inline_data(size).build().map(|queue_pair| (queue_pair, size));
        let first = build(INLINE_SIZES[0]);
        let (mut queue_pair, inline_bytes) = (INLINE_SIZES[1..].iter())
            .fold(first, |built, &size| built.or_else(|_| build(size)))
            .map_err(Error::verbs("make a queue pair", nic.name()))?;

        let mut initial = QueuePairAttribute::new();
        initial.setup_state(QueuePairState::Init).setup_pkey_index(0).setup_port(nic.port);
        initial.setup_access_flags(access.flags());
        queue_pair.modify(&initial).map_err(Error::verbs("set up a queue pair", nic.name()))?;

        let endpoint = Endpoint {
            gid: address.gid,
            lid: port.lid(),
            queue_pair: queue_pair.qp_number(),
            // Random, so that late packets of an earlier queue pair with this number are not taken for new ones.
            first_packet: random as u32 & 0xff_ffff,
            mtu: port.active_mtu(),
            read_depth: nic.limits.read_depth,
            traffic_class: nic.traffic_class,
        };
        Ok(Self {
            queue_pair: ProcessBound::new(queue_pair),
            completions: ProcessBound::new(completions),
            events: Events(Arc::new(ProcessBound::new(channel))),
            nic: nic.clone(),
            endpoint,
            inline_bytes,
            gid_index: address.index,
            armed: None,
        })
    }

    pub fn connect(&mut self, peer: &Endpoint) -> Result<(), Error> {
        let (nic, own) = (&self.nic, self.endpoint);
        let read_depth = own.read_depth.min(peer.read_depth).max(1);
        // RoCE v2 derives the UDP source port from the flow label, and switches spread flows by that port.
        let flow_label = (own.first_packet ^ peer.first_packet) & 0xf_ffff;
        let traffic_class = own.traffic_class.or(peer.traffic_class).unwrap_or(0);
        let mut path = AddressHandleAttribute::new();
        path.setup_port(nic.port).setup_dest_lid(peer.lid);
        path.setup_grh(&peer.gid.into(), flow_label, self.gid_index, HOP_LIMIT, traffic_class);

        let mut receiving = QueuePairAttribute::new();
        receiving.setup_state(QueuePairState::ReadyToReceive).setup_address_vector(&path);
        receiving.setup_path_mtu(own.mtu.min(peer.mtu)).setup_min_rnr_timer(NOT_READY_PAUSE);
        receiving.setup_dest_qp_num(peer.queue_pair).setup_rq_psn(peer.first_packet);
        receiving.setup_max_dest_read_atomic(read_depth);

        let mut sending = QueuePairAttribute::new();
        sending.setup_state(QueuePairState::ReadyToSend).setup_sq_psn(own.first_packet);
        sending.setup_timeout(ACK_TIMEOUT).setup_retry_cnt(RETRIES).setup_rnr_retry(NOT_READY_RETRIES);
        sending.setup_max_read_atomic(read_depth);

        let action = format!("connect {} to {}", own.gid.to_canonical(), peer.gid.to_canonical());
        [receiving, sending]
            .iter()
            .try_for_each(|step| self.queue_pair.modify(step))
            .map_err(Error::verbs(&action, nic.name()))
    }

    /// Posts `first` and the requests chained to it, with one doorbell.
    ///
    /// # Safety
    /// The chain's pointers are valid, and the memory that it names stays valid and registered until the request
    /// has completed or `self` is dropped.
    pub unsafe fn post_sends(&mut self, first: *mut sys::ibv_send_wr) -> io::Result<()> {
        // SAFETY: `self` owns the queue pair; the caller vouches for the rest.
        check(unsafe { sys::ibv_post_send(self.queue_pair.qp().as_ptr(), first, &mut ptr::null_mut()) })
    }

    /// # Safety
    /// As for [`Self::post_sends`].
    pub unsafe fn post_receive(&mut self, id: u64, mut memory: sys::ibv_sge) -> io::Result<()> {
        let mut request = sys::ibv_recv_wr { wr_id: id, next: ptr::null_mut(), sg_list: &mut memory, num_sge: 1 };
        // SAFETY: `self` owns the queue pair, the device copies the request, and the caller vouches for the memory.
        check(unsafe { sys::ibv_post_recv(self.queue_pair.qp().as_ptr(), &mut request, &mut ptr::null_mut()) })
    }

    pub fn poll<'a>(&mut self, space: &'a mut [MaybeUninit<sys::ibv_wc>]) -> io::Result<&'a [sys::ibv_wc]> {
        let first = space.as_mut_ptr().cast::<sys::ibv_wc>();
        // SAFETY: `self` owns the queue, and `space` has room for the number of entries given.
        let count = unsafe { sys::ibv_poll_cq(self.completions.cq().as_ptr(), space.len() as i32, first) };
        let count = usize::try_from(count).map_err(|_| io::Error::other("the completion queue failed"))?;
        // SAFETY: the device has filled in the first `count` entries.
        Ok(unsafe { std::slice::from_raw_parts(first, count) })
    }

    /// Makes `events` readable at the next such completion, unless it is readable already.
    pub fn arm(&mut self, wake_on: WakeOn) -> io::Result<()> {
        if self.armed >= Some(wake_on) {
            return Ok(());
        }
        self.armed = Some(wake_on);
        // SAFETY: `self` owns the queue.
        check(unsafe { sys::ibv_req_notify_cq(self.completions.cq().as_ptr(), (wake_on == WakeOn::Messages).into()) })
    }

    pub fn take_event(&mut self) -> io::Result<()> {
        // SAFETY: `self` owns the channel and its only queue. Each event is acknowledged at once, so destroying the
        // queue never waits for one.
        unsafe {
            if sys::ibv_get_cq_event(self.events.0.comp_channel().as_ptr(), &mut ptr::null_mut(), &mut ptr::null_mut())
                != 0
            {
                let error = io::Error::last_os_error();
                return if error.kind() == io::ErrorKind::WouldBlock { Ok(()) } else { Err(error) };
            }
            sys::ibv_ack_cq_events(self.completions.cq().as_ptr(), 1);
        }
        self.armed = None;
        Ok(())
    }
}

fn check(code: i32) -> io::Result<()> {
    if code == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(code.abs())) }
}
