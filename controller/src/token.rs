//! `headrace token`.

use anyhow::Result;
use clap::{ArgGroup, Subcommand};
use headrace::{Client, Right, TokenInfo};
use serde_json::{Value, json};

use crate::{
    Outcome,
    output::Output,
    table::{or_dash, table},
};

const RIGHTS: [Right; 3] = [Right::Read, Right::Write, Right::Admin];

#[derive(Subcommand)]
pub enum Command {
    /// Create a token and print its secret, which cannot be shown again
    #[command(group = ArgGroup::new("rights").required(true).multiple(true))]
    Create {
        name: String,
        /// Buckets that it may read and list, separated by commas; '*' is every bucket
        #[arg(long, group = "rights", value_name = "BUCKETS", value_delimiter = ',')]
        read: Vec<String>,
        /// Buckets that it may also put to and delete from
        #[arg(long, group = "rights", value_name = "BUCKETS", value_delimiter = ',')]
        write: Vec<String>,
        /// Buckets that it may also create and remove; '*' adds nodes, drives and tokens
        #[arg(long, group = "rights", value_name = "BUCKETS", value_delimiter = ',')]
        admin: Vec<String>,
    },
    /// List the tokens and their rights
    Ls,
    /// Revoke a token, and end the sessions that were opened with it
    #[command(alias = "rm")]
    Revoke { name: String },
}

impl Command {
    pub async fn run(self, client: &Client, output: Output) -> Result<Outcome> {
        match self {
            Self::Create { name, read, write, admin } => {
                let mut rights = Vec::new();
                for (buckets, right) in [&read, &write, &admin].into_iter().zip(RIGHTS) {
                    let named = buckets.iter().map(|bucket| bucket.trim().trim_end_matches('/'));
                    rights.extend(named.filter(|bucket| !bucket.is_empty()).map(|bucket| (bucket, right)));
                }
                let secret = client.create_token(&name, &rights).await?;
                output.note(&format!("created token {name}; its secret is shown only this once"));
                output.show(&json!({ "name": name, "token": secret }), || format!("{secret}\n"))?;
            }
            Self::Ls => {
                let tokens = client.list_tokens().await?;
                let row = |token: &TokenInfo| {
                    let [read, write, admin] = buckets(token).map(|buckets| or_dash(Some(buckets.join(","))));
                    [token.name.clone(), read, write, admin]
                };
                let text = || table(["TOKEN", "READ", "WRITE", "ADMIN"], tokens.iter().map(row));
                output.show(&tokens.iter().map(to_json).collect(), text)?;
            }
            Self::Revoke { name } => {
                client.revoke_token(&name).await?;
                output.done(&json!({ "revoked": name }), &format!("revoked token {name}"))?;
            }
        }
        Ok(Outcome::Done)
    }
}

/// The buckets on which each of [`RIGHTS`] was granted.
fn buckets(token: &TokenInfo) -> [Vec<&str>; 3] {
    RIGHTS.map(|right| {
        token.rights.iter().filter(|(_, granted)| **granted == i32::from(right)).map(|(name, _)| &**name).collect()
    })
}

fn to_json(token: &TokenInfo) -> Value {
    let [read, write, admin] = buckets(token);
    json!({ "name": token.name, "read": read, "write": write, "admin": admin })
}
