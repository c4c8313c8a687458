use std::cell::Cell;
use std::fs;

use devagent_catalog::{Doubt, Holder, HolderKind, Owner};

use super::*;
use crate::base::failure::Code;
use crate::slurm::host::Host;
use crate::slurm::testing::{ASK_JOB, Bench, NO_COMMANDS, Reply, job_json, variables};

const NO_WARNINGS: [&str; 0] = [];

struct Prolog {
    bench: Bench,
    config_error: Option<Failure>,
    occupancy: Occupancy,
    occupancy_requests: Cell<usize>,
}

impl Prolog {
    /// The prolog of a step of the job 12.
    fn new(bench: Bench) -> Self {
        bench.host.enter_step("12.0");
        Self {
            bench,
            config_error: None,
            occupancy: Occupancy::default(),
            occupancy_requests: Cell::new(0),
        }
    }

    /// The lines for a task that has these variables.
    fn lines(&self, text: &str) -> Vec<String> {
        let variables = variables(&format!("SLURM_JOB_ID=12 SLURMD_NODENAME=n1 {text}"));
        let caller = self.bench.caller(&variables);
        if has_nothing_to_do(&caller) {
            return Vec::new();
        }

        let inventory = &self.bench.inventory;
        let share = caller.share(inventory);
        let own = inventory
            .devices
            .iter()
            .filter(|device| !share.foreign.contains(&device.id));
        let task = Task {
            caller: &caller,
            inventory,
            within: &own.map(Visibility::whole).collect_vec(),
            hidden: &[],
            misleading: &share.misleading,
            slurm_error: share.error.as_deref(),
            config_error: self.config_error.as_ref(),
            occupancy: &|| {
                self.occupancy_requests.update(|count| count + 1);
                self.occupancy.clone()
            },
        };
        task.output().lines().map(str::to_owned).collect()
    }

    fn warnings(&self, text: &str) -> Vec<String> {
        let lines = self.lines(text);
        let warnings = lines
            .iter()
            .filter_map(|line| line.strip_prefix("print devagent: warning: "));
        warnings.map(str::to_owned).collect()
    }

    fn add_holder(&mut self, device: &str, kind: HolderKind) {
        let mut holder = Holder::new(kind, "secret".to_owned());
        holder.user = Some("ann".to_owned());
        self.occupancy
            .add_holder(&self.bench.device(device).id, holder);
    }

    fn exported(&self, text: &str, name: &str) -> Option<String> {
        let start = format!("export {name}=");
        self.lines(text)
            .iter()
            .find_map(|line| line.strip_prefix(&start))
            .map(str::to_owned)
    }
}

#[test]
fn a_task_without_devices_gets_nothing_but_loses_what_its_script_was_given() {
    let prolog = Prolog::new(Bench::gpus());
    assert!(prolog.lines("").is_empty());

    let inherited = "SLURM_JOB_GPUS=0 SLURM_STEP_ID=0 DEVAGENT_SLURM_VARIABLES=A,B";
    assert_eq!(
        prolog.lines(inherited),
        ["unset A", "unset B", "export DEVAGENT_SLURM_VARIABLES="]
    );
}

#[test]
fn slurms_own_index_is_kept_and_completed() {
    let prolog = Prolog::new(Bench::gpus());
    assert_eq!(
        prolog.lines("SLURM_STEP_GPUS=2 CUDA_VISIBLE_DEVICES=2"),
        [
            "export CUDA_DEVICE_ORDER=PCI_BUS_ID",
            "export DEVAGENT_SLURM_VARIABLES=CUDA_DEVICE_ORDER"
        ]
    );
    assert_eq!(prolog.bench.host.take_commands(), NO_COMMANDS);
}

#[test]
fn a_mig_instance_gets_its_uuid_in_place_of_slurms_index() {
    let mut prolog = Prolog::new(Bench::cards_and_partitions());
    let uuid = prolog.bench.device("gpu4").uuid.clone().unwrap();
    let step = "SLURM_STEP_GPUS=4 CUDA_VISIBLE_DEVICES=4";
    assert_eq!(prolog.exported(step, "CUDA_VISIBLE_DEVICES"), Some(uuid));
}

