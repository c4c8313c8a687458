//! The folders that Apptainer mounts by itself, but not under `--contain`. It mounts those of
//! `mount hostfs` either way.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use devagent_catalog::Mount;
use devagent_exporters::HpcRuntime;
use itertools::Itertools;
use uzers::os::unix::UserExt;

use crate::base::failure::{Code, Result, cannot};
use crate::base::process::{self, Variables};
use crate::caller::container::apptainer_conf::SiteConfig;
use crate::caller::container::options::Options;

/// The host's `/dev/shm`, without which a node's ranks share no memory. Apptainer ignores a bind
/// that names it directly.
const SHARED_MEMORY: &str = "/proc/self/root/dev/shm";
/// Without xpmem and knem, MPI falls back to slower copies between a node's ranks.
const HELPER_DEVICES: [&str; 3] = ["/dev/xpmem", "/dev/knem", "/dev/fuse"];
/// If the current folder is one of these, it is not bound, because it would cover the image's own.
const SYSTEM_FOLDERS: [&str; 9] = [
    "/", "/bin", "/etc", "/lib", "/lib64", "/opt", "/sbin", "/usr", "/var",
];
const KERNEL_FOLDERS: [&str; 3] = ["/dev", "/proc", "/sys"];

pub(super) struct CallerFolders {
    /// The folder that `HOME` names.
    home: Option<String>,
    /// The home folder of the account, which may be another.
    account_home: Option<String>,
    current: String,
}

impl CallerFolders {
    pub fn find(variables: &Variables) -> Result<Self> {
        let current = current_folder(variables)?;
        Ok(Self {
            home: variables
                .get("HOME")
                .cloned()
                .filter(|path| can_be_home(path)),
            account_home: account_home().filter(|path| can_be_home(path)),
            current,
        })
    }
}

fn current_folder(variables: &Variables) -> Result<String> {
    let physical =
        std::env::current_dir().map_err(cannot("find", Path::new("the current folder")))?;

    // Like a shell, Apptainer keeps the name by which the caller came to the folder.
    if let Some(logical) = variables.get("PWD")
        && logical.starts_with('/')
        && is_same_file(Path::new(logical), &physical)
    {
        return Ok(logical.clone());
    }

    match physical.to_str() {
        Some(path) => Ok(path.to_owned()),
        None => Err(Code::Usage.because(format!(
            "cannot bind {}: its name is not UTF-8",
            physical.display()
        ))),
    }
}

fn account_home() -> Option<String> {
    let account = uzers::get_user_by_uid(process::own_uid())?;
    account.home_dir().to_str().map(str::to_owned)
}

fn can_be_home(path: &str) -> bool {
    path != "/" && path.starts_with('/') && Path::new(path).is_dir()
}

fn is_same_file(one: &Path, other: &Path) -> bool {
    let (Ok(one), Ok(other)) = (one.metadata(), other.metadata()) else {
        return false;
    };
    one.dev() == other.dev() && one.ino() == other.ino()
}

/// The options that give a contained container its usual folders back. No bind of the site's may
/// add one of `device_files`.
pub(super) fn restore(
    site: &SiteConfig,
    options: &Options,
    caller: &CallerFolders,
    device_files: &[&String],
) -> Vec<String> {
    // Of two binds at one place, the one that Apptainer would have mounted last stands first.
    let mut binds = host_binds(site, options);
    binds.extend(site_binds(site, options, device_files));
    let mut other_arguments = Vec::new();

    let home = Home::choose(site, options, caller);
    if let Some(home) = &home {
        home.add_to(&mut binds, &mut other_arguments);
    }

    let user_mounts = user_mounts(options);
    binds.retain(|bind| {
        !user_mounts
            .iter()
            .any(|mount| target(mount) == target(bind))
    });

    let mut mounted = binds.clone();
    if let Some(home) = home {
        mounted.push(home.mount);
    }
    mounted.extend(user_mounts);
    let current = CurrentFolder::among(&mounted, &caller.current, options);
    if current == CurrentFolder::ToBind {
        binds.push(writable_mount(&caller.current, &caller.current));
    }
    if current != CurrentFolder::Absent && !options.has(&["--pwd", "--cwd"]) {
        other_arguments.extend(["--pwd".to_owned(), caller.current.clone()]);
    }

    [bind_arguments(&binds), other_arguments].concat()
}

