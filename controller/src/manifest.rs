//! A list of keys, one to a line.

use std::{io::Read, path::Path};

use anyhow::{Context, Result, bail};

/// `-` is standard input.
pub fn read(path: &Path) -> Result<Vec<String>> {
    let mut bytes = Vec::new();
    match path == Path::new("-") {
        true => std::io::stdin().read_to_end(&mut bytes).map(drop),
        false => std::fs::read(path).map(|all| bytes = all),
    }
    .with_context(|| format!("cannot read the manifest {path:?}"))?;
    parse(&bytes).with_context(|| format!("cannot use the manifest {path:?}"))
}

fn parse(bytes: &[u8]) -> Result<Vec<String>> {
    // This follows a byte-order mark, so it reads the UTF-16 that PowerShell writes too.
    let (text, _, is_damaged) = encoding_rs::UTF_8.decode(bytes);
    let is_unreadable = |line: &str| line.contains('\0') || (is_damaged && line.contains(char::REPLACEMENT_CHARACTER));
    if let Some(index) = text.lines().position(is_unreadable) {
        bail!("line {} is not UTF-8 text; save the file as UTF-8", index + 1);
    }
    // Manifests that were joined have a mark in the middle, and `find .` starts each name with `./`.
    let lines =
        text.split(['\n', '\r']).map(|line| line.trim_start_matches('\u{feff}').trim().trim_start_matches("./"));
    let keys: Vec<_> = lines.filter(|line| !line.is_empty()).map(String::from).collect();
    if keys.is_empty() {
        bail!("it names no key; write one to a line");
    }
    Ok(keys)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn manifests_are_read_as_people_save_them() {
        let utf16: Vec<u8> = "\u{feff}a b\r\nc/é\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
        let texts = ["a b\nc/é", "\u{feff}a b\r\n\r\n \r\nc/é\r\n", "a b\rc/é\r", "./a b \n\u{feff}\tc/é\n\n"];
        for bytes in texts.map(str::as_bytes).into_iter().chain([&utf16[..]]) {
            assert_eq!(parse(bytes).unwrap(), ["a b", "c/é"]);
        }
        assert!(parse(b"a\nc/\xe9\n").unwrap_err().to_string().contains("line 2"));
        assert!(parse(b"\r\n").is_err());
    }
}
