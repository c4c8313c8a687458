//! Shortens text to a width, so that what is left cannot be taken for another name.
//!
//! Only a brand is dropped without a mark. All else goes in whole words, and `~` stands in its
//! place.

use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

const MARK: char = '~';
/// The starts of models' names that tell no product from another, in the order in which they come.
const BRANDS: [&str; 11] = [
    "NVIDIA ",
    "AMD ",
    "Intel ",
    "Mellanox ",
    "Tesla ",
    "GeForce ",
    "GRID ",
    "Instinct ",
    "Radeon ",
    "Data Center ",
    "GPU ",
];

/// Shortens a name. Its brand or a pod's namespace goes first. The end is kept where that is what
/// tells the name from others.
pub fn name(text: &str, width: usize) -> String {
    let mut text = text;
    for brand in BRANDS {
        if text.width() > width {
            text = text.strip_prefix(brand).unwrap_or(text);
        }
    }
    if text.width() <= width {
        return text.to_owned();
    }

    if let Some((_, pod)) = text.split_once('/')
        && !text.contains(' ')
    {
        if pod.width() < width {
            return format!("{MARK}{pod}");
        }
        text = pod;
    }

    let tail = telling_end(text);
    if tail.is_empty() || tail.width() >= width {
        return marked_start(text, width);
    }
    let head = whole_words(&text[..text.len() - tail.len()], width - 1 - tail.width());
    format!("{head}{MARK}{tail}")
}

/// Shortens text by leaving out its end.
pub fn end(text: &str, width: usize) -> String {
    if text.width() <= width {
        return text.to_owned();
    }
    marked_start(text, width)
}

/// The width that a partition's name needs for its card's first word and its profile. It is 0 for
/// any other name.
pub fn least_width(text: &str) -> usize {
    let Some(profile) = profile(text) else {
        return 0;
    };
    let unbranded = BRANDS
        .iter()
        .fold(text, |rest, brand| rest.strip_prefix(brand).unwrap_or(rest));
    let card = unbranded.split(is_separator).next().unwrap_or_default();
    card.width() + 1 + profile.width()
}

/// The last word of a name, if it is like `1g.10gb` or `cpx_nps4`.
fn profile(text: &str) -> Option<&str> {
    let (_, last) = text.rsplit_once(' ')?;
    if last.contains("g.") || last.contains("_nps") {
        Some(last)
    } else {
        None
    }
}

/// A partition's profile, or the last word of a name in lower case, such as a holder's. The two
/// ends of a model could spell another model, and those of a list would look like a range.
fn telling_end(text: &str) -> &str {
    if let Some(profile) = profile(text) {
        return profile;
    }
    if text.contains(|c: char| c.is_uppercase() || c == ',') {
        return "";
    }
    match text.rsplit_once(is_separator) {
        Some((_, last)) => last,
        None => "",
    }
}

/// The start of `text` and the mark. A first word that is too long is cut, but never in a number.
fn marked_start(text: &str, width: usize) -> String {
    let Some(room) = width.checked_sub(1) else {
        return String::new();
    };
    let head = match whole_words(text, room) {
        "" => fitting_start(text, room).trim_end_matches(|c: char| c.is_numeric() || c == '.'),
        words => words,
    };
    format!("{head}{MARK}")
}

/// As many of the first words as fit in `width`. A word keeps the `/` after it, which shows that it
/// is one of several.
fn whole_words(text: &str, width: usize) -> &str {
    let start = fitting_start(text, width);
    let rest = &text[start.len()..];
    let words = if rest.is_empty() || rest.starts_with(is_separator) {
        start
    } else {
        start.trim_end_matches(|c| !is_separator(c) && c != '/')
    };
    words.trim_end_matches(is_separator)
}

fn is_separator(c: char) -> bool {
    matches!(c, ' ' | '-' | ',' | ':')
}

/// As many of the first characters as fit in `width` columns.
fn fitting_start(text: &str, width: usize) -> &str {
    let mut used = 0;
    for (at, character) in text.char_indices() {
        used += character.width().unwrap_or(0);
        if used > width {
            return &text[..at];
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::base::testing::seeded;

    #[test]
    fn a_name_loses_whole_words() {
        for (text, width, expected) in [
            ("NVIDIA H200 MIG 2c.3g.71gb", 19, "H200 MIG 2c.3g.71gb"),
            ("NVIDIA H200 MIG 2c.3g.71gb", 15, "H200~2c.3g.71gb"),
            ("NVIDIA H200 MIG 2c.3g.71gb", 11, "~2c.3g.71gb"),
            ("NVIDIA H200 MIG 2c.3g.71gb", 10, "H200 MIG~"),
            ("NVIDIA GeForce RTX 4070 Ti SUPER", 15, "RTX 4070 Ti~"),
            ("Quadro RTX 6000", 12, "Quadro RTX~"),
            ("GRID A100D-3-40C", 10, "A100D-3~"),
            ("AMD Radeon RX 7900 XT/7900 XTX", 13, "RX 7900 XT/~"),
            ("AMD Radeon RX 7900 XT/7900 XTX", 11, "RX 7900~"),
            ("alice:job 471100", 13, "alice~471100"),
            ("research/trainer-12", 12, "~trainer-12"),
            ("research/trainer-big-12", 12, "trainer~12"),
            ("gpu0, gpu2, gpu10-13", 15, "gpu0, gpu2~"),
            ("student1234567", 10, "student~"),
        ] {
            assert_eq!(name(text, width), expected);
        }
    }

    #[test]
    fn a_partition_needs_room_for_its_card_and_its_profile() {
        let model = "NVIDIA A100-SXM4-40GB MIG 1g.5gb+me";
        assert_eq!(name(model, least_width(model)), "A100~1g.5gb+me");
        assert_eq!(least_width("NVIDIA A100-SXM4-40GB"), 0);
    }

    #[test]
    fn what_is_cut_fits_and_is_marked() {
        proptest!(seeded(), |(text in "[aB1g. /:,é漢-]{0,24}", width in 1..20_usize)| {
            for short in [name(&text, width), end(&text, width)] {
                prop_assert!(short.width() <= width, "{}", short);
                prop_assert!(short == text || short.contains(MARK), "{}", short);
            }
        });
    }
}
