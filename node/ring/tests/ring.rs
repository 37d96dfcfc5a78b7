//! The ring against plain blocking I/O, and what happens to a buffer whose future is dropped.

use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    os::unix::{fs::FileExt, net::UnixStream},
    time::Duration,
};

use headrace_fabric::{Buffer, Pool, Region};
use headrace_ring::{Workers, ZeroCopy, read_at, recv, sleep, spawn, write_at, yield_now};

fn start() -> (Workers, Pool) {
    let arena = Region::arena(2 << 20, &[]).unwrap();
    let workers = Workers::start(&[None, None], arena.addresses()).unwrap();
    assert!(workers.unregistered().is_none());
    (workers, Pool::new(arena.into(), 4096))
}

#[tokio::test]
async fn fixed_and_plain_io_match_pread_and_pwrite() {
    let (workers, pool) = start();
    let check = || async move {
        let (ours, theirs) = (tempfile::tempfile().unwrap(), tempfile::tempfile().unwrap());
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let (len, offset) = (random.usize(2..20_000), random.u64(..100_000));
            let mut buffer = if random.bool() { pool.lease(len).await } else { Buffer::from(vec![0; len]) };
            if random.bool() {
                random.fill(&mut buffer);
                theirs.write_all_at(&buffer[1..], offset).unwrap();
                assert_eq!(write_at(&ours, buffer, 1..len, offset).await.1.unwrap(), len - 1);
            } else {
                let mut expected = vec![0; len - 1];
                let expected_len = theirs.read_at(&mut expected, offset).unwrap();
                let (buffer, count) = read_at(&ours, buffer, 1..len, offset).await;
                assert_eq!(buffer[1..][..count.unwrap()], expected[..expected_len]);
            }
        }
    };
    workers.run(check).await;
}

#[tokio::test]
async fn a_dropped_receive_frees_its_buffer_only_after_it_is_cancelled() {
    let (workers, pool) = start();
    let check = || async move {
        let (mut sender, receiver) = UnixStream::pair().unwrap();
        let (buffer, socket) = (pool.lease(2 << 20).await, receiver.try_clone().unwrap());
        let receiving = spawn(async move { recv(&socket, buffer, 0..4).await });
        sleep(Duration::from_millis(5)).await;
        drop(receiving);
        yield_now().await;
        assert_eq!(pool.free_bytes(), 0);

        let buffer = pool.lease(2 << 20).await;
        sender.write_all(b"late").unwrap();
        let (buffer, count) = recv(&receiver, buffer, 8..12).await;
        assert_eq!((count.unwrap(), &buffer[..12]), (4, &b"\0\0\0\0\0\0\0\0late"[..]));
    };
    workers.run(check).await;
}

#[tokio::test]
async fn zero_copy_sends_the_bytes_and_stops_where_the_kernel_copies() {
    let (workers, pool) = start();
    let check = || async move {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let sender = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let mut payload = pool.lease(8192).await;
        payload.fill(7);
        let (payload, zero_copy) = (payload.freeze(), ZeroCopy::default());
        assert!(zero_copy.takes(&payload) && !zero_copy.takes(&[7; 8]));
        assert_eq!(zero_copy.send(&sender, payload.clone()).await.unwrap(), 8192);

        let mut received = [0; 8192];
        listener.accept().unwrap().0.read_exact(&mut received).unwrap();
        assert_eq!(received, [7; 8192]);
        while zero_copy.is_lending() {
            sleep(Duration::from_millis(1)).await;
        }
        assert!(!zero_copy.takes(&payload), "loopback always copies");
    };
    workers.run(check).await;
}
