//! Sizes, durations and times, as people type and read them.

use std::time::{Duration, UNIX_EPOCH};

use bytesize::ByteSize;

/// The last moment that RFC 3339 can express.
const END_OF_YEAR_9999_MS: u64 = 253_402_300_799_000;

pub fn parse_duration(text: &str) -> Result<Duration, String> {
    // Lower case makes `5M` five minutes, where the parser would read five months.
    match humantime::parse_duration(&text.trim().to_lowercase()) {
        Ok(duration) if duration >= Duration::from_millis(1) => Ok(duration),
        Ok(_) => Err("it must be at least 1ms".into()),
        Err(_) => Err("write a number and a unit, as in 500ms, 30s, 15m, 24h or 7d".into()),
    }
}

pub fn size(bytes: u64) -> String {
    ByteSize(bytes).display().iec().to_string()
}

pub fn duration(ms: u64) -> String {
    humantime::format_duration(Duration::from_millis(ms)).to_string()
}

pub fn time(unix_ms: u64) -> String {
    let time = UNIX_EPOCH + Duration::from_millis(unix_ms.min(END_OF_YEAR_9999_MS));
    humantime::format_rfc3339_seconds(time).to_string()
}

/// Enough of a random id to name it in a command.
pub fn short_id(id: &str) -> String {
    id.chars().take(8).collect()
}

/// "1 object", "2 objects".
pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_read_as_people_type_them() {
        for (text, seconds) in [("24H", 86_400), (" 1h 30m\r\n", 5400), ("5M", 300), ("1.5 hours", 5400)] {
            assert_eq!(parse_duration(text), Ok(Duration::from_secs(seconds)), "{text}");
        }
        for wrong in ["", "30", "0s", "-1s", "soon"] {
            assert!(parse_duration(wrong).is_err(), "{wrong}");
        }
    }

    #[test]
    fn any_time_can_be_shown() {
        assert_eq!(time(u64::MAX), "9999-12-31T23:59:59Z");
    }
}
