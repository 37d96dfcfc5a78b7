//! The verbs layer on a real device. Run by `integration-tests/vm/test`, and fails anywhere without its Soft-RoCE NIC.

use std::net::{IpAddr, Ipv4Addr};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use headrace_fabric::verbs::{Error, Nic, Options, PeerAccess, QueuePair};
use headrace_fabric::{Buffer, Pool, Scatter};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

const ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));

fn open(options: Options, access: PeerAccess) -> Result<Arc<Nic>, Error> {
    assert!(std::env::var_os("HEADRACE_TEST_VM").is_some(), "run this with integration-tests/vm/test");
    Nic::open_all(&options, access).map(|mut nics| nics.remove(0))
}

fn rxe0(access: PeerAccess) -> Arc<Nic> {
    open(Options { devices: vec!["rxe0".into()], traffic_class: Some(104), ..Options::default() }, access).unwrap()
}

fn shell(script: &str) {
    assert!(Command::new("sh").args(["-ec", script]).status().unwrap().success(), "{script}");
}

fn random_bytes(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}

fn registered(nic: &Nic, bytes: Vec<u8>) -> Buffer {
    let buffer = Buffer::from(bytes);
    nic.register(buffer.region()).unwrap();
    buffer
}

/// Two ends of a connection, each on a protection domain of its own.
struct Link {
    near: QueuePair,
    far: QueuePair,
}

impl Link {
    /// The far end's NIC and queue pair limit what the near end may do.
    fn new(far_nic: PeerAccess, far_queue_pair: PeerAccess) -> Self {
        Self::between(&rxe0(PeerAccess::None), &rxe0(far_nic), ADDRESS, far_queue_pair)
    }

    fn between(near: &Arc<Nic>, far: &Arc<Nic>, address: IpAddr, access: PeerAccess) -> Self {
        let mut near = QueuePair::new(near, address, PeerAccess::None).unwrap();
        let mut far = QueuePair::new(far, address, access).unwrap();
        near.connect(&far.endpoint()).unwrap();
        far.connect(&near.endpoint()).unwrap();
        Self { near, far }
    }

    /// Sleeps on the descriptors whenever the queue pairs allow it, so a lost wake-up fails the test.
    fn drive<T>(&mut self, mut step: impl FnMut(&mut Self) -> Option<T>) -> Result<T, Error> {
        loop {
            if let Some(result) = step(self) {
                return Ok(result);
            }
            if self.near.may_wait()? && self.far.may_wait()? {
                assert!(self.becomes_readable(60), "no completion came");
            }
        }
    }

    fn becomes_readable(&mut self, tv_sec: i64) -> bool {
        let events = [self.near.events(), self.far.events()];
        let mut waited = events.each_ref().map(|events| PollFd::new(events, PollFlags::IN));
        let ready = poll(&mut waited, Some(&Timespec { tv_sec, tv_nsec: 0 })).unwrap();
        self.near.take_event();
        self.far.take_event();
        ready > 0
    }

    fn ping(&mut self) -> Result<(), Error> {
        assert_eq!(self.near.send(b"ping"), 4);
        self.drive(|link| link.far.receive(|bytes| assert_eq!(bytes, b"ping")))
    }
}

#[test]
fn streams_arrive_whole_and_in_order_in_both_directions() {
    let mut link = Link::new(PeerAccess::None, PeerAccess::None);
    let bytes = random_bytes(600_000);
    let mut random = fastrand::Rng::with_seed(1);
    let (mut sent, mut received) = ([0; 2], [Vec::new(), Vec::new()]);
    link.drive(|link| {
        for (side, end) in [&mut link.near, &mut link.far].into_iter().enumerate() {
            while end.receive(|piece| received[side].extend_from_slice(piece)).is_some() {}
            for _ in 0..random.usize(1..40) {
                let rest = &bytes[sent[side]..];
                let len = random.usize(1..[30, 300, 9000][sent[side] % 3]);
                sent[side] += end.send(&rest[..len.min(rest.len())]);
            }
        }
        received.iter().all(|stream| stream.len() == bytes.len()).then_some(())
    })
    .unwrap();
    assert!(received.iter().all(|stream| *stream == bytes));
}

