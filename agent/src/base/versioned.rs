//! State files: JSON objects with a `version`.
//!
//! A newer release may add fields and words without raising the version. This release writes those
//! back as it found them.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::base::failure::{Failure, cannot};

/// The end of each message about state that cannot be read.
pub const RECOVERY: &str = "to go on without it, root can run `devagent recover`";

#[derive(Debug, thiserror::Error)]
pub enum Unreadable {
    #[error("it is damaged ({0})")]
    Damaged(#[from] serde_json::Error),
    #[error("its journal {0}")]
    Journal(&'static str),
    #[error(transparent)]
    Io(#[from] Failure),
    #[error("it has format version {found}, and this devagent reads up to {known}")]
    Newer { found: u32, known: u32 },
}

/// What a file holds that this release does not understand. The default is nothing.
#[derive(Default)]
pub struct Leftovers(Option<Original>);

/// A file at the time when it was read.
struct Original {
    as_written: Value,
    /// What remains of it after this release has decoded it and encoded it again.
    as_understood: Value,
}

#[derive(Serialize)]
struct File<'a, T> {
    version: u32,
    #[serde(flatten)]
    content: &'a T,
}

#[derive(Deserialize)]
struct Header {
    version: u32,
}

pub fn encode(content: &impl Serialize, version: u32, leftovers: &Leftovers) -> Vec<u8> {
    let file = File { version, content };
    let Leftovers(Some(original)) = leftovers else {
        // Serialising fails only for a map whose keys are not text, and the state has none.
        return serde_json::to_vec(&file).unwrap_or_default();
    };

    let mut file = json!(file);
    restore(&mut file, &original.as_written, &original.as_understood);
    file.to_string().into_bytes()
}

/// A file's format version. A version above `known` is an error.
pub fn version_of(bytes: &[u8], known: u32) -> Result<u32, Unreadable> {
    let Header { version } = serde_json::from_slice(bytes)?;
    if version > known {
        return Err(Unreadable::Newer {
            found: version,
            known,
        });
    }
    Ok(version)
}

pub fn decode<T: Serialize + DeserializeOwned>(
    bytes: &[u8],
    known: u32,
) -> Result<(T, Leftovers), Unreadable> {
    let version = version_of(bytes, known)?;
    let content: T = serde_json::from_slice(bytes)?;

    let understood = encode(&content, version, &Leftovers::default());
    if understood == bytes {
        return Ok((content, Leftovers::default()));
    }

    let original = Original {
        as_written: serde_json::from_slice(bytes)?,
        as_understood: serde_json::from_slice(&understood)?,
    };
    Ok((content, Leftovers(Some(original))))
}

/// Puts back what was written, wherever the current value is still what this release understood.
fn restore(current: &mut Value, written: &Value, understood: &Value) {
    match (current, written, understood) {
        (Value::Object(current), Value::Object(written), Value::Object(understood)) => {
            restore_fields(current, written, understood);
        }
        (Value::Array(current), Value::Array(written), Value::Array(understood)) => {
            restore_items(current, written, understood);
        }
        // A word that this release does not know was understood as another word.
        (current, Value::String(_), understood) if current == understood => {
            *current = written.clone()
        }
        _ => {}
    }
}

fn restore_fields(
    current: &mut Map<String, Value>,
    written: &Map<String, Value>,
    understood: &Map<String, Value>,
) {
    for (key, as_written) in written {
        match (current.get_mut(key), understood.get(key)) {
            (Some(value), Some(as_understood)) => restore(value, as_written, as_understood),
            // This release does not know the field.
            (None, None) => {
                current.insert(key.clone(), as_written.clone());
            }
            // This release has set or removed the field since.
            (Some(_), None) | (None, Some(_)) => {}
        }
    }
}

fn restore_items(current: &mut [Value], written: &[Value], understood: &[Value]) {
    if written.len() != understood.len() {
        return;
    }
    for item in current {
        if let Some(index) = understood
            .iter()
            .position(|other| is_same_item(other, item))
        {
            restore(item, &written[index], &understood[index]);
        }
    }
}

fn is_same_item(a: &Value, b: &Value) -> bool {
    a == b || (a["id"].is_string() && a["id"] == b["id"])
}

/// Keeps a damaged file, if there is one, under another name. Returns that name.
pub fn set_aside(path: &Path) -> Result<Option<PathBuf>, Failure> {
    let kept = unused_name(path);
    match fs::rename(path, &kept) {
        Ok(()) => Ok(Some(kept)),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(cannot("set aside", path)(error)),
    }
}

/// An unused name beside `path`, under which to keep a damaged file.
fn unused_name(path: &Path) -> PathBuf {
    let mut number = 1_u32;
    loop {
        let name = path.with_added_extension(format!("damaged-{number}"));
        if !name.exists() {
            return name;
        }
        number += 1;
    }
}

#[cfg(test)]
mod tests {
    use devagent_catalog::Vendor;

    use super::*;

    #[derive(Serialize, Deserialize)]
    struct State {
        items: Vec<Item>,
    }

    #[derive(Serialize, Deserialize)]
    struct Item {
        id: String,
        vendor: Vendor,
    }

    fn item(id: &str, vendor: &str) -> Value {
        json!({"id": id, "vendor": vendor, "colour": id})
    }

    #[test]
    fn what_is_not_understood_is_written_back_until_it_is_changed_or_removed() {
        let items = [item("a", "x"), item("b", "y"), item("c", "z")];
        let file = json!({"version": 1, "new": [1], "items": items});
        let (mut state, leftovers) = decode::<State>(file.to_string().as_bytes(), 1).unwrap();

        state.items.remove(0);
        state.items[1].vendor = Vendor::Amd;

        let written: Value = serde_json::from_slice(&encode(&state, 1, &leftovers)).unwrap();
        let items = [item("b", "y"), item("c", "amd")];
        assert_eq!(written, json!({"version": 1, "new": [1], "items": items}));
    }
}
