//! The two ways in which a NIC reaches a GPU's memory: a peer memory module, and dma-buf.

use crate::kernel::node;
use crate::model::settings::Settings;
use crate::root::Root;

/// The files below `/sys` by which NCCL and UCX find the module, or its forerunner.
const MODULE_FILES: [&str; 3] = [
    "module/nvidia_peermem/version",
    "kernel/mm/memory_peers/nv_mem/version",
    "kernel/mm/memory_peers/nv_mem_nc/version",
];
/// The first kernel in which a NIC can register a dma-buf.
const FIRST_KERNEL: (u32, u32) = (5, 12);

pub(super) fn read(root: &Root) -> Settings {
    let has_module = MODULE_FILES.iter().any(|file| root.sys(file).exists());
    Settings {
        has_peer_memory: Some(has_module),
        has_dma_buf: if has_module { None } else { has_dma_buf(root) },
        ..Settings::default()
    }
}

/// Only the open kernel module exports a dma-buf.
fn has_dma_buf(root: &Root) -> Option<bool> {
    let banner = root.proc("driver/nvidia/version").text()?;
    let release = node::release(root);
    if banner.contains("Open Kernel Module") {
        return kernel_has_dma_buf(&release?);
    }

    // A recording that has none of the kernel's own facts may have lost the module too.
    let knows_kernel = release.is_some() || root.sys("module/ib_core").exists();
    knows_kernel.then_some(false)
}

/// Red Hat and SUSE may have put it into some of their older kernels.
fn kernel_has_dma_buf(release: &str) -> Option<bool> {
    let mut numbers = release.split(['.', '-']).map(str::parse::<u32>);
    let (Some(Ok(major)), Some(Ok(minor))) = (numbers.next(), numbers.next()) else {
        return None;
    };

    if (major, minor) >= FIRST_KERNEL {
        Some(true)
    } else if release.contains(".el8") || release.ends_with("-default") {
        None
    } else {
        Some(false)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_kernel_lacks_dma_buf_unless_its_maker_may_have_added_it() {
        let releases = [
            "6.8.0-45-generic",
            "5.4.0-200",
            "4.18.0-553.el8_10.x86_64",
            "x",
        ];
        assert_eq!(
            releases.map(kernel_has_dma_buf),
            [Some(true), Some(false), None, None]
        );
    }
}
