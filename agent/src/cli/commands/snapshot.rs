//! `snapshot`: saves the machine for replay.

use std::path::PathBuf;

use clap::Args;
use devagent_catalog::{Inventory, Tree, snapshot};

use crate::base::failure::{Result, cannot};
use crate::base::files::{self, Durability};
use crate::cli::values::open_machine;
use crate::cli::{terminal, words};
use crate::client::backend::Backend;
use crate::config::global::Global;
use crate::config::gres_conf;
use crate::machine::scanner::{Purpose, scan_once};

#[derive(Debug, Args)]
pub struct Snapshot {
    /// The .tar.gz to write
    file: PathBuf,
    /// Replace the host name, serials, UUIDs and switches
    #[arg(long, alias = "anonymize")]
    anonymise: bool,
}

impl Snapshot {
    pub fn execute(self, global: &Global) -> Result<()> {
        let machine = open_machine(global)?;
        let config = global.config_file().load()?;
        let (inventory, probe_report) = scan_once(&machine, &config, Purpose::Inspect)?;

        let (_, known) = Backend::for_reading(global, Purpose::Survey, drop)?;

        let gres_paths = [&gres_conf::USUAL_PATHS[..], &gres_conf::RARE_PATHS].concat();
        let mut tree = snapshot::capture(&machine.root, probe_report.as_ref(), &known, &gres_paths);
        if self.anonymise {
            anonymise(&mut tree, &inventory);
        }

        let archive = snapshot::pack(&tree).map_err(cannot("pack", &self.file))?;
        files::replace(&self.file, &archive, 0o644, Durability::Power)?;
        terminal::note(format_args!(
            "saved {}; replay with: devagent --root {} ls",
            words::device_counts(&inventory.devices),
            self.file.display()
        ));
        Ok(())
    }
}

fn anonymise(tree: &mut Tree, inventory: &Inventory) {
    snapshot::anonymise(tree);
    if let Some(host) = &inventory.node.hostname
        && snapshot::mentions(tree, host)
    {
        terminal::warn(format_args!(
            "the host's name, {host}, is also part of the hardware's description, and stays there"
        ));
    }
}
