//! What kind of bucket this is. Code asks these questions, and does not read a bucket's settings for itself.

use crate::grpc::BucketInfo;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Policy {
    pub consistency: Consistency,
    pub backing: Backing,
}

/// What keeps a get from returning bytes that have been replaced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Consistency {
    /// The partition's first owner orders the writes, and serves only while its map is confirmed.
    Ordered,
    /// A key always means the same bytes.
    Immutable,
    /// The origin is asked again once its last answer is this old. With 0, it is asked on each open.
    Revalidated { period_ms: u64 },
}

/// Where an object is once the cache has lost it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backing {
    Nowhere,
    Origin,
}

impl BucketInfo {
    #[inline]
    pub fn policy(&self) -> Policy {
        let backing = if self.origin.is_some() { Backing::Origin } else { Backing::Nowhere };
        let consistency = match backing {
            _ if self.immutable => Consistency::Immutable,
            Backing::Nowhere => Consistency::Ordered,
            Backing::Origin => Consistency::Revalidated { period_ms: self.revalidate_ms.unwrap_or(0) },
        };
        Policy { consistency, backing }
    }
}

impl Policy {
    /// Whether heads can go stale, and so pass through their partition's first owner alone. Any other head is valid
    /// wherever it is found, and moves like a chunk.
    #[inline]
    pub fn is_ordered(self) -> bool {
        self.consistency == Consistency::Ordered
    }

    /// Whether any node can fetch what is missing, so that losing a copy loses no object.
    #[inline]
    pub fn has_origin(self) -> bool {
        self.backing == Backing::Origin
    }

    /// Whether a put leaves an existing object alone, whatever its options.
    pub fn keeps_first_put(self) -> bool {
        self.consistency == Consistency::Immutable
    }

    /// Whether a head that the origin confirmed `age_ms` ago may be served without asking again.
    pub fn trusts_head(self, age_ms: u64) -> bool {
        match self.consistency {
            Consistency::Revalidated { period_ms } => age_ms < period_ms,
            Consistency::Ordered | Consistency::Immutable => true,
        }
    }

    /// Whether the time of the last check decides when the next is due, and so must be stored.
    pub fn times_checks(self) -> bool {
        matches!(self.consistency, Consistency::Revalidated { period_ms: 1.. })
    }

    /// Whether an origin's object must have a validator, by which a change shows.
    pub fn follows_changes(self) -> bool {
        matches!(self.consistency, Consistency::Revalidated { .. })
    }
}
