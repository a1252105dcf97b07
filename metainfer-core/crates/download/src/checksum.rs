//! Checksum algorithms and incremental verification.

use aws_lc_rs::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};
use crc_fast::{CrcAlgorithm, Digest};
use fast_md5::Md5;
use serde::{Deserialize, Serialize};

use super::Check;

pub(super) fn encode_hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

pub(super) fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// A file name derived from the SHA-256 of `text`.
pub(super) fn hash_to_file_name(text: &str) -> String {
    encode_hex(&aws_lc_rs::digest::digest(&SHA256, text.as_bytes()).as_ref()[..12])
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Algorithm {
    Sha256,
    GitSha1,
    Md5,
    /// COS calls it `crc64ecma`.
    Crc64Xz,
    Crc64Nvme,
    Crc32,
    Crc32c,
}

impl Algorithm {
    pub(super) fn to_check(self) -> Check {
        match self {
            Self::Sha256 => Check::Sha256,
            Self::GitSha1 => Check::GitSha1,
            Self::Md5 => Check::Md5,
            Self::Crc64Xz | Self::Crc64Nvme => Check::Crc64,
            Self::Crc32 | Self::Crc32c => Check::Crc32,
        }
    }

    fn get_digest_length(self) -> usize {
        match self {
            Self::Sha256 => 32,
            Self::GitSha1 => 20,
            Self::Md5 => 16,
            Self::Crc64Xz | Self::Crc64Nvme => 8,
            Self::Crc32 | Self::Crc32c => 4,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Checksum {
    pub(super) algorithm: Algorithm,
    /// In lower case, with the most significant digit first.
    pub(super) hex: String,
}

impl Checksum {
    pub(super) fn from_hex(algorithm: Algorithm, text: &str) -> Option<Self> {
        is_hex(text, 2 * algorithm.get_digest_length()).then(|| Self { algorithm, hex: text.to_ascii_lowercase() })
    }

    /// Creates a verifier for a file of `size` bytes.
    pub(super) fn create_verifier(&self, size: u64) -> Verifier {
        let crc = |algorithm| Hasher::Crc(Box::new(Digest::new(algorithm)));
        let hasher = match self.algorithm {
            Algorithm::Sha256 => Hasher::Sha(Box::new(Context::new(&SHA256))),
            Algorithm::GitSha1 => {
                let mut context = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
                context.update(format!("blob {size}\0").as_bytes());
                Hasher::Sha(Box::new(context))
            }
            Algorithm::Md5 => Hasher::Md5(Box::new(Md5::new())),
            Algorithm::Crc64Xz => crc(CrcAlgorithm::Crc64Xz),
            Algorithm::Crc64Nvme => crc(CrcAlgorithm::Crc64Nvme),
            Algorithm::Crc32 => crc(CrcAlgorithm::Crc32IsoHdlc),
            Algorithm::Crc32c => crc(CrcAlgorithm::Crc32Iscsi),
        };
        Verifier { expected: self.hex.clone(), hasher, processed_bytes: 0 }
    }
}

enum Hasher {
    Sha(Box<Context>),
    Md5(Box<Md5>),
    Crc(Box<Digest>),
}

/// Hashes a file's bytes in order.
pub(super) struct Verifier {
    expected: String,
    hasher: Hasher,
    pub(super) processed_bytes: u64,
}

impl Verifier {
    pub(super) fn update(&mut self, bytes: &[u8]) {
        self.processed_bytes += bytes.len() as u64;
        match &mut self.hasher {
            Hasher::Sha(context) => context.update(bytes),
            Hasher::Md5(context) => context.update(bytes),
            Hasher::Crc(digest) => digest.update(bytes),
        }
    }

    pub(super) fn matches(self) -> bool {
        self.expected
            == match self.hasher {
                Hasher::Sha(context) => encode_hex(context.finish().as_ref()),
                Hasher::Md5(context) => encode_hex(&context.finalize()),
                Hasher::Crc(digest) => format!("{:01$x}", digest.finalize(), self.expected.len()),
            }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_algorithm_matches_its_standard_check_value() {
        for (algorithm, value) in [
            (Algorithm::Crc64Xz, format!("{:x}", 11_051_210_869_376_104_954u64).as_str()),
            (Algorithm::Crc64Nvme, "AE8B14860A799888"),
            (Algorithm::Crc32, "cbf43926"),
            (Algorithm::Crc32c, "e3069283"),
            (Algorithm::Sha256, "15e2b0d3c33891ebb0f1ef609ec419420c20e320ce94c65fbc8c3312448eb225"),
            (Algorithm::Md5, "25f9e794323b453885f5181f1b624d0b"),
            (Algorithm::GitSha1, "e2e107ac61ac259b87c544f6e7a4eb03422c6c21"),
        ] {
            let matches = |rest: &[u8]| {
                let mut verifier = Checksum::from_hex(algorithm, value).unwrap().create_verifier(9);
                verifier.update(b"1234");
                verifier.update(rest);
                verifier.matches()
            };
            assert!(matches(b"56789") && !matches(b"56780") && !matches(b""), "{algorithm:?}");
        }
    }
}
