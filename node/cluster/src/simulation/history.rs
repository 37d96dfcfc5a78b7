//! What clients asked and were told, and whether that keeps the promises.

use std::time::Duration;

use headrace_proto::Version;

use crate::{Condition, Outcome};

/// A place in the one true order of events.
type Moment = u64;
const NEVER: Moment = Moment::MAX;

#[derive(Debug)]
#[expect(dead_code, reason = "the fields are there to be printed")]
pub enum Violation {
    /// A get returned a version that no put could have written.
    Wrong {
        key: usize,
        at: Duration,
    },
    /// A get returned what an acknowledged write had replaced.
    Stale {
        key: usize,
        at: Duration,
    },
    /// An acknowledged put was missing, though no complete owner was lost for good.
    Lost {
        key: usize,
        at: Duration,
    },
    /// A get returned what an earlier get had seen replaced, though no follower had crashed in between.
    Undone {
        key: usize,
        at: Duration,
    },
    /// A get found no head or no chunk, of an object whose hardware was still there. These have the key and the time.
    FalseMiss(usize, Duration),
    /// In the end, the owners lacked a part of such an object, its pin or its expiry.
    ObjectLost(usize, Duration),
    PinLost(usize, Duration),
    ExpiryLost(usize, Duration),
    /// A first owner kept a chunk through its eviction.
    NotEvicted(usize, Duration),
    /// The cluster did not recover once the faults had ended.
    Stuck(&'static str),
}

#[derive(Debug, Default, PartialEq)]
pub struct Tally {
    pub hits: u64,
    pub acknowledged: u64,
    pub unknown: u64,
    pub maps: u64,
    pub refills: u64,
    pub objects_put: u64,
    pub objects_found: u64,
    /// Those that were still owed in the end.
    pub objects_kept: u64,
    /// The longest time for which a partition was served by nobody, in calm weather.
    pub longest_gap: Duration,
}

struct Write {
    /// `None` for a delete.
    version: Option<Version>,
    condition: Condition,
    began: Moment,
    /// The term under which a node took it on.
    term: u64,
    acknowledged: Moment,
    /// When a get first returned it.
    seen: Moment,
    is_refused: bool,
}

#[derive(Clone, Copy)]
enum Finding {
    Version(Version),
    /// A put-if-absent was refused.
    Something,
    Nothing,
}

struct Read {
    finding: Finding,
    began: Moment,
    ended: Moment,
    at: Duration,
}

#[derive(Default)]
struct Register {
    writes: Vec<Write>,
    reads: Vec<Read>,
    /// The last epoch at which its partition had a right to start empty.
    emptied_in: u64,
    /// From when on the owners may have disagreed on it without knowing.
    doubt_lost: Option<Moment>,
}

pub struct History {
    keys: Vec<Register>,
    now: Moment,
}

impl History {
    pub fn new(keys: usize) -> Self {
        Self { keys: (0..keys).map(|_| Register::default()).collect(), now: 0 }
    }

    pub fn moment(&mut self) -> Moment {
        self.now += 1;
        self.now
    }

    /// Returns the write's ticket. A put's version must be new.
    pub fn begin_write(&mut self, key: usize, version: Option<Version>, condition: Condition) -> u64 {
        let (began, keys) = (self.moment(), self.keys.len());
        let writes = &mut self.keys[key].writes;
        writes.push(Write { version, condition, began, term: 0, acknowledged: NEVER, seen: NEVER, is_refused: false });
        ((writes.len() - 1) * keys + key) as u64
    }

    fn write(&mut self, ticket: u64) -> (&mut Write, &mut Vec<Read>) {
        let keys = self.keys.len();
        let Register { writes, reads, .. } = &mut self.keys[ticket as usize % keys];
        (&mut writes[ticket as usize / keys], reads)
    }

    pub fn set_term(&mut self, ticket: u64, term: u64) {
        self.write(ticket).0.term = term;
    }

    pub fn end_write(&mut self, at: Duration, ticket: u64, outcome: Outcome, tally: &mut Tally) {
        let ended = self.moment();
        let (write, reads) = self.write(ticket);
        match outcome {
            Outcome::Done { changed } => {
                if changed || write.condition == Condition::Always {
                    write.acknowledged = ended;
                    tally.acknowledged += 1;
                } else {
                    write.is_refused = true;
                }
                let finding = match (write.condition, changed) {
                    (Condition::Absent, true) => Finding::Nothing,
                    (Condition::Absent, false) => Finding::Something,
                    (Condition::Version(version), true) => Finding::Version(version),
                    _ => return,
                };
                reads.push(Read { finding, began: write.began, ended, at });
            }
            Outcome::NotServing | Outcome::Backlog => write.is_refused = true,
            Outcome::Unknown => tally.unknown += 1,
        }
    }

    pub fn end_get(&mut self, at: Duration, key: usize, began: Moment, version: Option<Version>) {
        let ended = self.moment();
        let register = &mut self.keys[key];
        register.reads.push(Read { finding: version.map_or(Finding::Nothing, Finding::Version), began, ended, at });
        if let Some(write) = register.writes.iter_mut().rfind(|write| version.is_some() && write.version == version) {
            write.seen = write.seen.min(ended);
        }
    }

    pub fn allow_emptying(&mut self, key: usize, epoch: u64) {
        self.keys[key].emptied_in = epoch;
    }

    pub fn lose_doubt(&mut self, key: usize) {
        if let Some(register) = self.keys.get_mut(key) {
            register.doubt_lost.get_or_insert(self.now);
        }
    }

    pub fn check(&self) -> Result<(), Violation> {
        let mut registers = self.keys.iter().enumerate();
        registers.try_for_each(|(key, register)| register.reads.iter().try_for_each(|read| register.check(key, read)))
    }
}

impl Write {
    /// By when it had surely taken effect.
    fn known(&self) -> Moment {
        self.acknowledged.min(self.seen)
    }
}

impl Register {
    fn check(&self, key: usize, read: &Read) -> Result<(), Violation> {
        let at = read.at;
        let sources = self.writes.iter().filter(|write| {
            let fits = match read.finding {
                Finding::Version(version) => write.version == Some(version),
                Finding::Something => write.version.is_some(),
                Finding::Nothing => write.version.is_none(),
            };
            fits && !write.is_refused && write.began < read.ended
        });
        // The read is explained if its source could have taken effect after every write that was over before it.
        let latest_source = sources.map(Write::known).max();
        let is_replaced_by = |write: &Write| latest_source.is_none_or(|known| known < write.began);
        let mut replacing = self.writes.iter().filter(|write| write.acknowledged < read.began && is_replaced_by(write));
        let mut seen_replacing = self.writes.iter().filter(|write| write.seen < read.began && is_replaced_by(write));
        let may_be_undone = self.doubt_lost.is_some_and(|moment| moment < read.ended);
        let survives = |write: &Write| write.term >= self.emptied_in && write.version.is_some();
        match read.finding {
            Finding::Nothing if replacing.any(survives) => Err(Violation::Lost { key, at }),
            Finding::Nothing if !may_be_undone && seen_replacing.any(survives) => Err(Violation::Undone { key, at }),
            Finding::Nothing => Ok(()),
            _ if latest_source.is_none() => Err(Violation::Wrong { key, at }),
            _ if replacing.next().is_some() => Err(Violation::Stale { key, at }),
            _ if !may_be_undone && seen_replacing.next().is_some() => Err(Violation::Undone { key, at }),
            _ => Ok(()),
        }
    }
}
