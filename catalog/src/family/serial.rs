//! Tells a card's serial from what drivers give in the place of one.

/// The words that stand for no serial, in lower case.
const PLACEHOLDERS: [&str; 4] = ["n/a", "[n/a]", "none", "unknown"];

/// `None` for a placeholder, and for the contents of a memory that is blank or damaged.
pub(crate) fn parse(text: &str) -> Option<String> {
    let serial = text.trim();
    let lower_case = serial.to_ascii_lowercase();
    let digits = lower_case
        .trim_start_matches("0x")
        .replace([':', '-', ' '], "");

    let is_blank = digits.chars().all(|c| c == '0') || digits.chars().all(|c| c == 'f');
    let is_text = digits.chars().all(|c| c.is_ascii_graphic());
    if is_blank || !is_text || PLACEHOLDERS.contains(&lower_case.as_str()) {
        return None;
    }
    Some(serial.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_placeholder_is_no_serial() {
        for text in [
            "",
            " \n",
            "N/A\n",
            "0",
            "0x0000",
            "0000:0000:0000:0000",
            "FFFFFFFFFFFFFFFF",
            "12\u{fffd}\u{1b}",
        ] {
            assert_eq!(parse(text), None, "{text:?}");
        }
        for serial in ["0320000000001", "PCB01-0007", "00ff:ff00:0000:00ff"] {
            assert_eq!(parse(&format!("{serial}\n")).as_deref(), Some(serial));
        }
    }
}
