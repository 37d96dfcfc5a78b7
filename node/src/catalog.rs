//! The buckets and tokens of a cluster, and the rules for changing them. `cluster` stores and shares it.

use std::collections::BTreeMap;

use headrace_proto::{
    BucketId, Error, Kind, Result, check_bucket_name,
    grpc::{BucketChange, BucketInfo, EVERY_BUCKET, TokenInfo},
};
use headrace_store::{BucketPolicy, Store, WhenFull};
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;
/// Keeps the catalog within one etcd value.
const MAX_BYTES: usize = 1 << 20;
const MAX_BUCKETS: usize = 1000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Catalog {
    format: u32,
    /// Grows with each change.
    pub revision: u64,
    buckets: BTreeMap<u64, BucketInfo>,
    /// By the hash of the secret.
    tokens: BTreeMap<String, TokenInfo>,
}

impl Default for Catalog {
    fn default() -> Self {
        Self { format: FORMAT, revision: 0, buckets: BTreeMap::new(), tokens: BTreeMap::new() }
    }
}

impl Catalog {
    pub fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("a catalog always encodes")
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let known = serde_json::from_slice(bytes).ok().filter(|catalog: &Self| catalog.format == FORMAT);
        known.ok_or_else(|| {
            Error::internal("the stored buckets and tokens are in an unknown format; run the release that wrote them")
        })
    }

    /// The next revision.
    pub fn changed(&self, change: impl FnOnce(&mut Self) -> Result<()>) -> Result<Self> {
        let mut next = Self { revision: self.revision + 1, ..self.clone() };
        change(&mut next)?;
        if next.buckets.len() > MAX_BUCKETS || next.encode().len() > MAX_BYTES {
            return Err(Error::new(
                Kind::Full,
                "a cluster holds at most 1,000 buckets, and 1 MiB of settings and tokens; remove some",
            ));
        }
        Ok(next)
    }

    /// Tells the store each bucket's limits. `share` is this node's part of its cluster, if it has one.
    pub fn set_limits(&self, store: &Store, share: Option<f64>) {
        let policy = |bucket: &BucketInfo| BucketPolicy {
            id: bucket.bucket_id(),
            quota_bytes: bucket.quota_bytes,
            share,
            when_full: if bucket.keep_when_full { WhenFull::Keep } else { WhenFull::Evict },
        };
        store.set_buckets(&self.buckets().map(policy).collect::<Vec<_>>());
    }

    pub fn buckets(&self) -> impl Iterator<Item = &BucketInfo> {
        self.buckets.values()
    }

    pub fn bucket(&self, id: BucketId) -> Result<&BucketInfo> {
        self.buckets
            .get(&id.0)
            .ok_or_else(|| Error::new(Kind::NoSuchBucket, "the bucket has been removed; see `headrace bucket ls`"))
    }

    pub fn bucket_named(&self, name: &str) -> Result<&BucketInfo> {
        check_bucket_name(name)?;
        self.buckets().find(|bucket| bucket.name == name).ok_or_else(|| {
            Error::new(
                Kind::NoSuchBucket,
                format!("there is no bucket {name:?}; make it with `headrace bucket create {name}`"),
            )
        })
    }

    /// Succeeds again when a client repeats the call that made the bucket.
    pub fn add_bucket(&mut self, bucket: &BucketInfo) -> Result<()> {
        check_bucket_name(&bucket.name)?;
        check_settings(bucket)?;
        match self.buckets.values().find(|known| known.name == bucket.name || known.id == bucket.id) {
            Some(known) if known == bucket => {}
            Some(known) => {
                return Err(Error::new(
                    Kind::AlreadyExists,
                    format!("bucket {:?} exists already; pick another name", known.name),
                ));
            }
            None => drop(self.buckets.insert(bucket.id, bucket.clone())),
        }
        Ok(())
    }

    pub fn change_bucket(&mut self, change: &BucketChange) -> Result<()> {
        let mut bucket = self.bucket_named(&change.name)?.clone();
        if let Some(bytes @ 1..4096) = change.quota_bytes {
            let message = format!("a quota of {bytes} bytes would evict everything; give a unit, as in {bytes}GiB");
            return Err(Error::invalid(message));
        }
        let set = |new: Option<u64>, old| new.or(old).filter(|&value| value != 0);
        bucket.quota_bytes = set(change.quota_bytes, bucket.quota_bytes);
        bucket.ttl_ms = set(change.ttl_ms, bucket.ttl_ms);
        bucket.revalidate_ms = set(change.revalidate_ms, bucket.revalidate_ms);
        bucket.keep_when_full = change.keep_when_full.unwrap_or(bucket.keep_when_full);
        check_settings(&bucket)?;
        self.buckets.insert(bucket.id, bucket);
        Ok(())
    }

    pub fn remove_bucket(&mut self, name: &str) -> Result<()> {
        let id = self.bucket_named(name)?.id;
        self.buckets.remove(&id);
        Ok(())
    }

    pub fn tokens(&self) -> impl Iterator<Item = &TokenInfo> {
        self.tokens.values()
    }

    pub fn token(&self, hash: &str) -> Option<&TokenInfo> {
        self.tokens.get(hash)
    }

    /// Succeeds again when a client repeats the call that made the token.
    pub fn add_token(&mut self, token: &TokenInfo) -> Result<()> {
        let plain_name = check_bucket_name(&token.name).is_ok();
        if !plain_name || token.rights.is_empty() {
            return Err(Error::invalid(
                "a token needs at least one right, and a name of lower-case letters, digits, '-', '_' or '.'",
            ));
        }
        token
            .rights
            .keys()
            .filter(|bucket| *bucket != EVERY_BUCKET)
            .try_for_each(|bucket| check_bucket_name(bucket))?;
        match self.tokens.values().find(|known| known.name == token.name || known.hash == token.hash) {
            Some(known) if known == token => {}
            Some(known) => {
                return Err(Error::new(
                    Kind::AlreadyExists,
                    format!("token {:?} exists already; revoke it, or pick another name", known.name),
                ));
            }
            None => drop(self.tokens.insert(token.hash.clone(), token.clone())),
        }
        Ok(())
    }

    pub fn remove_token(&mut self, name: &str) -> Result<()> {
        let removed = self.tokens.extract_if(.., |_, token| token.name == name).next();
        removed.map(drop).ok_or_else(|| Error::invalid(format!("there is no token {name:?}")))
    }
}

