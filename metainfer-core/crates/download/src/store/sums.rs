//! A `SHA256SUMS` file beside a model's files, which gives checksums where a store has none.

use std::collections::BTreeMap;

use crate::checksum::{Algorithm, Checksum};

pub(super) const SUMS_FILE: &str = "SHA256SUMS";

/// Parses the output of `sha256sum`, with or without `--tag`.
pub(super) fn parse(bytes: &[u8]) -> Result<BTreeMap<String, Checksum>, String> {
    let text = metainfer_util::text::decode(bytes).map_err(|error| error.to_string())?;
    let mut sums = BTreeMap::new();
    for (index, line) in text.lines().map(str::trim).enumerate() {
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let tagged = line.strip_prefix("SHA256 (").and_then(|rest| rest.rsplit_once(") = "));
        let plain = || line.split_once([' ', '\t']).map(|(sum, name)| (name.trim_start_matches([' ', '*']), sum));
        let (name, sum) = (tagged.or_else(plain))
            .and_then(|(name, sum)| Some((name, Checksum::from_hex(Algorithm::Sha256, sum)?)))
            .ok_or_else(|| format!("line {} is not a SHA-256 and a file's name", index + 1))?;
        sums.insert(name.trim_start_matches("./").to_owned(), sum);
    }
    // `sha256sum * > SHA256SUMS` can list the file that it is writing.
    sums.remove(SUMS_FILE);
    Ok(sums)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_all_sha256sum_output_formats() {
        let (sum, upper) = ("ab".repeat(32), "AB".repeat(32));
        let text =
            format!("\u{feff}{sum}  a b\r\n\r\n# note\n{upper} *./c/d\nSHA256 (e (1)) = {sum}\n{sum}  ./SHA256SUMS");
        let sums = parse(text.as_bytes()).unwrap();
        assert_eq!(sums.keys().collect::<Vec<_>>(), ["a b", "c/d", "e (1)"]);
        assert!(sums.values().all(|checksum| checksum.hex == sum));
        assert!(parse(format!("{sum}  a\nabcd  b").as_bytes()).unwrap_err().contains("line 2"));
        assert!(parse(b"\xff\xfea\0").unwrap_err().contains("UTF-8"));
    }
}
