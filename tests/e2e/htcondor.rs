//! A real HTCondor pool. Its rig is large, so these run only on request.

use devagent_tests::*;
use itertools::Itertools;

use crate::manual::blocks;

#[test]
#[ignore = "needs the htcondor rig"]
fn jobs_get_the_devices_that_their_slots_were_assigned() {
    let mut node = Node::empty();
    if !programs("htcondor", &mut node) {
        return;
    }
    let folder = node.path("pool").display().to_string();
    node.ok(
        "mkdir pool; cd pool; cp $BINARY program; devagent demo tenstorrent root; \
             devagent demo h100 more; cp -an more/. root/
         rm root/dev/nvidia1; cp more/probes.json root/",
    );
    node.write(
        "pool/devagent",
        format!("#!/bin/sh\nexec {folder}/program --root {folder}/root \"$@\"\n"),
    );
    let [config, job] = [0, 1].map(|at| {
        blocks("docs/schedulers.md", "text")[at]
            .replace("/usr/bin/devagent", &format!("{folder}/devagent"))
    });
    node.write("pool/pool.conf", config);
    node.write(
        "pool/train",
        "#!/bin/sh\necho $CUDA_VISIBLE_DEVICES $TT_VISIBLE_DEVICES; : >started.$$; \
         until [ $(ls started.* | grep -c .) -ge 3 ]; do sleep 0.2; done\n",
    );
    let small = "output = out.$(Cluster).$(Process)\nerror = err.$(Cluster)\nlog = log\n\
                 request_memory = 32\nrequest_disk = 1024\n";
    node.write(
        "pool/gpus",
        format!("{small}{}", job.replace("queue", "queue 2")),
    );
    node.write(
        "pool/npus",
        format!(
            "{small}{}",
            job.replace("GPUs", "NPUs").replace("gpu:", "npu:")
        ),
    );
    node.write(
        "pool/greedy",
        format!("{small}{}", job.replace("gpu:all", "npu:1")),
    );
    node.write(
        "pool/run.sh",
        "#!/bin/bash -e\ncondor_status -af TotalGPUs TotalNPUs NPUsModel\n\
         for job in gpus npus greedy; do condor_submit -terse $job >/dev/null; \
         done; condor_wait log\n",
    );
    assert_has(
        &node.ok("$CHECKOUT/tests/rigs/htcondor run pool"),
        &["7 4 n300", "All jobs done"],
    );
    let gpus = ["pool/out.1.0", "pool/out.1.1"]
        .map(|name| node.read(name))
        .join(",");
    assert_eq!(
        gpus.split(',')
            .map(str::trim)
            .filter(|uuid| uuid.starts_with("GPU-"))
            .unique()
            .count(),
        4,
        "{gpus}{}",
        node.read("pool/err.1")
    );
    assert_eq!(node.read("pool/out.2.0").matches(":00.0").count(), 2);
    assert_has(
        &node.read("pool/err.3"),
        &["not assigned to this HTCondor slot"],
    );

    let ad = node.ok("pool/devagent export htcondor").lines().join("; ");
    assert_has(
        &node.ok(&format!(
            "python3 $(command -v classad_eval) -quiet '[{ad}]' 'size(split(DetectedGPUs, \", \")) \
             - size(split(OfflineGPUs))'"
        )),
        &["7"],
    );
}
