use itertools::Itertools;
use strum::IntoEnumIterator;

use super::ancestors::Ancestor;
use super::*;
use crate::base::failure::Code;

const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 \
    OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=4";
const SRUN: &str = "SLURM_JOB_ID=77 SLURM_STEP_ID=2 SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 \
    SLURM_LOCALID=1 SLURM_STEP_TASKS_PER_NODE=4(x2) SLURM_NODEID=1";
const TORCHRUN: &str = "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4 GROUP_RANK=1";
/// The pid of the parent. Each further ancestor has the next one.
const PARENT: u32 = 100;

/// Reads `A=1 B=2`. Of two values for one name, the later counts.
fn variables(text: &str) -> Variables {
    let pairs = text
        .split_whitespace()
        .map(|pair| pair.split_once('=').unwrap());
    pairs
        .map(|(name, value)| (name.to_owned(), value.to_owned()))
        .collect()
}

/// Each ancestor is given by its program and its variables, from the parent outwards.
fn ancestors(lineage: &[(&str, &str)]) -> Ancestors {
    let mut ancestors = Vec::new();
    for (pid, (name, text)) in (PARENT..).zip(lineage) {
        ancestors.push(Ancestor {
            process: Some(Process::made_up(pid)),
            name: Some((*name).to_owned()),
            variables: variables(text),
        });
    }
    Ancestors::new(ancestors.into_iter())
}

fn detect<'a>(variables: &'a Variables, lineage: &[(&str, &str)]) -> DetectedLauncher<'a> {
    DetectedLauncher::detect(&[], None, variables, ancestors(lineage)).unwrap()
}

fn choose<'a>(variables: &'a Variables, name: &str) -> Result<DetectedLauncher<'a>> {
    DetectedLauncher::detect(&[], Some(name), variables, ancestors(&[]))
}

/// The launcher's name, then the rank, size, local rank, local size and node rank.
fn summary(launcher: &DetectedLauncher<'_>) -> String {
    let mut words = vec![
        launcher
            .ranks
            .launcher
            .as_deref()
            .unwrap_or("none")
            .to_owned(),
    ];
    for field in Field::iter() {
        let number = launcher.ranks.get(field);
        words.push(number.map_or("?".to_owned(), |number| number.to_string()));
    }
    words.join(" ")
}

fn size(count: u32) -> NonZeroU32 {
    NonZeroU32::new(count).unwrap()
}

fn no_roll_call(roll_call: &RollCall) -> Option<Vec<u32>> {
    panic!("a roll call was held on {}", roll_call.subject)
}

#[test]
fn each_built_in_launcher_is_known_by_its_variables() {
    let cases = [
        (TORCHRUN, "torchrun 5 8 1 4 1"),
        (
            "RANK=5 WORLD_SIZE=8 LOCAL_RANK=2 LOCAL_SIZE=3 CROSS_RANK=1",
            "torchrun 5 8 2 3 1",
        ),
        (
            "HOROVOD_RANK=5 HOROVOD_SIZE=8 HOROVOD_LOCAL_RANK=1 HOROVOD_LOCAL_SIZE=4",
            "horovod 5 8 1 4 ?",
        ),
        (OPEN_MPI, "openmpi 5 8 1 4 ?"),
        (
            "MV2_COMM_WORLD_RANK=5 MV2_COMM_WORLD_SIZE=8 MV2_COMM_WORLD_LOCAL_RANK=1 \
             MV2_COMM_WORLD_LOCAL_SIZE=4",
            "mvapich 5 8 1 4 ?",
        ),
        (
            "PMI_RANK=5 PMI_SIZE=8 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=4",
            "hydra 5 8 1 4 ?",
        ),
        (
            "PMI_ID=5 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=4",
            "hydra 5 ? 1 4 ?",
        ),
        (
            "JSM_NAMESPACE_RANK=5 JSM_NAMESPACE_SIZE=8 JSM_NAMESPACE_LOCAL_RANK=1 \
             JSM_NAMESPACE_LOCAL_SIZE=4",
            "jsrun 5 8 1 4 ?",
        ),
        (
            "PALS_RANKID=5 PMI_SIZE=8 PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=4 PALS_NODEID=1",
            "pals 5 8 1 4 1",
        ),
        (
            "FLUX_TASK_RANK=5 FLUX_JOB_SIZE=8 FLUX_TASK_LOCAL_ID=5 FLUX_JOB_NNODES=1",
            "flux 5 8 5 8 ?",
        ),
        (
            "FLUX_TASK_RANK=5 FLUX_JOB_SIZE=8 FLUX_TASK_LOCAL_ID=0 FLUX_JOB_NNODES=8",
            "flux 5 8 0 1 ?",
        ),
        (
            "PMI_RANK=5 PMI_SIZE=8 PMI_LOCAL_RANK=1 PMI_LOCAL_SIZE=4",
            "cray-pmi 5 8 1 4 ?",
        ),
        (SRUN, "slurm 5 8 1 4 1"),
        ("ALPS_APP_PE=5", "alps 5 ? ? ? ?"),
        ("PMIX_RANK=5", "pmix 5 ? ? ? ?"),
        (
            "AWS_BATCH_JOB_NODE_INDEX=5 AWS_BATCH_JOB_NUM_NODES=8",
            "aws-batch 5 8 ? ? 5",
        ),
        ("VC_TASK_INDEX=5 VC_WORKER_NUM=8", "volcano 5 8 ? ? 5"),
        (
            "VK_TASK_INDEX=5 VC_WORKER_NUM=8 VC_MASTER_NUM=1",
            "volcano 5 ? ? ? 5",
        ),
        ("JOB_COMPLETION_INDEX=5", "indexed-job 5 ? ? ? 5"),
    ];

    let mut found = Vec::new();
    for (text, expected) in cases {
        let variables = variables(text);
        let launcher = detect(&variables, &[]);
        assert_eq!(summary(&launcher), expected, "{text}");
        assert_eq!(
            launcher.reason,
            "its variables are set, and no other launcher's"
        );
        found.push(launcher.ranks.launcher.unwrap());
    }

    let built_in = table::load(&[])
        .into_iter()
        .map(|launcher| launcher.name)
        .collect_vec();
    assert_eq!(found.into_iter().dedup().collect_vec(), built_in);
}

