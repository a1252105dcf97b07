//! File fingerprints, which detect a change to a weight file without reading all of it.

use std::fs::File;
use std::io;

use sha2::Sha256;

/// Hashes the metadata of `file` and samples of its content into `key`.
#[cfg(unix)]
pub(super) fn hash_file(file: &File, key: &mut Sha256) -> io::Result<()> {
    use std::os::unix::fs::{FileExt, MetadataExt};

    use sha2::Digest;

    const SAMPLE_COUNT: u64 = 128;

    // The ctime cannot be set back. The device id is excluded, since it changes when a container restarts.
    let metadata = file.metadata()?;
    let times = [metadata.mtime(), metadata.mtime_nsec(), metadata.ctime(), metadata.ctime_nsec()];
    key.update(format!("({}, {}, {})", metadata.ino(), metadata.size(), times.map(|time| time.to_string()).join(", ")));
    // Read-only images and mounted buckets may report synthetic metadata.
    let mut sample = vec![0; metadata.size().min(256) as usize];
    let last = metadata.size() - sample.len() as u64;
    for index in 0..=SAMPLE_COUNT {
        file.read_exact_at(&mut sample, last * index / SAMPLE_COUNT)?;
        key.update(&sample);
    }
    Ok(())
}

/// Other systems report no ctime, so nothing is cached there.
#[cfg(not(unix))]
pub(super) fn hash_file(_: &File, _: &mut Sha256) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
