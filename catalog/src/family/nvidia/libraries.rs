//! Where the driver's user-space libraries are installed, and whether they match the loaded driver.

use crate::family::nvidia::loader;
use crate::root::{Entry, Root};

/// Where distributions and driver containers put the libraries.
const USUAL_FOLDERS: [&str; 11] = [
    "/usr/lib64",
    "/usr/lib/x86_64-linux-gnu",
    "/usr/lib/x86_64-linux-gnu/nvidia/current",
    "/usr/lib/aarch64-linux-gnu",
    "/usr/lib/aarch64-linux-gnu/nvidia/current",
    "/usr/lib/powerpc64le-linux-gnu",
    "/run/nvidia/driver/usr/lib64",
    "/run/nvidia/driver/usr/lib/x86_64-linux-gnu",
    "/run/nvidia/driver/usr/lib/aarch64-linux-gnu",
    "/home/kubernetes/bin/nvidia/lib64",
    "/usr/lib",
];
/// The loader searches these after the folders in its config.
const LOADER_DEFAULT_FOLDERS: [&str; 2] = ["/usr/lib64", "/usr/lib"];
const ELF_32_BIT: &[u8] = b"\x7fELF\x01";

pub(super) struct Libraries {
    /// The folder that has the loaded driver's `libcuda`.
    pub libcuda_folder: Option<String>,
    /// The folders that the loader is told to search, where others of the driver's libraries may
    /// be.
    pub configured_folders: Vec<String>,
    /// The version of the `libcuda` that a program on the host gets, if that is not the loaded
    /// driver's. That happens after an update with no reboot.
    pub mismatched_version: Option<String>,
}

impl Libraries {
    /// `version` is that of the loaded driver.
    pub fn find(root: &Root, version: &str) -> Self {
        let configured_folders = loader::folders(root);
        let folders: Vec<Entry<'_>> = USUAL_FOLDERS
            .into_iter()
            .chain(configured_folders.iter().map(String::as_str))
            .map(|folder| root.at(folder))
            .filter(is_searchable)
            .collect();

        let libcuda = format!("libcuda.so.{version}");
        let libcuda_folder = folders
            .iter()
            .find(|folder| is_native_library(&folder.join(&libcuda)));
        let installed_version = match libcuda_folder {
            None => folders.iter().find_map(linked_version),
            Some(folder) if is_for_containers(folder.path()) => linked_version(folder),
            Some(folder) => version_for_host_programs(root, &configured_folders, folder),
        };

        Self {
            libcuda_folder: libcuda_folder.map(|folder| folder.path().to_owned()),
            configured_folders,
            mismatched_version: installed_version.filter(|installed| installed != version),
        }
    }
}

/// A `compat` folder is left out, because a forward-compatibility package is made to differ from
/// the driver.
fn is_searchable(folder: &Entry<'_>) -> bool {
    let is_compat = folder.path().split('/').any(|part| part == "compat");
    !is_compat && folder.exists()
}

/// Where a driver container or GKE has put the libraries, programs on the host do not matter.
fn is_for_containers(folder: &str) -> bool {
    folder.starts_with("/run/nvidia/") || folder.starts_with("/home/kubernetes/")
}

/// The loader takes the first `libcuda.so.1` that it finds, whatever its version.
fn version_for_host_programs(
    root: &Root,
    configured_folders: &[String],
    libcuda_folder: &Entry<'_>,
) -> Option<String> {
    let configured = configured_folders.iter().map(String::as_str);
    for folder in configured.chain(LOADER_DEFAULT_FOLDERS) {
        let folder = root.at(folder);
        if is_searchable(&folder) && is_native_library(&folder.join("libcuda.so.1")) {
            return linked_version(&folder);
        }
    }

    if !is_native_library(&libcuda_folder.join("libcuda.so.1")) {
        return None;
    }
    linked_version(libcuda_folder)
}

/// The driver version that a folder's `libcuda.so.1` leads to.
fn linked_version(folder: &Entry<'_>) -> Option<String> {
    let link = folder.join("libcuda.so.1");
    let target = link.link()?;
    let file_name = target.rsplit('/').next()?;
    let version = file_name.strip_prefix("libcuda.so.")?;

    // Driver versions have three digits before their first dot, unlike WSL's and Jetson's `1.1`.
    let (major, _rest) = version.split_once('.')?;
    if major.len() < 3 || !is_native_library(&link) {
        return None;
    }
    Some(version.to_owned())
}

/// Whether the file exists, and is not one of the 32-bit libraries that drivers install under the
/// same names.
pub(super) fn is_native_library(library: &Entry<'_>) -> bool {
    if !library.exists() {
        return false;
    }
    let is_32_bit = library
        .head(ELF_32_BIT.len())
        .is_ok_and(|head| head == ELF_32_BIT);
    !is_32_bit
}