#[test]
fn a_stray_variable_or_a_batch_script_is_no_launcher() {
    for text in [
        "",
        "RANK=0",
        "PMI_RANK=0",
        "OMPI_COMM_WORLD_RANK=first",
        "SLURM_JOB_ID=77 SLURM_PROCID=0",
        "SLURM_JOB_ID=77 SLURM_PROCID=0 SLURM_STEP_ID=4294967290",
    ] {
        let variables = variables(text);
        let launcher = detect(&variables, &[]);
        assert_eq!(summary(&launcher), "none ? ? ? ? ?", "{text}");
        assert_eq!(launcher.reason, "no known launcher's rank variable is set");
        assert!(launcher.launch().is_none());
    }
}

#[test]
fn the_innermost_launcher_wins_whatever_the_order_of_the_table() {
    let both = format!("{OPEN_MPI} {SRUN}");
    let variables = variables(&both);

    let launcher = detect(
        &variables,
        &[("sh", &both), ("orted", SRUN), ("slurmstepd", "")],
    );
    assert_eq!(launcher.ranks.launcher.as_deref(), Some("openmpi"));
    assert_eq!(launcher.daemon(), Some(Process::made_up(PARENT + 1)));

    let launcher = detect(&variables, &[("srun", OPEN_MPI), ("orted", "")]);
    assert_eq!(launcher.ranks.launcher.as_deref(), Some("slurm"));
    assert_eq!(
        launcher.reason,
        "the variables of openmpi are set too, but those were inherited from further out"
    );
    assert_eq!(launcher.starter(), Some(Process::made_up(PARENT)));
    assert_eq!(launcher.daemon(), None);
}

#[test]
fn a_tie_goes_to_the_daemon_and_then_to_the_table() {
    let variables = variables(&format!("{OPEN_MPI} {SRUN} PMIX_RANK=5"));

    let launcher = detect(&variables, &[("slurmstepd", "")]);
    assert_eq!(launcher.ranks.launcher.as_deref(), Some("slurm"));
    assert_eq!(
        launcher.reason,
        "the variables of openmpi and pmix are set too, but its own daemon started this process"
    );

    for lineage in [&[("sshd", "")][..], &[]] {
        let launcher = detect(&variables, lineage);
        assert_eq!(launcher.ranks.launcher.as_deref(), Some("openmpi"));
        assert!(launcher.reason.ends_with("it comes first in the table"));
    }
}

