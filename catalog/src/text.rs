//! Small helpers for names and messages.

use std::cmp::Ordering;

use itertools::Itertools;

/// The text of a file that a person has saved, in UTF-8 or with a byte order mark. What is not valid is replaced.
pub fn decode(bytes: &[u8]) -> String {
    let (text, _encoding, _has_replacements) = encoding_rs::UTF_8.decode(bytes);
    text.into_owned()
}

/// A word is taken for another if at most one in this many of its letters is wrong.
const LETTERS_PER_SLIP: usize = 4;

/// The candidate that `word` most resembles, if it could be a slip for that one or a part of it.
pub fn nearest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.chars().take(64).collect::<String>().to_lowercase();
    let likeness = |candidate: &'a str| {
        let lower = candidate.to_lowercase();
        let spelling = strsim::normalized_damerau_levenshtein(&word, &lower);
        let is_part = word.len().min(lower.len()) >= 3 && (lower.contains(&word) || word.contains(&lower));
        let is_slip =
            strsim::damerau_levenshtein(&word, &lower) <= (word.len().max(lower.len()) + 1) / LETTERS_PER_SLIP;
        (is_slip || is_part).then(|| (spelling + strsim::jaro_winkler(&word, &lower), candidate))
    };
    let best = candidates.into_iter().filter_map(likeness).reduce(|a, b| if b.0 > a.0 { b } else { a });
    best.map(|(_, candidate)| candidate)
}

/// `unknown format "dokcer"; did you mean "docker"?`
pub fn unknown<'a>(what: &str, word: &str, candidates: impl IntoIterator<Item = &'a str>) -> String {
    match nearest(word, candidates) {
        Some(near) => format!("unknown {what} {word:?}; did you mean {near:?}?"),
        None => format!("unknown {what} {word:?}"),
    }
}

/// `1 GPU`, `2 GPUs`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// `1, 4 or 8`, with `last` as the final conjunction.
pub fn listed(items: impl IntoIterator<Item = impl ToString>, last: &str) -> String {
    let mut items = items.into_iter().map(|item| item.to_string()).collect_vec();
    let tail = items.pop().unwrap_or_default();
    if items.is_empty() { tail } else { format!("{} {last} {tail}", items.join(", ")) }
}

/// The runs of ASCII letters and digits, in lower case.
pub fn words(text: &str) -> impl Iterator<Item = String> {
    text.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).map(str::to_ascii_lowercase)
}

/// Text that can neither steer a terminal nor break a line.
pub fn printable(text: &str) -> String {
    let steers = |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if steers(c) { shown.extend(c.escape_default()) } else { shown.push(c) }
    }
    shown
}

/// Orders `uverbs2` before `uverbs10`.
pub fn natural(a: &str, b: &str) -> Ordering {
    fn runs(text: &str) -> impl Iterator<Item = (usize, &[u8])> {
        let runs = text.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
        runs.map(|run| (if run[0].is_ascii_digit() { run.len() } else { usize::MAX }, run))
    }
    runs(a).cmp(runs(b))
}

/// `gpu0-3, mlx5_1`: names with their runs of numbers folded.
pub fn folded<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let split = |name: &'a str| {
        let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
        let number = name[stem.len()..].parse::<u32>().ok().filter(|_| !name.contains([':', '-']));
        (name, stem, number.map(|number| (number, number)))
    };
    let runs = names.into_iter().map(split).coalesce(|a, b| match (a.2, b.2) {
        (Some((first, last)), Some((next, _))) if a.1 == b.1 && last.checked_add(1) == Some(next) => {
            Ok((a.0, a.1, Some((first, next))))
        }
        _ => Err((a, b)),
    });
    let run = |(name, stem, run): (&str, &str, Option<(u32, u32)>)| match run {
        Some((first, last)) if last - first > 1 => format!("{name}-{last}"),
        Some((first, last)) if last > first => format!("{name}, {stem}{last}"),
        _ => name.to_owned(),
    };
    runs.map(run).join(", ")
}

/// Each distinct remark, behind the folded names of the devices that it is about.
pub fn by_remark<'a>(pairs: impl Iterator<Item = (String, &'a str)>) -> Vec<(String, String)> {
    let pairs = pairs.collect_vec();
    let subjects = |remark: &String| folded(pairs.iter().filter(|pair| pair.0 == *remark).map(|pair| pair.1));
    pairs.iter().map(|(remark, _)| remark).unique().map(|remark| (subjects(remark), remark.clone())).collect()
}

/// The N of a name that is exactly `prefix` and N.
pub(crate) fn number_after(prefix: &str, name: &str) -> Option<u32> {
    name.strip_prefix(prefix).filter(|rest| rest.bytes().all(|b| b.is_ascii_digit()))?.parse().ok()
}

/// The value of the first `KEY<separator>VALUE` line with this key.
pub(crate) fn field<'a>(text: &'a str, separator: char, key: &str) -> Option<&'a str> {
    text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(separator)).map(str::trim)
}

/// Gives a type the JSON form of its `Display` and `FromStr`.
macro_rules! serde_as_text {
    ($type:ty) => {
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl utoipa::ToSchema for $type {}

        impl utoipa::PartialSchema for $type {
            fn schema() -> utoipa::openapi::RefOr<utoipa::openapi::Schema> {
                String::schema()
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }
    };
}
pub(crate) use serde_as_text;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_sort_by_value() {
        let mut names = ["uverbs10", "mlx5_2", "uverbs2", "mlx5_10", "uverbs"];
        names.sort_by(|a, b| natural(a, b));
        assert_eq!(names, ["mlx5_2", "mlx5_10", "uverbs", "uverbs2", "uverbs10"]);
    }

    #[test]
    fn the_nearest_spelling_is_offered() {
        assert_eq!(nearest("dokcer", ["gres", "docker-args", "docker"]), Some("docker"));
        assert_eq!(nearest("slurm", ["gres", "slurm-node", "json"]), Some("slurm-node"));
        assert_eq!(nearest("yaml", ["gres", "slurm-node", "json", "labels"]), None);
    }

    #[test]
    fn control_characters_are_spelt_out() {
        assert_eq!(printable("a\u{1b}[31m\nb"), "a\\u{1b}[31m\\nb");
    }
}
