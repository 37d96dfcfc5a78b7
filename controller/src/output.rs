//! Printing: results as text or JSON, messages, and progress bars.

use std::{
    borrow::Cow,
    io::{self, IsTerminal, Write},
    sync::LazyLock,
    time::{Duration, Instant},
};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::{Value, json};

use crate::Outcome;

const COUNTDOWN_LOG_PERIOD: Duration = Duration::from_secs(5);

/// Whoever read the output has had enough, which is no failure.
#[derive(Debug, thiserror::Error)]
#[error("the pipe was closed")]
pub struct ClosedPipe;

#[derive(Clone, Copy)]
pub struct Output {
    pub json: bool,
    pub quiet: bool,
}

impl Output {
    /// Prints what a command was asked to show.
    pub fn show(self, value: &Value, text: impl FnOnce() -> String) -> Result<()> {
        print(&if self.json { to_json(value) + "\n" } else { text() })
    }

    /// Says what a command has changed.
    pub fn done(self, value: &Value, summary: &str) -> Result<()> {
        self.note(summary);
        self.show(value, String::new)
    }

    /// Tells a person something that a script can do without.
    pub fn note(self, message: &str) {
        if !self.quiet && !self.json {
            eprint_line(&escape_lines(message));
        }
    }

    pub fn miss(self, message: &str) -> Outcome {
        self.alert("miss", message);
        Outcome::Miss
    }

    pub fn warn(self, message: &str) {
        self.alert("warning", message);
    }

    pub fn error(self, error: &anyhow::Error) {
        self.alert("error", &format!("{error:#}"));
    }

    fn alert(self, level: &str, message: &str) {
        eprint_line(&match self.json {
            true => to_json(&json!({ level: message })),
            false => format!("{level}: {}", escape_lines(message)),
        });
    }

    /// A bar that is drawn only on a terminal, and cleared when dropped.
    pub fn progress(self, template: &str, total: Option<u64>) -> ProgressBar {
        if self.quiet || !io::stderr().is_terminal() {
            return ProgressBar::hidden();
        }
        let style = ProgressStyle::with_template(template).expect("a valid template");
        let bar = total.map_or_else(ProgressBar::no_length, ProgressBar::new);
        let bar = bar.with_style(style).with_finish(ProgressFinish::AndClear);
        bar.enable_steady_tick(Duration::from_millis(100));
        bar
    }

    /// Shows how much of a long wait is left, and a message: as a bar on a terminal, and elsewhere as occasional lines.
    pub fn countdown(self) -> impl FnMut(u64, String) {
        let bar = self.progress("{wide_bar} {msg}", Some(1));
        let (mut most, mut logged) = (1, None::<Instant>);
        move |left, message| {
            if bar.is_hidden() && logged.is_none_or(|logged| logged.elapsed() >= COUNTDOWN_LOG_PERIOD) {
                logged = Some(Instant::now());
                self.note(&message);
            }
            most = left.max(most);
            bar.set_length(most);
            bar.set_position(most - left);
            bar.set_message(message);
        }
    }

    /// A bar that counts bytes.
    pub fn byte_progress(self, total: Option<u64>) -> ProgressBar {
        let template = match total {
            Some(_) => "{wide_bar} {bytes}/{total_bytes}  {bytes_per_sec}  {eta} left",
            None => "{spinner} {msg}  {bytes}  {bytes_per_sec}",
        };
        self.progress(template, total)
    }
}

pub fn print(text: &str) -> Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()).map_err(|error| unwritable("the output", error))
}

pub fn eprint_line(line: &str) {
    // There is nowhere left to report that this failed.
    let _ = io::stderr().write_all(format!("{line}\n").as_bytes());
}

pub fn unwritable(what: &str, error: io::Error) -> anyhow::Error {
    match error.kind() {
        io::ErrorKind::BrokenPipe => ClosedPipe.into(),
        _ => anyhow::Error::new(error).context(format!("cannot write {what}")),
    }
}

/// Text from elsewhere, for standard output: escaped on a terminal, and exact in a pipe.
pub fn printable(text: &str) -> Cow<'_, str> {
    static ON_TERMINAL: LazyLock<bool> = LazyLock::new(|| io::stdout().is_terminal());
    if *ON_TERMINAL { escape(text, |c| c.escape_default().to_string()) } else { text.into() }
}

pub fn to_json(value: &Value) -> String {
    escape(&value.to_string(), |c| format!("\\u{:04x}", u32::from(c))).into_owned()
}

fn escape_lines(text: &str) -> Cow<'_, str> {
    escape(text, |c| if c == '\n' { c.into() } else { c.escape_default().to_string() })
}

/// Replaces the characters that steer a terminal or reorder the text around them.
fn escape(text: &str, replacement: impl Fn(char) -> String) -> Cow<'_, str> {
    let steers = |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    if !text.contains(steers) {
        return text.into();
    }
    text.chars().map(|c| if steers(c) { replacement(c) } else { c.into() }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_holds_no_control_character_and_keeps_its_meaning() {
        let value = json!({ "key": "é\u{1b}[2J\u{9b}\u{7f}\u{202e}\n" });
        assert_eq!(to_json(&value), r#"{"key":"é\u001b[2J\u009b\u007f\u202e\n"}"#);
        assert_eq!(serde_json::from_str::<Value>(&to_json(&value)).unwrap(), value);
    }
}
