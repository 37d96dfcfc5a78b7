//! Writes the control characters of a listing's keys as XML references, as S3 does.
//!
//! s3s refuses most of them, leaves `\r` bare for a parser to read as `\n`, and would escape a reference's `&`. So the
//! references pass through it with a mark in that place.

use s3s::Body;

/// XML does not allow this character either, so a key's own becomes a reference too.
const MARK: char = '\u{ffff}';

pub fn mark(text: &str) -> String {
    let mut marked = String::with_capacity(text.len());
    for c in text.chars() {
        if c == MARK || (c < ' ' && !matches!(c, '\t' | '\n')) {
            marked += &format!("{MARK}#x{:x};", u32::from(c));
        } else {
            marked.push(c);
        }
    }
    marked
}

/// Objects pass untouched, because they are streams.
pub fn unmark(body: Body) -> Body {
    let Some(bytes) = body.bytes() else { return body };
    match str::from_utf8(&bytes) {
        Ok(xml) if xml.contains(MARK) => xml.replace(&format!("{MARK}#x"), "&#x").into(),
        _ => body,
    }
}
