//! `run --bind` and `--bind-cpus`: moves this process to some CPUs, and warns of what could not be
//! done.

use devagent_catalog::place::{self, Binding, RankSite};
use devagent_catalog::{CpuLayout, CpuList};

use crate::base::failure::{Code, Result};
use crate::base::process::{self, Variables};
use crate::caller::cpus::{CpuUse, RankCpus};
use crate::cli::request::Requester;
use crate::cli::terminal;
use crate::cli::values::open_machine;
use crate::confine::affinity;
use crate::protocol::limits::MAX_RANKS;

const THREADS: &str = "OMP_NUM_THREADS";
/// `run` repeats here the value that it gives `OMP_NUM_THREADS`, so that an inner `run` knows that
/// the value is not the user's.
const OWN_THREADS: &str = "DEVAGENT_OMP_NUM_THREADS";
/// The variables that pin one thread to each core.
const PINNING: [(&str, &str); 2] = [("OMP_PLACES", "cores"), ("OMP_PROC_BIND", "spread")];
/// With one of these variables, the user has placed the threads in the runtime's own way.
const OTHER_PLACEMENTS: [&str; 2] = ["GOMP_CPU_AFFINITY", "KMP_AFFINITY"];

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub(super) enum Resource {
    /// Whole cores of its own for each rank, near its devices
    Cores,
    /// The same, with one of OpenMP's threads pinned to each core
    Threads,
    /// The same, and a preference for their NUMA nodes' memory
    Memory,
}

/// The cores that this process has been bound to.
pub(super) struct BoundCores {
    pub cpus: CpuList,
    pub count: u32,
    /// The NUMA nodes whose memory is preferred.
    pub memory_nodes: Vec<u32>,
}

/// Chooses the cores of a rank that asks for no device. This needs no agent.
pub(super) fn plan_without_devices(requester: &Requester<'_>) -> Result<Binding> {
    let launcher = requester.launcher;
    let launch = launcher.launch();
    let cpus = RankCpus::find(launcher, launch.as_ref(), CpuUse::Divide);
    let request = cpus.bind_request(&launcher.ranks, launch.as_ref());

    let (Some(rank), Some(size)) = (request.rank, request.size) else {
        return Err(Code::Usage
            .because("--bind needs to know how many ranks this node has; pass --local-size"));
    };
    if size.get() > MAX_RANKS || rank >= size.get() {
        return Err(Code::Usage.because(format!(
            "cores can be divided among {MAX_RANKS} ranks, and this is local rank {rank} of {size}"
        )));
    }

    let layout = CpuLayout::read(&open_machine(requester.global)?.root);
    let sites = vec![RankSite::new(request.cpus, None); size.get() as usize];
    let plan = place::plan_cores(&layout, &sites);
    Ok(plan.into_iter().nth(rank as usize).unwrap_or_default())
}

/// Applies `--bind`. `None` if the process stays on the CPUs that it had.
pub(super) fn to_cores(
    requester: &Requester<'_>,
    binding: &Binding,
    resources: &[Resource],
) -> Option<BoundCores> {
    if binding.cpus.is_empty() {
        requester.warn(
            "the CPUs are left as they are: the machine lists none that this process may use",
        );
        return None;
    }

    let cpus = move_to(&binding.cpus, &binding.cpus)?;
    if binding.is_crowded {
        requester.warn(format_args!(
            "its CPUs ({cpus}) overlap another rank's core: the job has fewer cores than ranks"
        ));
    }
    if binding.is_remote {
        requester.warn(format_args!(
            "its CPUs ({cpus}) are remote: the job has too few cores near its devices"
        ));
    }

    let mut memory_nodes = Vec::new();
    if resources.contains(&Resource::Memory) {
        match affinity::prefer_memory(&binding.numa_nodes) {
            Ok(nodes) => memory_nodes = nodes.to_vec(),
            Err(error) => {
                requester.warn(format_args!("the memory policy is left as it is: {error}"))
            }
        }
    }
    Some(BoundCores {
        count: binding.cores.min(cpus.len()),
        cpus,
        memory_nodes,
    })
}

/// Applies `--bind-cpus`. The process keeps those of its CPUs that are `local` to the devices, or
/// moves there if it has none. Returns the CPUs that it then has.
pub(super) fn to_local_cpus(local: Option<&CpuList>) -> Option<CpuList> {
    let Some(local) = local else {
        terminal::warn("the CPUs are left as they are: the devices' local CPUs are unknown");
        return None;
    };

    let own = process::affinity(std::process::id()).unwrap_or_default();
    let own_local = own.intersection(local);
    if own_local.is_empty() {
        move_to(local, local)
    } else {
        move_to(&own_local, local)
    }
}

/// Returns the CPUs that the process then has. If it cannot move, a warning names the `wanted`
/// ones.
fn move_to(cpus: &CpuList, wanted: &CpuList) -> Option<CpuList> {
    match affinity::run_on(cpus) {
        Ok(cpus) => Some(cpus),
        Err(error) => {
            tracing::debug!("cannot move to CPUs {cpus}: {error}");
            terminal::warn(format_args!(
                "the CPUs are left as they are: this process may use none of {wanted}"
            ));
            None
        }
    }
}

impl BoundCores {
    /// The variables that give OpenMP one thread for each core. A variable that the user has set
    /// keeps its value.
    ///
    /// The threads are pinned only on request. A runtime then pins the main thread as it loads, and
    /// every later thread and child inherits that one core.
    pub fn openmp_variables(
        &self,
        inherited: &Variables,
        resources: &[Resource],
    ) -> Vec<(String, String)> {
        let mut variables = Vec::new();
        if let Some(threads) = value_of(THREADS, inherited)
            && value_of(OWN_THREADS, inherited) != Some(threads)
        {
            variables.push((THREADS.to_owned(), threads.to_owned()));
        } else {
            variables.push((THREADS.to_owned(), self.count.to_string()));
            variables.push((OWN_THREADS.to_owned(), self.count.to_string()));
        }

        let has_other_placement = OTHER_PLACEMENTS
            .iter()
            .any(|name| value_of(name, inherited).is_some());
        if resources.contains(&Resource::Threads) && !has_other_placement {
            for (name, default) in PINNING {
                let value = value_of(name, inherited).unwrap_or(default);
                variables.push((name.to_owned(), value.to_owned()));
            }
        }
        variables
    }
}

/// An empty variable counts as not set.
fn value_of<'a>(name: &str, variables: &'a Variables) -> Option<&'a str> {
    variables
        .get(name)
        .map(String::as_str)
        .filter(|value| !value.is_empty())
}
