//! The file format of the packed-weight cache.
//!
//! The file is a header, then a header and the bytes of each matrix, all padded to 64 bytes, then a CRC-32.
//! It is read instead of mapped, so that it is verified before use, later changes to it cannot affect a running model,
//! and the weights use huge pages and count as used memory on any kernel and file system.

use std::fs::File;
use std::io::{self, Write};
use std::sync::Mutex;
use std::thread;

use crc32fast::Hasher;

use crate::lock;
use crate::region::{Region, SharedRegion};

const MAGIC: &[u8; 8] = b"MIPACKED";
/// The alignment of every matrix: one cache line.
const ALIGNMENT: usize = 64;
/// One huge page, so that no two threads wait for the same page to be zeroed.
const CHUNK_BYTES: usize = 2 << 20;
const CHECKSUM_BYTES: usize = size_of::<u32>();

#[derive(Clone)]
pub(crate) struct CachedMatrix {
    /// See `MatrixSource::compute_id`.
    pub id: u32,
    pub region: SharedRegion,
}

/// A model's packed matrices, in load order.
#[derive(Default)]
pub struct PackedWeights(pub(crate) Vec<CachedMatrix>);

fn encode_header(fields: &[&[u8]]) -> Vec<u8> {
    let mut header = fields.concat();
    header.resize(ALIGNMENT, 0);
    header
}

fn invalid_data(message: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message)
}

impl PackedWeights {
    /// Increment it when the file for the same checkpoint changes: a new layout, quantization or matrix order.
    pub const VERSION: u32 = 1;

    /// Reads a file from [`Self::write`]. `key` is a hash of all inputs that determine the packed bytes.
    pub fn read(file: &File, key: &[u8; 32], threads: usize) -> io::Result<Self> {
        let mut header = [0; ALIGNMENT];
        read_at(file, &mut header, 0)?;
        if header[..] != Self::encode_file_header(key) {
            return Err(invalid_data("the header has another checkpoint key or format version"));
        }
        let length = usize::try_from(file.metadata()?.len()).map_err(io::Error::other)?;
        let length = length.checked_sub(CHECKSUM_BYTES).ok_or_else(|| invalid_data("the file is truncated"))?;
        let mut checksum = [0; CHECKSUM_BYTES];
        read_at(file, &mut checksum, length)?;
        // Linux aligns a mapping to huge pages if its length is a multiple of their size.
        let mut region = Region::allocate_dense(length.next_multiple_of(CHUNK_BYTES)).map_err(io::Error::other)?;
        if read_with_checksum(file, &mut region.as_mut_slice()[..length], threads)? != u32::from_le_bytes(checksum) {
            return Err(invalid_data("checksum mismatch: the file is truncated or damaged"));
        }
        let contents = SharedRegion::from(region).slice(0, length);
        contents
            .and_then(|contents| Self::parse_matrices(&contents))
            .ok_or_else(|| invalid_data("a matrix extends past the end of the file"))
    }

    fn parse_matrices(contents: &SharedRegion) -> Option<Self> {
        let (mut matrices, mut start) = (Vec::new(), ALIGNMENT);
        while start < contents.bytes() {
            let (bytes, rest) = contents.as_slice::<u8>()[start..].split_first_chunk()?;
            let bytes = usize::try_from(u64::from_le_bytes(*bytes)).ok()?;
            let id = u32::from_le_bytes(*rest.first_chunk()?);
            matrices.push(CachedMatrix { id, region: contents.slice(start + ALIGNMENT, bytes)? });
            start += ALIGNMENT + bytes.next_multiple_of(ALIGNMENT);
        }
        Some(Self(matrices))
    }

    /// Writes the file, at most 2 MiB at a time.
    pub fn write(&self, key: &[u8; 32], out: &mut dyn Write) -> io::Result<()> {
        let mut checksum = Hasher::new();
        let mut write_bytes = |bytes: &[u8]| {
            bytes.chunks(CHUNK_BYTES).try_for_each(|chunk| {
                checksum.update(chunk);
                out.write_all(chunk)
            })
        };
        write_bytes(&Self::encode_file_header(key))?;
        for CachedMatrix { id, region } in &self.0 {
            let bytes = region.bytes();
            write_bytes(&encode_header(&[&(bytes as u64).to_le_bytes(), &id.to_le_bytes()]))?;
            write_bytes(region.as_slice())?;
            write_bytes(&[0; ALIGNMENT][..bytes.next_multiple_of(ALIGNMENT) - bytes])?;
        }
        out.write_all(&checksum.finalize().to_le_bytes())
    }

    /// The size of the file.
    pub fn file_bytes(&self) -> u64 {
        let matrices = self.0.iter().map(|matrix| ALIGNMENT + matrix.region.bytes().next_multiple_of(ALIGNMENT));
        (ALIGNMENT + matrices.sum::<usize>() + CHECKSUM_BYTES) as u64
    }

    fn encode_file_header(key: &[u8; 32]) -> Vec<u8> {
        encode_header(&[MAGIC, &Self::VERSION.to_le_bytes(), key])
    }
}

/// Fills `out` from the start of `file`, and returns its CRC-32. Each chunk is hashed while it is in the CPU cache.
fn read_with_checksum(file: &File, out: &mut [u8], threads: usize) -> io::Result<u32> {
    let mut hashers = vec![Hasher::new(); out.len().div_ceil(CHUNK_BYTES)];
    let worker_count = threads.min(hashers.len()).saturating_sub(1);
    let chunks = Mutex::new(out.chunks_mut(CHUNK_BYTES).zip(&mut hashers).enumerate());
    let next_chunk = || lock(&chunks).next();
    let read_chunks = || {
        std::iter::from_fn(next_chunk).try_for_each(|(index, (chunk, hasher))| {
            read_at(file, chunk, index * CHUNK_BYTES).map(|()| hasher.update(chunk))
        })
    };
    thread::scope(|scope| {
        // If a thread cannot be spawned, the others read its chunks.
        let workers: Vec<_> =
            (0..worker_count).flat_map(|_| thread::Builder::new().spawn_scoped(scope, read_chunks)).collect();
        let joined = workers.into_iter().map(|worker| worker.join().expect("reading does not panic"));
        joined.fold(read_chunks(), Result::and)
    })?;
    let mut combined = Hasher::new();
    hashers.iter().for_each(|hasher| combined.combine(hasher));
    Ok(combined.finalize())
}

#[cfg(unix)]
fn read_at(file: &File, out: &mut [u8], offset: usize) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, out, offset as u64)
}

#[cfg(not(unix))]
fn read_at(_: &File, _: &mut [u8], _: usize) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
