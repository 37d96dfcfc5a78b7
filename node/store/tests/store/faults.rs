use std::fs::{self, OpenOptions};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use futures::executor::block_on;
use futures::future::join_all;
use headrace_proto::{CHUNK_BYTES, Kind};
use headrace_store::{BucketPolicy, Change, ChunkState, DriveState, Faults, HeadWrite, Io, WhenFull};
use rustix::io::Errno;

use crate::rig::*;

/// Switches for the index and for the first drive.
#[derive(Default)]
struct Switches {
    short_counts: AtomicBool,
    failing_reads: AtomicBool,
    failing_writes: AtomicBool,
    bad_memory: AtomicBool,
    hangs: AtomicBool,
    /// How often a transfer found it hanging.
    hung: AtomicUsize,
    index_is_full: AtomicBool,
    /// Whether each was synced.
    index_writes: parking_lot::Mutex<Vec<bool>>,
}

/// The first drive hangs while this lives.
struct Hang<'a>(&'a AtomicBool);

impl Switches {
    fn hang(&self) -> Hang<'_> {
        self.hangs.store(true, SeqCst);
        Hang(&self.hangs)
    }
}

impl Drop for Hang<'_> {
    fn drop(&mut self) {
        self.0.store(false, SeqCst);
    }
}

impl Faults for Switches {
    fn drive(&self, path: &Path, io: Io, len: usize) -> io::Result<usize> {
        let failing = if io == Io::Read { &self.failing_reads } else { &self.failing_writes };
        if failing.load(SeqCst) && path.ends_with("drive-0") {
            return Err(Errno::IO.into());
        }
        if self.bad_memory.load(SeqCst) {
            return Err(Errno::FAULT.into());
        }
        Ok(if self.short_counts.load(SeqCst) { len.min(4096 * (1 + len / 4096 / 3)) } else { len })
    }

