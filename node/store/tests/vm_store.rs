//! The store on raw NVMe devices. Runs in the test VM.

#[expect(dead_code, reason = "shared with the other tests")]
#[path = "store/rig.rs"]
mod rig;

use std::fs::{self, OpenOptions};
use std::io::{Seek, SeekFrom, Write};
use std::path::PathBuf;

use headrace_proto::CHUNK_BYTES;
use headrace_store::Drives;
use rig::*;

/// The VM's drives, blank while this lives and after it.
struct Devices([PathBuf; 2]);

impl Devices {
    fn take() -> Self {
        assert!(
            std::env::var_os("HEADRACE_TEST_VM").is_some(),
            "this erases drives; run it through integration-tests/vm/test"
        );
        let devices = Self(["/dev/nvme0n1", "/dev/nvme1n1"].map(PathBuf::from));
        devices.erase();
        devices
    }

    fn erase(&self) {
        for path in &self.0 {
            let mut device = OpenOptions::new().write(true).open(path).unwrap();
            for end in [SeekFrom::Start(0), SeekFrom::End(-(MIB as i64))] {
                device.seek(end).and_then(|_| device.write_all(&vec![0; MIB])).unwrap();
            }
            device.sync_all().unwrap();
        }
    }

    fn rig(&self) -> Rig {
        let mut rig = Rig::with_drives(&[]);
        rig.config.drives = Drives::Paths(self.0.to_vec());
        rig
    }
}

impl Drop for Devices {
    fn drop(&mut self) {
        self.erase();
    }
}

#[test]
fn raw_devices_are_locked_and_known_by_their_superblocks() {
    let devices = Devices::take();
    let mut rig = devices.rig();
    rig.restart().unwrap();
    let objects = rig.run(async |client| {
        [client.put_many(BUCKET, "small", 100, 777).await, client.put_many(BUCKET, "large", 2, CHUNK_BYTES + 1).await]
            .concat()
    });
    assert!(devices.rig().restart().unwrap_err().message().contains("is in use"));
    rig.config.drives = Drives::Paths(devices.0.iter().rev().cloned().collect());
    rig.restart().unwrap();
    assert_eq!(rig.run(async move |client| client.count_hits(&objects).await), 102);

    let limit_kib: u64 = fs::read_to_string("/sys/block/nvme0n1/queue/max_sectors_kb").unwrap().trim().parse().unwrap();
    let drives = rig.store().stats().drives;
    assert!(
        drives.iter().all(|drive| drive.reads.count > 0 && drive.reads.bytes <= drive.reads.count * limit_kib * 1024)
    );
}
