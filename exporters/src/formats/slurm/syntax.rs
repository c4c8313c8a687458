//! The syntax that all of Slurm's config files share, read as its daemons read it.
//!
//! A file's text must come from [`devagent_catalog::text::decode`], which removes a byte order
//! mark.

use std::collections::HashSet;

use crate::formats::slurm::hostlist;

/// One logical line: a line joined with those that continue it, and without its comment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Line {
    pub text: String,
    /// The line's `Key=value` words, with their keys in lower case. A line that has anything else
    /// has no pairs.
    pairs: Vec<(String, String)>,
}

impl Line {
    fn new(text: &str) -> Self {
        Self {
            text: text.trim().to_owned(),
            pairs: parse_pairs(text).unwrap_or_default(),
        }
    }

    /// The value of a key, which must be given in lower case. Where a line repeats a key, the last
    /// value counts.
    pub fn get(&self, key: &str) -> Option<&str> {
        let (_, value) = self.pairs.iter().rfind(|(other, _)| other == key)?;
        Some(value)
    }

    /// The file that an `Include` line names.
    fn included_path(&self) -> Option<&str> {
        let mut words = self.text.split_whitespace();
        if !words.next()?.eq_ignore_ascii_case("include") {
            return None;
        }
        words.next()
    }
}

/// Parses `Key=value` words. There may be spaces around the `=`.
fn parse_pairs(mut rest: &str) -> Option<Vec<(String, String)>> {
    let mut pairs = Vec::new();
    while !rest.trim().is_empty() {
        let (key, after_key) = rest.split_once('=')?;
        let key = key.trim();
        if key.contains(char::is_whitespace) {
            return None;
        }

        let (value, after_value) = split_value(after_key.trim_start());
        pairs.push((key.to_ascii_lowercase(), value.to_owned()));
        rest = after_value;
    }
    Some(pairs)
}

/// The value at the start of a text, and what follows it. A value in double quotes may have spaces
/// in it.
fn split_value(text: &str) -> (&str, &str) {
    if let Some(inside) = text.strip_prefix('"')
        && let Some(parts) = inside.split_once('"')
    {
        return parts;
    }
    text.split_once(char::is_whitespace).unwrap_or((text, ""))
}

/// Whether the text ends in a backslash that is not itself escaped.
fn ends_in_escape(text: &str) -> bool {
    let backslashes = text.bytes().rev().take_while(|&byte| byte == b'\\').count();
    backslashes % 2 == 1
}

/// A physical line's content, and its comment with the `#`.
pub(super) fn split_comment(line: &str) -> (&str, &str) {
    for (at, _) in line.match_indices('#') {
        if !ends_in_escape(&line[..at]) {
            return line.split_at(at);
        }
    }
    (line, "")
}

/// Removes each backslash, and keeps the character that it escapes.
fn unescape(text: &str) -> String {
    let mut unescaped = String::with_capacity(text.len());
    let mut is_escaped = false;
    for c in text.chars() {
        is_escaped = c == '\\' && !is_escaped;
        if !is_escaped {
            unescaped.push(c);
        }
    }
    unescaped
}

/// The logical lines of one file, without following its `Include` lines.
fn logical_lines(text: &str) -> Vec<Line> {
    let mut lines = Vec::new();
    let mut joined = String::new();
    // The added empty line finishes a last line that ends in a backslash.
    for physical_line in text.lines().chain([""]) {
        let (content, _) = split_comment(physical_line);
        let content = content.trim_end();
        joined += content;

        if ends_in_escape(content) {
            joined.pop();
        } else if !joined.trim().is_empty() {
            lines.push(Line::new(&unescape(&joined)));
            joined.clear();
        }
    }
    lines
}

/// The lines of a file and of those that it includes. Each path is included only once. An `Include`
/// line stays if it repeats a path, or if `include` has no text for it.
pub(super) fn lines(text: &str, include: &dyn Fn(&str) -> Option<String>) -> Vec<Line> {
    let mut seen_paths = HashSet::new();
    let mut lines = Vec::new();

    // This is a stack, with the next line on top.
    let mut unread = logical_lines(text);
    unread.reverse();
    while let Some(line) = unread.pop() {
        if let Some(path) = line.included_path()
            && seen_paths.insert(path.to_owned())
            && let Some(included) = include(path)
        {
            unread.extend(logical_lines(&included).into_iter().rev());
        } else {
            lines.push(line);
        }
    }
    lines
}

/// The last value that a slurm.conf or a cgroup.conf gives a key.
pub fn setting(text: &str, include: &dyn Fn(&str) -> Option<String>, key: &str) -> Option<String> {
    let key = key.to_ascii_lowercase();
    let lines = lines(text, include);
    let value = lines.iter().rev().find_map(|line| line.get(&key))?;
    Some(value.to_owned())
}

/// The `NodeName` that a slurm.conf gives the host of this name with `NodeHostname`.
pub fn node_of_host(
    text: &str,
    include: &dyn Fn(&str) -> Option<String>,
    host: &str,
) -> Option<String> {
    lines(text, include)
        .iter()
        .find_map(|line| node_of_host_in(line, host))
}

/// A line's hosts and nodes are two lists that correspond place by place.
fn node_of_host_in(line: &Line, host: &str) -> Option<String> {
    let hosts = hostlist::expand(line.get("nodehostname")?)?;
    let place = hosts
        .iter()
        .position(|name| name.split('.').next() == Some(host))?;
    let nodes = hostlist::expand(line.get("nodename")?)?;
    nodes.into_iter().nth(place)
}

#[cfg(test)]
mod tests {
    use devagent_catalog::text;

    use super::*;

    #[test]
    fn every_spelling_that_slurmd_takes_reads_the_same() {
        for saved in [
            "Name=gpu File=/dev/a",
            "\u{feff}Name=gpu File=/dev/a",
            "\u{feff}\r\n NAME = gpu\tfile= \"/dev/a\" # one\r\n",
            "Name=gpu \\ \n  File=/dev/\\\na",
            "# old \\\nName=gpu \\ # more\nFile=/dev/a \\",
            "include more\n",
        ] {
            let text = text::decode(saved.as_bytes());
            let lines = lines(&text, &|_| Some("Name=gpu File=/dev/a".to_owned()));
            assert_eq!(lines.len(), 1, "{saved:?}");
            assert_eq!(lines[0].get("name"), Some("gpu"), "{saved:?}");
            assert_eq!(lines[0].get("file"), Some("/dev/a"), "{saved:?}");
        }
        assert_eq!(
            setting("A=1\na = \"b \\# c\"", &|_| None, "A").unwrap(),
            "b # c"
        );
        assert_eq!(
            node_of_host("NodeName=n[1-3] NodeHostname=h[7-9]", &|_| None, "h8").unwrap(),
            "n2"
        );
    }

    #[test]
    fn a_file_that_includes_itself_is_read_once_more() {
        let text = "A=1\nInclude self\nInclude self";
        let lines = lines(text, &|_| Some(text.to_owned()));
        assert_eq!(
            lines.iter().filter(|line| line.get("a").is_some()).count(),
            2
        );
    }
}
