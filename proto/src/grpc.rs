//! The generated control-plane messages and services, and their conversions.

use sha2::{Digest, Sha256};

use crate::{Error, Result, Version};

tonic::include_proto!("headrace.v1");

/// For gRPC reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// The most keys in one `Lookup`, and the most entries in one page of `List`. Both keep a message below gRPC's 4 MiB.
pub const MAX_LOOKUP_KEYS: usize = 1024;
pub const MAX_LIST_ENTRIES: usize = 1000;

/// Stands for every bucket in a token's rights.
pub const EVERY_BUCKET: &str = "*";

/// A new token's secret: 128 random bits, with a prefix that secret scanners can look for.
pub fn new_secret() -> String {
    format!("hr_{}", crate::Ticket::random())
}

/// All that the cluster keeps of a token's secret.
pub fn hash_secret(secret: &str) -> String {
    Sha256::digest(secret).iter().map(|byte| format!("{byte:02x}")).collect()
}

impl Finding {
    pub fn fine(check: &str, detail: impl Into<String>) -> Self {
        Self { check: check.into(), is_problem: false, detail: detail.into() }
    }

    pub fn problem(check: &str, detail: impl Into<String>) -> Self {
        Self { is_problem: true, ..Self::fine(check, detail) }
    }
}

impl S3Credentials {
    pub fn may_read(&self, bucket: &str) -> bool {
        self.buckets.iter().any(|readable| readable == bucket || readable == EVERY_BUCKET)
    }
}

impl BucketInfo {
    pub fn bucket_id(&self) -> crate::BucketId {
        crate::BucketId(self.id)
    }

    /// Refuses a put or delete in a read-through bucket.
    pub fn check_writable(&self) -> Result<()> {
        if self.origin.is_none() {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "bucket {:?} reads through from its origin, which Headrace never changes; put or delete the object there, \
             or drop its cached copy with `headrace evict`",
            self.name
        )))
    }
}

impl From<crate::Head> for Head {
    fn from(crate::Head { version, size, checksum, written_ms, expires_ms, pinned }: crate::Head) -> Self {
        Self { version: version.0.to_be_bytes().into(), size, checksum, written_ms, expires_ms, pinned }
    }
}

impl TryFrom<Head> for crate::Head {
    type Error = Error;

    fn try_from(Head { version, size, checksum, written_ms, expires_ms, pinned }: Head) -> Result<Self> {
        let version = version.try_into().map_err(|_| Error::internal("a head's version is not 16 bytes long"))?;
        Ok(Self { version: Version(u128::from_be_bytes(version)), size, checksum, written_ms, expires_ms, pinned })
    }
}

impl From<Result<Option<crate::Head>>> for LookupResult {
    fn from(result: Result<Option<crate::Head>>) -> Self {
        match result {
            Ok(head) => Self { head: head.map(Head::from), error: None },
            Err(error) => Self { head: None, error: postcard::to_vec(&error).ok() },
        }
    }
}

impl From<LookupResult> for Result<Option<crate::Head>> {
    fn from(result: LookupResult) -> Self {
        match result.error {
            Some(error) => Err(postcard::from_bytes(&error).unwrap_or_else(|_| Error::internal("unreadable error"))),
            None => result.head.map(TryInto::try_into).transpose(),
        }
    }
}
