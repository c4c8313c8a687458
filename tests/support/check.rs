//! Reads and checks what a command has printed.

use serde_json::Value;

/// Returns one field of each object in a list. A value that is not a string is given as JSON.
pub fn column(list: &Value, field: &str) -> Vec<String> {
    let Some(items) = list.as_array() else {
        panic!("{list} is not a list");
    };
    items.iter().map(|item| to_text(&item[field])).collect()
}

fn to_text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

/// Returns the names of the devices in a grant or an inventory, with spaces between them.
pub fn names(answer: &Value) -> String {
    column(&answer["devices"], "name").join(" ")
}

/// Asserts that `text` contains each of `parts`. A run of white space in `text` counts as one
/// space.
#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    let unwrapped = text.split_whitespace().collect::<Vec<_>>().join(" ");
    for part in parts {
        assert!(unwrapped.contains(part), "{part:?} is not in:\n{text}");
    }
}
