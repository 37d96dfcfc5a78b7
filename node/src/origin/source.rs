//! One origin, of any kind: what it says about an object, and a range of its bytes. All of this runs on Tokio.

use std::{
    ops::Range,
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use headrace_proto::{Error, Kind, Policy, Result, Version, check_size};
use object_store::ObjectMeta;
use tokio::sync::Semaphore;

use super::{
    OriginSettings,
    address::{Address, Scheme},
    cloud::{Cloud, Download},
    files::{Files, Opened},
    within,
};
use crate::node::stopping;

/// How long a check, or a page of a listing, may take with its retries. It is below a client's usual deadline.
pub const PATIENCE: Duration = Duration::from_secs(25);

pub struct Source {
    pub address: Address,
    pub backend: Backend,
    pub fetches: Arc<Semaphore>,
    /// Apart from `fetches`, so that opening a cached object does not wait behind a warm-up.
    pub checks: Semaphore,
    /// Its part of the memory for fills, so that one which stalls midway leaves some to other origins.
    pub memory: Arc<Semaphore>,
    /// Whether the store refused the last chunk, in which case one fetched ahead would be fetched in vain.
    pub is_refused: AtomicBool,
}

pub enum Backend {
    Cloud(Cloud),
    Files(Arc<Files>),
}

/// What an origin says about an object.
#[derive(Clone, Debug, PartialEq)]
pub struct Description {
    pub size: u64,
    /// Changes whenever the bytes do.
    pub validator: Option<String>,
    pub modified_ms: u64,
}

/// A reply whose payload is still to be read.
pub enum Body {
    Cloud(Download),
    File(Opened),
}

impl Description {
    /// The same on every node, and in a listing as in a read.
    pub fn version(&self, key: &str) -> Version {
        Version::derive(
            format!("{}:{}:{key}{}", self.size, key.len(), self.validator.as_deref().unwrap_or_default()).as_bytes(),
        )
    }

    pub fn check(&self, policy: Policy) -> Result<()> {
        check_size(self.size)?;
        if self.validator.is_none() && policy.follows_changes() {
            let message = "the origin gives no strong ETag or version, so a change could not be noticed; \
                           if its objects never change, create the bucket with --immutable";
            return Err(Error::new(Kind::Origin, message));
        }
        Ok(())
    }
}

impl From<&ObjectMeta> for Description {
    fn from(meta: &ObjectMeta) -> Self {
        // Some listings leave out the quotes.
        let strong = meta.e_tag.as_deref().filter(|tag| !tag.starts_with("W/")).map(|tag| tag.trim_matches('"'));
        let version = meta.version.as_deref().filter(|&version| version != "null");
        Self {
            size: meta.size,
            validator: strong.filter(|tag| !tag.is_empty()).or(version).map(Into::into),
            modified_ms: meta.last_modified.timestamp_millis().max(0) as u64,
        }
    }
}

impl Source {
    pub async fn open(address: Address, settings: &OriginSettings, memory_bytes: usize) -> Result<Self> {
        let requests = settings.requests.get().into();
        Ok(Self {
            backend: within(PATIENCE, Backend::open(&address, settings, true)).await?,
            address,
            fetches: Arc::new(Semaphore::new(requests)),
            checks: Semaphore::new(requests),
            memory: Semaphore::new(memory_bytes).into(),
            is_refused: AtomicBool::new(false),
        })
    }

    /// Fails, with the cause and without long retries, unless the origin is there and may be read.
    pub async fn probe(address: Address, settings: &OriginSettings) -> Result<()> {
        let probe = async {
            match Backend::open(&address, settings, false).await? {
                Backend::Cloud(cloud) => cloud.probe(&address).await,
                Backend::Files(_) => Ok(()),
            }
        };
        within(PATIENCE, probe).await
    }

    /// `None` if the origin has no such object.
    pub async fn describe(&self, key: &str) -> Result<Option<Description>> {
        let Some(path) = self.address.path(key)? else { return Ok(None) };
        let describe = async {
            let _slot = self.checks.acquire().await;
            match &self.backend {
                Backend::Cloud(cloud) => cloud.describe(&path).await,
                Backend::Files(files) => Ok(files.open(key, 0).await?.map(|file| file.description)),
            }
        };
        within(PATIENCE, describe).await
    }

    /// Starts to read `range`, as far as the object goes, or all of it. The caller holds one of `fetches`.
    pub async fn start(&self, key: &str, range: Option<Range<u64>>) -> Result<Option<(Description, Body)>> {
        let Some(path) = self.address.path(key)? else { return Ok(None) };
        Ok(match &self.backend {
            Backend::Cloud(cloud) => cloud.start(&path, range).await?.map(|it| (it.description(), Body::Cloud(it))),
            Backend::Files(files) => {
                let opened = files.open(key, range.map_or(0, |range| range.start)).await?;
                opened.map(|file| (file.description.clone(), Body::File(file)))
            }
        })
    }
}

impl Backend {
    async fn open(address: &Address, settings: &OriginSettings, is_patient: bool) -> Result<Self> {
        let (address, settings) = (address.clone(), settings.clone());
        // Both kinds read files: the one its folder, the other its keys and the system's certificates.
        if address.scheme == Scheme::File {
            return Files::new(&address, settings.roots).await.map(Self::Files);
        }
        let cloud = tokio::task::spawn_blocking(move || Cloud::new(&address, settings.stall, is_patient));
        cloud.await.map_err(|_| stopping())?.map(Self::Cloud)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Cached chunks are stored under these values.
    #[test]
    fn derived_versions_are_frozen() {
        let version = |validator: Option<&str>| {
            Description { size: 5, validator: validator.map(Into::into), modified_ms: 6 }.version("key").to_string()
        };
        assert_eq!(version(Some("etag")), "7f40815c4f771579b3846229a45d0480");
        assert_eq!(version(None), "5a64117018b19b76d20b9cf2cbe6748e");
    }
}