    fn stalls(&self, path: &Path) -> bool {
        let hangs = self.hangs.load(SeqCst) && path.ends_with("drive-0");
        self.hung.fetch_add(hangs.into(), SeqCst);
        hangs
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
fn a_drive_that_hangs_holds_up_only_its_own_transfers_and_is_not_taken_out() {
    let (rig, switches) = faulty(&[64 * MIB, 64 * MIB]);
    let (on_first, on_second) = rig.run(async |client| {
        let mut on = [Vec::new(), Vec::new()];
        while on[0].len() < 20 {
            let before = client.0.stats().drives[0].writes.count;
            let object = client.put_many(BUCKET, &format!("{}/", on[0].len() + on[1].len()), 1, MIB).await.remove(0);
            on[usize::from(client.0.stats().drives[0].writes.count == before)].push(object);
        }
        on.into()
    });
    std::thread::scope(|scope| {
        let _hang = switches.hang();
        // Small puts, until one hangs and with it the bucket's group commit.
        scope.spawn(|| {
            while switches.hung.load(SeqCst) == 0 {
                rig.run(async |client| client.put_many(BUCKET, "hung", 1, 60 * KIB).await);
            }
        });
        eventually("a write hangs", || switches.hung.load(SeqCst) > 0);
        // Reads of parts, which bypass the memory tier, and together want more than the whole transfer pool.
        let reads = async move |client: Client| {
            let read = async |object: &Object| client.0.read(object.chunk(0), 1..512).await.unwrap().is_some();
            join_all(on_first.iter().map(read)).await
        };
        scope.spawn(|| assert_eq!(rig.run(reads), [true; 20]));
        std::thread::sleep(Duration::from_millis(1100));

        let others = async move |client: Client| {
            let mut objects: Vec<Object> = on_second;
            for (round, size) in [100, MIB].repeat(4).into_iter().enumerate() {
                objects.extend(client.put_many(BUCKET, &format!("new{round}/"), 1, size).await);
            }
            assert_eq!(client.count_hits(&objects).await, objects.len());
        };
        let others = scope.spawn(|| rig.run(others));
        eventually("the other drive serves", || others.is_finished());
    });
    assert!(rig.store().stats().drives.iter().all(|drive| drive.state == DriveState::Serving));
}

#[test]
fn a_bucket_at_its_quota_takes_writes_while_one_of_its_drives_hangs() {
    let (rig, switches) = faulty(&[64 * MIB, 64 * MIB]);
    let policy =
        BucketPolicy { id: BUCKET, share: None, quota_bytes: Some(16 * MIB as u64), when_full: WhenFull::Evict };
    rig.store().set_buckets(&[policy]);
    let objects = rig.run(async |client| client.put_many(BUCKET, "old", 12, MIB).await);
    std::thread::scope(|scope| {
        let _hang = switches.hang();
        // No segment is freed under its readers. Reads of parts bypass the memory tier.
        let reads = async move |client: Client| {
            join_all(objects.iter().map(|object| client.0.read(object.chunk(0), 1..2))).await;
        };
        scope.spawn(|| rig.run(reads));
        eventually("the reads hang", || switches.hung.load(SeqCst) > 0);
        // A write that hangs too sends the later ones to the other drive.
        for number in 0..2 {
            let rig = &rig;
            scope.spawn(move || {
                rig.run(async move |client| client.put_many(BUCKET, &format!("hung{number}"), 1, MIB).await)
            });
        }
        std::thread::sleep(Duration::from_millis(1500));

        let puts = scope.spawn(|| rig.run(async |client| client.put_many(BUCKET, "new", 32, MIB).await));
        eventually("twice the quota has been put", || puts.is_finished());
    });
}

#[test]
fn a_write_that_only_a_hung_drive_could_make_room_for_is_refused() {
    let (rig, switches) = faulty(&[32 * MIB]);
    let objects = rig.run(async |client| client.put_many(BUCKET, "old", 40, MIB).await);
    std::thread::scope(|scope| {
        let (rig, _hang) = (&rig, switches.hang());
        let reads = async move |client: Client| {
            join_all(objects.iter().map(|object| client.0.read(object.chunk(0), 1..2))).await;
        };
        scope.spawn(|| rig.run(reads));
        eventually("the reads hang", || switches.hung.load(SeqCst) > 0);
        // The first ones take the space that is free, and hang.
        let put = |key| scope.spawn(move || rig.run(async move |it| it.put(&Object::new(BUCKET, key, 3 * MIB)).await));
        let puts = ["a", "b", "c", "d"].map(put);
        eventually("a put ends", || puts.iter().any(|put| put.is_finished()));
        let ended = puts.into_iter().find(|put| put.is_finished()).unwrap();
        assert!(ended.join().unwrap().unwrap_err().message().contains("too slow"));
    });
}

#[test]
fn one_bad_page_costs_only_the_small_chunks_that_share_it() {
    let (rig, switches) = faulty(&[32 * MIB]);
    rig.run(async move |client| {
        let small = client.put_many(BUCKET, "small", 20, 100).await;
        let large = client.put_many(BUCKET, "large", 10, 100 * KIB).await;
        switches.failing_reads.store(true, SeqCst);
        assert_eq!(client.count_hits(&small).await, 0);
        switches.failing_reads.store(false, SeqCst);
        assert_eq!(client.count_hits(&large).await, 10);
    });
}

#[test]
fn an_error_that_is_not_the_drives_costs_no_chunk() {
    let (rig, switches) = faulty(&[32 * MIB]);
    rig.run(async move |client| {
        let objects = client.put_many(BUCKET, "", 20, KIB).await;
        switches.bad_memory.store(true, SeqCst);
        for object in &objects {
            assert_eq!(client.0.read(object.chunk(0), 0..1).await.unwrap_err().kind(), Kind::Unavailable);
        }
        switches.bad_memory.store(false, SeqCst);
        assert_eq!(client.count_hits(&objects).await, 20);
    });
}

#[test]
fn a_drive_stays_if_the_one_that_it_drains_into_fails() {
    let (rig, switches) = faulty(&[32 * MIB, 32 * MIB]);
    rig.run(async |client| client.put_many(BUCKET, "", 4, MIB).await);
    switches.failing_writes.store(true, SeqCst);
    let refusal = rig.store().remove_drive(rig.store().stats().drives[1].id).unwrap_err();
    assert!(refusal.message().contains("have failed"), "{refusal}");
    rig.run(async |client| assert_eq!(client.count_hits(&client.put_many(BUCKET, "new", 4, MIB).await).await, 4));
}

#[test]
fn a_dead_chunk_that_is_revived_while_its_segment_is_copied_stays() {
    let (mut rig, switches) = faulty(&[32 * MIB]);
    let objects = rig.run(async |client| client.put_many(BUCKET, "", 2, KIB).await);
    let second = rig.store().add_drive(&blank_drive(&rig.drive(1), 32 * MIB).unwrap()).unwrap();
    let set_state = |state| assert!(block_on(rig.store().set_chunk_state(objects[0].chunk(0), state)).unwrap());
    set_state(ChunkState::Dead);
    std::thread::scope(|scope| {
        let _hang = switches.hang();
        scope.spawn(|| rig.store().remove_drive(rig.store().stats().drives[0].id).unwrap());
        eventually("the live chunk is being copied", || switches.hung.load(SeqCst) > 0);
        set_state(ChunkState::Live);
    });
    rig.config.drives = headrace_store::Drives::Paths(vec![rig.drive(1)]);
    rig.restart().unwrap();
    assert_eq!(rig.store().stats().drives[0].id, second);
    assert_eq!(rig.run(async move |client| client.count_hits(&objects).await), 2);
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
