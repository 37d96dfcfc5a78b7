//! The log, on standard error.

use std::io::{IsTerminal, stderr};

use clap::ValueEnum;
use tracing_subscriber::{EnvFilter, filter::LevelFilter};

#[derive(Clone, Copy, ValueEnum)]
pub enum LogFormat {
    Text,
    /// One object on each line
    Json,
}

/// Parses `--log`. The library would take a mistyped level for the name of a module, and so turn the log off.
pub fn filter(text: &str) -> Result<String, String> {
    let parts: Vec<_> = text.split(',').map(str::trim).collect();
    let is_plain = |part: &&str| part.contains('=') || (!part.is_empty() && part.parse::<LevelFilter>().is_ok());
    let filter =
        Some(parts.join(",")).filter(|filter| parts.iter().all(is_plain) && EnvFilter::try_new(filter).is_ok());
    filter
        .ok_or("expected off, error, warn, info, debug or trace, or a list such as `info,headrace_store=debug`".into())
}

impl LogFormat {
    pub fn start(self, filter: &str) {
        let filter = EnvFilter::builder().parse_lossy(filter);
        let log = tracing_subscriber::fmt().with_env_filter(filter).with_writer(stderr);
        match self {
            Self::Text => log.with_ansi(stderr().is_terminal()).init(),
            Self::Json => log.json().flatten_event(true).init(),
        }
    }

    /// Says why the node ends.
    pub fn fail(self, error: &anyhow::Error) {
        match self {
            Self::Text => eprintln!("error: {error:#}"),
            Self::Json => tracing::error!("{error:#}"),
        }
    }
}
