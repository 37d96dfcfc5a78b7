//! The first page of a drive, which says whose it is and how it is divided.

use headrace_proto::{ClusterId, DriveId, NodeId};
use xxhash_rust::xxh3::xxh3_64;
use zerocopy::little_endian::{U32, U64, U128};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::Identity;

const MAGIC: [u8; 8] = *b"HEADRACE";
const FORMAT_VERSION: u32 = 1;
const MIN_UNIT_BYTES: u64 = 32 << 10;
const MAX_UNIT_BYTES: u64 = 16 << 20;
pub const MIN_CAPACITY_BYTES: u64 = 32 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Superblock {
    pub owner: Identity,
    pub id: DriveId,
    /// Drawn anew when an index first takes the drive, so that an older index can tell that it is out of date.
    pub claim: u64,
    pub layout: Layout,
}

/// A drive is a row of equal units, from which segments are built. Unit 0 holds the superblock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Layout {
    pub capacity_bytes: u64,
    pub unit_bytes: u32,
}

impl Layout {
    /// At least a thousand units, so that little is lost to each bucket's partly filled ones.
    pub fn for_capacity(capacity_bytes: u64) -> Self {
        let unit_bytes = 1 << (capacity_bytes / 2048).clamp(MIN_UNIT_BYTES, MAX_UNIT_BYTES).ilog2();
        Self { capacity_bytes, unit_bytes }
    }

    /// A drive keeps its units when it grows, and past sixteen times there would be too many.
    pub fn can_become(&self, capacity_bytes: u64) -> bool {
        capacity_bytes >= self.capacity_bytes && Self::for_capacity(capacity_bytes).unit_bytes <= 16 * self.unit_bytes
    }

    pub fn units(&self) -> std::ops::Range<u32> {
        1..(self.capacity_bytes / u64::from(self.unit_bytes)) as u32
    }

    fn is_sound(&self) -> bool {
        let unit_bytes = u64::from(self.unit_bytes);
        unit_bytes.is_power_of_two()
            && (MIN_UNIT_BYTES..=MAX_UNIT_BYTES).contains(&unit_bytes)
            && (MIN_CAPACITY_BYTES..unit_bytes << 32).contains(&self.capacity_bytes)
            && self.can_become(self.capacity_bytes)
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Unreadable {
    NotHeadrace,
    Newer(u32),
    Damaged,
}

/// Fits the smallest sector, which a drive writes whole or not at all.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Stored {
    magic: [u8; 8],
    format_version: U32,
    unit_bytes: U32,
    capacity_bytes: U64,
    cluster: U128,
    node: U128,
    drive: U128,
    claim: U64,
    checksum: U64,
}

const _: () = assert!(size_of::<Stored>() == 88);

impl Stored {
    fn expected_checksum(&self) -> u64 {
        xxh3_64(&self.as_bytes()[..std::mem::offset_of!(Self, checksum)])
    }
}

impl Superblock {
    pub fn encode(&self, page: &mut [u8]) {
        let mut stored = Stored {
            magic: MAGIC,
            format_version: FORMAT_VERSION.into(),
            unit_bytes: self.layout.unit_bytes.into(),
            capacity_bytes: self.layout.capacity_bytes.into(),
            cluster: self.owner.cluster.0.into(),
            node: self.owner.node.0.into(),
            drive: self.id.0.into(),
            claim: self.claim.into(),
            checksum: 0.into(),
        };
        stored.checksum = stored.expected_checksum().into();
        page[..size_of::<Stored>()].copy_from_slice(stored.as_bytes());
    }

    pub fn decode(page: &[u8]) -> Result<Self, Unreadable> {
        let (stored, _) = Stored::read_from_prefix(page).map_err(|_| Unreadable::NotHeadrace)?;
        let layout = Layout { capacity_bytes: stored.capacity_bytes.get(), unit_bytes: stored.unit_bytes.get() };
        if stored.magic != MAGIC {
            return Err(Unreadable::NotHeadrace);
        }
        if stored.format_version.get() > FORMAT_VERSION {
            return Err(Unreadable::Newer(stored.format_version.get()));
        }
        if stored.checksum != stored.expected_checksum() || stored.format_version == 0 || !layout.is_sound() {
            return Err(Unreadable::Damaged);
        }
        let owner = Identity { cluster: ClusterId(stored.cluster.get()), node: NodeId(stored.node.get()) };
        Ok(Self { owner, id: DriveId(stored.drive.get()), claim: stored.claim.get(), layout })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flipped_bits_and_impossible_fields_are_noticed() {
        let owner = Identity { cluster: ClusterId(1), node: NodeId(2) };
        let superblock = Superblock { owner, id: DriveId(3), claim: 4, layout: Layout::for_capacity(1 << 40) };
        let mut page = [0; size_of::<Stored>()];
        superblock.encode(&mut page);
        assert_eq!(Superblock::decode(&page), Ok(superblock));
        for bit in 0..8 * page.len() {
            let mut damaged = page;
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert!(Superblock::decode(&damaged).is_err(), "bit {bit}");
        }

        let changes: [fn(&mut Stored); 2] = [|it| it.format_version.set(0), |it| it.unit_bytes.set(32 << 10)];
        for change in changes {
            let mut stored = Stored::read_from_bytes(&page).unwrap();
            change(&mut stored);
            stored.checksum = stored.expected_checksum().into();
            assert_eq!(Superblock::decode(stored.as_bytes()), Err(Unreadable::Damaged));
        }
    }
}
