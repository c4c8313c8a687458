//! The driver's files that a container needs: its libraries, its programs and its daemons' sockets.

use crate::family::nvidia::libraries::{Libraries, is_native_library};
use crate::model::family::Family;
use crate::model::inventory::Inventory;
use crate::model::mount::{Extras, Mount};
use crate::root::{Entry, Root};

const PROGRAM_FOLDERS: [&str; 4] = [
    "/usr/bin",
    "/usr/local/bin",
    "/run/nvidia/driver/usr/bin",
    "/home/kubernetes/bin/nvidia/bin",
];

/// Each library, with the end of its soname where that is not the driver's version.
const LIBRARIES: [(&str, Option<&str>); 12] = [
    ("libcuda", Some("1")),
    ("libcudadebugger", Some("1")),
    ("libnvidia-allocator", Some("1")),
    ("libnvidia-cfg", Some("1")),
    ("libnvidia-gpucomp", None),
    ("libnvidia-ml", Some("1")),
    ("libnvidia-nvvm", Some("4")),
    ("libnvidia-opencl", Some("1")),
    ("libnvidia-pkcs11", None),
    ("libnvidia-pkcs11-openssl3", None),
    ("libnvidia-ptxjitcompiler", Some("1")),
    ("libnvidia-tileiras", None),
];

/// Every distribution's loader searches one of these folders without a cache or `LD_LIBRARY_PATH`.
const CONTAINER_FOLDERS: [&str; 2] = ["/usr/lib64", "/usr/lib"];

/// Triton, and so `torch.compile`, looks for `libcuda` in the loader's cache, which a mount does
/// not change.
pub(super) const VARIABLES: [(&str, &str); 1] = [("TRITON_LIBCUDA_PATH", CONTAINER_FOLDERS[0])];

/// The compiler for programs from before CUDA 12. Its name has no driver version.
const OLD_COMPILER: &str = "libnvidia-nvvm70.so.4";

const PROGRAMS: [&str; 4] = [
    "nvidia-smi",
    "nvidia-debugdump",
    "nvidia-cuda-mps-control",
    "nvidia-cuda-mps-server",
];

/// These keep their paths in a container. OpenCL's loader finds the library through the first. NVML
/// and CUDA ask the two daemons behind the sockets.
const FILES_IN_PLACE: [&str; 3] = [
    "/etc/OpenCL/vendors/nvidia.icd",
    "/run/nvidia-persistenced/socket",
    "/run/nvidia-fabricmanager/socket",
];

/// Where a driver container keeps what a host has under `/`.
const DRIVER_CONTAINER: &str = "/run/nvidia/driver";

const IMEX_FOLDER: &str = "/dev/nvidia-caps-imex-channels/";

/// Whether the root has a place where the libraries could be. Every real host has.
pub(crate) fn has_library_folder(root: &Root) -> bool {
    root.exists(DRIVER_CONTAINER) || CONTAINER_FOLDERS.iter().any(|folder| root.exists(folder))
}

/// Whether a device file is one through which GPUs of different nodes share memory. All who have
/// one channel, anywhere in an NVLink domain, can import each other's exported memory.
pub fn is_imex_channel(node: &str) -> bool {
    node.starts_with(IMEX_FOLDER)
}

/// The libraries of exactly the loaded driver's version, and the files that go with them. Without
/// `libcuda`, there are none at all.
pub(super) fn driver_files(root: &Root, version: &str) -> Vec<Mount> {
    let libraries = Libraries::find(root, version);
    if libraries.libcuda_folder.is_none() {
        return Vec::new();
    }

    let mut mounts = library_mounts(root, &libraries, version);
    for program in PROGRAMS {
        if let Some(host) = find_program(root, program) {
            mounts.push(Mount::new(host, format!("/usr/bin/{program}")));
        }
    }
    for path in FILES_IN_PLACE {
        let candidates = [path.to_owned(), format!("{DRIVER_CONTAINER}{path}")];
        if let Some(host) = candidates.into_iter().find(|host| root.exists(host)) {
            mounts.push(Mount::new(host, path));
        }
    }
    mounts
}

fn library_mounts(root: &Root, libraries: &Libraries, version: &str) -> Vec<Mount> {
    let mut mounts = Vec::new();
    for (library, soname_end) in LIBRARIES {
        let Some(host) = find_library(root, libraries, &format!("{library}.so.{version}")) else {
            continue;
        };
        let soname = format!("{library}.so.{}", soname_end.unwrap_or(version));
        mounts.extend(in_container_folders(&host, &soname));

        if library == "libcuda" {
            // These are for `-lcuda`, and for tools that look along the `LD_LIBRARY_PATH` that CUDA
            // images preset.
            mounts.extend(in_container_folders(&host, "libcuda.so"));
            mounts.push(Mount::new(&host, "/usr/local/nvidia/lib64/libcuda.so.1"));
        }
    }

    if let Some(host) = find_library(root, libraries, OLD_COMPILER) {
        mounts.extend(in_container_folders(&host, OLD_COMPILER));
    }
    mounts
}

fn in_container_folders(host: &str, name: &str) -> [Mount; 2] {
    CONTAINER_FOLDERS.map(|folder| Mount::new(host, format!("{folder}/{name}")))
}

/// Looks for a library beside `libcuda`, and then in the folders of the loader's config.
fn find_library(root: &Root, libraries: &Libraries, name: &str) -> Option<String> {
    // Debian splits the libraries between a folder and its `nvidia/current`.
    let base = libraries
        .libcuda_folder
        .as_ref()?
        .trim_end_matches("/nvidia/current");
    for path in [
        format!("{base}/{name}"),
        format!("{base}/nvidia/current/{name}"),
    ] {
        if root.exists(&path) {
            return Some(path);
        }
    }

    libraries
        .configured_folders
        .iter()
        .map(|folder| root.at(folder).join(name))
        .find(is_native_library)
        .map(Entry::into_path)
}

/// The host path of one of the driver's programs.
pub(super) fn find_program(root: &Root, name: &str) -> Option<String> {
    PROGRAM_FOLDERS
        .into_iter()
        .map(|folder| format!("{folder}/{name}"))
        .find(|path| root.exists(path))
}

/// The nodes for NVLink between nodes, GDRCopy and GPUDirect Storage, where the host has them.
pub(super) fn extras(root: &Root) -> Extras {
    let mut extras = Extras::default();

    // Channel 0 is the one for every job. A site makes the others to keep users' memory apart.
    extras
        .nodes
        .extend(root.find(&format!("{IMEX_FOLDER}channel0")));
    extras.nodes.extend(root.find("/dev/gdrdrv"));

    if root.exists("/dev/nvidia-fs0") {
        extras.nodes.extend(root.find("/dev/nvidia-fs*"));
        // cuFile learns about disks from udev's database.
        for path in ["/run/udev", "/etc/cufile.json"] {
            if root.exists(path) {
                extras.mounts.push(Mount::in_place(path));
            }
        }
    }
    extras
}

/// The host path of the NVML that matches the loaded driver.
pub fn nvml_path(inventory: &Inventory) -> Option<&str> {
    let mounts = inventory.node.driver_files.get(&Family::Nvidia)?;
    let nvml = mounts
        .iter()
        .find(|mount| mount.container.ends_with("/libnvidia-ml.so.1"))?;
    Some(&nvml.host)
}
