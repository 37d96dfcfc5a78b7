//! Names the safety rules, so that the simulation can show what happens without each. The product keeps them all.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rule {
    /// One orderer: a write is acknowledged only once every owner has synced it.
    WaitForFollowers,
    /// Newcomers start empty.
    DropOldHeads,
    /// Absence: a partition without a complete owner at hand waits out the grace period.
    WaitForGrace,
    /// Fencing: a node serves only while its map is confirmed.
    ServeUnderLease,
    /// Fencing: a new first owner waits until the old one has stopped.
    WaitForOldOrderer,
    /// A node with a newer map than its client's does not answer with a miss.
    MissUnderNewestMap,
    /// A node refuses a write from a client whose map lacks one of the owners.
    WriteToEveryOwner,
    /// A node is held to its share of a quota only once the whole quota is used.
    LowerSharesLate,
}

impl Rule {
    #[cfg(not(test))]
    pub(crate) const fn holds(self) -> bool {
        true
    }

    #[cfg(test)]
    pub(crate) fn holds(self) -> bool {
        crate::simulation::BROKEN_RULE.get() != Some(self)
    }
}
