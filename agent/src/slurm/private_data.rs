//! Finds out whether Slurm's `PrivateData` hides users' jobs from each other.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use std::{env, fs};

use devagent_catalog::{Inventory, Root, text};
use devagent_exporters::slurm;

use crate::config::gres_conf::{RARE_PATHS, USUAL_PATHS};
use crate::config::keys::Config;
use crate::slurm::host::Host;
use crate::slurm::node::NodeSearch;
use crate::slurm::{gres, slurmd};

/// How often slurmd is looked for, which takes a walk of `/proc`.
const SEARCH_INTERVAL: Duration = Duration::from_secs(60);

/// What the caller knows of Slurm on this node.
#[derive(Default)]
pub struct SlurmHints {
    /// The file that the config names.
    pub gres_conf: Option<PathBuf>,
    /// Only where Slurm owns devices is it worth looking for slurmd.
    pub owns_devices: bool,
}

impl SlurmHints {
    pub fn new(config: &Config, inventory: &Inventory) -> Self {
        Self {
            gres_conf: config.slurm.gres_conf.clone(),
            owns_devices: gres::slurm_owns_devices(inventory),
        }
    }
}

pub struct PrivateData {
    host: Arc<dyn Host>,
    root: Root,
    /// The slurm.conf of the slurmd that is running.
    conf_of_slurmd: Option<PathBuf>,
    /// The uptime at which slurmd was last looked for.
    searched_at: Option<Duration>,
    /// By the path of their slurm.conf.
    readings: HashMap<PathBuf, Reading>,
}

/// What one slurm.conf says, for as long as it and the files that it includes stay as they are.
struct Reading {
    hides_jobs: bool,
    files: Vec<StampedFile>,
}

struct StampedFile {
    path: PathBuf,
    /// The file's length and time. This differs once the file has been written, made or removed.
    stamp: Option<(u64, SystemTime)>,
}

impl StampedFile {
    fn new(path: &Path) -> Self {
        Self {
            path: path.to_owned(),
            stamp: stamp_of(path),
        }
    }

    fn is_unchanged(&self) -> bool {
        stamp_of(&self.path) == self.stamp
    }
}

fn stamp_of(path: &Path) -> Option<(u64, SystemTime)> {
    let metadata = path.metadata().ok()?;
    Some((metadata.len(), metadata.modified().ok()?))
}

impl PrivateData {
    pub fn new(host: Arc<dyn Host>, root: Root) -> Self {
        Self {
            host,
            root,
            conf_of_slurmd: None,
            searched_at: None,
            readings: HashMap::new(),
        }
    }

