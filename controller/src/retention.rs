//! `headrace warm`, `pin`, `unpin` and `evict`.

use std::{cell::Cell, collections::BTreeMap, path::PathBuf};

use anyhow::{Result, anyhow};
use clap::Args;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use headrace::{Bucket, CHUNK_BYTES, Client, Kind, ListOptions, Selection};
use serde_json::json;
use tokio::sync::Semaphore;

use crate::{
    Outcome,
    location::Location,
    manifest,
    output::Output,
    tally::{Fate, Tally},
    units,
};

/// Chunks that are asked for at once. More would only wait at their nodes, past their deadline.
const CHUNKS_PER_NODE: usize = 32;
const MAX_CHUNKS_IN_FLIGHT: usize = 1024;

#[derive(Args)]
pub struct Objects {
    /// Every key that starts with this. With --manifest, the folder that its keys are in
    #[arg(value_name = "BUCKET/PREFIX", required_unless_present = "manifest")]
    place: Option<Location>,
    /// A file with a key on each line, or - for standard input. Without BUCKET, each line is BUCKET/KEY
    #[arg(long, value_name = "FILE")]
    manifest: Option<PathBuf>,
}

#[derive(Args)]
pub struct Warm {
    #[command(flatten)]
    pub objects: Objects,
    /// Also keep them from being evicted
    #[arg(long)]
    pub pin: bool,
}

impl Objects {
    pub async fn warm(self, client: &Client, pin: bool, output: Output) -> Result<Outcome> {
        let selections = self.select()?;
        let nodes = client.status().await?;
        let in_flight = (nodes.len() * CHUNKS_PER_NODE).min(MAX_CHUNKS_IN_FLIGHT);
        let tally = Tally::new(output, output.byte_progress(None));
        let mut held_bytes = 0;
        for (name, selection) in selections {
            let (bucket, place) = (client.bucket(&name), Location { bucket: name, key: String::new() });
            let quota_bytes = bucket.info().await?.quota_bytes.unwrap_or(u64::MAX);
            let (slots, total_bytes) = (Semaphore::new(in_flight), Cell::new(0));
            let run =
                Run { bucket, place, pin, tally: &tally, slots, in_flight, total_bytes, is_full: Cell::new(false) };
            let result = run.all(selection).await;
            held_bytes += run.total_bytes.get();
            if let Err(error) = result {
                tally.fail(&error);
                break;
            }
            let room_bytes = quota_bytes.min(nodes.iter().map(|node| node.member.capacity_bytes).sum());
            if run.total_bytes.get() > room_bytes {
                let [total, room] = [run.total_bytes.get(), room_bytes].map(units::size);
                tally.warn(&format!("{total} do not fit the bucket's {room}, so the first objects are gone again"));
            }
        }
        if pin { tally.finish_pinning(held_bytes) } else { tally.finish("warmed") }
    }

    pub async fn release(self, client: &Client, evict: bool, output: Output) -> Result<Outcome> {
        let (mut objects, mut bytes) = (0, 0);
        for (name, selection) in self.select()? {
            let bucket = client.bucket(&name);
            let released = if evict { bucket.evict(&selection).await? } else { bucket.unpin(&selection).await? };
            (objects, bytes) = (objects + released.objects, bytes + released.bytes);
        }
        let verb = if evict { "evicted" } else { "unpinned" };
        let summary = format!("{verb} {}, {}", units::count(objects, "object"), units::size(bytes));
        output.done(&json!({ "objects": objects, "bytes": bytes }), &summary).map(|()| Outcome::Done)
    }

    /// By bucket.
    fn select(self) -> Result<Vec<(String, Selection)>> {
        let Some(path) = self.manifest else {
            return Ok(self.place.map(|place| (place.bucket, Selection::Prefix(place.key))).into_iter().collect());
        };
        let mut keys: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for line in manifest::read(&path)? {
            let object = match &self.place {
                Some(place) => place.with_key(place.folder().key + &line),
                None => line.parse().ok().filter(|object: &Location| !object.key.is_empty()).ok_or_else(|| {
                    anyhow!("the manifest's line {line:?} is not BUCKET/KEY; name the bucket before --manifest")
                })?,
            };
            keys.entry(object.bucket).or_default().push(object.key);
        }
        Ok(keys.into_iter().map(|(bucket, keys)| (bucket, Selection::Keys(keys))).collect())
    }
}

/// The warming of one bucket.
struct Run<'a> {
    bucket: Bucket,
    place: Location,
    pin: bool,
    tally: &'a Tally,
    /// One for each chunk in flight.
    slots: Semaphore,
    in_flight: usize,
    total_bytes: Cell<u64>,
    /// No more objects are started, and those under way finish, so that none is left half pinned.
    is_full: Cell<bool>,
}

impl Run<'_> {
    async fn all(&self, selection: Selection) -> Result<()> {
        let prefix = match selection {
            Selection::Keys(keys) => {
                return self.each(stream::iter(keys).map(Ok)).await;
            }
            Selection::Prefix(prefix) => self.place.with_key(prefix),
        };
        // Not every origin lists the key that equals the prefix, and a plain web server lists nothing at all.
        let is_object = !prefix.is_folder() && self.bucket.exists(&prefix.key).await?;
        if is_object {
            self.one(prefix.key.clone()).await?;
            if self.bucket.info().await?.origin.is_some_and(|origin| origin.starts_with("http")) {
                return Ok(());
            }
        }
        let mut found = is_object;
        let keys = self.bucket.list(ListOptions::default().prefix(&prefix.key)).map_ok(|entry| entry.name);
        let keys = keys.try_filter(|key| std::future::ready(*key != prefix.key)).inspect_ok(|_| found = true);
        self.each(keys.err_into()).await?;
        if !found && !prefix.key.is_empty() {
            self.tally.miss(&format!("no key starts with {prefix}"));
        }
        Ok(())
    }

    async fn each(&self, keys: impl Stream<Item = Result<String>>) -> Result<()> {
        let keys = keys.take_while(|_| std::future::ready(!self.is_full.get()));
        keys.try_for_each_concurrent(self.in_flight, |key| self.one(key)).await?;
        if self.is_full.get() {
            self.tally.warn("there is no more room, so any remaining objects were left out");
        }
        Ok(())
    }

    /// Fails only where no other object would fare better.
    async fn one(&self, key: String) -> Result<()> {
        let bar = &self.tally.bar;
        let warm = async {
            let Some(object) = self.bucket.open(&key).await? else { return Ok(None) };
            let chunks = object.size().div_ceil(CHUNK_BYTES as u64).min(self.in_flight as u64 / 2);
            let _slots = self.slots.acquire_many(chunks as u32).await;
            object.warm(self.pin, |bytes| bar.inc(bytes)).await
        };
        let fate = match warm.await {
            Ok(None) => Ok(Fate::Missed),
            Ok(Some(warmed)) => {
                self.total_bytes.update(|total| total + warmed.head.size);
                Ok(if warmed.fetched_bytes > 0 || self.pin { Fate::Done(warmed.fetched_bytes) } else { Fate::Kept })
            }
            Err(error) if error.kind() == Kind::Full => {
                self.is_full.set(true);
                Err(error.into())
            }
            Err(error) => Err(error.into()),
        };
        self.tally.record(&self.place, &key, fate)
    }
}
