use std::fs::{self, OpenOptions};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use futures::executor::block_on;
use headrace_proto::{CHUNK_BYTES, Kind};
use headrace_store::{Change, DriveState, Faults, HeadWrite, Io};

use crate::rig::*;

/// Switches for the index and for the first drive.
#[derive(Default)]
struct Switches {
    short_counts: AtomicBool,
    failing_reads: AtomicBool,
    failing_writes: AtomicBool,
    index_is_full: AtomicBool,
    /// Whether each was synced.
    index_writes: parking_lot::Mutex<Vec<bool>>,
}

impl Faults for Switches {
    fn drive(&self, path: &Path, io: Io, len: usize) -> io::Result<usize> {
        let failing = if io == Io::Read { &self.failing_reads } else { &self.failing_writes };
        if failing.load(SeqCst) && path.ends_with("drive-0") {
            return Err(io::Error::from_raw_os_error(5));
        }
        Ok(if self.short_counts.load(SeqCst) { len.min(4096 * (1 + len / 4096 / 3)) } else { len })
    }

    fn index_write(&self, sync: bool) -> io::Result<()> {
        self.index_writes.lock().push(sync);
        if self.index_is_full.load(SeqCst) { Err(io::ErrorKind::StorageFull.into()) } else { Ok(()) }
    }
}

fn faulty(drives: &[usize]) -> (Rig, Arc<Switches>) {
    let (mut rig, switches) = (Rig::with_drives(drives), Arc::<Switches>::default());
    rig.config.faults = Some(switches.clone());
    rig.restart().unwrap();
    (rig, switches)
}

#[test]
fn short_counts_are_continued() {
    let (rig, switches) = faulty(&[32 * MIB]);
    switches.short_counts.store(true, SeqCst);
    rig.run(async |client| {
        let mut objects = client.put_many(BUCKET, "small", 100, 5000).await;
        objects.extend(client.put_many(BUCKET, "large", 2, CHUNK_BYTES + 99_999).await);
        assert_eq!(client.count_hits(&objects).await, 102);
    });
}

#[test]
fn a_drive_that_keeps_failing_is_taken_out_and_the_other_serves() {
    for io in [Io::Read, Io::Write] {
        let (rig, switches) = faulty(&[32 * MIB, 32 * MIB]);
        let before = rig.run(async |client| client.put_many(BUCKET, "before", 60, 100 * KIB).await);
        if io == Io::Read { &switches.failing_reads } else { &switches.failing_writes }.store(true, SeqCst);
        let (hits, after) = rig.run(async move |client| {
            let hits_before = if io == Io::Read { client.count_hits(&before).await } else { 0 };
            let after = client.put_many(BUCKET, "after", 60, 100 * KIB).await;
            (hits_before.max(client.count_hits(&before).await), after)
        });
        assert_eq!(
            rig.store().stats().drives.iter().map(|it| it.state).collect::<Vec<_>>(),
            [DriveState::Failed, DriveState::Serving]
        );
        eventually("its heads are dropped", || rig.store().usage()[&BUCKET].objects == 90);
        assert!(hits >= 30);
        assert_eq!(rig.run(async move |client| client.count_hits(&after).await), 60);

        eventually("it is emptied", || rig.store().stats().drives[0].used_bytes == 0);
        rig.store().add_drive(&rig.drive(0)).unwrap();
        assert!(rig.store().stats().drives.iter().all(|drive| drive.state == DriveState::Serving));
    }
}

#[test]
fn one_read_error_costs_one_chunk_and_losing_the_last_drive_is_a_clear_error() {
    let (rig, switches) = faulty(&[32 * MIB]);
    rig.run(async move |client| {
        let objects = client.put_many(BUCKET, "", 5, 100 * KIB).await;
        switches.failing_reads.store(true, SeqCst);
        assert!(!client.hits(&objects[0]).await);
        switches.failing_reads.store(false, SeqCst);
        assert_eq!((client.count_hits(&objects).await, client.0.usage()[&BUCKET].objects), (4, 4));

        switches.failing_writes.store(true, SeqCst);
        assert_eq!(client.put(&objects[0]).await.unwrap_err().kind(), Kind::Unavailable);
        assert!(client.put(&objects[0]).await.unwrap_err().message().contains("no working drive"));
    });
}

