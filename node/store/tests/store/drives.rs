use std::fs::{self, OpenOptions};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;

use headrace_proto::{ClusterId, Head, Kind, NodeId, Version};
use headrace_store::{DriveState, Drives, Identity, Store};

use crate::rig::*;

fn overwrite(path: &Path, offset: usize, bytes: &[u8]) {
    OpenOptions::new().write(true).open(path).unwrap().write_all_at(bytes, offset as u64).unwrap();
}

#[track_caller]
fn assert_refused(rig: &mut Rig, words: &str) {
    let error = rig.restart().unwrap_err();
    assert!(error.kind() == Kind::Invalid && error.message().contains(words), "{error}");
}

fn hits(rig: &Rig, objects: &[Object]) -> usize {
    let objects = objects.to_vec();
    rig.run(async move |client| client.count_hits(&objects).await)
}

fn filled(drives: &[usize]) -> (Rig, Vec<Object>) {
    let rig = Rig::started(drives);
    let objects = rig.run(async |client| client.put_many(BUCKET, "", 20, 100 * KIB).await);
    (rig, objects)
}

#[test]
fn a_drive_that_is_not_ours_or_blank_is_refused_and_nothing_is_touched() {
    let formatted = |identity| {
        let mut rig = Rig::with_drives(&[32 * MIB]);
        rig.config.identity = identity;
        rig.restart().unwrap();
        fs::read(rig.drive(0)).unwrap()
    };
    let changed = |mut bytes: Vec<u8>, at: usize| {
        bytes[at] += 1;
        bytes
    };
    let (mut rig, objects) = filled(&[32 * MIB]);
    let ours = fs::read(rig.drive(0)).unwrap();
    let (blank, suspect) = (blank_drive(&rig.drive(1), 32 * MIB).unwrap(), rig.drive(2));
    rig.config.drives = Drives::Paths(vec![rig.drive(0), blank.clone(), suspect.clone()]);
    for (bytes, words) in [
        (changed(vec![0; 32 * MIB], 1080), "not Headrace's"),
        (changed(vec![0; 32 * MIB], 32 * MIB - 512), "not Headrace's"),
        (vec![0; MIB], "too small"),
        (formatted(Identity { cluster: ClusterId(9), ..IDENTITY }), "belongs to cluster"),
        (formatted(Identity { node: NodeId(9), ..IDENTITY }), "belongs to node"),
        (changed(ours.clone(), 8), "format version 2"),
        (changed(ours.clone(), 30), "damaged superblock"),
        (ours, "is a copy of"),
    ] {
        fs::write(&suspect, &bytes).unwrap();
        assert_refused(&mut rig, words);
        assert!(fs::read(&suspect).unwrap() == bytes && fs::read(&blank).unwrap() == vec![0; 32 * MIB], "{words}");
    }
    for (path, words) in [(rig.drive(9), "check the path"), (rig.dir.path().into(), "neither a block device")] {
        rig.config.drives = Drives::Paths(vec![path]);
        assert_refused(&mut rig, words);
    }
    std::os::unix::fs::symlink(rig.drive(0), rig.drive(3)).unwrap();
    rig.config.drives = Drives::Paths(vec![rig.drive(3), rig.drive(0)]);
    rig.restart().unwrap();
    assert_eq!((hits(&rig, &objects), rig.store().stats().drives.len()), (20, 1));
}

#[test]
fn a_folder_or_drive_in_use_or_of_a_newer_format_is_refused() {
    let (mut first, objects) = filled(&[32 * MIB]);
    let mut second = Rig::with_drives(&[32 * MIB]);
    second.config.drives = first.config.drives.clone();
    assert_refused(&mut second, "is in use; unmount");
    second.config.data_dir = first.config.data_dir.clone();
    assert_refused(&mut second, "in use by another node");
    assert_eq!(hits(&first, &objects), 20);
    overwrite(&first.config.data_dir.join("identity"), 0, b"format 2");
    assert_refused(&mut first, "format version 2");
}

#[test]
fn a_lost_data_folder_starts_empty_under_the_old_identity_and_may_not_come_back() {
    let (mut rig, objects) = filled(&[32 * MIB]);
    rig.stop();
    let old_folder = std::mem::replace(&mut rig.config.data_dir, rig.dir.path().join("new"));
    rig.config.identity.node = NodeId(77);
    assert_eq!(Store::peek_identity(&rig.config.data_dir, &rig.config.drives).unwrap(), Some(IDENTITY));
    rig.restart().unwrap();
    assert_eq!((rig.store().identity(), hits(&rig, &objects)), (IDENTITY, 0));
    rig.config.data_dir = old_folder;
    assert_refused(&mut rig, "used with another data folder");
}