#[test]
fn all_tasks_get_the_variables_for_the_controllers_one_answer() {
    let prolog = Prolog::new(Bench::npus());
    prolog
        .bench
        .host
        .answer(ASK_JOB, job_json("npu:hl205:1(IDX:2)"));
    for task in ["SLURM_LOCALID=0", "SLURM_LOCALID=1"] {
        assert_eq!(
            prolog.exported(task, "HABANA_VISIBLE_MODULES").unwrap(),
            "7"
        );
    }
    assert_eq!(prolog.bench.host.take_commands(), [ASK_JOB]);
}

#[test]
fn only_the_first_task_warns_of_a_broken_group() {
    let prolog = Prolog::new(Bench::npus());
    prolog
        .bench
        .host
        .answer(ASK_JOB, job_json("npu:hl205:2(IDX:0,2)"));
    let warnings = prolog.warnings("SLURM_LOCALID=0");
    assert!(
        warnings[0].starts_with("Slurm's choice may not work as one job: "),
        "{warnings:?}"
    );
    assert_eq!(prolog.warnings("SLURM_LOCALID=1"), NO_WARNINGS);
}

#[test]
fn a_silent_controller_holds_a_task_up_once() {
    let prolog = Prolog::new(Bench::npus());
    prolog.bench.host.reply("scontrol", Reply::Hangs);
    assert!(prolog.warnings("")[0].starts_with("the devices of Slurm job 12 are unknown"));
    assert_eq!(prolog.bench.host.facts().uptime, TIMEOUT);
}

#[test]
fn a_bad_config_is_told_on_one_line_and_only_to_a_task_with_devices() {
    let mut prolog = Prolog::new(Bench::gpus());
    prolog.config_error = Some(Code::Usage.because("bad\nkey"));
    assert_eq!(
        prolog.warnings("SLURM_STEP_GPUS=0"),
        ["bad\\nkey; the defaults are used instead"]
    );
    assert_eq!(
        prolog.warnings("SLURM_JOB_GPUS=0 SLURM_STEP_ID=0"),
        NO_WARNINGS
    );
}

#[test]
fn a_job_is_told_which_of_its_devices_are_held_under_another_owner() {
    let mut prolog = Prolog::new(Bench::gpus());
    prolog.add_holder("gpu0", HolderKind::Lease);
    prolog.add_holder("gpu1", HolderKind::Pod);
    prolog.add_holder("gpu2", HolderKind::Lease);
    prolog.add_holder("gpu7", HolderKind::Lease);

    let step = "SLURM_STEP_GPUS=0,1,2,3";
    assert_eq!(
        prolog.warnings(step),
        ["this job shares gpu0-2 with a holder outside Slurm"]
    );
    assert!(prolog.exported(step, "CUDA_VISIBLE_DEVICES").is_some());
    assert_eq!(prolog.warnings("SLURM_STEP_GPUS=3,4"), NO_WARNINGS);
    assert_eq!(prolog.bench.host.take_commands(), NO_COMMANDS);
}

#[test]
fn a_job_a_mere_process_or_a_doubt_is_no_holder_outside_slurm() {
    let mut prolog = Prolog::new(Bench::gpus());
    prolog.add_holder("gpu0", HolderKind::Job);
    prolog.add_holder("gpu1", HolderKind::Process);
    let doubt = Doubt {
        owner: Some(Owner::Kubernetes),
        reason: "no kubelet".to_owned(),
    };
    prolog
        .occupancy
        .add_doubt(&prolog.bench.device("gpu2").id, doubt);
    assert_eq!(prolog.warnings("SLURM_STEP_GPUS=0,1,2"), NO_WARNINGS);
}

#[test]
fn only_a_first_task_that_has_devices_asks_who_holds_them() {
    let prolog = Prolog::new(Bench::gpus());
    prolog.lines("SLURM_STEP_GPUS=0 SLURM_LOCALID=1");
    prolog.lines("SLURM_JOB_GPUS=0 SLURM_STEP_ID=0 SLURM_LOCALID=0");
    assert_eq!(prolog.occupancy_requests.get(), 0);

    prolog.lines("SLURM_STEP_GPUS=0 SLURM_LOCALID=0");
    assert_eq!(prolog.occupancy_requests.get(), 1);
}

/// The prolog on a node with cards and MIG instances, for a job that has made this request.
fn prolog_for_request(request: &str) -> Prolog {
    let prolog = Prolog::new(Bench::cards_and_partitions());
    let mut report = job_json("");
    report["jobs"][0]["tres_per_node"] = request.into();
    prolog.bench.host.answer(ASK_JOB, report);
    prolog
}

