//! `headrace bucket`.

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Subcommand;
use headrace::{BucketInfo, Client, Kind, ListOptions};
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

impl Command {
    pub async fn run(self, client: &Client, output: Output) -> Result<Outcome> {
        match self {
            Self::Create { name, immutable, quota, ttl } => {
                ensure!(quota != Some(0), "a quota of 0 would hold nothing; leave --quota out for no limit");
                let ttl_ms = ttl.map(|ttl| ttl.as_millis().try_into().unwrap_or(u64::MAX));
                let settings = BucketInfo { name, immutable, quota_bytes: quota, ttl_ms, ..Default::default() };
                let bucket = client.create_bucket(settings).await?;
                output.done(&to_json(&bucket), &format!("created bucket {}", bucket.name))?;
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
            or_dash(bucket.origin.clone()),
        ]
    };
    let text = || table(["BUCKET", "IMMUTABLE", "QUOTA", "TTL", "ORIGIN"], buckets.iter().map(row));
    output.show(&buckets.iter().map(to_json).collect(), text)?;
    Ok(Outcome::Done)
}

async fn is_empty(client: &Client, name: &str) -> Result<bool> {
    match client.bucket(name).list_page(&ListOptions::default().page_size(1)).await {
        Ok(page) => Ok(page.entries.is_empty()),
        Err(error) if matches!(error.kind(), Kind::Unavailable | Kind::TimedOut | Kind::Origin) => {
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