/// Only the first bind at each place is kept.
fn bind_arguments(binds: &[Mount]) -> Vec<String> {
    let mut arguments = Vec::new();
    for bind in binds.iter().unique_by(|bind| target(bind)) {
        if let Some(option) = HpcRuntime::Apptainer.mount(bind) {
            arguments.extend(option);
        }
    }
    arguments
}

/// The home folder that the container is to have.
struct Home {
    mount: Mount,
    /// The value for `--home`, unless the user has given that option.
    option: Option<String>,
    /// A bind of the account's home folder, if `HOME` names another.
    account_bind: Option<Mount>,
}

impl Home {
    fn choose(site: &SiteConfig, options: &Options, caller: &CallerFolders) -> Option<Self> {
        if options.has(&["--no-home"]) || is_turned_off(options, "home") {
            return None;
        }
        if let Some(value) = options.value(&["-H", "--home"]) {
            return Some(Self {
                mount: parse_bind(value),
                option: None,
                account_bind: None,
            });
        }
        if site.says("mount home", "no") {
            return None;
        }

        let folder = caller.home.as_ref().or(caller.account_home.as_ref())?;
        let mut value = folder.clone();
        let mut account_bind = None;
        if options.has(&["-f", "--fakeroot"]) {
            value.push_str(":/root");
        } else if let Some(account_home) = &caller.account_home
            && account_home != folder
        {
            account_bind = Some(parse_bind(account_home));
        }
        Some(Self {
            mount: parse_bind(&value),
            option: Some(value),
            account_bind,
        })
    }

    fn add_to(&self, binds: &mut Vec<Mount>, arguments: &mut Vec<String>) {
        if let Some(value) = &self.option {
            arguments.extend(["--home".to_owned(), value.clone()]);
        }
        if let Some(bind) = &self.account_bind {
            binds.push(bind.clone());
        }

        // Binds are mounted after the home folder, so a bind above that folder would hide it.
        if binds
            .iter()
            .any(|bind| target(&self.mount).starts_with(target(bind)))
        {
            binds.insert(0, self.mount.clone());
        }
    }
}

/// Whether the container has the caller's current folder.
#[derive(PartialEq)]
enum CurrentFolder {
    Present,
    ToBind,
    Absent,
}

impl CurrentFolder {
    fn among(mounted: &[Mount], folder: &str, options: &Options) -> Self {
        let path = Path::new(folder);
        let nearest = mounted
            .iter()
            .filter(|mount| path.starts_with(target(mount)))
            .max_by_key(|mount| mount.container.len());
        if let Some(mount) = nearest {
            let below = path.strip_prefix(target(mount)).unwrap_or(path);
            let on_host = Path::new(&mount.host).join(below);
            return if on_host.is_dir() {
                Self::Present
            } else {
                Self::Absent
            };
        }

        if folder == "/" {
            return Self::Present;
        }
        let is_reserved = SYSTEM_FOLDERS.contains(&folder)
            || KERNEL_FOLDERS
                .iter()
                .any(|kernel_folder| path.starts_with(kernel_folder));
        if is_reserved || is_turned_off(options, "cwd") {
            Self::Absent
        } else {
            Self::ToBind
        }
    }
}

/// What the user's own options mount.
fn user_mounts(options: &Options) -> Vec<Mount> {
    let mut mounts = options
        .entries(&["-B", "--bind", "-S", "--scratch"])
        .map(parse_bind)
        .collect_vec();
    for option in options.named(&["--mount"]) {
        if let Some(container) = option.field(&["destination", "dst"]) {
            let host = option.field(&["source", "src"]).unwrap_or(container);
            mounts.push(writable_mount(host, container));
        }
    }
    mounts
}

/// The host's shared memory, helper devices and temporary folders, as far as it has them.
fn host_binds(site: &SiteConfig, options: &Options) -> Vec<Mount> {
    let mut binds = vec![writable_mount(SHARED_MEMORY, "/dev/shm")];
    binds.extend(HELPER_DEVICES.map(parse_bind));
    if !site.says("mount tmp", "no") && !is_turned_off(options, "tmp") {
        binds.extend(["/tmp", "/var/tmp"].map(parse_bind));
    }
    binds.retain(|bind| Path::new(&bind.host).exists());
    binds
}

/// The `bind path` entries of the site's config.
fn site_binds(site: &SiteConfig, options: &Options, device_files: &[&String]) -> Vec<Mount> {
    if is_turned_off(options, "bind-paths") {
        return Vec::new();
    }

    let mut binds = site.values("bind path").map(parse_bind).collect_vec();
    binds.retain(|bind| {
        !is_kept_under_contain(bind, options)
            && !adds_devices(bind, device_files)
            && !is_turned_off(options, &bind.container)
    });
    binds
}

