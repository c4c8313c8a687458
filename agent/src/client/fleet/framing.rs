//! The labels, headers and messages that ansible, clush, pdsh, pssh and srun put around the nodes'
//! output.

/// Words that come before a colon and name no node.
const PROGRAMS: [&str; 16] = [
    "bash", "sh", "dash", "zsh", "env", "ssh", "sudo", "srun", "salloc", "clush", "devagent",
    "error", "warning", "note", "info", "stderr",
];
/// How a line that is only a warning starts.
const WARNINGS: [&str; 4] = [
    "warning",
    "[warning]",
    "[deprecation warning]",
    "devagent: warning",
];
/// How shells, ssh and launchers say that a command did not run, or did not finish.
const FAILURES: [&str; 18] = [
    "not found",
    "no such file",
    "cannot execute",
    "could not",
    "denied",
    "refused",
    "timed out",
    "no route",
    "unreachable",
    "closed by",
    "reset by",
    "is required",
    "error",
    "failed",
    "segmentation fault",
    "killed",
    "aborted",
    "terminated",
];
/// What ends a label. mpirun's tags end in `>:`, and GNU parallel's in a tab.
const LABEL_ENDS: [&str; 3] = [">:", ": ", "\t"];
const MIN_RULE_LENGTH: usize = 15;

/// A line that a tool has written itself.
#[derive(Debug, PartialEq)]
pub(super) enum Frame<'a> {
    Header(Header<'a>),
    /// The command failed on these nodes.
    Failure {
        nodes: &'a str,
        reason: &'a str,
    },
    /// The line of dashes above and below a header of `clush -b` and `dshbak`.
    Rule,
    /// The start of ansible's explanation of a failure, which comes before the header that names
    /// the node.
    Explanation,
}

/// Says which nodes wrote the lines up to the next header.
#[derive(Debug, PartialEq)]
pub(super) struct Header<'a> {
    pub nodes: &'a str,
    pub failure: Option<&'a str>,
    /// The part of the nodes' output that is on the header's own line.
    pub output: &'a str,
}

impl<'a> Header<'a> {
    /// A header that has nothing but the nodes' names.
    pub fn naming(nodes: &'a str) -> Self {
        Self {
            nodes,
            failure: None,
            output: "",
        }
    }
}

pub(super) fn parse_frame(line: &str) -> Option<Frame<'_>> {
    if line.len() >= MIN_RULE_LENGTH && line.bytes().all(|byte| byte == b'-') {
        return Some(Frame::Rule);
    }
    if line.starts_with("[ERROR]: ")
        || line.starts_with("An exception occurred during task execution")
    {
        return Some(Frame::Explanation);
    }

    let (first_word, rest) = line.split_once(' ')?;
    if let Some(rest) = rest.strip_prefix("| ") {
        parse_ansible_header(first_word, rest).map(Frame::Header)
    } else if first_word == "clush:" || first_word.starts_with("pdsh@") {
        let (nodes, reason) = rest.split_once(": ")?;
        let nodes = node_list(nodes)?;
        Some(Frame::Failure { nodes, reason })
    } else if first_word.starts_with('[') {
        parse_pssh_header(rest).map(Frame::Header)
    } else if first_word == "==>" {
        // `head` and `tail` put such a header above each of several files.
        let file = rest.strip_suffix(" <==")?;
        Some(Frame::Header(Header::naming(file)))
    } else {
        None
    }
}

/// Parses `CHANGED | rc=0 >>`, `CHANGED | rc=0 | (stdout) text`, `FAILED! => {` or
/// `UNREACHABLE!: text`.
fn parse_ansible_header<'a>(node: &'a str, text: &'a str) -> Option<Header<'a>> {
    let status_length = text
        .find(|c: char| !c.is_ascii_uppercase())
        .unwrap_or(text.len());
    let (status, rest) = text.split_at(status_length);
    let failure = match status {
        "CHANGED" | "SUCCESS" | "SKIPPED" => None,
        "FAILED" => Some("ansible failed"),
        "UNREACHABLE" => Some("ansible cannot reach it"),
        _ => return None,
    };

    let rest = rest.trim_start_matches(['!', ' ']);
    let output = if let Some(output) = rest.strip_prefix("=>") {
        output
    } else if let Some(output) = rest.strip_prefix(':') {
        output
    } else if let Some((_, output)) = rest.split_once("(stdout)") {
        output
    } else {
        ""
    };

    Some(Header {
        nodes: node,
        failure,
        output: output.trim_start(),
    })
}

