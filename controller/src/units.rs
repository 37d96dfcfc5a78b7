//! Sizes, durations and times, as people type and read them.

use std::time::{Duration, UNIX_EPOCH};

use bytesize::ByteSize;

/// The last moment that RFC 3339 can express.
const END_OF_YEAR_9999_MS: u64 = 253_402_300_799_000;

/// Settings are kept in milliseconds, where 0 means none.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let duration = headrace::parse_duration(text).map_err(|error| error.to_string())?;
    if duration < Duration::from_millis(1) { Err("it must be at least 1ms".into()) } else { Ok(duration) }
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
    fn any_time_can_be_shown() {
        assert_eq!(time(u64::MAX), "9999-12-31T23:59:59Z");
    }
}
