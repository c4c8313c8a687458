//! Small helpers for names and messages.

use std::cmp::Ordering;

use itertools::Itertools;

/// A word counts as a typo of another if at most one in this many of its letters is wrong.
const LETTERS_PER_TYPO: usize = 4;
/// A shorter word is part of too many others for that to suggest one of them.
const SHORTEST_PART: usize = 3;
/// Only this many characters of a word are compared with the candidates.
const LONGEST_COMPARED: usize = 64;

/// The text of a file that a person has saved, in UTF-8 or with a byte order mark. Invalid bytes
/// are replaced.
pub fn decode(bytes: &[u8]) -> String {
    let (text, _encoding, _has_replacements) = encoding_rs::UTF_8.decode(bytes);
    text.into_owned()
}

/// The candidate that `word` most resembles, if the word could be a typo or a part of it. The first
/// candidate wins a tie.
pub fn nearest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word: String = word.chars().take(LONGEST_COMPARED).collect();
    let word = word.to_lowercase();

    let mut best = None;
    let mut best_score = f64::NEG_INFINITY;
    for candidate in candidates {
        if let Some(score) = similarity(&word, &candidate.to_lowercase())
            && score > best_score
        {
            best = Some(candidate);
            best_score = score;
        }
    }
    best
}

/// A score that is higher for words that are more alike. `None` if neither is a typo or a part of
/// the other.
fn similarity(a: &str, b: &str) -> Option<f64> {
    let is_part = a.len().min(b.len()) >= SHORTEST_PART && (a.contains(b) || b.contains(a));
    let allowed_typos = (a.len().max(b.len()) + 1) / LETTERS_PER_TYPO;
    if !is_part && strsim::damerau_levenshtein(a, b) > allowed_typos {
        return None;
    }
    Some(strsim::normalized_damerau_levenshtein(a, b) + strsim::jaro_winkler(a, b))
}

/// The message for an unknown word: `unknown format "dokcer"; did you mean "docker"?`
pub fn unknown<'a>(
    what: &str,
    word: &str,
    candidates: impl IntoIterator<Item = &'a str>,
) -> String {
    match nearest(word, candidates) {
        Some(near) => format!("unknown {what} {word:?}; did you mean {near:?}?"),
        None => format!("unknown {what} {word:?}"),
    }
}

/// A count with its noun: `1 GPU`, `2 GPUs`.
pub fn counted(count: usize, noun: &str) -> String {
    let plural = if count == 1 { "" } else { "s" };
    format!("{count} {noun}{plural}")
}

/// A list in prose, with `conjunction` before its last item: `1, 4 or 8`.
pub fn listed(items: impl IntoIterator<Item = impl ToString>, conjunction: &str) -> String {
    let mut items = items.into_iter().map(|item| item.to_string()).collect_vec();
    let last = items.pop().unwrap_or_default();
    if items.is_empty() {
        return last;
    }
    format!("{} {conjunction} {last}", items.join(", "))
}

/// The runs of ASCII letters and digits, in lower case.
pub fn words(text: &str) -> impl Iterator<Item = String> {
    text.split(|c: char| !c.is_ascii_alphanumeric())
        .filter(|word| !word.is_empty())
        .map(str::to_ascii_lowercase)
}

/// Whether `wanted` is a run of whole words of `name`, whatever separates them. `wanted` is in
/// lower case, with nothing between its words.
pub(crate) fn has_words(name: &str, wanted: &str) -> bool {
    let words = words(name).collect_vec();
    (0..words.len()).any(|start| starts_with_words(&words[start..], wanted))
}

/// Whether the first of these words, when joined, spell `wanted` exactly.
fn starts_with_words(words: &[String], wanted: &str) -> bool {
    let mut rest = wanted;
    for word in words {
        match rest.strip_prefix(word.as_str()) {
            Some("") => return true,
            Some(after) => rest = after,
            None => return false,
        }
    }
    false
}

/// Escapes the characters that could control a terminal, break a line or reorder the text.
pub fn printable(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            escaped.extend(c.escape_default());
        } else {
            escaped.push(c);
        }
    }
    escaped
}

