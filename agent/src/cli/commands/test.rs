//! `test`: proves devices under load.

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use clap::{Args, ValueEnum};
use devagent_catalog::{TestLevel, TestLibrary, text};
use itertools::Itertools;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use crate::base::failure::{Code, Result};
use crate::cli::terminal::{self, BAD, DOUBTFUL, GOOD};
use crate::cli::values;
use crate::client::backend::Backend;
use crate::config::global::Global;
use crate::machine::scanner::Purpose;
use crate::protocol::selftest::{TestList, TestOutcome, TestResult, describe};
use crate::selftest::plan::{Plan, Progress};
use crate::selftest::{self, in_pod};

const NONE_COULD_RUN: u8 = 4;
const INTERRUPTED: u8 = 130;
const BAR_WIDTH: u8 = 24;
const CLEAR_LINE: &str = "\r\x1b[K";

#[derive(Debug, Args)]
pub struct Test {
    /// The devices to test [default: all]
    #[arg(value_name = "SELECTOR")]
    selectors: Vec<String>,
    /// How long to test
    #[arg(long, default_value = "quick", ignore_case = true)]
    level: Level,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Load this in place of the driver's libcuda.so.1
    #[arg(long, env = "DEVAGENT_CUDA_LIBRARY", value_name = "PATH")]
    cuda_library: Option<PathBuf>,
    /// Load this in place of ROCm's libamdhip64.so
    #[arg(long, env = "DEVAGENT_HIP_LIBRARY", value_name = "PATH")]
    hip_library: Option<PathBuf>,
    /// Load this in place of libibverbs.so.1
    #[arg(long, env = "DEVAGENT_VERBS_LIBRARY", value_name = "PATH")]
    verbs_library: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Level {
    /// Seconds
    Quick,
    /// A few minutes
    Full,
}

impl Test {
    pub fn execute(self, global: &Global) -> Result<ExitCode> {
        let mut backend = Backend::for_leases(global, Purpose::Use, terminal::notify)?;
        let config = backend.config(global, terminal::notify);
        // The status 1 would say that a device has failed.
        let inventory = backend.devices().map_err(|why| Code::Busy.because(why))?;
        let devices = if self.selectors.is_empty() {
            inventory.devices.iter().collect()
        } else {
            values::select(&self.selectors, &inventory, "tested")?
        };

        let cancel = Arc::new(AtomicBool::new(false));
        for signal in [SIGINT, SIGTERM, SIGHUP] {
            signal_hook::flag::register(signal, cancel.clone())
                .map_err(|error| Code::Failed.because(format!("cannot catch signals: {error}")))?;
        }
        let libraries = [
            (TestLibrary::Cuda, self.cuda_library),
            (TestLibrary::Hip, self.hip_library),
            (TestLibrary::Verbs, self.verbs_library),
        ];
        let plan = Plan {
            level: match self.level {
                Level::Quick => TestLevel::Quick,
                Level::Full => TestLevel::Full,
            },
            inventory: &inventory,
            config: &config,
            libraries: libraries
                .into_iter()
                .filter_map(|(library, path)| Some((library, path?)))
                .collect(),
            hosts_libcuda: in_pod::libcuda(global.root.as_deref(), &inventory, &devices),
            cancel: &cancel,
            progress: &|progress| redraw(&bar(progress)),
        };
        let results = selftest::run(global, &mut backend, &plan, &devices, |notice| {
            redraw("");
            terminal::notify(notice);
        });
        redraw("");

        let outcome = TestOutcome::of_all(&results);
        if self.json {
            terminal::print_json(&TestList { schema: 1, results })?;
        } else {
            terminal::print_styled(&render(&results))?;
        }
        Ok(match outcome {
            TestOutcome::Failed => ExitCode::FAILURE,
            _ if cancel.load(Ordering::Relaxed) => INTERRUPTED.into(),
            TestOutcome::Passed => ExitCode::SUCCESS,
            TestOutcome::Skipped => NONE_COULD_RUN.into(),
        })
    }
}

/// `[######..................] 2 of 5: compute`
fn bar(progress: Progress<'_>) -> String {
    let done = (progress.stage as f64 + progress.share) / progress.stages as f64;
    let cells: String = (1..=BAR_WIDTH)
        .map(|cell| f64::from(cell) <= done * f64::from(BAR_WIDTH))
        .map(|is_done| if is_done { '#' } else { '.' })
        .collect();
    let (stage, stages) = (progress.stage + 1, progress.stages);
    // The line must not wrap, or the next would not replace it.
    let test = text::printable(progress.test);
    format!("[{cells}] {stage} of {stages}: {test:.32}")
}

/// Replaces the line that shows the progress, if a person is watching.
fn redraw(line: &str) {
    let mut stderr = io::stderr();
    if stderr.is_terminal() {
        // A failure to write to stderr has nowhere else to be reported.
        let _ = stderr.write_all(format!("{CLEAR_LINE}{line}").as_bytes());
    }
}

/// A few lines for each device, or for each run of devices of which the same is to be said.
fn render(results: &[TestResult]) -> String {
    if results.is_empty() {
        return "There is no device to test.\n".to_owned();
    }
    let devices = results.chunk_by(|a, b| a.device == b.device).collect_vec();

    let mut text = String::new();
    for alike in devices.chunk_by(|a, b| describe(a) == describe(b)) {
        let is_slow = alike[0].iter().any(|result| result.warning.is_some());
        let style = match TestOutcome::of_all(alike[0]) {
            TestOutcome::Failed => BAD,
            TestOutcome::Passed if !is_slow => GOOD,
            TestOutcome::Passed | TestOutcome::Skipped => DOUBTFUL,
        };
        let names = alike.iter().map(|results| &results[0].device).join(", ");
        let names = terminal::wrapped("", 0, &names);
        text += &format!("{style}{}{style:#}\n", names.trim_end());
        for line in describe(alike[0]) {
            text += &terminal::wrapped("  ", 4, &line);
        }
    }
    text + &summary(&devices)
}

/// `6 passed, 1 failed, 1 not tested`
fn summary(devices: &[&[TestResult]]) -> String {
    let outcomes = [
        (TestOutcome::Passed, "passed"),
        (TestOutcome::Failed, "failed"),
        (TestOutcome::Skipped, "not tested"),
    ];
    let mut parts = Vec::new();
    for (outcome, words) in outcomes {
        let count = devices
            .iter()
            .filter(|results| TestOutcome::of_all(results) == outcome)
            .count();
        if count > 0 {
            parts.push(format!("{count} {words}"));
        }
    }
    format!("\n{}\n", parts.join(", "))
}
