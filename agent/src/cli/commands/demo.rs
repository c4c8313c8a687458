//! `demo`: the built-in machines.

use std::path::{Path, PathBuf};

use clap::Args;
use devagent_catalog::demo;

use crate::base::failure::{Code, Result, cannot};
use crate::cli::table::{self, Column, Fit};
use crate::cli::terminal;

#[derive(Debug, Args)]
pub struct Demo {
    /// The machine to write
    #[arg(requires = "folder")]
    name: Option<String>,
    /// A new folder, for --root. Edit its files to stage faults and hotplug
    folder: Option<PathBuf>,
}

impl Demo {
    pub fn execute(self) -> Result<()> {
        match (&self.name, &self.folder) {
            (Some(name), Some(folder)) => write_machine(name, folder),
            _ => list_machines(),
        }
    }
}

fn list_machines() -> Result<()> {
    let columns = [
        Column::new("NAME", Fit::Left, demo::all(), |demo| Some(demo.name)),
        Column::new("MACHINE", Fit::Left, demo::all(), |demo| Some(demo.summary)),
    ];
    terminal::print_styled(&table::render(&columns, None))
}

fn write_machine(name: &str, folder: &Path) -> Result<()> {
    let tree = demo::tree(name).map_err(|error| Code::Usage.because(error))?;
    if folder
        .read_dir()
        .is_ok_and(|mut entries| entries.next().is_some())
    {
        return Err(Code::Usage.because(format!("{} is not empty", folder.display())));
    }
    tree.write_to(folder).map_err(cannot("write into", folder))
}