#[test]
fn an_outer_launcher_with_the_same_ranks_gives_the_local_size() {
    let lineage = [("sh", SRUN), ("slurmstepd", "")];

    let same = variables(&format!("{SRUN} RANK=5 LOCAL_RANK=1"));
    let launcher = detect(&same, &lineage);
    assert_eq!(summary(&launcher), "torchrun 5 ? 1 4 ?");
    assert_eq!(launcher.source(Field::LocalRank), Some("LOCAL_RANK"));
    assert_eq!(
        launcher.source(Field::LocalSize),
        Some("SLURM_STEP_TASKS_PER_NODE")
    );
    assert_eq!(launcher.launch().unwrap().key, "slurm 77.2");
    assert_eq!(launcher.daemon(), Some(Process::made_up(PARENT + 1)));
    assert_eq!(launcher.default_visible(), Some(Visible::Job));

    for inner in [
        "RANK=5 LOCAL_RANK=0",
        "RANK=4 LOCAL_RANK=1",
        "RANK=5 LOCAL_RANK=1 WORLD_SIZE=9",
    ] {
        let different = variables(&format!("{SRUN} {inner}"));
        assert_eq!(
            detect(&different, &lineage).ranks.local_size,
            None,
            "{inner}"
        );
    }
}

#[test]
fn ancestors_are_read_only_as_far_as_they_are_needed() {
    let alone = variables(SRUN);
    let unreadable = Ancestors::new(std::iter::from_fn(|| panic!("an ancestor was read")));
    let launcher = DetectedLauncher::detect(&[], None, &alone, unreadable).unwrap();
    assert!(launcher.launch().is_some());

    let both = variables(&format!("{OPEN_MPI} PMIX_RANK=5"));
    let parent = Ancestor {
        process: Some(Process::made_up(PARENT)),
        name: Some("prted".to_owned()),
        variables: Variables::new(),
    };
    let rest = std::iter::from_fn(|| panic!("the grandparent was read"));
    let lineage = Ancestors::new(std::iter::once(parent).chain(rest));
    let launcher = DetectedLauncher::detect(&[], None, &both, lineage).unwrap();
    assert_eq!(launcher.daemon(), Some(Process::made_up(PARENT)));
}

#[test]
fn the_user_can_name_the_launcher_or_none() {
    let variables = variables(&format!("{OPEN_MPI} {SRUN}"));

    for name in ["slurm", "srun"] {
        let launcher = choose(&variables, name).unwrap();
        assert_eq!(summary(&launcher), "slurm 5 8 1 4 1");
        assert_eq!(launcher.reason, "--launcher names it");
    }

    let launcher = choose(&variables, "none").unwrap();
    assert_eq!(summary(&launcher), "none ? ? ? ? ?");
    assert_eq!(launcher.reason, "--launcher says so");
}

#[test]
fn a_named_launcher_must_be_known_and_have_given_a_rank() {
    let variables = variables(OPEN_MPI);
    for (name, message) in [
        (
            "opnmpi",
            r#"unknown launcher "opnmpi"; did you mean "openmpi"?"#,
        ),
        (
            "mpich",
            "mpich did not start this process: PMI_RANK or PMI_ID holds no rank",
        ),
    ] {
        let failure = choose(&variables, name).err();
        assert_eq!(failure, Some(Code::Usage.because(message)));
    }
}

#[test]
fn a_given_local_size_stands_in_for_an_unknown_one() {
    let pmix = variables("PMIX_RANK=6 PMIX_NAMESPACE=job");
    let mut launcher = detect(&pmix, &[]);
    assert!(launcher.launch().is_none());

    launcher.set_local_size(size(4), no_roll_call);
    assert_eq!(summary(&launcher), "pmix 6 ? 2 4 ?");
    assert_eq!(launcher.original_local_rank, None);
    assert_eq!(launcher.launch().unwrap().key, "pmix job");

    let nothing = variables("");
    let mut launcher = detect(&nothing, &[]);
    launcher.set_local_size(size(4), no_roll_call);
    assert_eq!(summary(&launcher), "none ? ? ? ? ?");
}

#[test]
fn some_of_the_ranks_on_a_node_are_numbered_by_a_roll_call() {
    let variables = variables(SRUN);

    let mut launcher = detect(&variables, &[("slurmstepd", "")]);
    launcher.set_local_size(size(2), |roll_call| {
        assert_eq!(roll_call.starter, Process::made_up(PARENT));
        assert_eq!(roll_call.subject, "2 askers of slurm 77.2");
        assert_eq!((roll_call.rank, roll_call.size), (1, size(2)));
        Some(vec![1, 3])
    });
    assert_eq!(summary(&launcher), "slurm 5 8 0 2 1");
    assert_eq!(launcher.original_local_rank, Some(1));

    // If the other rank is late, the launcher's own numbers decide.
    let mut launcher = detect(&variables, &[("slurmstepd", "")]);
    launcher.set_local_size(size(2), |_| None);
    assert_eq!(summary(&launcher), "slurm 5 8 1 2 1");
    assert_eq!(launcher.original_local_rank, None);
}

