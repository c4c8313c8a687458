//! `run --jobserver`: a pool of job slots in GNU make's protocol.
//!
//! The pool is a pipe that only the command and its children have open. It ends with them, so
//! nothing outlives a run.

use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;
use std::process::Command;

use itertools::Itertools;
use rustix::io::{FdFlags, fcntl_setfd};

use crate::base::failure::{Code, Result};
use crate::base::process::Variables;
use crate::cli::request::{self, RequestOptions, Requester};
use crate::cli::terminal;
use crate::client::backend::Backend;
use crate::protocol::leases::LeaseRequest;
use crate::protocol::limits::MAX_RANKS;

/// How the pool is named to its clients. No one style suits both make 4.3 and ninja.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub(super) enum Style {
    /// By a path, for ninja and for make from 4.4
    Fifo,
    /// By descriptors, for any make, CTest and cargo
    Pipe,
}

/// A pool must be kept open until this process has become the command.
pub(super) struct Pool {
    reader: OwnedFd,
    writer: OwnedFd,
}

impl Pool {
    fn open(jobs: usize) -> io::Result<Self> {
        let (reader, mut writer) = io::pipe()?;
        // Every client has one slot without asking.
        writer.write_all(&b"+".repeat(jobs.saturating_sub(1)))?;

        // The command must inherit both ends.
        fcntl_setfd(&reader, FdFlags::empty())?;
        fcntl_setfd(&writer, FdFlags::empty())?;
        Ok(Self {
            reader: reader.into(),
            writer: writer.into(),
        })
    }

    /// The value of `--jobserver-auth`.
    fn name(&self, style: Style) -> String {
        let reader = self.reader.as_raw_fd();
        match style {
            Style::Fifo => format!("fifo:/proc/{}/fd/{reader}", std::process::id()),
            Style::Pipe => format!("{reader},{}", self.writer.as_raw_fd()),
        }
    }
}

/// How many jobs can run at once: the number of times that the request fits now, and at least one.
pub(super) fn count_jobs(
    backend: &mut Backend,
    requester: &Requester<'_>,
    options: &RequestOptions,
    terms: &[String],
) -> Result<usize> {
    let request = LeaseRequest {
        terms: terms.to_vec(),
        dry_run: true,
        count_fits: true,
        ..LeaseRequest::default()
    };
    let jobs = match request::take(backend, requester, options, request) {
        Ok(allocation) => allocation.grant.fits.unwrap_or(1).max(1),
        Err(failure) if failure.code == Code::Busy => {
            terminal::warn(format_args!(
                "the jobs run one at a time, since no device is free now: {failure}"
            ));
            1
        }
        Err(failure) => return Err(failure),
    };

    if jobs >= MAX_RANKS as usize {
        return Err(Code::Usage.because(format!(
            "this request fits {MAX_RANKS} times or more; ask for an accelerator, and share it \
             only with --shared=N or --memory"
        )));
    }
    Ok(jobs)
}

/// Opens a pool of `jobs` slots, and names it in the variables of `command`, which is made of
/// `words`.
pub(super) fn offer(
    jobs: usize,
    style: Option<Style>,
    words: &[OsString],
    inherited: &Variables,
    command: &mut Command,
) -> Result<Pool> {
    warn_of_job_count(words);
    let pool = Pool::open(jobs)
        .map_err(|error| Code::Failed.because(format!("cannot make a jobserver: {error}")))?;

    let style = style.unwrap_or_else(|| default_style(words));
    let inherited_flags = inherited.get("MAKEFLAGS").map_or("", String::as_str);
    command.env(
        "MAKEFLAGS",
        make_flags(inherited_flags, jobs, &pool.name(style)),
    );
    // Cargo would prefer an outer pool that these variables name.
    command.env_remove("CARGO_MAKEFLAGS").env_remove("MFLAGS");
    // Without a level of its own, CTest runs one test at a time, whatever the pool allows.
    if !inherited.contains_key("CTEST_PARALLEL_LEVEL") {
        command.env("CTEST_PARALLEL_LEVEL", jobs.to_string());
    }
    Ok(pool)
}

fn warn_of_job_count(words: &[OsString]) {
    let program = program_name(words);
    let has_job_count = words
        .iter()
        .filter_map(|word| word.to_str())
        .any(is_jobs_option);
    if has_job_count && matches!(program, "make" | "gmake" | "ninja") {
        terminal::warn(format_args!(
            "with -j, {program} ignores the jobserver; leave it out"
        ));
    }
}

fn default_style(words: &[OsString]) -> Style {
    match program_name(words) {
        "ninja" | "ninja-build" | "meson" => Style::Fifo,
        "cmake" if words.iter().any(|word| is_ninja_folder(Path::new(word))) => Style::Fifo,
        _ => Style::Pipe,
    }
}

fn is_ninja_folder(path: &Path) -> bool {
    path.join("build.ninja").exists()
}

fn program_name(words: &[OsString]) -> &str {
    let Some(program) = words.first() else {
        return "";
    };
    Path::new(program)
        .file_name()
        .and_then(OsStr::to_str)
        .unwrap_or_default()
}

/// Whether the word is `-j`, `--jobs` or `--jobserver-auth`, with or without a value.
fn is_jobs_option(word: &str) -> bool {
    word.starts_with("-j") || word.starts_with("--jobs")
}

/// The inherited flags, with this pool in place of any other. The definitions of variables stay at
/// the end.
fn make_flags(inherited: &str, jobs: usize, pool_name: &str) -> String {
    let definitions_start = inherited.find("-- ").unwrap_or(inherited.len());
    let (flags, definitions) = inherited.split_at(definitions_start);
    let kept = flags
        .trim_end()
        .split(' ')
        .filter(|word| !is_jobs_option(word))
        .join(" ");

    let all = format!("{kept} -j{jobs} --jobserver-auth={pool_name} {definitions}");
    all.trim_end().to_owned()
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_outer_pool_is_replaced_and_all_else_is_kept() {
        assert_eq!(super::make_flags("", 4, "3,4"), " -j4 --jobserver-auth=3,4");
        let outer = "ks -j16 --jobserver-auth=fifo:/tmp/x --no-print-directory -- A=-j\\ b";
        assert_eq!(
            super::make_flags(outer, 2, "3,4"),
            "ks --no-print-directory -j2 --jobserver-auth=3,4 -- A=-j\\ b"
        );
    }
}
