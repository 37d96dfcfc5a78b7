//! `headrace stat`, `ls` and `rm`: the commands on objects that move no payload.

use anyhow::Result;
use clap::Args;
use futures::{StreamExt, TryStreamExt, stream};
use headrace::{Bucket, Client, Entry, Head, ListOptions};
use serde_json::{Value, json};

use crate::{
    Outcome, bucket,
    location::Location,
    output::{self, Output, printable},
    tally::{Fate, Tally},
    units,
};

/// How many entries are printed, or keys deleted, at a time.
const PAGE_ENTRIES: usize = 1000;
const DELETE_PAGES_IN_FLIGHT: usize = 4;

#[derive(Args)]
pub struct Stat {
    #[arg(value_name = "BUCKET/KEY")]
    object: Location,
}

impl Stat {
    pub async fn run(self, client: &Client, output: Output) -> Result<Outcome> {
        let key = self.object.object_key()?;
        let Some(head) = client.bucket(&self.object.bucket).stat(key).await? else {
            output.show(&Value::Null, String::new)?;
            return Ok(output.miss(&format!("there is no object {}", self.object)));
        };
        let fields = [
            ("key", printable(key).into_owned()),
            ("size", format!("{} ({})", head.size, units::size(head.size))),
            ("version", head.version.to_string()),
            ("crc64nvme", format!("{:016x}", head.checksum)),
            ("written", units::time(head.written_ms)),
            ("expires", if head.expires_ms == 0 { "never".into() } else { units::time(head.expires_ms) }),
            ("pinned", if head.pinned { "yes" } else { "no" }.into()),
        ];
        output.show(&to_json(key, &head), || fields.map(|(name, value)| format!("{name:11}{value}\n")).concat())?;
        Ok(Outcome::Done)
    }
}

#[derive(Args)]
pub struct List {
    /// A folder or, if there is none of that name, the start of any key. Leave it out to list the buckets
    #[arg(value_name = "BUCKET[/FOLDER]")]
    place: Option<Location>,
    /// List every object in the folders below, too
    #[arg(short, long, requires = "place")]
    recursive: bool,
    /// Take the name as the start of any key, even if it is a folder
    #[arg(long, requires = "place")]
    prefix: bool,
    /// List only what sorts after this key
    #[arg(long, value_name = "KEY", requires = "place")]
    start_after: Option<String>,
}

impl List {
    pub async fn run(self, client: &Client, output: Output) -> Result<Outcome> {
        let Some(mut place) = self.place else { return bucket::list(client, output).await };
        let bucket = client.bucket(&place.bucket);
        if !self.prefix && !place.is_folder() && holds_any(&bucket, &place.folder().key).await? {
            place = place.folder();
        }
        let options = ListOptions::default()
            .prefix(&place.key)
            .delimiter(if self.recursive { "" } else { "/" })
            .start_after(self.start_after.unwrap_or_default());
        let mut pages = bucket.list(options).ready_chunks(PAGE_ENTRIES);
        let mut found = false;
        while let Some(page) = pages.next().await {
            let mut text = String::new();
            for entry in page {
                let entry = entry?;
                text += &if output.json { json_element(&entry, found) } else { line(&entry) };
                found = true;
            }
            output::print(&text)?;
        }
        if output.json {
            output::print(if found { "\n]\n" } else { "[]\n" })?;
        }
        Ok(match found || place.key.is_empty() {
            true => Outcome::Done,
            false => output.miss(&format!("no key starts with {place}")),
        })
    }
}

async fn holds_any(bucket: &Bucket, prefix: &str) -> Result<bool> {
    Ok(bucket.list(ListOptions::default().prefix(prefix).page_size(1)).try_next().await?.is_some())
}

fn line(Entry { name, head, .. }: &Entry) -> String {
    let (written, size) = match head {
        Some(head) => (units::time(head.written_ms), head.size.to_string()),
        None => ("-".into(), "folder".into()),
    };
    format!("{written:20} {size:>13}  {}\n", printable(name))
}

/// A listing can outgrow memory, so its array is printed an element at a time.
fn json_element(Entry { name, head, .. }: &Entry, follows_another: bool) -> String {
    let value = head.map_or_else(|| json!({ "folder": name }), |head| to_json(name, &head));
    format!("{}\n{}", if follows_another { ',' } else { '[' }, output::to_json(&value))
}

fn to_json(key: &str, head: &Head) -> Value {
    json!({
        "key": key,
        "size": head.size,
        "version": head.version.to_string(),
        "crc64nvme": format!("{:016x}", head.checksum),
        "written_ms": head.written_ms,
        "expires_ms": (head.expires_ms != 0).then_some(head.expires_ms),
        "pinned": head.pinned,
    })
}

#[derive(Args)]
pub struct Remove {
    #[arg(value_name = "BUCKET/KEY", required = true)]
    places: Vec<Location>,
    /// Remove everything in these folders
    #[arg(short, long)]
    recursive: bool,
    /// With -r, take each name as the start of any key
    #[arg(long, requires = "recursive")]
    prefix: bool,
}

impl Remove {
    pub async fn run(self, client: &Client, output: Output) -> Result<Outcome> {
        if !self.recursive {
            self.places.iter().try_for_each(|place| place.object_key().map(drop))?;
        }
        let tally = Tally::new(output, output.progress("{spinner} {msg}", None));
        for place in &self.places {
            let bucket = client.bucket(&place.bucket);
            if !self.recursive {
                tally.record(place, &place.key, fate(bucket.delete(&place.key).await, Fate::Missed))?;
                continue;
            }
            let place = if self.prefix { place.clone() } else { place.folder() };
            if !remove_all(&bucket, &place, &tally).await? {
                tally.count_nothing_under(&place);
            }
        }
        tally.finish("removed")
    }
}

/// Returns whether there was anything to remove.
async fn remove_all(bucket: &Bucket, place: &Location, tally: &Tally) -> Result<bool> {
    bucket.info().await?.check_writable()?;
    let mut found = false;
    let pages = bucket.list(ListOptions::default().prefix(&place.key)).map_ok(|entry| entry.name);
    let pages = pages.try_chunks(PAGE_ENTRIES).map_err(|stream::TryChunksError(_, error)| error.into());
    let remove = |keys: Vec<String>| async move {
        let mut results = keys.iter().zip(bucket.delete_many(&keys).await);
        // An object that expired since it was listed is just as gone.
        results.try_for_each(|(key, existed)| tally.record(place, key, fate(existed, Fate::Done(0))))
    };
    pages.inspect_ok(|_| found = true).try_for_each_concurrent(DELETE_PAGES_IN_FLIGHT, remove).await?;
    Ok(found)
}

fn fate(existed: headrace::Result<bool>, if_absent: Fate) -> Result<Fate> {
    Ok(if existed? { Fate::Done(0) } else { if_absent })
}
