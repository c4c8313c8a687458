//! State files: JSON objects with a `version`.

use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

#[derive(Debug, thiserror::Error)]
pub enum Unreadable {
    #[error("it is damaged ({0})")]
    Damaged(#[from] serde_json::Error),
    #[error("it has format version {found}, and this devagent reads up to {known}")]
    Newer { found: u32, known: u32 },
}

pub fn encode(content: &impl Serialize, version: u32) -> Vec<u8> {
    #[derive(Serialize)]
    struct File<'a, T> {
        version: u32,
        #[serde(flatten)]
        content: &'a T,
    }
    serde_json::to_vec(&File { version, content }).unwrap_or_default()
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8], known: u32) -> Result<T, Unreadable> {
    #[derive(Deserialize)]
    struct Header {
        version: u32,
    }
    match serde_json::from_slice(bytes)? {
        Header { version: found } if found > known => Err(Unreadable::Newer { found, known }),
        _ => Ok(serde_json::from_slice(bytes)?),
    }
}

/// An unused name beside `path`, under which to keep a damaged file.
pub fn spare_name(path: &Path) -> PathBuf {
    (1_u32..)
        .map(|number| path.with_added_extension(format!("damaged-{number}")))
        .find(|name| !name.exists())
        .unwrap_or_default()
}
