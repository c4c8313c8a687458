//! Reads what the site itself hides from its users: `hidepid` on `/proc`, and Slurm's
//! `PrivateData`.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;

use devagent_catalog::Root;

use crate::base::process;
use crate::config::keys::Config;
use crate::protocol::privacy::Viewer;
use crate::slurm::host;
use crate::slurm::private_data::PrivateData;
pub use crate::slurm::private_data::SlurmHints;

/// The first process's mounts are the site's. A service can have a `/proc` of its own, with other
/// options.
const MOUNT_TABLES: [&str; 2] = ["/proc/1/mounts", "/proc/mounts"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum HiddenFrom {
    Nobody,
    AllButGroup(u32),
    All,
}

pub struct SiteRules {
    root: Root,
    private_data: PrivateData,
}

impl SiteRules {
    pub fn new(root: Root) -> Self {
        Self {
            private_data: PrivateData::new(host::real(), root.clone()),
            root,
        }
    }

    /// A file that exists and cannot be read is an error, since it may hide everything.
    pub fn read(&mut self, hints: &SlurmHints) -> io::Result<HiddenFrom> {
        if self.private_data.hides_jobs(hints)? {
            return Ok(HiddenFrom::All);
        }

        for path in MOUNT_TABLES
            .iter()
            .filter_map(|table| self.root.locate(table))
        {
            let hidden = read_mount_table(&path)?;
            if hidden != HiddenFrom::Nobody {
                return Ok(hidden);
            }
        }
        Ok(HiddenFrom::Nobody)
    }
}

/// What this process's user may see, for a command that has no agent to decide that.
pub fn own_viewer(root: &Root, config: &Config) -> Viewer {
    let uid = process::own_uid();
    let setting = config.privacy.hide_other_users;
    if uid == 0 || setting == Some(false) {
        return Viewer::Everything;
    }

    let hints = SlurmHints {
        gres_conf: config.slurm.gres_conf.clone(),
        owns_devices: false,
    };
    let is_hidden = match SiteRules::new(root.clone()).read(&hints) {
        Ok(HiddenFrom::Nobody) => false,
        Ok(HiddenFrom::AllButGroup(gid)) => !process::groups(std::process::id()).contains(&gid),
        Ok(HiddenFrom::All) => true,
        Err(error) => {
            tracing::debug!("hiding other users, since the site's rules are unknown: {error}");
            true
        }
    };
    Viewer::new(Some(uid), setting, is_hidden)
}

fn read_mount_table(path: &Path) -> io::Result<HiddenFrom> {
    let error = match fs::read(path) {
        Ok(bytes) => return Ok(hidden_by_mounts(&String::from_utf8_lossy(&bytes))),
        Err(error) => error,
    };
    match error.kind() {
        ErrorKind::NotFound | ErrorKind::NotADirectory => Ok(HiddenFrom::Nobody),
        // An agent that `hidepid` keeps from the first process finds that option in its own table.
        ErrorKind::PermissionDenied => Ok(HiddenFrom::Nobody),
        kind => Err(io::Error::new(
            kind,
            format!("cannot read {}: {error}", path.display()),
        )),
    }
}

fn hidden_by_mounts(table: &str) -> HiddenFrom {
    // Of several mounts on `/proc`, the last covers the others.
    let options = table
        .lines()
        .rev()
        .find_map(proc_options)
        .unwrap_or_default();
    let hidepid = options
        .split(',')
        .find_map(|option| option.strip_prefix("hidepid="));
    let group = options
        .split(',')
        .find_map(|option| option.strip_prefix("gid="));

    match (hidepid, group.map(str::parse)) {
        (None | Some("0" | "off"), _) => HiddenFrom::Nobody,
        (Some("1" | "noaccess" | "2" | "invisible"), Some(Ok(gid))) => HiddenFrom::AllButGroup(gid),
        // With `ptraceable`, the kernel makes no exception for the group.
        _ => HiddenFrom::All,
    }
}

/// The options in a line of a mount table, if that line is for `/proc`.
fn proc_options(line: &str) -> Option<&str> {
    let fields: Vec<&str> = line.split_whitespace().collect();
    match fields[..] {
        [_, "/proc", "proc", options, ..] => Some(options),
        _ => None,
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
                "proc /proc proc hidepid=2 0 0\nproc /proc proc {options} 0 0\n\
                 proc /jail proc hidepid=2 0 0\n"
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
        assert_eq!(
            rules.read(&SlurmHints::default()).unwrap(),
            HiddenFrom::Nobody
        );

        fs::write(
            conf.join("slurm.conf"),
            "ClusterName=a\r\n\r\nInclude /run/slurm/conf/site.conf\r\n",
        )
        .unwrap();
        for (text, expected) in [
            ("PrivateData=jobs", HiddenFrom::All),
            ("#PrivateData=jobs", HiddenFrom::Nobody),
            (
                "\u{feff}privatedata = Accounts,USAGE # why\r\n",
                HiddenFrom::All,
            ),
            ("PrivateData=cloud,nodes,accounts", HiddenFrom::Nobody),
            ("PrivateData=all", HiddenFrom::All),
        ] {
            fs::write(conf.join("site.conf"), text).unwrap();
            assert_eq!(
                rules.read(&SlurmHints::default()).unwrap(),
                expected,
                "{text}"
            );
        }

        fs::remove_file(conf.join("site.conf")).unwrap();
        fs::create_dir(conf.join("site.conf")).unwrap();
        assert!(
            rules
                .read(&SlurmHints::default())
                .unwrap_err()
                .to_string()
                .contains("site.conf")
        );
    }
}