#[test]
fn a_reader_that_pauses_stops_the_writer_and_both_fall_idle() {
    let mut link = Link::new(PeerAccess::None, PeerAccess::None);
    let bytes = random_bytes(1 << 20);
    let mut sent = link.near.send(&bytes);
    while !(link.near.may_wait().unwrap() && link.far.may_wait().unwrap()) || link.becomes_readable(1) {
        sent += link.near.send(&bytes[sent..]);
    }
    assert!((1..=64 << 10).contains(&sent), "{sent} bytes went to a reader that took none");

    let mut received = Vec::new();
    link.drive(|link| {
        while link.far.receive(|piece| received.extend_from_slice(piece)).is_some() {}
        sent += link.near.send(&bytes[sent..]);
        (received.len() == bytes.len()).then_some(())
    })
    .unwrap();
    assert!(received == bytes);
}

#[test]
fn a_scattered_write_lands_before_the_next_message_and_frees_its_source() {
    let mut link = Link::new(PeerAccess::ReadWrite, PeerAccess::ReadWrite);
    let bytes = random_bytes(300_000);
    let pool = Pool::new(registered(link.near.nic(), vec![0; 1 << 20]), 4096);
    let mut source = pool.try_lease(bytes.len()).unwrap();
    source.copy_from_slice(&bytes);
    // More pieces than the send queue holds, in reverse.
    let destination = registered(link.far.nic(), vec![0; bytes.len()]);
    let ranges: Vec<_> = destination.rchunks(1000).map(|piece| link.far.nic().remote(piece).unwrap()).collect();

    link.near.write(source.freeze(), ranges).unwrap();
    assert!(pool.free_bytes() < pool.capacity_bytes());
    link.ping().unwrap();
    assert!(destination.rchunks(1000).eq(bytes.chunks(1000)));

    link.drive(|_| (pool.free_bytes() == pool.capacity_bytes()).then_some(())).unwrap();
    let counters = link.near.nic().counters();
    assert_eq!((counters.writes.load(Relaxed), counters.written_bytes.load(Relaxed)), (300, 300_000));
    assert!(counters.doorbells.load(Relaxed) < 30);
}

#[test]
fn reads_fill_scattered_memory_and_return_it_with_their_tags() {
    let mut link = Link::new(PeerAccess::Read, PeerAccess::Read);
    let source = registered(link.far.nic(), random_bytes(100_000));
    let ranges: Vec<_> = source.chunks(30_000).map(|piece| link.far.nic().remote(piece).unwrap()).collect();
    let mut memory = registered(link.near.nic(), vec![0; 40 * source.len()]);
    for tag in 0..40 {
        let pieces = [1, 0, 44_999, 55_000].into_iter().map(|len| memory.split_to(len)).collect();
        link.near.read(tag, pieces, ranges.clone()).unwrap();
    }
    for expected in 0..40 {
        let (tag, filled) = link.drive(|link| link.near.finished_read()).unwrap();
        assert_eq!(tag, expected);
        assert!(filled.slices(filled.len()).collect::<Vec<_>>().concat() == *source);
    }
    assert_eq!(link.near.nic().counters().read_bytes.load(Relaxed), 4_000_000);
}

#[test]
fn bad_transfers_are_refused_and_the_connection_goes_on() {
    let mut link = Link::new(PeerAccess::Read, PeerAccess::Read);
    let source = registered(link.far.nic(), vec![1; 100]);
    let range = [link.far.nic().remote(&source).unwrap()];
    let unregistered = link.near.read(0, Buffer::from(vec![0; 100]).into(), range);
    assert!(matches!(unregistered, Err((memory, Error::Unregistered(_))) if memory.len() == 100));
    let too_long = registered(link.near.nic(), vec![0; 101]);
    assert!(matches!(link.near.read(0, too_long.into(), range), Err((_, Error::RemoteTooShort))));
    link.ping().unwrap();
    assert_eq!(link.near.nic().counters().reads.load(Relaxed), 0);
}

#[test]
fn a_peer_gets_only_what_both_the_nic_and_the_queue_pair_allow() {
    use PeerAccess::{None, Read, ReadWrite};
    for (nic, queue_pair, writes) in [(Read, None, false), (Read, Read, true), (Read, ReadWrite, true)] {
        let mut link = Link::new(nic, queue_pair);
        let theirs = registered(link.far.nic(), vec![1; 4096]);
        let range = [link.far.nic().remote(&theirs).unwrap()];
        let ours = registered(link.near.nic(), vec![2; 4096]);
        if writes {
            link.near.write(ours.freeze(), range).unwrap();
        } else {
            link.near.read(7, ours.into(), range).unwrap();
        }
        assert!(matches!(link.ping(), Err(Error::Broken { .. })));
        assert!(theirs.iter().all(|&byte| byte == 1));
        let returned: Vec<(u64, Scatter)> = link.near.close().collect();
        assert_eq!(returned.len(), usize::from(!writes));
        assert!(returned.iter().all(|(tag, memory)| *tag == 7 && memory.slices(4096).eq([[2; 4096]])));
    }
}

