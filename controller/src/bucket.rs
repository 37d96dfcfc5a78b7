//! `headrace bucket`.

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{ArgGroup, Subcommand, ValueEnum};
use headrace::{BucketChange, BucketInfo, Client, Kind, ListOptions};
use serde_json::{Value, json};

use crate::{
    Outcome,
    output::Output,
    table::{or_dash, table},
    units,
};

#[derive(Subcommand)]
pub enum Command {
    /// Create a bucket
    Create {
        name: String,
        /// A key always means the same bytes, as with content hashes. Faster, and writable while a node is away
        #[arg(long)]
        immutable: bool,
        /// The bucket's share of the drives, such as 10TiB
        #[arg(long, value_name = "SIZE", value_parser = headrace::parse_size)]
        quota: Option<u64>,
        /// How long an object lives unless its put says otherwise, such as 24h
        #[arg(long, value_name = "DURATION", value_parser = units::parse_duration)]
        ttl: Option<Duration>,
        /// Fill the bucket from s3://BUCKET/PREFIX, gs://, az://, http(s):// or file://, with the nodes' credentials
        #[arg(long, value_name = "URL")]
        origin: Option<String>,
        /// The server of an s3:// origin, such as http://minio:9000
        #[arg(long, value_name = "URL", requires = "origin")]
        origin_endpoint: Option<String>,
        /// Trust a check against the origin for this long, in place of checking on each open
        #[arg(long, value_name = "DURATION", value_parser = units::parse_duration, requires = "origin", conflicts_with = "immutable")]
        revalidate: Option<Duration>,
        /// What a full bucket does with a new object
        #[arg(long, value_enum, ignore_case = true, default_value = "evict")]
        when_full: WhenFull,
    },
    /// Change a bucket's settings while it is in use
    #[command(group = ArgGroup::new("settings").required(true).multiple(true), alias = "update")]
    Set {
        name: String,
        /// The bucket's share of the drives, or none
        #[arg(long, group = "settings", value_name = "SIZE", value_parser = or_none(parse_quota))]
        quota: Option<u64>,
        /// How long objects that are stored from now on live, or none
        #[arg(long, group = "settings", value_name = "DURATION", value_parser = or_none(parse_ms))]
        ttl: Option<u64>,
        /// How long a check against the origin holds, or none to check on each open
        #[arg(long, group = "settings", value_name = "DURATION", value_parser = or_none(parse_ms))]
        revalidate: Option<u64>,
        /// What a full bucket does with a new object
        #[arg(long, group = "settings", value_enum, ignore_case = true)]
        when_full: Option<WhenFull>,
    },
    /// List the buckets and their settings
    Ls,
    /// Remove a bucket
    Rm {
        name: String,
        /// Remove it even if it holds objects
        #[arg(short, long, short_alias = 'r')]
        force: bool,
    },
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum WhenFull {
    /// Make room for it
    Evict,
    /// Keep what it has: serve a miss without storing it, and refuse a put. Best for epochs over more than fits
    Keep,
}

impl Command {
    pub async fn run(self, client: &Client, output: Output) -> Result<Outcome> {
        match self {
            Self::Create { name, immutable, quota, ttl, origin, origin_endpoint, revalidate, when_full } => {
                ensure!(quota != Some(0), "a quota of 0 would hold nothing; leave --quota out for no limit");
                let settings = BucketInfo {
                    name,
                    immutable,
                    quota_bytes: quota,
                    ttl_ms: ttl.map(to_ms),
                    origin,
                    origin_endpoint,
                    revalidate_ms: revalidate.map(to_ms),
                    keep_when_full: when_full == WhenFull::Keep,
                    ..Default::default()
                };
                report(output, "created", &client.create_bucket(settings).await?)?;
            }
            Self::Set { name, quota, ttl, revalidate, when_full } => {
                let keep_when_full = when_full.map(|when_full| when_full == WhenFull::Keep);
                let change =
                    BucketChange { name, quota_bytes: quota, ttl_ms: ttl, revalidate_ms: revalidate, keep_when_full };
                report(output, "changed", &client.update_bucket(&change).await?)?;
            }
            Self::Ls => return list(client, output).await,
            Self::Rm { name, force } => {
                let name = name.trim_end_matches('/');
                ensure!(
                    force || is_empty(client, name).await?,
                    "bucket {name} holds objects; add --force to remove them with it"
                );
                client.remove_bucket(name).await?;
                output.done(&json!({ "removed": name }), &format!("removed bucket {name}"))?;
            }
        }
        Ok(Outcome::Done)
    }
}

pub async fn list(client: &Client, output: Output) -> Result<Outcome> {
    let buckets = client.list_buckets().await?;
    let row = |bucket: &BucketInfo| {
        [
            bucket.name.clone(),
            if bucket.immutable { "yes" } else { "no" }.into(),
            or_dash(bucket.quota_bytes.map(units::size)),
            or_dash(bucket.ttl_ms.map(units::duration)),
            if bucket.keep_when_full { "keep" } else { "evict" }.into(),
            or_dash(bucket.revalidate_ms.map(units::duration)),
            or_dash(bucket.origin.clone()),
        ]
    };
    let text =
        || table(["BUCKET", "IMMUTABLE", "QUOTA", "TTL", "WHEN FULL", "REVALIDATE", "ORIGIN"], buckets.iter().map(row));
    output.show(&buckets.iter().map(to_json).collect(), text)?;
    Ok(Outcome::Done)
}

async fn is_empty(client: &Client, name: &str) -> Result<bool> {
    let bucket = client.bucket(name);
    // A read-through bucket holds only copies.
    if bucket.info().await?.origin.is_some() {
        return Ok(true);
    }
    match bucket.list_page(&ListOptions::default().page_size(1)).await {
        Ok(page) => Ok(page.entries.is_empty()),
        Err(error) if matches!(error.kind(), Kind::Unavailable | Kind::TimedOut) => {
            Err(anyhow::Error::new(error)
                .context("cannot tell whether the bucket is empty (--force removes it anyway)"))
        }
        Err(error) => Err(error.into()),
    }
}

fn to_json(bucket: &BucketInfo) -> Value {
    let mut value = json!(bucket);
    // Many readers of JSON would round a 64-bit number.
    value["id"] = bucket.bucket_id().to_string().into();
    value
}

fn report(output: Output, verb: &str, bucket: &BucketInfo) -> Result<()> {
    let freshness = match bucket.revalidate_ms.map(units::duration) {
        _ if !bucket.policy().has_origin() => String::new(),
        _ if bucket.immutable => {
            "; a cached object is not checked again, so a change at the origin goes unnoticed".into()
        }
        Some(period) => format!("; a change at the origin may go unnoticed for up to {period}"),
        None => "; each open checks the origin, which --revalidate or --immutable would save".into(),
    };
    output.done(&to_json(bucket), &format!("{verb} bucket {}{freshness}", bucket.name))
}

/// Reads `none` as 0, which removes a setting.
fn or_none(parse: fn(&str) -> Result<u64, String>) -> impl Fn(&str) -> Result<u64, String> + Clone {
    move |text| match text.trim().eq_ignore_ascii_case("none") {
        true => Ok(0),
        false => parse(text).map_err(|problem| format!("{problem}; or write none")),
    }
}

fn parse_quota(text: &str) -> Result<u64, String> {
    let bytes = headrace::parse_size(text).map_err(|error| error.to_string())?;
    Some(bytes).filter(|&bytes| bytes > 0).ok_or("a quota of 0 would hold nothing".into())
}

fn parse_ms(text: &str) -> Result<u64, String> {
    units::parse_duration(text).map(to_ms)
}

fn to_ms(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}
