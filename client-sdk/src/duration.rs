//! Durations as people type them, the same for every program.

use std::time::Duration;

use headrace_proto::{Error, Result};

/// Reads `500ms`, `1h 30m` or `1.5 hours`, in either case.
pub fn parse_duration(text: &str) -> Result<Duration> {
    // Lower case makes `5M` five minutes, where the parser would read five months.
    humantime::parse_duration(&text.trim().to_lowercase())
        .map_err(|_| Error::invalid("write a number and a unit, as in 500ms, 30s, 15m, 24h or 7d"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_read_as_people_type_them() {
        for (text, seconds) in [("24H", 86_400), (" 1h 30m\r\n", 5400), ("5M", 300), ("1.5 hours", 5400)] {
            assert_eq!(parse_duration(text), Ok(Duration::from_secs(seconds)), "{text}");
        }
        for wrong in ["", "30", "-1s", "soon"] {
            assert!(parse_duration(wrong).is_err(), "{wrong}");
        }
    }
}
