//! The manual's steps for a new MIG layout under Slurm, and for a move between the schedulers.

use devagent_tests::*;

use crate::kubernetes_plugin::machine;
use crate::slurm;

const GPU: &str = "nvidia.com/gpu";

fn stop_slurm(rig: &Rig<'_>) {
    rig.ok("kill $(cat /run/slurmd-*.pid /run/slurmctld.pid)");
    wait_for(1, || rig.run("pgrep -x -r R,S,D 'slurm(ctl)?d'").status);
}

#[test]
#[ignore = "needs a rig"]
fn a_slurm_node_gets_a_new_mig_layout() {
    let mut node = machine("a100-mig", "");
    node.use_nvml_stand_in();
    let Some(rig) = slurm::start(&node, true) else {
        return;
    };
    let _agent = rig.serve("");
    node.wait_until("gpu6", "healthy");

    rig.ok("scontrol update nodename=n1 state=drain reason=mig");
    rig.ok("devagent nvml release; touch nvml/whole; devagent nvml resume");
    wait_for(4, || {
        let devices = node.devices();
        devices.iter().filter(|one| one["kind"] == "gpu").count()
    });
    rig.ok("devagent export gres --force -o root/etc/slurm/gres.conf
         cp root/etc/slurm/gres.conf /etc/slurm
         devagent export slurm-node --node-name n1 | grep ^NodeName= >line
         sed -i -e '/^NodeName=/{r line' -e 'd}' /etc/slurm/slurm.conf");
    // The rig has made only the device files of the first layout, and has given slurmd its CPUs.
    rig.ok("cp -an root/dev/. /dev/");
    let cpus = rig.ok("tr '\\0' '\\n' </proc/$(pgrep -x slurmd)/environ | grep ^HWLOC_SYNTHETIC=");
    stop_slurm(&rig);
    let _daemons =
        ["slurmctld", "slurmd"].map(|name| rig.spawn(&format!("exec env '{cpus}' {name} -D")));
    wait_for_text("SlurmdStartTime=2", || rig.run("scontrol show node").stdout);
    assert_has(&slurm::state(&rig), &["drain", "mig"]);

    rig.ok("scontrol update nodename=n1 state=resume");
    let visible = rig.ok("srun --immediate=60 --gres=gpu:a100:4 printenv CUDA_VISIBLE_DEVICES");
    assert_eq!(visible.split(',').count(), 4, "{visible}");
    assert_eq!(slurm::state(&rig).split(' ').nth(1), Some("none"));
}

#[test]
#[ignore = "needs a rig"]
fn a_node_moves_to_slurm_and_back_with_its_cordon() {
    let node = machine("h100", "[kubernetes]\nlabels = true\n");
    if !can_run("slurm") {
        return;
    }
    let Some(rig) = Rig::up("k8s", &node) else {
        return;
    };
    let stop = |agent: Background| {
        rig.ok("kill $(cat agent.pid)");
        agent.wait().ok();
    };
    let wait_for_owner = |owner: &str| wait_for(owner, || node.device("gpu0")["owner"].clone());
    let agent = rig.serve("--kubernetes plugin");
    node.ok("devagent cordon mlx5_7");
    rig.wait_for_allocatable(GPU, 8);
    rig.start_pod("job", json!({GPU: 8}));

    rig.ok("kubectl drain rig --ignore-daemonsets --force");
    wait_for(false, || node.ok("devagent ls").contains("default/job"));
    stop(agent);
    rig.ok("devagent kubernetes clean rig; mkdir -p root/etc/slurm
         devagent export gres -o root/etc/slurm/gres.conf
         devagent export slurm-node --node-name rig >node.conf");
    let agent = rig.serve("");
    wait_for_owner("slurm");
    let state = rig.add_slurm("root/etc/slurm/gres.conf", "node.conf");
    assert_has(&state, &["rig idle"]);
    rig.ok("srun --immediate=60 --gres=gpu:8 true");

    rig.ok("scontrol update nodename=rig state=drain reason=move");
    stop_slurm(&rig);
    rig.ok("rm root/etc/slurm/gres.conf /etc/slurm/gres.conf");
    stop(agent);
    rig.ok("kubectl uncordon rig");
    let _agent = rig.serve("--kubernetes plugin");
    wait_for_owner("kubernetes");
    rig.start_pod("again", json!({GPU: 8}));
    node.wait_until("mlx5_7", "cordoned");
}
