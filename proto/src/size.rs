//! Sizes as people type them, the same for every program.

use bytesize::ByteSize;

use crate::{Error, Result};

/// Reads `4096`, `10 GiB` or `10GB`. A lone letter, as in `4k`, is a power of two, as it is for `dd` and `fio`.
pub fn parse_size(text: &str) -> Result<u64> {
    let text = text.trim().to_lowercase();
    let binary = if text.ends_with(['k', 'm', 'g', 't', 'p']) { "ib" } else { "" };
    match format!("{text}{binary}").parse() {
        // The parser saturates.
        Ok(ByteSize(u64::MAX)) => Err(Error::invalid("the size is too large")),
        Ok(ByteSize(bytes)) => Ok(bytes),
        Err(_) => Err(Error::invalid("write a number of bytes, or a size such as 4KiB, 512M or 1.5TiB")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        let sizes =
            [("0", 0), ("4k", 4096), (" 10 GiB\r\n", 10 << 30), ("10G", 10 << 30), ("1.5Mi", 3 << 19), ("2kB", 2000)];
        for (text, bytes) in sizes {
            assert_eq!(parse_size(text), Ok(bytes), "{text}");
        }
        for wrong in ["", "-1", "G", "ten", "1,5G", "10 gigs", "99999999999999999999"] {
            assert!(parse_size(wrong).is_err(), "{wrong}");
        }
    }
}