#[test]
fn a_drive_replaced_by_a_blank_one_loses_only_its_own_objects() {
    let (mut rig, objects) = filled(&[32 * MIB, 32 * MIB]);
    rig.stop();
    blank_drive(&rig.drive(0), 32 * MIB).unwrap();
    rig.restart().unwrap();
    assert_eq!(hits(&rig, &objects), 10);
    let missing = |rig: &Rig| rig.store().stats().drives.into_iter().find(|it| it.state == DriveState::Missing);
    eventually("its chunks are dropped", || missing(&rig).unwrap().used_bytes == 0);
    assert_eq!(rig.store().usage()[&BUCKET].objects, 10);
    rig.restart().unwrap();
    assert!(missing(&rig).is_none());
}

#[test]
fn the_stores_own_file_may_grow_but_not_shrink() {
    let mut rig = Rig::with_drives(&[]);
    let file_of = |mib: usize| Drives::File { capacity_bytes: (mib * MIB) as u64 };
    for (drives, words) in [(Drives::Paths(vec![]), "no drive"), (file_of(1), "too small"), (file_of(1 << 30), "lower")]
    {
        rig.config.drives = drives;
        assert_refused(&mut rig, words);
    }
    rig.config.drives = file_of(40);
    assert_eq!(Store::peek_identity(&rig.config.data_dir, &rig.config.drives).unwrap(), None);
    rig.restart().unwrap();
    let mut objects = rig.run(async |client| client.put_many(BUCKET, "old", 20, MIB).await);
    rig.config.drives = file_of(32);
    assert_refused(&mut rig, "--capacity 41943040");
    rig.config.drives = file_of(160);
    rig.restart().unwrap();
    objects.extend(rig.run(async |client| client.put_many(BUCKET, "new", 30, MIB).await));
    assert_eq!(hits(&rig, &objects), 50);
}

#[test]
fn drives_are_added_and_removed_while_serving() {
    let (mut rig, mut objects) = filled(&[32 * MIB]);
    let first = rig.store().stats().drives[0].id;
    assert!(rig.store().remove_drive(first).unwrap_err().message().contains("last drive"));
    assert!(rig.store().add_drive(&rig.drive(0)).unwrap_err().message().contains("has it already"));
    rig.store().add_drive(&blank_drive(&rig.drive(1), 64 * MIB).unwrap()).unwrap();
    objects.extend(rig.run(async |client| client.put_many(BUCKET, "small", 900, 9 * KIB).await));
    rig.restart().unwrap();
    assert_eq!((hits(&rig, &objects), rig.store().stats().drives.len()), (920, 2));

    std::thread::scope(|scope| {
        let removal = scope.spawn(|| rig.store().remove_drive(first).unwrap());
        while !removal.is_finished() {
            assert_eq!(hits(&rig, &objects[..100]), 100);
        }
    });
    rig.config.drives = Drives::Paths(vec![rig.drive(1)]);
    rig.restart().unwrap();
    assert_eq!((hits(&rig, &objects), rig.store().stats().drives.len()), (920, 1));
    // It was left blank, so any node adopts it.
    let mut stranger = Rig::with_drives(&[]);
    (stranger.config.drives, stranger.config.identity.node) = (Drives::Paths(vec![rig.drive(0)]), NodeId(9));
    stranger.restart().unwrap();
    assert_eq!(stranger.store().identity().node, NodeId(9));
}

#[test]
fn a_full_drive_drains_into_a_full_one() {
    let rig = Rig::started(&[32 * MIB, 32 * MIB]);
    rig.run(async |client| client.put_many(BUCKET, "", 400, 200 * KIB).await);
    rig.store().remove_drive(rig.store().stats().drives[0].id).unwrap();
    assert!(rig.store().usage()[&BUCKET].bytes > 26 * MIB as u64);
}

/// What `fixtures/format-1.tar.gz` holds, beside a record named `map`. Never write that file again: every later
/// release must open it as it is.
fn format_1_objects() -> Vec<Object> {
    let object = |(number, size): (usize, usize)| {
        let mut object = Object::new(BUCKET, format!("é/{number}"), size);
        let expires_ms = if number == 2 { 1 << 47 } else { 0 };
        object.head = Head { version: Version(number as u128 + 1), pinned: number == 1, expires_ms, ..object.head };
        object
    };
    [0, 100, 20 * KIB, 100 * KIB, 4 * MIB + 1].into_iter().enumerate().map(object).collect()
}

#[test]
fn format_1_still_opens() {
    let mut rig = Rig::with_drives(&[32 * MIB]);
    let archive = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/format-1.tar.gz");
    assert!(Command::new("tar").args(["-xzf", archive]).current_dir(&rig.dir).status().unwrap().success());
    rig.restart().unwrap();
    let objects = format_1_objects();
    assert_eq!(hits(&rig, &objects), objects.len());
    assert!(objects.iter().all(|object| rig.store().head(BUCKET, &object.key).unwrap() == Some(object.head)));
    assert_eq!(rig.store().get_record("map").unwrap().unwrap(), b"epoch 1");
    // Freeing its segments reads their manifests.
    rig.run(async |client| client.put_many(BUCKET, "later", 96, MIB).await);
    assert!(hits(&rig, &objects[1..2]) == 1 && hits(&rig, &objects[2..]) == 0);
}
