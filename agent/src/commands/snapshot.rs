//! `snapshot`: saves the machine for replay.

use std::path::PathBuf;

use clap::Args;
use devagent_catalog::snapshot;

use super::words;
use crate::cli::Global;
use crate::failure::{Result, cannot};
use crate::files::{self, Durability};
use crate::machine::{GRES_CONF, Machine, Purpose};
use crate::terminal;

#[derive(Debug, Args)]
pub struct Snapshot {
    /// The .tar.gz to write
    file: PathBuf,
    /// Replace the host name, serials and UUIDs
    #[arg(long, alias = "anonymize")]
    anonymise: bool,
}

impl Snapshot {
    pub fn execute(self, global: &Global) -> Result<()> {
        let machine = Machine::open(global)?;
        let (inventory, nvml) = machine.scan(&global.config_file().load()?, Purpose::Look);
        let mut tree = snapshot::capture(&machine.root, nvml.as_ref(), &[GRES_CONF]);
        if self.anonymise {
            snapshot::anonymise(&mut tree);
        }
        files::replace(
            &self.file,
            &snapshot::pack(&tree).map_err(cannot("pack", &self.file))?,
            0o644,
            Durability::Power,
        )?;
        let devices =
            if inventory.devices.is_empty() { "no devices".to_owned() } else { words::census(&inventory.devices) };
        terminal::note(format_args!("saved {devices}; replay with: devagent --root {} ls", self.file.display()));
        Ok(())
    }
}
