//! Identifiers, and the fixed hash that spreads keys over partitions.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64_with_seed, xxh3_128};

use crate::{CHUNKS_PER_STRIPE, Error};

macro_rules! random_id {
    ($(#[$doc:meta])* $name:ident($int:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(#[serde(with = "postcard::fixint::le")] pub $int);

        impl $name {
            /// Drawn from the kernel, so that a forked child never repeats its parent.
            pub fn random() -> Self {
                let mut bytes = [0; size_of::<$int>()];
                getrandom::fill(&mut bytes).expect("the kernel provides random bytes");
                Self(<$int>::from_le_bytes(bytes))
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{:01$x}", self.0, 2 * size_of::<$int>())
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }

        impl FromStr for $name {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self, Error> {
                <$int>::from_str_radix(text, 16)
                    .map(Self)
                    .map_err(|_| Error::invalid(format!("{text:?} is not a {}: expected hex digits", stringify!($name))))
            }
        }
    };
}

random_id! {
    /// Names a cluster, or a lone node's cluster of one.
    ClusterId(u128)
}
random_id! {
    /// Names a node for as long as it has its drives or its data folder, whatever its address.
    NodeId(u128)
}
random_id! {
    /// Names a drive, whatever its device name.
    DriveId(u128)
}
random_id! {
    /// Names the bytes of one put. Versions have no order.
    Version(u128)
}
random_id! {
    /// Opens the data plane once, for the session that it was issued to.
    Ticket(u128)
}
random_id! {
    /// Names a bucket. A bucket made again under the same name gets a new id.
    BucketId(u64)
}

impl Version {
    /// The version that every node derives from the same description of an origin's object.
    pub fn derive(description: &[u8]) -> Self {
        Self(xxh3_128(description))
    }
}

/// The unit of ownership.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Partition(pub u16);

impl Partition {
    pub const COUNT: usize = 16_384;

    /// Where a key's head lives, with its first stripe of chunks.
    pub fn of_key(bucket: BucketId, key: &str) -> Self {
        Self::of_chunk(bucket, key, 0)
    }

    /// Stored data depends on this function: it must never change.
    pub fn of_chunk(bucket: BucketId, key: &str, index: u32) -> Self {
        let mut hash = xxh3_64_with_seed(key.as_bytes(), bucket.0);
        let stripe = index / CHUNKS_PER_STRIPE;
        if stripe > 0 {
            hash = xxh3_64_with_seed(&stripe.to_le_bytes(), hash);
        }
        Self((hash >> (u64::BITS - Self::COUNT.ilog2())) as u16)
    }

    pub fn all() -> impl Iterator<Item = Self> {
        (0..Self::COUNT as u16).map(Self)
    }

    pub fn index(self) -> usize {
        self.0.into()
    }
}