/// Parses `09:13:37 [SUCCESS] n1` or `09:13:37 [FAILURE] n1 Exited with error code 127`.
fn parse_pssh_header(text: &str) -> Option<Header<'_>> {
    let (_time, rest) = text.split_once(' ')?;
    let (status, rest) = rest.split_once(' ')?;
    let (node, reason) = rest.split_once(' ').unwrap_or((rest, "pssh failed"));
    let failure = match status {
        "[SUCCESS]" => None,
        "[FAILURE]" => Some(reason),
        _ => return None,
    };

    Some(Header {
        failure,
        ..Header::naming(node)
    })
}

/// The list of nodes in `n[1-3] (3)` or in `n1`.
pub(super) fn node_list(text: &str) -> Option<&str> {
    let list = match text.split_once(" (") {
        Some((list, _count)) => list,
        None => text,
    };
    if names_nodes(list) { Some(list) } else { None }
}

/// Whether a label can be a host's name or address, a list of those, or a task's number.
pub(super) fn names_nodes(label: &str) -> bool {
    label.starts_with(|c: char| c.is_ascii_alphanumeric())
        && label
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b".-_@:[],".contains(&byte))
        && !is_program(label)
}

pub(super) fn is_program(label: &str) -> bool {
    PROGRAMS
        .iter()
        .any(|program| label.eq_ignore_ascii_case(program))
}

/// Splits `n1: text` into its label and its text. The text keeps its indentation. The label is
/// empty if the line has none.
pub(super) fn split_label(line: &str) -> (&str, &str) {
    let before_json = match line.find(['"', '{', '}']) {
        Some(start) => &line[..start],
        None => line,
    };

    let first_end = LABEL_ENDS
        .into_iter()
        .filter_map(|end| Some((before_json.find(end)?, end)))
        .min();
    if let Some((offset, end)) = first_end {
        let label = line[..offset].trim();
        if label.is_empty() {
            return ("", line);
        }
        return (label, &line[offset + end.len()..]);
    }

    match before_json.strip_suffix(':') {
        Some(label) => (label.trim(), &line[before_json.len()..]),
        None => ("", line),
    }
}

/// Whether a line says that devagent itself did not run, or failed. Another program's failure does
/// not count, since it may come from a login script.
pub(super) fn shows_failed_run(line: &str) -> bool {
    line.contains("devagent") && !line.contains("devagent: warning") && shows_loss(line)
}

/// Whether a line that names no node shows that some node's report is lost. A greeting or a warning
/// does not.
pub(super) fn shows_loss(line: &str) -> bool {
    let line = line.trim_start().to_lowercase();
    if WARNINGS.iter().any(|start| line.starts_with(start)) {
        return false;
    }

    let is_piece_of_json =
        line.contains("\":") || line.starts_with('{') || line.ends_with('}') || line.contains('\0');
    is_piece_of_json || FAILURES.iter().any(|words| line.contains(words))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_ends_before_the_json_begins() {
        for (line, label, rest) in [
            (" 12:   \"a\": 1", "12", "  \"a\": 1"),
            ("fe80::1: {\"a\": 1}", "fe80::1", "{\"a\": 1}"),
            ("n1\t{", "n1", "{"),
            ("all/n1:{\"a\": 1}", "all/n1", "{\"a\": 1}"),
            ("[1,0]<stdout>:}", "[1,0]<stdout", "}"),
            ("n1:", "n1", ""),
            ("\t\"a\": 1", "", "\t\"a\": 1"),
            ("see https://example.com", "", "see https://example.com"),
        ] {
            assert_eq!(split_label(line), (label, rest), "{line}");
        }
    }
}