#[test]
fn flipped_bytes_fail_their_checksum_and_a_check_drops_that_copy() {
    for (size, replicas) in [(5000, 1), (MIB, 1), (5000, 2)] {
        let mut rig = Rig::with_drives(&[32 * MIB]);
        rig.config.replicas = replicas;
        rig.restart().unwrap();
        let objects = rig.run(async move |client| client.put_many(BUCKET, "", 3, size).await);
        let mut needle = [0; 64];
        objects[0].fill(0, &mut needle);
        let at = fs::read(rig.drive(0)).unwrap().windows(64).position(|bytes| bytes == needle).unwrap();
        let drive = OpenOptions::new().write(true).open(rig.drive(0)).unwrap();
        drive.write_all_at(&[!needle[0]], at as u64).and_then(|()| drive.sync_all()).unwrap();
        rig.run(async move |client| {
            assert_eq!(client.read_chunk(&objects[0], 0).await, Some(false));
            assert!(!client.0.check(objects[1].chunk(0)).await.unwrap(), "a false report drops nothing");
            assert!(client.0.check(objects[0].chunk(0)).await.unwrap());
            assert_eq!((client.count_hits(&objects).await, client.0.stats().checksum_failures), (2, 1));
            assert_eq!(client.0.head(BUCKET, "0").unwrap().is_some(), replicas > 1);
            client.write_chunk(&objects[0], 0, false).await.unwrap();
            assert_eq!(client.hits(&objects[0]).await, replicas > 1, "a repaired chunk joins its head");
        });
    }
}

#[test]
fn an_index_that_cannot_be_written_stops_serving_and_then_resumes() {
    let (mut rig, switches) = faulty(&[32 * MIB]);
    let objects = rig.run(async |client| client.put_many(BUCKET, "", 10, KIB).await);
    let delete = |number: usize| block_on(rig.store().write_head(objects[number].change(Change::Delete))).unwrap_err();
    switches.index_is_full.store(true, SeqCst);
    assert_eq!((delete(0).kind(), delete(1).kind()), (Kind::Unconfirmed, Kind::Unavailable));
    assert!(rig.store().head(BUCKET, "5").unwrap_err().message().contains("cannot write its index"));
    assert!(rig.store().list(BUCKET, "", "", "", 1, |_| true).is_err());

    switches.index_is_full.store(false, SeqCst);
    eventually("it resumes", || rig.store().health().is_ok());
    // Memory and disk agree that the unconfirmed delete took effect, and the refused one did not.
    for _ in 0..2 {
        let objects = objects.clone();
        assert_eq!(rig.run(async move |client| client.count_hits(&objects[1..]).await), 9);
        assert_eq!(rig.store().head(BUCKET, "0").unwrap(), None);
        rig.restart().unwrap();
    }
}

#[test]
fn only_a_put_that_can_uncover_no_older_head_skips_its_sync() {
    let (rig, switches) = faulty(&[32 * MIB]);
    rig.run(async move |client| {
        let syncs = || std::mem::take(&mut *switches.index_writes.lock());
        let put = async |key| {
            let object = Object::new(BUCKET, key, 100);
            client.put(&object).await.unwrap();
            (object, syncs())
        };
        assert_eq!(syncs().last(), Some(&true), "opening settles the last run's removals");
        assert_eq!(put("a").await.1, [false], "a small put is one write");
        let (object, overwrite) = put("a").await;
        assert_eq!(overwrite, [true]);

        client.0.write_head(Object::new(BUCKET, "absent", 0).change(Change::Delete)).await.unwrap();
        assert_eq!(syncs(), [true]);
        client.0.write_head(HeadWrite { sync: false, ..object.change(Change::Delete) }).await.unwrap();
        assert_eq!(syncs(), [false]);
        assert_eq!(put("a").await.1, [true], "a power cut could undo both the removal and this put");
        assert_eq!(put("b").await.1, [false]);
    });
}
