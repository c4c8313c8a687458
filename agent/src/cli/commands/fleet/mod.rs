//! `fleet`: groups like nodes, and names the odd ones.

mod export;
mod leaves;
mod overview;
mod page;
mod remarks;
mod stragglers;
mod summary;

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::Args;
use devagent_exporters::slurm;

use self::export::ClusterFormat;
use self::overview::Overview;
use crate::base::failure::{Code, Result};
use crate::base::files::{self as base_files, Durability};
use crate::cli::terminal;
use crate::client::fleet::gathered::Gathered;
use crate::client::fleet::roll_call::RollCall;
use crate::client::fleet::{files, schedulers};

/// The file name that stands for standard input.
const STDIN: &str = "-";

#[derive(Debug, Args)]
pub struct Fleet {
    /// Output of `export report` or `ls --json`, a snapshot, or a folder of those, gzipped or not
    /// [default: standard input]
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Read the summaries in the Nodes' annotations
    #[arg(long)]
    kubernetes: bool,
    /// Read the summaries in the nodes' Extra
    #[arg(long)]
    slurm: bool,
    /// The nodes that should have answered, as in n[001-200]
    #[arg(long, value_name = "HOSTLIST")]
    nodes: Vec<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Fail on a difference, a fault, a straggler, or a node that is unreadable, silent or down
    #[arg(long)]
    check: bool,
    /// Also write a page that needs no network
    #[arg(long, short, value_name = "PAGE.html")]
    output: Option<PathBuf>,
    /// Print this file for the whole cluster, in place of the comparison
    #[arg(long, value_name = "FORMAT", conflicts_with_all = ["json", "check", "output"])]
    export: Option<ClusterFormat>,
    /// Export even if the file then lacks some nodes
    #[arg(long, requires = "export")]
    partial: bool,
}

impl Fleet {
    pub fn execute(self) -> Result<ExitCode> {
        self.check_output()?;
        let expected = self.expected_nodes()?;
        let roll = RollCall::new(self.gather()?, expected);
        if let Some(format) = self.export {
            format.print(roll, self.partial)?;
            return Ok(ExitCode::SUCCESS);
        }
        stragglers::warn_of_missing_readings(&roll.reports);
        let overview = Overview::new(roll);

        for warning in summary::skipped_warnings(&overview) {
            terminal::warn(warning);
        }
        if overview.comparison.groups.is_empty() && overview.silent.is_empty() {
            for warning in summary::unreadable_warnings(&overview) {
                terminal::warn(warning);
            }
            return Err(Code::Failed.because(
                "no report was read; try `clush -a devagent export report | devagent fleet`",
            ));
        }

        if let Some(path) = &self.output {
            let page = page::render(&overview);
            base_files::replace(path, page.as_bytes(), 0o644, Durability::Process)?;
        }
        if self.json {
            terminal::print_json(&overview)?;
        } else {
            terminal::print_styled(&summary::render(&overview))?;
        }

        if self.check && !overview.passes_check() {
            return Ok(ExitCode::FAILURE);
        }
        Ok(ExitCode::SUCCESS)
    }

    fn check_output(&self) -> Result<()> {
        if let Some(output) = &self.output
            && (output == Path::new(STDIN) || self.is_input(output))
        {
            return Err(
                Code::Usage.because("-o needs a file for the page, and one that is not being read")
            );
        }
        Ok(())
    }

    fn is_input(&self, path: &Path) -> bool {
        // A file that does not exist yet cannot be an input.
        let Ok(path) = path.canonicalize() else {
            return false;
        };
        self.files
            .iter()
            .any(|file| file.canonicalize().is_ok_and(|file| file == path))
    }

    fn expected_nodes(&self) -> Result<Vec<String>> {
        if self.nodes.iter().any(|argument| argument.trim().is_empty()) {
            return Err(Code::Usage.because("--nodes is empty; give a hostlist such as n[001-200]"));
        }

        let mut nodes = Vec::new();
        for argument in &self.nodes {
            // The argument may be the content of a file, which may start with a byte order mark.
            for hostlist in argument.trim_start_matches('\u{feff}').split_whitespace() {
                nodes.extend(expand_hostlist(hostlist)?);
            }
        }
        nodes.retain(|name| !name.is_empty());
        Ok(nodes)
    }

    fn gather(&self) -> Result<Gathered> {
        let mut gathered = Gathered::default();

        let has_source = !self.files.is_empty() || self.slurm || self.kubernetes;
        if !has_source {
            if io::stdin().is_terminal() {
                return Err(Code::Usage.because(
                    "name files, --slurm or --kubernetes, or pipe in \
                     `clush -a devagent export report`",
                ));
            }
            files::read_stdin(&mut gathered)?;
        }

        if self.slurm {
            schedulers::read_slurm(&mut gathered)?;
        }
        if self.kubernetes {
            schedulers::read_kubernetes(&mut gathered)?;
        }
        for path in &self.files {
            if path == Path::new(STDIN) {
                files::read_stdin(&mut gathered)?;
            } else {
                files::read(&mut gathered, path)?;
            }
        }
        Ok(gathered)
    }
}

fn expand_hostlist(hostlist: &str) -> Result<Vec<String>> {
    slurm::expand_hostlist(hostlist).ok_or_else(|| {
        Code::Usage.because(format!(
            "{hostlist:?} is not a hostlist such as n[001-200], or has more than 262,144 nodes"
        ))
    })
}
