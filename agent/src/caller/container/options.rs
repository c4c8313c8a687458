//! Reads the options of another program's command line.

use std::fmt;
use std::ops::Range;

#[derive(Clone, Debug, PartialEq)]
pub struct ParsedOption {
    /// A short option's name has its dash, even if the option stood in a cluster.
    pub name: String,
    pub value: Option<String>,
    /// The positions of the option and its value in the command. The range is empty for an option
    /// that came from a variable.
    pub positions: Range<usize>,
    /// The switches before this option in its cluster, as `it` in `-ite NAME`.
    pub cluster: String,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Options {
    pub list: Vec<ParsedOption>,
    /// The position of the first word that is neither an option nor a value.
    pub end: usize,
}

impl ParsedOption {
    /// An option that the program takes from a variable, and not from its command line.
    pub fn from_variable(name: &str, value: &str) -> Self {
        Self {
            name: name.to_owned(),
            value: Some(value.to_owned()),
            positions: 0..0,
            cluster: String::new(),
        }
    }

    pub fn is_from_variable(&self) -> bool {
        self.positions.is_empty()
    }

    pub fn is(&self, names: &[&str]) -> bool {
        names.contains(&self.name.as_str())
    }

    /// The value, or an empty text if there is none.
    pub fn text(&self) -> &str {
        self.value.as_deref().unwrap_or_default()
    }

    /// Go's programs let a switch be turned off, as in `--privileged=false`.
    pub fn is_on(&self) -> bool {
        !["0", "f", "false"]
            .iter()
            .any(|off| self.text().eq_ignore_ascii_case(off))
    }

    /// The first field that has one of these keys, in a value such as `type=bind,source=/a`.
    pub fn field(&self, keys: &[&str]) -> Option<&str> {
        for field in self.text().split(',') {
            if let Some((key, value)) = field.trim_matches('"').split_once('=')
                && keys.iter().any(|wanted| key.eq_ignore_ascii_case(wanted))
            {
                return Some(value);
            }
        }
        None
    }
}

impl fmt::Display for ParsedOption {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(value) = &self.value else {
            return f.write_str(&self.name);
        };
        if self.name.starts_with("--") && self.positions.len() == 1 {
            write!(f, "{}={value}", self.name)
        } else {
            write!(f, "{} {value}", self.name)
        }
    }
}

impl Options {
    /// Reads the options from `words[first]` on. `switches` lists the options that take no value,
    /// separated by spaces.
    ///
    /// Any other option takes the next word as its value, unless that word looks like an option
    /// too. So an option from a newer release never hides those behind it, whether it has a value
    /// or not.
    pub fn read(words: &[String], first: usize, switches: &str) -> Self {
        let mut list = Vec::new();
        let mut end = first;
        while let Some(word) = words.get(end)
            && is_option(word)
        {
            let position = end;
            end += 1;
            if word == "--" {
                break;
            }

            let mut found = if word.starts_with("--") {
                vec![parse_long(word, position)]
            } else {
                parse_cluster(word, position, switches)
            };
            if let Some(last) = found.last_mut()
                && last.value.is_none()
                && !is_among(&last.name, switches)
                && let Some(next) = words.get(end)
                && !is_option(next)
            {
                end += 1;
                last.value = Some(next.clone());
                last.positions.end = end;
            }
            list.append(&mut found);
        }
        Self { list, end }
    }

    pub fn named<'a>(&'a self, names: &'a [&str]) -> impl Iterator<Item = &'a ParsedOption> {
        self.list.iter().filter(|option| option.is(names))
    }

    /// Whether one of these options is given, and not turned off.
    pub fn has(&self, names: &[&str]) -> bool {
        self.named(names).any(ParsedOption::is_on)
    }

    /// The value of the last of these options, which is the one that counts.
    pub fn value(&self, names: &[&str]) -> Option<&str> {
        self.list
            .iter()
            .rfind(|option| option.is(names))
            .map(ParsedOption::text)
    }

    /// All entries of options that may be repeated, and that each hold a list.
    pub fn entries<'a>(&'a self, names: &'a [&str]) -> impl Iterator<Item = &'a str> {
        self.named(names)
            .flat_map(|option| option.text().split(','))
            .map(str::trim)
    }
}

/// Whether the word is one of those in `list`, which spaces separate.
pub fn is_among(word: &str, list: &str) -> bool {
    list.split_whitespace().any(|other| other == word)
}

/// A negative number is a value, and so is a dash alone.
fn is_option(word: &str) -> bool {
    word.strip_prefix('-')
        .is_some_and(|rest| rest.starts_with(|c: char| !c.is_ascii_digit()))
}

/// Parses `--name` or `--name=value`.
fn parse_long(word: &str, position: usize) -> ParsedOption {
    let (name, value) = match word.split_once('=') {
        Some((name, value)) => (name, Some(value.to_owned())),
        None => (word, None),
    };
    ParsedOption {
        name: name.to_owned(),
        value,
        positions: position..position + 1,
        cluster: String::new(),
    }
}

/// Parses a cluster of short options, as in `-ite`. Only the last of them can have a value.
fn parse_cluster(word: &str, position: usize, switches: &str) -> Vec<ParsedOption> {
    let mut options = Vec::new();
    for (offset, letter) in word.char_indices().skip(1) {
        let mut option = ParsedOption {
            name: format!("-{letter}"),
            value: None,
            positions: position..position + 1,
            cluster: word[1..offset].to_owned(),
        };

        let rest = &word[offset + letter.len_utf8()..];
        let takes_value = !is_among(&option.name, switches);
        if rest.starts_with('=') || (takes_value && !rest.is_empty()) {
            option.value = Some(rest.strip_prefix('=').unwrap_or(rest).to_owned());
            options.push(option);
            break;
        }
        options.push(option);
    }
    options
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    fn read(line: &str) -> String {
        let words = line.split(' ').map(str::to_owned).collect_vec();
        let options = Options::read(&words, 0, "-e -c --nv");
        format!(
            "{} | {}",
            options.list.iter().join(", "),
            words[options.end..].join(" ")
        )
    }

    #[test]
    fn an_unknown_option_hides_no_other() {
        assert_eq!(
            read("--new value --nv image --nv"),
            "--new value, --nv | image --nv"
        );
        assert_eq!(read("--new --nv image"), "--new, --nv | image");
        assert_eq!(
            read("--swap -1 --nv=false -- -image"),
            "--swap -1, --nv=false | -image"
        );
    }

    #[test]
    fn a_cluster_ends_at_its_first_value() {
        assert_eq!(read("-eB /a --nv image"), "-e, -B /a, --nv | image");
        assert_eq!(
            read("-Bcache -ec=false image"),
            "-B cache, -e, -c false | image"
        );
    }
}
