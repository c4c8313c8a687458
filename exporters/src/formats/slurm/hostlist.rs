//! Slurm's lists with ranges, such as `n[01-03,7],login` or `/dev/neuron[0-15]`.

use std::collections::BTreeMap;
use std::fmt;

use itertools::Itertools;

/// More names than any cluster has nodes.
const MAX_NAMES: usize = 1 << 18;
/// The most digits that the first number of a range may have.
const MAX_WIDTH: usize = 19;

/// Splits at the commas that are outside brackets and parentheses.
pub(super) fn split(list: &str) -> impl Iterator<Item = &str> {
    let mut depth = 0_u32;
    list.split(move |c| {
        match c {
            '[' | '(' => depth += 1,
            ']' | ')' => depth = depth.saturating_sub(1),
            _ => {}
        }
        c == ',' && depth == 0
    })
}

/// The names in a list. `None` if the list is malformed or too long.
pub fn expand(list: &str) -> Option<Vec<String>> {
    let mut names = Vec::new();
    for item in split(list) {
        let room = MAX_NAMES.saturating_sub(names.len());
        names.extend(expand_item(item, room)?);
    }
    Some(names)
}

/// Expands one item, such as `r[1-2]c[0-1]x`. `None` if its ranges give more than `room` names.
fn expand_item(item: &str, room: usize) -> Option<Vec<String>> {
    let mut stems = vec![String::new()];
    let mut rest = item;
    while let Some((literal, after_open)) = rest.split_once('[') {
        let (ranges, after_close) = after_open.split_once(']')?;
        let numbers = numbers(ranges)?;
        if stems.len() * numbers.len() > room {
            return None;
        }

        stems = stems
            .iter()
            .cartesian_product(&numbers)
            .map(|(stem, number)| format!("{stem}{literal}{number}"))
            .collect();
        rest = after_close;
    }
    Some(stems.into_iter().map(|stem| stem + rest).collect())
}

/// Expands ranges such as `01-03,7`. A range keeps the width of its first number.
pub(super) fn numbers(ranges: &str) -> Option<Vec<String>> {
    let mut numbers = Vec::new();
    for range in ranges.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let width = first.len();
        let first: usize = first.parse().ok()?;
        let last: usize = last.parse().ok()?;

        let room = MAX_NAMES - numbers.len();
        if last < first || last - first >= room || width > MAX_WIDTH {
            return None;
        }
        numbers.extend((first..=last).map(|number| format!("{number:0width$}")));
    }
    Some(numbers)
}

/// Whether a list has this node in it.
pub(super) fn names(list: &str, node: &str) -> bool {
    list == node || expand(list).is_some_and(|names| names.iter().any(|name| name == node))
}

/// The text around the last number of a name.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Pattern<'a> {
    prefix: &'a str,
    /// `None` for a name with no number, all of which is the prefix.
    suffix: Option<&'a str>,
}

/// A number, and how many digits it is written with.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Number {
    width: usize,
    value: u64,
}

/// Consecutive numbers, which are padded to the width of the first.
struct Range {
    width: usize,
    first: u64,
    last: u64,
}

/// The shortest usual way to write these names, by the last number in each.
pub fn fold<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let mut by_pattern: BTreeMap<Pattern<'a>, Vec<Number>> = BTreeMap::new();
    for name in names {
        let (pattern, number) = split_at_last_number(name);
        let numbers = by_pattern.entry(pattern).or_default();
        if let Some(number) = number {
            numbers.push(number);
        }
    }

    by_pattern
        .into_iter()
        .map(|(pattern, numbers)| fold_pattern(&pattern, numbers))
        .join(",")
}

fn split_at_last_number(name: &str) -> (Pattern<'_>, Option<Number>) {
    let up_to_suffix = name.trim_end_matches(|c: char| !c.is_ascii_digit());
    let prefix = up_to_suffix.trim_end_matches(|c: char| c.is_ascii_digit());
    let digits = &up_to_suffix[prefix.len()..];
    let Ok(value) = digits.parse() else {
        return (
            Pattern {
                prefix: name,
                suffix: None,
            },
            None,
        );
    };

    let suffix = Some(&name[up_to_suffix.len()..]);
    let width = digits.len();
    (Pattern { prefix, suffix }, Some(Number { width, value }))
}

fn fold_pattern(pattern: &Pattern<'_>, mut numbers: Vec<Number>) -> String {
    let prefix = pattern.prefix;
    let Some(suffix) = pattern.suffix else {
        return prefix.to_owned();
    };

    numbers.sort_unstable();
    numbers.dedup();
    let ranges = ranges_of(&numbers).iter().join(",");
    if numbers.len() == 1 {
        format!("{prefix}{ranges}{suffix}")
    } else {
        format!("{prefix}[{ranges}]{suffix}")
    }
}

fn ranges_of(sorted_numbers: &[Number]) -> Vec<Range> {
    let mut ranges: Vec<Range> = Vec::new();
    for &number in sorted_numbers {
        match ranges.last_mut() {
            Some(range) if range.is_continued_by(number) => range.last = number.value,
            _ => ranges.push(Range {
                width: number.width,
                first: number.value,
                last: number.value,
            }),
        }
    }
    ranges
}

impl Range {
    /// Whether the number comes next, and the range would write it with the digits that it has.
    fn is_continued_by(&self, number: Number) -> bool {
        let padded = format!("{:0width$}", number.value, width = self.width);
        self.last.checked_add(1) == Some(number.value) && padded.len() == number.width
    }
}

impl fmt::Display for Range {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { width, first, last } = *self;
        write!(f, "{first:0width$}")?;
        if last != first {
            write!(f, "-{last:0width$}")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    #[test]
    fn folded_names_expand_to_themselves() {
        assert_eq!(
            fold(["n10", "n9", "n001", "n002", "login", "r2c1.x"]),
            "login,n[9-10,001-002],r2c1.x"
        );

        let any_names = prop::collection::btree_set("[ab][019]{0,3}x?", 1..40);
        proptest!(seeded(), |(names in any_names)| {
            let again = expand(&fold(names.iter().map(String::as_str))).unwrap();
            prop_assert_eq!(again.iter().sorted().collect_vec(), names.iter().collect_vec());
        });
    }

    #[test]
    fn ranges_expand_as_slurm_expands_them() {
        assert_eq!(
            expand("n[09-10,3],r[1-2]c[0-1]x").unwrap(),
            ["n09", "n10", "n3", "r1c0x", "r1c1x", "r2c0x", "r2c1x"]
        );
        for bad in ["n[2-1]", "n[1", "n[0-99999999999]", "n[0-999][0-999]"] {
            assert_eq!(expand(bad), None, "{bad}");
        }
    }
}