#[test]
fn one_rank_or_all_ranks_or_ranks_without_a_daemon_hold_no_roll_call() {
    let variables = variables(SRUN);
    for (count, parent, expected) in [
        (1, "slurmstepd", "slurm 5 8 0 1 1"),
        (4, "slurmstepd", "slurm 5 8 1 4 1"),
        (2, "sshd", "slurm 5 8 1 2 1"),
    ] {
        let mut launcher = detect(&variables, &[(parent, "")]);
        launcher.set_local_size(size(count), no_roll_call);
        assert_eq!(summary(&launcher), expected);
    }
}

#[test]
fn a_sites_launcher_comes_first_and_can_replace_a_built_in_one() {
    let configured = [
        "name = 'site'\nrank = ['SITE_RANK', 'SITE_ID']\nlocal_rank = 'SITE_SLOT'\n\
         local_size = 'SITE_SLOTS'\njob = 'SITE_JOB'\ndaemons = 'sited'\nrebind = true",
        "name = 'slurm'\nrank = 'OTHER_RANK'",
    ]
    .map(|entry| toml::from_str::<Launcher>(entry).unwrap());

    let site = variables(&format!(
        "{OPEN_MPI} SITE_ID=3 SITE_SLOT=1 SITE_SLOTS=2 SITE_JOB=j"
    ));
    let launcher = DetectedLauncher::detect(&configured, None, &site, ancestors(&[])).unwrap();
    assert_eq!(summary(&launcher), "site 3 ? 1 2 ?");
    assert_eq!(launcher.source(Field::Rank), Some("SITE_ID"));
    assert_eq!(launcher.launch().unwrap().key, "site j");
    assert!(launcher.allows_rebinding());

    for (text, expected) in [
        (SRUN, "none ? ? ? ? ?"),
        ("OTHER_RANK=2", "slurm 2 ? ? ? ?"),
    ] {
        let variables = variables(text);
        let launcher = DetectedLauncher::detect(&configured, None, &variables, ancestors(&[]));
        assert_eq!(summary(&launcher.unwrap()), expected);
    }
}

/// The key of a rank that stands behind one wrapper.
fn key(text: &str) -> Option<String> {
    let variables = variables(text);
    let launch = detect(&variables, &[("sh", text), ("starter", "")]).launch()?;
    Some(launch.key)
}

#[test]
fn the_key_of_a_gang_names_the_job_and_the_step() {
    assert_eq!(key(SRUN).unwrap(), "slurm 77.2");
    assert_eq!(
        key(&format!("{SRUN} SLURM_PROCID=6 SLURM_LOCALID=2")),
        key(SRUN)
    );
    assert_eq!(
        key(&format!("{SRUN} SLURM_STEP_ID=3")).unwrap(),
        "slurm 77.3"
    );

    let long_id = "n".repeat(LONGEST_KEY);
    assert_eq!(
        key(&format!("{OPEN_MPI} PMIX_NAMESPACE={long_id}")).unwrap(),
        digest::of(&format!("openmpi {long_id}"))
    );
}

#[test]
fn the_key_of_a_gang_without_a_job_names_the_starter() {
    assert_eq!(key(OPEN_MPI).unwrap(), "openmpi pid 101 at 0");
    assert_eq!(
        key(&format!("{TORCHRUN} TORCHELASTIC_RUN_ID=none")).unwrap(),
        "torchrun pid 101 at 0"
    );

    assert!(detect(&variables(OPEN_MPI), &[]).launch().is_none());
    assert_eq!(
        key(&format!("{OPEN_MPI} OMPI_COMM_WORLD_LOCAL_SIZE=0")),
        None
    );
}

#[test]
fn a_launcher_may_have_bound_the_devices_itself() {
    for (binding, expected) in [
        ("", false),
        ("SLURM_GPUS_PER_TASK=1", true),
        ("SLURM_GPU_BIND=closest", true),
        ("SLURM_GPU_BIND=verbose,none SLURM_GPUS_PER_TASK=1", false),
    ] {
        let variables = variables(&format!("{SRUN} {binding}"));
        assert_eq!(
            detect(&variables, &[]).binds_devices(),
            expected,
            "{binding}"
        );
    }
}

#[test]
fn a_process_that_stands_for_its_node_has_no_local_peers() {
    for (text, expected) in [
        ("", false),
        ("JOB_COMPLETION_INDEX=5", false),
        ("PMIX_RANK=5", true),
        (SRUN, true),
    ] {
        let variables = variables(text);
        let launcher = detect(&variables, &[]);
        assert_eq!(launcher.ranks.may_have_local_peers(), expected, "{text}");
    }
}
