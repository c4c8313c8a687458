//! The summary's place in a node's `Extra`, which a site may use too. If `Extra` is a JSON object,
//! the summary is one of its members. Otherwise it is one word of the text.

use serde_json::{Map, Value};

const KEY: &str = "devagent";
const WORD_PREFIX: &str = "devagent=";

pub fn summary_in_extra(extra: &str) -> Option<String> {
    let summary = match parse_object(extra) {
        Some(members) => members.get(KEY)?.as_str()?.to_owned(),
        None => summary_word(extra)?.strip_prefix(WORD_PREFIX)?.to_owned(),
    };
    Some(summary)
}

/// `extra` with this summary in place of any earlier one.
pub fn extra_with_summary(extra: &str, summary: &str) -> String {
    if let Some(mut members) = parse_object(extra) {
        members.insert(KEY.to_owned(), summary.into());
        return Value::Object(members).to_string();
    }

    let word = format!("{WORD_PREFIX}{summary}");
    match summary_word(extra) {
        Some(old_word) => extra.replacen(old_word, &word, 1),
        None => format!("{extra} {word}"),
    }
}

/// An empty `Extra` counts as an empty object, since Slurm's `extra_constraints` needs JSON.
fn parse_object(extra: &str) -> Option<Map<String, Value>> {
    if extra.trim().is_empty() {
        return Some(Map::new());
    }
    serde_json::from_str(extra).ok()
}

fn summary_word(extra: &str) -> Option<&str> {
    extra
        .split_whitespace()
        .find(|word| word.starts_with(WORD_PREFIX))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_else_is_there_is_kept() {
        for (before, after) in [
            ("", r#"{"devagent":"2"}"#),
            (r#"{"rack": 7}"#, r#"{"devagent":"2","rack":7}"#),
            ("rack  7", "rack  7 devagent=2"),
        ] {
            let extra = extra_with_summary(&extra_with_summary(before, "1"), "2");
            assert_eq!(
                (extra.as_str(), summary_in_extra(&extra).as_deref()),
                (after, Some("2"))
            );
        }
    }
}
