//! Reads what the site itself hides from its users: `hidepid` on `/proc`, and Slurm's `PrivateData`.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use devagent_catalog::{Inventory, Root};
use devagent_exporters::slurm;

use crate::base::process;
use crate::config::gres_conf::{RARE_PATHS, USUAL_PATHS};
use crate::config::keys::Config;
use crate::protocol::privacy::Viewer;
use crate::slurm::jobs::has_slurm;
use crate::slurm::node::SlurmNode;

/// The first process's mounts are the site's. A service can have a `/proc` of its own, with other options.
const MOUNT_TABLES: [&str; 2] = ["/proc/1/mounts", "/proc/mounts"];
/// How often slurmd is looked for, which takes a walk of `/proc`.
const SLURMD_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum HiddenFrom {
    Nobody,
    AllButGroup(u32),
    All,
}

/// Differs once a file has been written, made or removed.
type FileStamp = Option<(u64, SystemTime)>;

/// What one slurm.conf says, for as long as it and the files that it includes stay as they are.
struct SlurmAnswer {
    is_private: bool,
    files: Vec<(PathBuf, FileStamp)>,
}

/// What the agent knows of Slurm on this node.
#[derive(Default)]
pub struct SlurmHints {
    /// The file that the config names.
    gres_conf: Option<PathBuf>,
    /// Only then is it worth looking for slurmd.
    owns_devices: bool,
}

impl SlurmHints {
    pub fn new(config: &Config, inventory: &Inventory) -> Self {
        Self { gres_conf: config.slurm.gres_conf.clone(), owns_devices: has_slurm(inventory) }
    }
}

pub struct SiteRules {
    root: Root,
    /// The slurm.conf of the slurmd that is running, and when that was looked for.
    of_slurmd: Option<(Option<PathBuf>, Instant)>,
    answers: HashMap<PathBuf, SlurmAnswer>,
}

impl SiteRules {
    pub fn new(root: Root) -> Self {
        Self { root, of_slurmd: None, answers: HashMap::new() }
    }

    /// A file that exists and cannot be read may hide everything.
    pub fn read(&mut self, hints: &SlurmHints) -> io::Result<HiddenFrom> {
        for path in self.slurm_confs(hints) {
            if self.has_private_jobs(path)? {
                return Ok(HiddenFrom::All);
            }
        }
        for path in MOUNT_TABLES.iter().filter_map(|table| self.root.locate(table)) {
            let table = match read_if_present(&path) {
                // An agent that `hidepid` keeps from the first process finds that option in its own table.
                Err(error) if error.kind() == ErrorKind::PermissionDenied => None,
                table => table?,
            };
            let hidden = hidden_by_mounts(&table.unwrap_or_default());
            if hidden != HiddenFrom::Nobody {
                return Ok(hidden);
            }
        }
        Ok(HiddenFrom::Nobody)
    }

    fn slurm_confs(&mut self, hints: &SlurmHints) -> Vec<PathBuf> {
        let gres_conf = hints.gres_conf.as_deref();
        let usual = USUAL_PATHS.iter().chain(&RARE_PATHS).filter_map(|path| self.root.locate(path));
        let mut paths: Vec<_> = usual.map(|path| path.with_file_name("slurm.conf")).collect();
        paths.extend(gres_conf.map(|path| path.with_file_name("slurm.conf")));
        if !self.root.is_live() {
            return paths;
        }

        paths.extend(std::env::var_os("SLURM_CONF").map(PathBuf::from));
        if hints.owns_devices && self.of_slurmd.as_ref().is_none_or(|(_, time)| time.elapsed() > SLURMD_INTERVAL) {
            let node = SlurmNode::of_slurmd(self.root.folder(), gres_conf, None);
            self.of_slurmd = Some((node.gres_path.map(|path| path.with_file_name("slurm.conf")), Instant::now()));
        }
        if let Some((Some(path), _)) = &self.of_slurmd {
            paths.push(path.clone());
        }
        paths
    }

    fn has_private_jobs(&mut self, path: PathBuf) -> io::Result<bool> {
        if let Some(known) = self.answers.get(&path)
            && known.files.iter().all(|(file, stamp)| stamp_of(file) == *stamp)
        {
            return Ok(known.is_private);
        }
        let answer = read_slurm_conf(&path, &self.root)?;
        let is_private = answer.is_private;
        self.answers.insert(path, answer);
        Ok(is_private)
    }
}

/// What this process's user may see, for a command that has no agent to decide that.
pub fn own_viewer(root: &Root, config: &Config) -> Viewer {
    let uid = process::own_uid();
    let setting = config.privacy.hide_other_users;
    if uid == 0 || setting == Some(false) {
        return Viewer::Everything;
    }

    let hints = SlurmHints { gres_conf: config.slurm.gres_conf.clone(), owns_devices: false };
    let is_hidden = match SiteRules::new(root.clone()).read(&hints) {
        Ok(HiddenFrom::Nobody) => false,
        Ok(HiddenFrom::AllButGroup(gid)) => !process::groups(std::process::id()).contains(&gid),
        // Rules that cannot be read may hide everything.
        Ok(HiddenFrom::All) | Err(_) => true,
    };
    Viewer::new(Some(uid), setting, is_hidden)
}