/// Orders `uverbs2` before `uverbs10`.
pub fn natural(a: &str, b: &str) -> Ordering {
    natural_key(a).cmp(natural_key(b))
}

/// The runs of digits and of other bytes. Each follows a rank, by which a short number sorts before
/// a long one, and any number before other text.
fn natural_key(text: &str) -> impl Iterator<Item = (usize, &[u8])> {
    let runs = text
        .as_bytes()
        .chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    runs.map(|run| {
        let rank = if run[0].is_ascii_digit() {
            run.len()
        } else {
            usize::MAX
        };
        (rank, run)
    })
}

/// Lists names with their runs of numbers folded: `gpu0-3, mlx5_1`.
pub fn folded<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let mut parts = Vec::new();
    let mut names = names.into_iter().peekable();
    while let Some(name) = names.next() {
        let Some((stem, first)) = split_number(name) else {
            parts.push(name.to_owned());
            continue;
        };

        let mut last = first;
        while let Some(next) = last.checked_add(1)
            && names
                .next_if(|name| split_number(name) == Some((stem, next)))
                .is_some()
        {
            last = next;
        }
        parts.push(match last - first {
            0 => name.to_owned(),
            1 => format!("{name}, {stem}{last}"),
            _ => format!("{name}-{last}"),
        });
    }
    parts.join(", ")
}

/// Splits `gpu3` into `gpu` and 3. Addresses and ids, which have a colon or a dash, are not split.
fn split_number(name: &str) -> Option<(&str, u32)> {
    if name.contains([':', '-']) {
        return None;
    }
    let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
    let number = name[stem.len()..].parse().ok()?;
    Some((stem, number))
}

/// Groups pairs of a remark and a device's name by their remarks. Each pair in the result has the
/// folded names and then the remark, in the order in which the remarks first appear.
pub fn by_remark<'a>(pairs: impl Iterator<Item = (String, &'a str)>) -> Vec<(String, String)> {
    let pairs = pairs.collect_vec();
    let mut groups = Vec::new();
    for remark in pairs.iter().map(|(remark, _)| remark).unique() {
        let names = pairs
            .iter()
            .filter(|(other, _)| other == remark)
            .map(|(_, name)| *name);
        groups.push((folded(names), remark.clone()));
    }
    groups
}

/// The N of a name that is exactly `prefix` and N.
pub(crate) fn number_after(prefix: &str, name: &str) -> Option<u32> {
    let digits = name.strip_prefix(prefix)?;
    if !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    digits.parse().ok()
}

/// The value of the first `KEY<separator>VALUE` line with this key.
pub(crate) fn field<'a>(text: &'a str, separator: char, key: &str) -> Option<&'a str> {
    text.lines()
        .find_map(|line| line.strip_prefix(key)?.strip_prefix(separator))
        .map(str::trim)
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
            fn deserialize<D>(deserializer: D) -> Result<Self, D::Error>
            where
                D: serde::Deserializer<'de>,
            {
                let text = String::deserialize(deserializer)?;
                text.parse().map_err(serde::de::Error::custom)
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
        assert_eq!(
            names,
            ["mlx5_2", "mlx5_10", "uverbs", "uverbs2", "uverbs10"]
        );
    }

    #[test]
    fn the_nearest_spelling_is_offered() {
        assert_eq!(
            nearest("dokcer", ["gres", "docker-args", "docker"]),
            Some("docker")
        );
        assert_eq!(
            nearest("slurm", ["gres", "slurm-node", "json"]),
            Some("slurm-node")
        );
        assert_eq!(
            nearest("yaml", ["gres", "slurm-node", "json", "labels"]),
            None
        );
    }

    #[test]
    fn control_characters_are_spelt_out() {
        assert_eq!(printable("a\u{1b}[31m\nb"), "a\\u{1b}[31m\\nb");
    }

    #[test]
    fn a_model_is_a_run_of_whole_words() {
        assert!(has_words("HL-205", "hl205"));
        assert!(has_words("NVIDIA A100-PCIE-40GB", "a100pcie"));
        assert!(!has_words("NVIDIA A100", "a10"));
        assert!(!has_words("NVIDIA A100 PCIe", "nvidiapcie"));
    }
}