    /// Whether any slurm.conf on the node hides jobs. A file that exists and cannot be read is an
    /// error.
    pub fn hides_jobs(&mut self, hints: &SlurmHints) -> io::Result<bool> {
        for path in self.slurm_confs(hints) {
            if self.file_hides_jobs(path)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Every place where a slurm.conf may be.
    fn slurm_confs(&mut self, hints: &SlurmHints) -> Vec<PathBuf> {
        let usual = USUAL_PATHS
            .iter()
            .chain(&RARE_PATHS)
            .filter_map(|path| self.root.locate(path));
        let mut paths: Vec<_> = usual
            .map(|path| path.with_file_name("slurm.conf"))
            .collect();
        if let Some(gres_conf) = &hints.gres_conf {
            paths.push(gres_conf.with_file_name("slurm.conf"));
        }
        if !self.root.is_live() {
            return paths;
        }

        if let Some(path) = env::var_os("SLURM_CONF") {
            paths.push(path.into());
        }
        if hints.owns_devices {
            self.search_for_slurmd(hints.gres_conf.as_deref());
        }
        if let Some(path) = &self.conf_of_slurmd {
            paths.push(path.clone());
        }
        paths
    }

    fn search_for_slurmd(&mut self, configured: Option<&Path>) {
        let now = self.host.now().uptime;
        if self
            .searched_at
            .is_some_and(|searched_at| now <= searched_at + SEARCH_INTERVAL)
        {
            return;
        }

        let search = NodeSearch {
            host: self.host.clone(),
            root: self.root.folder(),
            configured,
            hostname: None,
        };
        let node = search.of_slurmd(slurmd::find(&*self.host));
        self.conf_of_slurmd = node.gres_path.map(|path| path.with_file_name("slurm.conf"));
        self.searched_at = Some(self.host.now().uptime);
    }

    fn file_hides_jobs(&mut self, path: PathBuf) -> io::Result<bool> {
        if let Some(known) = self.readings.get(&path)
            && known.files.iter().all(StampedFile::is_unchanged)
        {
            return Ok(known.hides_jobs);
        }

        let reading = read_slurm_conf(&path, &self.root)?;
        let hides_jobs = reading.hides_jobs;
        self.readings.insert(path, reading);
        Ok(hides_jobs)
    }
}

fn read_slurm_conf(path: &Path, root: &Root) -> io::Result<Reading> {
    let main_file = StampedFile::new(path);
    let text = read_if_present(path)?.unwrap_or_default();

    let includes = Includes {
        slurm_conf: path,
        root,
        files: RefCell::new(vec![main_file]),
        error: RefCell::new(None),
    };
    let setting = slurm::setting(&text, &|name| includes.read(name), "PrivateData");
    if let Some(error) = includes.error.into_inner() {
        return Err(error);
    }

    Ok(Reading {
        hides_jobs: setting.is_some_and(|value| covers_jobs(&value)),
        files: includes.files.into_inner(),
    })
}

/// Reads the files that a slurm.conf includes for the parser, which knows of no errors, and keeps
/// a note of each.
struct Includes<'a> {
    slurm_conf: &'a Path,
    root: &'a Root,
    files: RefCell<Vec<StampedFile>>,
    error: RefCell<Option<io::Error>>,
}

impl Includes<'_> {
    fn read(&self, name: &str) -> Option<String> {
        let path = if name.starts_with('/') {
            self.root.locate(name)?
        } else {
            self.slurm_conf.with_file_name("").join(name)
        };
        self.files.borrow_mut().push(StampedFile::new(&path));

        match read_if_present(&path) {
            Ok(text) => text,
            Err(error) => {
                self.error.replace(Some(error));
                None
            }
        }
    }
}

fn read_if_present(path: &Path) -> io::Result<Option<String>> {
    match fs::read(path) {
        Ok(bytes) => Ok(Some(text::decode(&bytes))),
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(None)
        }
        Err(error) => Err(io::Error::new(
            error.kind(),
            format!("cannot read {}: {error}", path.display()),
        )),
    }
}

/// Slurm looks for these words anywhere in the value of `PrivateData`, in any case.
fn covers_jobs(private_data: &str) -> bool {
    let value = private_data.to_ascii_lowercase();
    ["job", "usage", "all"]
        .iter()
        .any(|word| value.contains(word))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::slurm::testing::{Bench, MadeUpProcess, SLURMD};

    #[test]
    fn slurmd_is_looked_for_once_a_minute() {
        let bench = Bench::gpus();
        let slurm_conf = bench.path("slurm.conf");
        let mut private_data = PrivateData::new(bench.host.clone(), bench.root());
        private_data.search_for_slurmd(None);

        bench.host.start(
            SLURMD,
            MadeUpProcess::slurmd(&format!("-f {}", slurm_conf.display())),
        );
        bench.host.wait(60);
        private_data.search_for_slurmd(None);
        assert_ne!(private_data.conf_of_slurmd.as_ref(), Some(&slurm_conf));

        bench.host.wait(1);
        private_data.search_for_slurmd(None);
        assert_eq!(private_data.conf_of_slurmd, Some(slurm_conf));
    }
}