#[test]
fn nothing_lands_after_a_queue_pair_is_closed() {
    let mut link = Link::new(PeerAccess::ReadWrite, PeerAccess::ReadWrite);
    let source = registered(link.near.nic(), vec![1; 4 << 20]).freeze();
    let mut destination = registered(link.far.nic(), vec![0; source.len()]);
    let range = [link.far.nic().remote(&destination).unwrap()];
    (0..100).for_each(|_| link.near.write(source.clone(), range).unwrap());
    link.drive(|link| (link.near.nic().counters().writes.load(Relaxed) > 0).then_some(())).unwrap();

    drop(link.far);
    destination.fill(0);
    let error = loop {
        match link.near.poll() {
            Ok(_) => std::thread::sleep(std::time::Duration::from_millis(20)),
            Err(error) => break error,
        }
    };
    assert!(error.to_string().contains("the peer does not answer"), "{error}");
    assert!(destination.iter().all(|&byte| byte == 0));
}

#[test]
fn a_registration_is_made_once_and_ends_with_its_region() {
    let pinned = || {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        status.lines().find(|line| line.starts_with("VmPin")).unwrap().to_owned()
    };
    let (nic, other) = (rxe0(PeerAccess::Read), rxe0(PeerAccess::Read));
    let before = pinned();
    let buffer = registered(&nic, vec![0; 1 << 20]);
    let once = pinned();
    nic.register(buffer.region()).unwrap();
    assert!(once != before && once == pinned());
    assert!(nic.remote(&buffer[5..]).is_some() && other.remote(&buffer).is_none());
    drop(buffer);
    assert_eq!(pinned(), before);
}

#[test]
#[allow(unsafe_code)]
fn a_forked_child_has_its_own_connections_and_leaves_its_parents_alone() {
    let mut link = Link::new(PeerAccess::ReadWrite, PeerAccess::ReadWrite);
    let destination = registered(link.far.nic(), vec![0; 8192]);
    // SAFETY: tests run one at a time, so no other thread holds a lock, and the child leaves through `_exit`.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            drop((link, destination));
            libc::_exit(Link::new(PeerAccess::None, PeerAccess::None).ping().is_err().into());
        }
        let mut status = -1;
        assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
    }
    let source = registered(link.near.nic(), vec![9; 8192]).freeze();
    link.near.write(source, [link.far.nic().remote(&destination).unwrap()]).unwrap();
    link.ping().unwrap();
    assert!(destination.iter().all(|&byte| byte == 9));
}

#[test]
fn gids_are_found_across_gaps_and_over_ipv6_and_mistakes_are_named() {
    shell(
        "ip address add 198.51.100.1/24 dev eth0; ip address add 2001:db8::1/64 dev eth0 nodad; sleep 0.5
         ip address del 198.51.100.1/24 dev eth0; sleep 0.5",
    );
    let (nic, ipv6) = (rxe0(PeerAccess::None), "2001:db8::1".parse().unwrap());
    assert_eq!(nic.gid(ADDRESS).unwrap().to_canonical(), ADDRESS);
    assert_eq!(nic.gid(ipv6).unwrap().to_canonical(), ipv6);
    Link::between(&nic, &nic, ipv6, PeerAccess::None).ping().unwrap();

    let at_index =
        |index| open(Options { gid_index: Some(index), ..Options::default() }, PeerAccess::None)?.gid(ADDRESS);
    assert_eq!(at_index(3).unwrap().to_canonical(), ipv6);
    assert!(matches!(at_index(2), Err(Error::UnknownGidIndex { index: 2, .. })));
    shell("ip address del 2001:db8::1/64 dev eth0");

    for name in ["mlx5_0", "rxe0:2"] {
        let error = open(Options { devices: vec![name.into()], ..Options::default() }, PeerAccess::None).err().unwrap();
        assert_eq!(error.to_string(), format!("there is no RDMA device \"{name}\"; choose from rxe0"));
    }
}
