//! Writes into the output file of a batch job whose script has not started. Slurm passes a message
//! only to a script that runs.

use crate::base::failure::{Code, Result};
use crate::base::process::Variables;
use crate::slurm::job_control::JobStatus;
use crate::slurm::node::SlurmNode;
use crate::slurm::tools::TIMEOUT;

/// Slurm pads a number in a file's name to at most this many digits.
const MAX_WIDTH: usize = 10;

/// Appends a line. The user has chosen the path, so it is opened with that user's rights only.
/// `variables` are those of a `Prolog`.
pub(super) fn append(
    node: &SlurmNode,
    job: &JobStatus,
    variables: &Variables,
    line: &str,
) -> Result<()> {
    let (Some(uid), Some(gid)) = (
        variables.get("SLURM_JOB_UID"),
        variables.get("SLURM_JOB_GID"),
    ) else {
        return Err(Code::Failed.because("the job's user is unknown"));
    };

    let report = node
        .tools
        .run("scontrol", &["show", "job", &job.name], TIMEOUT)?;
    let Some(path) = path_in(&report, job.leader) else {
        return Err(Code::Failed.because("the job's output file is unknown"));
    };

    let script = r#"printf '%s\n' "$1" >>"$2""#;
    let arguments = [
        "--reuid",
        uid,
        "--regid",
        gid,
        "--init-groups",
        "/bin/sh",
        "-c",
        script,
        "sh",
        line,
        &path,
    ];
    node.tools.run("setpriv", &arguments, TIMEOUT)?;
    Ok(())
}

/// The file for the script's errors, by the text of `scontrol show job`.
fn path_in(report: &str, job: u64) -> Option<String> {
    let pattern = field(report, "StdErr=").or_else(|| field(report, "StdOut="))?;
    let host = field(report, "BatchHost=").unwrap_or_default();
    expand(pattern, job, host)
}

/// A field that has a line to itself. `None` if it is empty.
fn field<'a>(report: &'a str, key: &str) -> Option<&'a str> {
    report
        .lines()
        .find_map(|line| line.trim_start().strip_prefix(key))
        .filter(|value| !value.is_empty())
}

/// Fills in the symbols that older releases of scontrol leave in a file's name. `None` if the name
/// has one that is not known here.
fn expand(pattern: &str, job: u64, host: &str) -> Option<String> {
    let mut path = String::new();
    let mut rest = pattern;
    while let Some((before, after)) = rest.split_once('%') {
        path += before;
        let symbol = after.trim_start_matches(|c: char| c.is_ascii_digit());
        let digits = &after[..after.len() - symbol.len()];
        let width = digits.parse().unwrap_or(0).min(MAX_WIDTH);

        match symbol.chars().next()? {
            '%' => path.push('%'),
            'j' | 'J' => path += &format!("{job:0width$}"),
            'n' | 't' => path += &format!("{:0width$}", 0),
            'N' => path += host,
            _ => return None,
        }
        rest = &symbol[1..];
    }
    Some(path + rest)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_file_is_the_one_for_errors_with_its_symbols_filled_in() {
        for (errors, output, path) in [
            ("/h/my job.err", "/h/out", Some("/h/my job.err")),
            ("", "/h/%N-%4j-%t-5%%.out", Some("/h/n1-0012-0-5%.out")),
            ("/h/%99999999999999j", "", Some("/h/0000000012")),
            ("/h/%é", "", None),
            ("/h/%", "", None),
            ("", "", None),
        ] {
            let report =
                format!("JobId=12\n   BatchHost=n1\n   StdErr={errors}\n   StdOut={output}\n");
            assert_eq!(path_in(&report, 12).as_deref(), path, "{report}");
        }
    }
}
