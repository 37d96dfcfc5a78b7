//! `BUCKET/KEY`, as commands name objects and folders.

use std::{fmt, str::FromStr};

use anyhow::{Result, ensure};

#[derive(Clone, Debug)]
pub struct Location {
    pub bucket: String,
    /// Empty for the bucket as a whole.
    pub key: String,
}

impl Location {
    /// The key, for a command that needs one.
    pub fn object_key(&self) -> Result<&str> {
        ensure!(!self.key.is_empty(), "{self} names a bucket and no object; write BUCKET/KEY");
        Ok(&self.key)
    }

    /// Whether this is written as a folder: a bucket alone, or with a slash at its end.
    pub fn is_folder(&self) -> bool {
        self.key.is_empty() || self.key.ends_with('/')
    }

    /// This place as a folder, so that `logs` takes in `logs/a` but not `logs2`.
    pub fn folder(&self) -> Self {
        if self.is_folder() { self.clone() } else { self.with_key(format!("{}/", self.key)) }
    }

    pub fn with_key(&self, key: impl Into<String>) -> Self {
        Self { bucket: self.bucket.clone(), key: key.into() }
    }
}

impl FromStr for Location {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.strip_prefix("headrace://").unwrap_or(text);
        match text.split_once('/').unwrap_or((text, "")) {
            ("" | "." | "..", _) => {
                Err("write the bucket's name first, as in models/a.bin; a local path comes after it")
            }
            (bucket, key) => Ok(Self { bucket: bucket.into(), key: key.into() }),
        }
    }
}

/// Quoted and escaped, for messages.
impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", format!("{}/{}", self.bucket, self.key))
    }
}
