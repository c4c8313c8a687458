use devagent_catalog::Request;

use super::*;
use crate::base::testing::inventory_of;
use crate::cli::commands::run::container::line::{self, Start};

/// The options that are replaced, or the refusal. A `~` in the line is a space within a word.
fn judged(machine: &str, request: &str, line: &str) -> Result<String> {
    let inventory = inventory_of(machine);
    let share = Share::of_request(
        &inventory,
        &Request::parse(&[request.to_owned()], &inventory).unwrap(),
    );
    let words = line
        .split(' ')
        .map(|word| word.replace('~', " "))
        .collect_vec();
    let Some(Start::Line(line)) = line::recognise(&words) else {
        panic!("{line}")
    };
    Ok(review(line.runtime, &line.options, &share)?
        .iter()
        .join(", "))
}

#[test]
fn a_wish_for_all_devices_means_the_leased_ones() {
    let line = "docker run --gpus=all -ite NVIDIA_VISIBLE_DEVICES=all --runtime nvidia image \
                --gpus 2";
    assert_eq!(
        judged("h100", "gpu:1", line).unwrap(),
        "--gpus=all, -e NVIDIA_VISIBLE_DEVICES=all"
    );
    let line = "apptainer exec --tmpdir /x -eB /a --nv --rocm=false image app --nv";
    assert_eq!(judged("h100", "gpu:1", line).unwrap(), "--nv");
    assert!(
        judged("h100", "rdma:1", line)
            .unwrap_err()
            .message
            .contains("gpu0-7")
    );
}

#[test]
fn an_option_that_adds_other_devices_is_refused() {
    for (machine, request, line, cause) in [
        ("h100", "gpu0", "docker run --privileged a", "gpu1-7"),
        (
            "h100",
            "gpu:1",
            "docker run --gpus device=3 a",
            "chooses devices",
        ),
        (
            "h100",
            "gpu:1",
            "docker run --env=NVIDIA_VISIBLE_DEVICES=3 a",
            "chooses devices",
        ),
        (
            "h100",
            "gpu:1",
            "docker run --device /dev/nvidia1:/dev/x a",
            "gpu0,",
        ),
        (
            "h100",
            "gpu0",
            "podman run --device nvidia.com/gpu=0 a",
            "gpu1-7",
        ),
        (
            "h100",
            "gpu0",
            "podman run --device devagent.io/gpu=gpu2 a",
            "gpu2,",
        ),
        (
            "h100",
            "gpu0",
            "docker run --device-cgroup-rule c~*:*~rwm a",
            "gpu1-7",
        ),
        (
            "h100",
            "gpu0 mlx5_0",
            "docker run --device /dev/infiniband a",
            "mlx5_1",
        ),
        (
            "mi300x",
            "gpu0",
            "docker run --device=/dev/dri/ a",
            "gpu1-7",
        ),
        (
            "mi300x",
            "gpu0",
            "podman run --device amd.com/gpu=all a",
            "gpu1-7",
        ),
        (
            "hl205",
            "habana:1",
            "podman run --mount type=bind,src=/dev/accel,dst=/a a",
            "accel0-7",
        ),
        ("h100", "gpu0", "apptainer exec -B /a,/dev a b", "gpu1-7"),
        (
            "h100",
            "gpu0",
            "apptainer exec --contain=false a b",
            "exactly",
        ),
        ("h100", "gpu0", "enroot start -m /dev:/dev a", "gpu1-7"),
    ] {
        let message = judged(machine, request, line).unwrap_err().message;
        assert!(message.contains(cause), "{line}: {message}");
    }
}

#[test]
fn an_option_that_adds_no_other_device_stays() {
    for (request, options) in [
        ("gpu:all", "--privileged"),
        (
            "gpu0",
            "--privileged=false --device /dev/nvidia1 --device devagent.io/gpu=gpu0",
        ),
        (
            "gpu:1",
            "--device /dev/fuse --device /dev/nvidiactl --device /dev/infiniband \
             --device example.com/a=all",
        ),
        (
            "gpu:1",
            "-v /dev/shm:/dev/shm -v data:/dev/x -e NVIDIA_VISIBLE_DEVICES=void \
             --name gpus",
        ),
    ] {
        assert_eq!(
            judged(
                "h100",
                request,
                &format!("docker run {options} image --privileged")
            )
            .unwrap(),
            ""
        );
    }
}