#[test]
fn a_job_that_named_no_type_is_told_of_its_partition_after_one_question() {
    let prolog = prolog_for_request("gres/gpu:1");
    let advice = "for N whole cards, ask for --gres=gpu:a100:N";
    assert_eq!(
        prolog.warnings("SLURM_STEP_GPUS=5"),
        [format!(
            "this job has got a partition of a GPU (a100_1g.5gb); {advice}"
        )]
    );
    assert_eq!(
        prolog.warnings("SLURM_STEP_GPUS=4,5,6")[0],
        format!("this job has got partitions of GPUs (a100_2g.10gb, a100_1g.5gb); {advice}")
    );
    assert_eq!(prolog.bench.host.take_commands(), [ASK_JOB]);
}

#[test]
fn a_job_is_not_told_of_a_partition_whose_type_it_named() {
    let prolog = prolog_for_request("gres:gpu:a100_1g.5gb:1");
    assert_eq!(prolog.warnings("SLURM_STEP_GPUS=5"), NO_WARNINGS);
    assert!(prolog.warnings("SLURM_STEP_GPUS=4,5")[0].contains("(a100_2g.10gb)"));
}

#[test]
fn a_job_that_named_whole_cards_gets_no_advice_for_having_the_whole_node() {
    let prolog = prolog_for_request("gres/gpu:a100:2");
    assert_eq!(prolog.warnings("SLURM_STEP_GPUS=0,1,5"), NO_WARNINGS);
}

#[test]
fn the_request_is_asked_for_only_where_there_may_be_advice() {
    let prolog = prolog_for_request("gres/gpu:1");
    assert_eq!(
        prolog.warnings("SLURM_STEP_GPUS=5 SLURM_STEP_ID=1"),
        NO_WARNINGS
    );
    assert_eq!(prolog.warnings("SLURM_STEP_GPUS=0"), NO_WARNINGS);
    assert_eq!(
        prolog.warnings("SLURM_STEP_GPUS=5 SLURM_LOCALID=1"),
        NO_WARNINGS
    );

    let card = "File=/dev/nvidia1";
    let partitions = "File=/dev/nvidia-caps/nvidia-cap[354,363]";
    prolog.bench.deny_all_but(&["gpu5"]);
    for gres_conf in [
        format!("Name=gpu Type=small {partitions}"),
        format!("Name=gpu {partitions}\nName=gpu {card}"),
        format!("Name=gpu Type=a100 {partitions}\nName=gpu Type=a100 {card}"),
        format!("Name=slice Type=small {partitions}\nName=gpu Type=a100 {card}"),
    ] {
        prolog.bench.write("gres.conf", &gres_conf);
        assert!(
            prolog.exported("", "CUDA_VISIBLE_DEVICES").is_some(),
            "{gres_conf}"
        );
        assert_eq!(prolog.warnings(""), NO_WARNINGS, "{gres_conf}");
    }
    assert_eq!(prolog.bench.host.take_commands(), NO_COMMANDS);
}

#[test]
fn nothing_is_said_of_a_partition_if_the_controller_does_not_answer() {
    let prolog = Prolog::new(Bench::cards_and_partitions());
    prolog.bench.host.reply("scontrol", Reply::Hangs);
    assert_eq!(prolog.warnings("SLURM_STEP_GPUS=5"), NO_WARNINGS);
    assert!(
        prolog
            .exported("SLURM_STEP_GPUS=5", "CUDA_VISIBLE_DEVICES")
            .is_some()
    );
    assert_eq!(prolog.bench.host.take_commands(), [ASK_JOB]);
}

#[test]
fn an_answer_that_an_earlier_release_cached_says_nothing_of_the_request() {
    let prolog = prolog_for_request("gres/gpu:1");
    assert_eq!(prolog.warnings("SLURM_STEP_GPUS=5").len(), 1);

    let path = prolog.bench.host.cache_folder().unwrap().join("job-12");
    let mut cached: serde_json::Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    cached["answer"]["Ok"]
        .as_object_mut()
        .unwrap()
        .remove("gpu_types")
        .unwrap();
    fs::write(&path, cached.to_string()).unwrap();
    assert_eq!(prolog.warnings("SLURM_STEP_GPUS=5"), NO_WARNINGS);
}