fn is_kept_under_contain(bind: &Mount, options: &Options) -> bool {
    if bind.host != bind.container {
        return false;
    }
    match bind.host.as_str() {
        "/etc/localtime" => true,
        "/etc/hosts" => !options.has(&["-n", "--net"]),
        _ => false,
    }
}

fn adds_devices(bind: &Mount, device_files: &[&String]) -> bool {
    Path::new(&bind.host).starts_with("/dev")
        && device_files
            .iter()
            .any(|file| Path::new(file).starts_with(&bind.host))
}

/// Whether `--no-mount` names this entry, which is a word such as `home` or a path.
fn is_turned_off(options: &Options, entry: &str) -> bool {
    options.entries(&["--no-mount"]).any(|other| other == entry)
}

/// Parses `HOST[:CONTAINER[:OPTIONS]]`. Apptainer ignores the options of a site's entry.
fn parse_bind(text: &str) -> Mount {
    let mut parts = text.split(':');
    let host = parts.next().unwrap_or_default();
    match parts.next() {
        None | Some("") => writable_mount(host, host),
        Some(container) => writable_mount(host, container),
    }
}

fn writable_mount(host: &str, container: &str) -> Mount {
    Mount {
        host: host.to_owned(),
        container: container.to_owned(),
        writable: true,
    }
}

/// Where the mount is in the container.
fn target(mount: &Mount) -> &Path {
    Path::new(&mount.container)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The options that are added to the user's, less those that depend on this machine's `/dev`.
    fn restored(config: &str, line: &str, current: &str) -> String {
        let words = line.split_whitespace().map(str::to_owned).collect_vec();
        let options = Options::read(&words, 0, "--no-home -f");
        let caller = CallerFolders {
            home: Some("/home/me".to_owned()),
            account_home: None,
            current: current.to_owned(),
        };
        let site = SiteConfig::parse(Default::default(), config.as_bytes());
        let arguments = restore(&site, &options, &caller, &[&"/dev/dri/card0".to_owned()]);
        let pairs = arguments
            .into_iter()
            .tuples()
            .map(|(name, value)| format!("{name} {value}"));
        pairs
            .filter(|pair| {
                !pair.contains("/dev/shm")
                    && !HELPER_DEVICES.iter().any(|file| pair.ends_with(file))
            })
            .join(" ")
    }

    const BARE: &str = "mount tmp = no\nmount home = no\n";

    #[test]
    fn the_sites_binds_come_back_but_for_device_files() {
        let config = format!(
            "{BARE}bind path = /lustre:/scratch, /apps, /etc/hosts, /dev, /dev/dri, /dev/kvm"
        );
        assert_eq!(
            restored(&config, "", "/usr"),
            "--bind /lustre:/scratch:rw --bind /apps --bind /dev/kvm"
        );
    }

    #[test]
    fn the_users_own_options_win() {
        let config = format!("{BARE}bind path = /a, /b, /c, /d");
        assert_eq!(
            restored(
                &config,
                "-B /x:/a/ --mount src=/y,dst=/b --no-mount /c",
                "/usr"
            ),
            "--bind /d"
        );
        assert_eq!(restored(&config, "--no-mount bind-paths,cwd", "/work"), "");
        assert_eq!(
            restored("", "--no-home --no-mount tmp --pwd /x", "/work"),
            "--bind /work"
        );
    }

    #[test]
    fn the_home_folder_is_not_covered() {
        let config = "mount tmp = no\nbind path = /nfs:/home";
        assert_eq!(
            restored(config, "", "/usr"),
            "--bind /home/me --bind /nfs:/home:rw --home /home/me"
        );
        assert_eq!(
            restored(config, "-H /x:/home/x", "/usr"),
            "--bind /x:/home/x:rw --bind /nfs:/home:rw"
        );
        assert_eq!(
            restored("mount tmp = no", "-f", "/usr"),
            "--home /home/me:/root"
        );
    }

    #[test]
    fn the_command_starts_in_the_current_folder() {
        assert_eq!(
            restored(BARE, "", "/usr/local/project"),
            "--bind /usr/local/project --pwd /usr/local/project"
        );
        assert_eq!(restored(BARE, "-B /usr", "/usr/lib"), "--pwd /usr/lib");
    }
}
