//! Finds the slurmd process, and reads how it was started.

use itertools::Itertools;

use crate::slurm::host::Host;

/// Any user can give a process that name, so only root's counts.
pub(super) fn is_slurmd(host: &dyn Host, pid: u32) -> bool {
    has_its_name(host, pid) && host.real_uid(pid) == Some(0)
}

fn has_its_name(host: &dyn Host, pid: u32) -> bool {
    host.name(pid).as_deref() == Some("slurmd")
}

/// Looks at every process until it has found slurmd.
pub(super) fn find(host: &dyn Host) -> Option<u32> {
    host.pids()?.find(|&pid| is_slurmd(host, pid))
}

/// The processes named slurmd among this one's ancestors, the nearest first.
pub(super) fn ancestors(host: &dyn Host) -> impl Iterator<Item = u32> {
    host.lineage(host.own_pid())
        .filter(move |&pid| has_its_name(host, pid))
}

/// The word that follows `flag` on slurmd's command line.
pub(super) fn option(host: &dyn Host, slurmd: u32, flag: &str) -> Option<String> {
    let mut pairs = host.arguments(slurmd).into_iter().tuple_windows();
    let (_, value) = pairs.find(|(word, _)| word == flag)?;
    Some(value)
}

/// The slurm.conf that slurmd was told to read, if it was told one.
pub(super) fn slurm_conf(host: &dyn Host, slurmd: u32) -> Option<String> {
    option(host, slurmd, "-f").or_else(|| host.environment(slurmd)?.remove("SLURM_CONF"))
}
