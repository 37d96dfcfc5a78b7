//! Durations as people type them, the same for every program.

use std::time::Duration;

use headrace_proto::{Error, Result};

/// Reads `500ms`, `1h 30m` or `1.5 hours`, in either case. `1M` is refused.
pub fn parse_duration(text: &str) -> Result<Duration> {
    if text.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "M") {
        return Err(Error::invalid("M could mean minutes or months; write m or min, or days as in 30d"));
    }
    humantime::parse_duration(&text.trim().to_lowercase())
        .map_err(|_| Error::invalid("write a number and a unit, as in 500ms, 30s, 15m, 24h or 7d"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_read_as_people_type_them() {
        for (text, seconds) in [("24H", 86_400), (" 1h 30m\r\n", 5400), ("5MIN", 300), ("1.5 hours", 5400)] {
            assert_eq!(parse_duration(text), Ok(Duration::from_secs(seconds)), "{text}");
        }
        for wrong in ["", "30", "-1s", "soon", "1M", "1H 30M"] {
            assert!(parse_duration(wrong).is_err(), "{wrong}");
        }
    }
}
