//! A short name for a long text.

use std::fmt;

const FNV_OFFSET_BASIS: u64 = 0xcbf2_9ce4_8422_2325;
const FNV_PRIME: u64 = 0x100_0000_01b3;

/// An FNV-1a hash, which is shown in hex. Folders' names, ledgers and the names of leaves contain
/// digests, so every release must compute the same ones.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Digest(u64);

impl Digest {
    pub fn new(bytes: &[u8]) -> Self {
        Self(FNV_OFFSET_BASIS).with(bytes)
    }

    /// The digest of the bytes so far, followed by these bytes.
    pub fn with(self, bytes: &[u8]) -> Self {
        let mut hash = self.0;
        for &byte in bytes {
            hash = (hash ^ u64::from(byte)).wrapping_mul(FNV_PRIME);
        }
        Self(hash)
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}
