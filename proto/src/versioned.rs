//! The form of what a cluster stores, and of what its nodes tell each other: a version byte, then postcard.

use serde::{Serialize, de::DeserializeOwned};

#[derive(Debug, PartialEq, Eq)]
pub enum Unreadable {
    /// The version that the bytes have.
    Version(u8),
    Damaged,
}

pub fn encode(version: u8, value: &impl Serialize) -> Vec<u8> {
    let mut bytes = vec![version];
    postcard::to_extend(value, &mut bytes).expect("plain data always encodes");
    bytes
}

pub fn decode<T: DeserializeOwned>(version: u8, bytes: &[u8]) -> Result<T, Unreadable> {
    let (&found, body) = bytes.split_first().ok_or(Unreadable::Damaged)?;
    if found != version {
        return Err(Unreadable::Version(found));
    }
    postcard::from_bytes_exact(body).map_err(|_| Unreadable::Damaged)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_value_of_the_same_version_is_read() {
        assert_eq!(decode(1, &encode(1, &300u64)), Ok(300u64));
        assert_eq!(decode::<u64>(1, &[2, 7]), Err(Unreadable::Version(2)));
        for damaged in [&[][..], &[1], &[1, 7, 0]] {
            assert_eq!(decode::<u64>(1, damaged), Err(Unreadable::Damaged));
        }
    }
}