fn stamp_of(path: &Path) -> FileStamp {
    let file = path.metadata().ok()?;
    Some((file.len(), file.modified().ok()?))
}

fn read_if_present(path: &Path) -> io::Result<Option<String>> {
    match fs::read(path) {
        Ok(bytes) => Ok(Some(String::from_utf8_lossy(&bytes).into_owned())),
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(None),
        Err(error) => Err(io::Error::new(error.kind(), format!("cannot read {}: {error}", path.display()))),
    }
}

fn read_slurm_conf(path: &Path, root: &Root) -> io::Result<SlurmAnswer> {
    let files = RefCell::new(vec![(path.to_owned(), stamp_of(path))]);
    let failure = RefCell::new(None);
    let text = read_if_present(path)?.unwrap_or_default();

    let include = |name: &str| {
        let file = if name.starts_with('/') { root.locate(name)? } else { path.with_file_name("").join(name) };
        files.borrow_mut().push((file.clone(), stamp_of(&file)));
        read_if_present(&file).unwrap_or_else(|error| {
            failure.replace(Some(error));
            None
        })
    };
    let is_private = slurm::setting(&text, &include, "PrivateData").is_some_and(|value| hides_jobs(&value));

    if let Some(error) = failure.take() {
        return Err(error);
    }
    Ok(SlurmAnswer { is_private, files: files.take() })
}

/// Slurm looks for these words anywhere in the value, in any case.
fn hides_jobs(private_data: &str) -> bool {
    let value = private_data.to_ascii_lowercase();
    ["job", "usage", "all"].iter().any(|word| value.contains(word))
}

/// Of several mounts on `/proc`, the last covers the others.
fn hidden_by_mounts(table: &str) -> HiddenFrom {
    let mut options = "";
    for line in table.lines() {
        if let [_, "/proc", "proc", own, ..] = line.split_whitespace().collect::<Vec<_>>()[..] {
            options = own;
        }
    }
    let hidepid = options.split(',').find_map(|option| option.strip_prefix("hidepid="));
    let group = options.split(',').find_map(|option| option.strip_prefix("gid="));
    match (hidepid, group.map(str::parse)) {
        (None | Some("0" | "off"), _) => HiddenFrom::Nobody,
        // With `ptraceable`, the kernel makes no exception for the group.
        (Some("1" | "noaccess" | "2" | "invisible"), Some(Ok(gid))) => HiddenFrom::AllButGroup(gid),
        _ => HiddenFrom::All,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hidepid_is_read_as_old_and_new_kernels_write_it() {
        for (options, expected) in [
            ("rw,relatime", HiddenFrom::Nobody),
            ("rw,gid=5", HiddenFrom::Nobody),
            ("rw,hidepid=off", HiddenFrom::Nobody),
            ("rw,hidepid=1", HiddenFrom::All),
            ("rw,hidepid=invisible", HiddenFrom::All),
            ("rw,gid=5,hidepid=2", HiddenFrom::AllButGroup(5)),
            ("rw,gid=5,hidepid=noaccess", HiddenFrom::AllButGroup(5)),
            ("rw,gid=5,hidepid=ptraceable", HiddenFrom::All),
        ] {
            let table = format!(
                "proc /proc proc hidepid=2 0 0\nproc /proc proc {options} 0 0\nproc /jail proc hidepid=2 0 0\n"
            );
            assert_eq!(hidden_by_mounts(&table), expected, "{options}");
        }
    }

    #[test]
    fn private_data_is_followed_through_includes_and_changes() {
        let folder = tempfile::tempdir().unwrap();
        let conf = folder.path().join("run/slurm/conf");
        fs::create_dir_all(&conf).unwrap();
        let mut rules = SiteRules::new(Root::open(folder.path()).unwrap());
        assert_eq!(rules.read(&SlurmHints::default()).unwrap(), HiddenFrom::Nobody);

        fs::write(conf.join("slurm.conf"), "ClusterName=a\r\n\r\nInclude /run/slurm/conf/site.conf\r\n").unwrap();
        for (text, expected) in [
            ("PrivateData=jobs", HiddenFrom::All),
            ("#PrivateData=jobs", HiddenFrom::Nobody),
            ("\u{feff}privatedata = Accounts,USAGE # why\r\n", HiddenFrom::All),
            ("PrivateData=cloud,nodes,accounts", HiddenFrom::Nobody),
            ("PrivateData=all", HiddenFrom::All),
        ] {
            fs::write(conf.join("site.conf"), text).unwrap();
            assert_eq!(rules.read(&SlurmHints::default()).unwrap(), expected, "{text}");
        }

        fs::remove_file(conf.join("site.conf")).unwrap();
        fs::create_dir(conf.join("site.conf")).unwrap();
        assert!(rules.read(&SlurmHints::default()).unwrap_err().to_string().contains("site.conf"));
    }
}
