//! Keeps Slurm's exports to the types of the gres.conf that is installed. slurmd does not register
//! if its node's definition has other types than that file.

use std::path::{Path, PathBuf};

use devagent_catalog::Inventory;
use devagent_exporters::slurm::GresConf;
use devagent_exporters::{Format, Output};

use crate::base::process;
use crate::config::keys::Config;
use crate::slurm::node::{SLURMD_NODENAME, SlurmNode, read_conf};

/// Where a node's gres.conf may be.
#[derive(Clone, Debug)]
pub struct InstalledGres {
    /// The folder from which the machine is read.
    root: Option<PathBuf>,
    configured: Option<PathBuf>,
    /// The files that the config has the agent write.
    exported: Vec<PathBuf>,
    hostname: Option<String>,
}

/// The types that one gres.conf gives this node.
struct FileTypes {
    path: PathBuf,
    types: Vec<Option<String>>,
}

impl InstalledGres {
    pub fn new(root: Option<&Path>, config: &Config, inventory: &Inventory) -> Self {
        let exports = config.export.iter();
        Self {
            root: root.map(Path::to_owned),
            configured: config.slurm.gres_conf.clone(),
            exported: exports
                .filter(|export| export.format == Format::Gres)
                .map(|export| export.path.clone())
                .collect(),
            hostname: inventory.node.hostname.clone(),
        }
    }

    /// Gives an export the earlier types unless the installed file has the new ones, and then
    /// returns that file's path. A gres.conf that the export is to replace at `target` counts
    /// before any other.
    pub fn keep_types(
        &self,
        output: &mut Output,
        format: Format,
        target: Option<&Path>,
        node_name: Option<&str>,
    ) -> Option<PathBuf> {
        output.earlier_types.as_ref()?;
        let replaced = match format {
            Format::Gres => target.and_then(FileTypes::at),
            _ => None,
        };
        let file = replaced.or_else(|| self.find(node_name))?;
        if output.keep_types(&file.types) {
            Some(file.path)
        } else {
            None
        }
    }

    fn find(&self, node_name: Option<&str>) -> Option<FileTypes> {
        let root = self.root.as_deref();
        let configured = self.configured.as_deref();
        let hostname = self.hostname.as_deref();

        let mut variables = process::own_environment();
        if let Some(name) = node_name {
            variables.insert(SLURMD_NODENAME.to_owned(), name.to_owned());
        }
        FileTypes::of(SlurmNode::find(root, configured, hostname, &variables))
            .or_else(|| FileTypes::of(SlurmNode::of_slurmd(root, configured, hostname)))
            .or_else(|| self.exported.iter().find_map(|path| FileTypes::at(path)))
    }
}

impl FileTypes {
    /// `None` if the file has no line for the node.
    fn new(path: PathBuf, types: Vec<Option<String>>) -> Option<Self> {
        if types.is_empty() {
            return None;
        }
        Some(Self { path, types })
    }

    fn of(node: SlurmNode) -> Option<Self> {
        Self::new(node.gres_path?, node.gres_conf.types(Some(&node.name)))
    }

    /// Reads a file that an export has written, and that is therefore of one node.
    fn at(path: &Path) -> Option<Self> {
        // A terminal or a pipe has no content, and a read of it would block.
        if !path.is_file() {
            return None;
        }
        let conf = GresConf::parse(&read_conf(path)?, &|_| None);
        Self::new(path.to_owned(), conf.types(None))
    }
}
