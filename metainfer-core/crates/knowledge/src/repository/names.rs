//! Names from outside as path components, and which paths the repository may hold.

use gix::validate::path::component;
use sha2::{Digest, Sha256};

/// In bytes. Three names, their separators and an extension fit in one file name on any file system.
const MAX_NAME_BYTES: usize = 64;
const MAX_COMPONENT_BYTES: usize = 230;
const MAX_PATH_BYTES: usize = 1024;

/// One path component from any text. A plain name stays as it is. Any other gets a readable stem, `~` and a hash,
/// so distinct texts stay distinct. The result never holds `+`, which can therefore join names.
pub fn to_safe_name(text: &str) -> String {
    let is_word = |c: char| c.is_alphanumeric() || c == '_';
    let plain = text.len() <= MAX_NAME_BYTES
        && text.starts_with(is_word)
        && !text.ends_with('.')
        && text.chars().all(|c| is_word(c) || matches!(c, '-' | '.'))
        && is_portable(text);
    if plain {
        return text.into();
    }
    let hash = compute_short_hash(text);
    let words: Vec<_> = text.split(|c| !is_word(c)).filter(|word| !word.is_empty()).collect();
    let stem = if words.is_empty() { "_".into() } else { words.join("-") };
    format!("{}~{hash}", &stem[..stem.floor_char_boundary(MAX_NAME_BYTES - hash.len() - 1)])
}

/// 16 hexadecimal digits. Stored names hold it, so it can never change.
pub fn compute_short_hash(bytes: impl AsRef<[u8]>) -> String {
    Sha256::digest(bytes).iter().take(8).map(|byte| format!("{byte:02x}")).collect()
}

/// A name that no other process or machine picks.
pub fn generate_random_name() -> String {
    use std::hash::{BuildHasher, RandomState};
    // Seeded by the system. The process id tells forked children apart.
    format!("{:016x}", RandomState::new().hash_one(std::process::id()))
}

/// Whether every machine can check the path out, inside its work tree and outside `.git`.
pub(super) fn check_path(path: &str) -> Result<(), String> {
    if path.len() > MAX_PATH_BYTES || path.split('/').any(|part| part.len() > MAX_COMPONENT_BYTES) {
        Err(format!("a path may have {MAX_PATH_BYTES} bytes, and each name in it {MAX_COMPONENT_BYTES}"))
    } else if path.contains(char::is_control) || !path.split('/').all(is_portable) {
        Err("it must be a relative path without `.`, `..`, `.git` or a name that some system forbids".into())
    } else {
        Ok(())
    }
}

fn is_portable(name: &str) -> bool {
    let everywhere = component::Options { protect_windows: true, protect_hfs: true, protect_ntfs: true };
    !matches!(name, "." | "..") && component(name.into(), None, everywhere).is_ok()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn any_text_becomes_one_distinct_component_that_is_no_option() {
        let (long, longer) = ("模型".repeat(99), "模型".repeat(100));
        let texts = [
            "",
            ".",
            "..",
            "../..",
            "/",
            "a/b",
            "a-b",
            "a b",
            "a\\b",
            "a+b",
            "a\nb",
            "a\0b",
            "-a",
            "--force",
            ".git",
            "git~1",
            "con",
            "NUL.txt",
            "a.",
            "通义 千问",
            "通义千问",
            &long,
            &longer,
            &to_safe_name("a/b"),
        ];
        let names: BTreeSet<_> = texts.iter().map(|text| to_safe_name(text)).collect();
        assert_eq!(names.len(), texts.len());
        for name in names {
            assert_eq!(check_path(&name), Ok(()), "{name}");
            assert!(name.len() <= MAX_NAME_BYTES && !name.contains(['/', '+', ' ']) && !name.starts_with(['-', '.']));
        }
    }

    #[test]
    fn names_are_the_same_in_every_release() {
        for plain in ["gpt_neox", "Qwen3.6-27B", "1", "北京一号"] {
            assert_eq!(to_safe_name(plain), plain);
        }
        assert_eq!(to_safe_name("a/b"), "a-b~c14cddc033f64b9d");
    }
}
