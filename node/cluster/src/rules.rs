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