fn check_settings(bucket: &BucketInfo) -> Result<()> {
    let problem = if bucket.ttl_ms == Some(0) || bucket.quota_bytes == Some(0) {
        "a quota or time to live of 0 would hold nothing; leave it out for no limit"
    } else if bucket.origin.is_none() && (bucket.revalidate_ms.is_some() || bucket.origin_endpoint.is_some()) {
        "a revalidation period or an origin's endpoint needs a bucket with an origin; leave it out"
    } else if bucket.immutable && bucket.revalidate_ms.is_some() {
        "an immutable bucket never checks its origin again; leave the revalidation period out"
    } else {
        return Ok(());
    };
    Err(Error::invalid(problem))
}

#[cfg(test)]
mod tests {
    use headrace_proto::grpc::Right;

    use super::*;

    /// Clusters hold this text, so every later release must read it. The names are those of the `.proto` files, and a
    /// field under any other name would be read as unset.
    #[test]
    fn format_1_is_frozen() {
        let stored = concat!(
            r#"{"format":1,"revision":2,"buckets":{"3":{"id":3,"name":"b","immutable":true,"quota_bytes":4,"ttl_ms":5,"#,
            r#""origin":"s3://o","origin_endpoint":"e","revalidate_ms":6,"keep_when_full":true}},"#,
            r#""tokens":{"h":{"name":"t","hash":"h","rights":{"a":3,"r":1,"w":2}}}}"#
        );
        let bucket = BucketInfo {
            id: 3,
            name: "b".into(),
            immutable: true,
            quota_bytes: Some(4),
            ttl_ms: Some(5),
            origin: Some("s3://o".into()),
            origin_endpoint: Some("e".into()),
            revalidate_ms: Some(6),
            keep_when_full: true,
        };
        let rights = [("r", Right::Read), ("w", Right::Write), ("a", Right::Admin)];
        let rights = rights.map(|(bucket, right)| (bucket.into(), right.into())).into();
        let token = TokenInfo { name: "t".into(), hash: "h".into(), rights };
        let catalog = Catalog {
            format: FORMAT,
            revision: 2,
            buckets: [(3, bucket)].into(),
            tokens: [("h".into(), token)].into(),
        };
        assert_eq!(str::from_utf8(&catalog.encode()), Ok(stored));
        assert_eq!(Catalog::decode(stored.as_bytes()), Ok(catalog));
    }
}
