//! Files that only save time: compiled kernels and searched tilings. A missing or damaged one is made again.

use std::io::Write;
use std::path::Path;

/// The content, if its CRC-32 at the end of the file matches.
pub fn read_cache_file(path: &Path) -> Option<Vec<u8>> {
    let bytes = std::fs::read(path).ok()?;
    let (content, checksum) = bytes.split_last_chunk()?;
    (crc32fast::hash(content) == u32::from_le_bytes(*checksum)).then(|| content.to_vec())
}

/// Replaces the file atomically, or not at all.
pub fn write_cache_file(path: &Path, content: &[u8]) {
    let write = |directory: &Path| {
        std::fs::create_dir_all(directory)?;
        let mut file = tempfile::NamedTempFile::new_in(directory)?;
        file.write_all(&[content, &crc32fast::hash(content).to_le_bytes()].concat())?;
        file.persist(path).map(drop).map_err(|error| error.error)
    };
    let _ = path.parent().map(write);
}
