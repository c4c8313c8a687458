//! Reads the selectors in a Node's cordon annotation, which a person has typed.

use devagent_catalog::{Inventory, Selector};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use crate::shared::domain::CORDON_ANNOTATION;

const MAX_SELECTORS: usize = 256;
const MAX_SELECTOR_LENGTH: usize = 128;

pub(super) fn selectors(node: &Node, inventory: &Inventory) -> Vec<String> {
    match node.annotations().get(CORDON_ANNOTATION) {
        Some(text) => parse(text, inventory),
        None => Vec::new(),
    }
}

/// Words that select nothing are kept, so that an Event can report them.
pub(super) fn parse(text: &str, inventory: &Inventory) -> Vec<String> {
    text.lines()
        .map(strip_comment)
        .flat_map(|line| line.split([',', ';']))
        .filter(|entry| !entry.trim().is_empty())
        .take(MAX_SELECTORS)
        .flat_map(|entry| parse_entry(entry, inventory))
        .take(MAX_SELECTORS)
        .collect()
}

fn strip_comment(line: &str) -> &str {
    line.split('#').next().unwrap_or_default()
}

fn parse_entry(entry: &str, inventory: &Inventory) -> Vec<String> {
    let mut words: Vec<String> = entry
        .split_whitespace()
        .take(MAX_SELECTORS)
        .map(|word| word.chars().take(MAX_SELECTOR_LENGTH).collect())
        .collect();

    // In `gpu 3` or `gpu3 bad nvidia fan`, `gpu` and `nvidia` are not meant to cordon every GPU.
    let has_stray_word = words.iter().any(|word| !is_selector(word, inventory));
    if has_stray_word {
        words.retain(|word| !selects_a_kind(word, inventory));
    }
    words
}

fn is_selector(word: &str, inventory: &Inventory) -> bool {
    Selector::parse(word, inventory).is_ok()
}

fn selects_a_kind(word: &str, inventory: &Inventory) -> bool {
    !word.contains(|c: char| c.is_ascii_digit()) && is_selector(word, inventory)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::inventory_of;

    #[test]
    fn a_kind_among_stray_words_cordons_nothing() {
        let inventory = inventory_of("h100");
        assert_eq!(
            parse("gpu3 rdma;gpu9, gpu\r\nmlx5_1 # bad nvidia fan", &inventory),
            ["gpu3", "rdma", "gpu9", "gpu", "mlx5_1"]
        );
        assert_eq!(parse("gpu 3", &inventory), ["3"]);
        assert_eq!(parse("gpu3 bad nvidia", &inventory), ["gpu3", "bad"]);
    }
}
