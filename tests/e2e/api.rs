//! The HTTP API: its answers and its rights.

use std::io::{BufRead, BufReader};

use devagent_tests::*;
use rustix::process::Signal;

#[test]
fn errors_have_a_code_and_a_status() {
    let mut node = Node::demo("h100");
    let _agent = node.serve();
    node.alloc("gpu0");
    let huge = json!({"request": ["gpu ".repeat(70_000)]}).to_string();
    for (method, path, body, status, code, words) in [
        (
            "POST",
            "/v1/leases",
            r#"{"request": ["gpu"], "dry_rnu": true}"#,
            400,
            "usage",
            "dry_run",
        ),
        ("POST", "/v1/leases", "[", 400, "usage", "bad request"),
        ("POST", "/v1/leases", "", 400, "usage", "empty"),
        (
            "POST",
            "/v1/leases",
            r#"{"request": ["gpu"], "wait_seconds": -1}"#,
            400,
            "usage",
            "negative",
        ),
        (
            "POST",
            "/v1/leases",
            r#"{"request": ["gpu:8"]}"#,
            409,
            "busy",
            "held by",
        ),
        (
            "POST",
            "/v1/leases",
            r#"{"request": ["gpu:2"], "within": ["gpu-0000-3a-00-0"]}"#,
            422,
            "never",
            "scope",
        ),
        ("POST", "/v1/leases", &huge, 429, "limit", "256 KiB"),
        (
            "POST",
            "/v1/leases",
            r#"{"request": ["gpu"], "gang": {"key": "k", "local_rank": 0, "local_size": 1025}}"#,
            429,
            "limit",
            "1024 ranks",
        ),
        (
            "POST",
            "/v1/leases",
            &json!({"request": ["gpu ".repeat(257)]}).to_string(),
            429,
            "limit",
            "256 terms",
        ),
        ("DELETE", "/v1/leases/none", "", 404, "unknown", "none"),
        ("PUT", "/v1/devices/gpu9/cordon", "", 404, "unknown", "gpu9"),
        ("GET", "/v1/devices?select=gup", "", 400, "usage", "gpu"),
        ("GET", "/v1/export/dokcer", "", 400, "usage", "docker"),
        (
            "GET",
            "/v1/export/env?lease=none",
            "",
            404,
            "unknown",
            "none",
        ),
        ("GET", "/v2", "", 404, "unknown", "/v2"),
        ("PATCH", "/v1/leases", "", 405, "usage", "PATCH"),
    ] {
        let (found, answer) = node.http().call(method, path, body);
        assert_eq!(
            (found, &answer["code"]),
            (status, &json!(code)),
            "{method} {path}: {answer}"
        );
        assert_has(answer["message"].as_str().unwrap(), &[words]);
    }
}

#[test]
fn a_selection_of_devices_is_the_same_as_with_ls() {
    let mut node = Node::demo("h100");
    let _agent = node.serve();
    let selected = node.http().get("/v1/devices?select=gpu1,mlx5_0");
    assert_eq!(selected["devices"].as_array().unwrap().len(), 2);
    assert_eq!(selected, node.json("devagent ls --json gpu1 mlx5_0"));
    // A limit on GPUs makes the request list every device that it may get, so NICs must be in the
    // list if it wants one.
    for request in ["gpu rdma", "gpu infiniband", "gpu mlx5_3", "all"] {
        assert_has(
            &node.ok(&format!(
                "CUDA_VISIBLE_DEVICES=3 devagent alloc --dry-run {request}"
            )),
            &["gpu3", "mlx5_3"],
        );
    }
}

#[test]
#[ignore = "needs a rig"]
fn real_answers_agree_with_the_description() {
    let mut node = Node::demo("a100-mig");
    if !tools(&mut node) {
        return;
    }
    let mut answers = Vec::new();
    for demo in ["a100-mig", "lab", "trn1.32xlarge", "gaudi2"] {
        node.set("DEVAGENT_DEMO", demo);
        let _agent = node.serve();
        let http = node.http();
        let device = http.get("/v1/devices")["devices"][0]["id"]
            .as_str()
            .unwrap()
            .to_owned();
        let lease = node.alloc(&format!("{device} --ttl 1h"));
        let request = json!({
            "request": ["all"],
            "dry_run": true,
            "format": "cdi",
            "shared": false,
            "within": [device],
            "parent": lease,
        });
        for (method, route, id, body) in [
            ("post", "/v1/leases", "", request.to_string()),
            ("post", "/v1/leases", "", "{}".to_owned()),
            ("put", "/v1/devices/{id}/cordon", &device, "{}".to_owned()),
            ("get", "/v1/devices/{id}", &device, String::new()),
            ("get", "/v1/devices", "", String::new()),
            ("get", "/v1/leases", "", String::new()),
            (
                "get",
                "/v1/export/{format}",
                "cdi?details=true",
                String::new(),
            ),
            ("get", "/v1/status", "", String::new()),
            ("delete", "/v1/devices/{id}/cordon", &device, String::new()),
            ("post", "/v1/devices/{id}/forget", &device, String::new()),
            ("put", "/v1/nvml/pause", "", String::new()),
            ("delete", "/v1/nvml/pause", "", String::new()),
            ("get", "/v1/usage", "", String::new()),
            ("delete", "/v1/leases/{id}", &lease, String::new()),
            ("get", "/v1/history", "", String::new()),
        ] {
            let (status, answer) = http.call(
                &method.to_uppercase(),
                &route.replace("{id}", id).replace("{format}", id),
                &body,
            );
            assert!(status < 300 || body == "{}", "{route}: {answer}");
            answers.push(json!([method, route, status.to_string(), answer]));
        }
        node.write("openapi.json", http.get("/openapi.json").to_string());
        node.write("metrics.txt", http.get("/metrics").as_str().unwrap());
        node.ok("rm -r state");
    }
    node.write("answers.json", json!(answers).to_string());
    // With no field allowed that the description lacks, it is also known to be complete.
    let check = r##"
import json, jsonschema, openapi_spec_validator
from prometheus_client.openmetrics.parser import text_string_to_metric_families
spec = json.load(open("openapi.json"))
openapi_spec_validator.validate(spec)
assert {"name", "owner", "holders"} <= set(spec["components"]["schemas"]["Device"]["required"])
for schema in spec["components"]["schemas"].values():
    if "properties" in schema:
        schema["additionalProperties"] = False
for method, route, status, answer in json.load(open("answers.json")):
    responses = spec["paths"][route][method]["responses"]
    content = responses["default" if status >= "400" else status].get("content")
    jsonschema.validate(answer, {**spec, **content["application/json"]["schema"]} if content else {"const": ""})
print(*(family.name for family in text_string_to_metric_families(open("metrics.txt").read())))
"##;
    node.write("check.py", check);
    assert_has(
        &node.ok("python3 check.py"),
        &["devagent_device_usable", "devagent_leases"],
    );
}

#[test]
fn events_and_metrics_follow_changes() {
    let mut node = Node::demo("h100");
    let _agent = node.serve();
    let stream = BufReader::new(node.http().send("GET", "/v1/events", "").unwrap());
    let mut events = stream.lines().filter_map(|line| {
        serde_json::from_str::<Value>(line.unwrap().strip_prefix("data: ")?).ok()
    });
    let first = events.next().unwrap();
    node.alloc("gpu0");
    let second = events.next().unwrap();
    node.ok("devagent cordon gpu1");
    assert_eq!(
        [
            &first["type"],
            &second["type"],
            &events.next().unwrap()["type"]
        ],
        ["devices", "leases", "devices"]
    );
    assert!(second["generation"].as_u64() > first["generation"].as_u64());
    assert_eq!(
        node.http()
            .metric(r#"devagent_device_usable{device="gpu1",id="gpu-0000-3a-00-0",kind="gpu"}"#),
        0
    );
    assert_eq!(node.http().metric("devagent_leases"), 1);
}

#[test]
#[ignore = "needs a rig"]
fn the_tcp_listener_serves_only_metrics_and_health() {
    let mut node = Node::demo("h100");
    if !tools(&mut node) {
        return;
    }
    node.configure("[metrics]\nlisten = '127.0.0.1:0'\n");
    let agent = node.serve();
    let log = agent.wait_to_say("serving metrics at ").stderr();
    let address = log
        .split("serving metrics at ")
        .nth(1)
        .unwrap()
        .lines()
        .next()
        .unwrap();
    let status = |path: &str| {
        node.ok(&format!(
            "curl -s -o /dev/null -w '%{{http_code}}' http://{address}{path}"
        ))
    };
    assert_eq!(
        [
            "/metrics",
            "/healthz",
            "/v1/devices",
            "/v1/leases",
            "/openapi.json"
        ]
        .map(status),
        ["200", "200", "404", "404", "404"]
    );
}

#[test]
fn the_peers_credentials_decide() {
    if !is_root() {
        return;
    }
    let mut node = Node::demo("h100");
    node.admit_nobody();
    let _agent = node.serve();
    let (roots, nobodys) = (
        node.alloc("gpu"),
        node.json("nobody devagent alloc --json gpu")["lease"]
            .as_str()
            .unwrap()
            .to_owned(),
    );
    node.fails(
        &format!("nobody devagent release {roots}"),
        1,
        &["belongs to uid 0"],
    );
    node.fails(
        &format!("nobody devagent run --join {roots} -- true"),
        125,
        &["belongs to uid 0"],
    );
    for order in [
        "cordon gpu0",
        "uncordon gpu0",
        "forget gpu0",
        "nvml release",
    ] {
        node.fails(&format!("nobody devagent {order}"), 1, &["only root"]);
    }
    node.ok(&format!(
        "nobody devagent ls; devagent run --join {nobodys} -- true; devagent release {nobodys}"
    ));
}

#[test]
fn a_bound_lease_needs_a_process_that_the_agent_can_see() {
    if !is_root() {
        return;
    }
    let mut node = Node::demo("h100");
    let agent = node.serve();
    let contained = node.spawn(
        "exec unshare --pid --fork --mount-proc --kill-child devagent run gpu -- \
         sh -c 'echo started; exec sleep 600'",
    );
    contained.wait_to_say("started");
    assert!(node.leases()[0]["pid"].as_u64().unwrap() > 1);
    drop(contained);
    wait_for(0, || node.leases().len());
    drop(agent);
    let agent = node.spawn(
        "exec unshare --pid --fork --mount-proc --kill-child devagent serve --state-dir state",
    );
    agent.wait_to_say(" serving ");
    node.fails("devagent run gpu -- true", 125, &["PID namespace"]);
    node.alloc("gpu");
}

#[test]
fn a_second_agent_waits_for_the_first() {
    let mut node = Node::demo("h100");
    let first = node.serve();
    let lease = node.alloc("gpu");
    let second = node.spawn("exec devagent serve --state-dir state");
    second.wait_to_say("waiting for it to end");
    node.ok("devagent ping");
    first.signal(Signal::TERM);
    first.wait().ok();
    second.wait_to_say(" serving ");
    assert_eq!(node.leases()[0]["id"], lease);
    node.fails(
        "touch file; devagent serve --socket file",
        2,
        &["not a socket"],
    );
}

#[test]
fn reading_commands_go_on_without_an_agent_that_hangs() {
    let mut node = Node::demo("h100");
    let agent = node.serve();
    agent.signal(Signal::STOP);
    let output = node.run("devagent ls");
    assert_has(&output.stderr, &["does not answer", "scanning instead"]);
    assert_has(&output.ok(), &["8 GPUs"]);
}

#[test]
fn a_log_that_nobody_reads_stops_nothing() {
    let mut node = Node::demo("h100");
    node.use_socket();
    node.ok("mkfifo log");
    let agent = node.spawn("exec devagent serve --state-dir state 2<>log");
    wait_for(true, || {
        node.http().try_call("GET", "/healthz", "").is_some()
    });
    // Each end is logged with its request, so these are more than a pipe holds.
    let request =
        json!({"request": ["gpu0 gpu1 gpu2 gpu3 gpu4 gpu5 gpu6 gpu7 mlx5_0 mlx5_1"]}).to_string();
    for _ in 0..600 {
        let (_, grant) = node.http().call("POST", "/v1/leases", &request);
        node.http().call(
            "DELETE",
            &format!("/v1/leases/{}", grant["lease"].as_str().unwrap()),
            "",
        );
    }
    node.ok("devagent cordon gpu0; devagent ping");
    agent.signal(rustix::process::Signal::TERM);
    assert_eq!(agent.wait().status, 0);
}

#[test]
fn a_users_text_stays_text_in_the_metrics() {
    let mut node = Node::demo("h100");
    let _agent = node.serve();
    node.ok(concat!(
        r"PBS_JOBID=$'1\e[2J' devagent alloc --shared gpu0; ",
        r"PBS_JOBID='1\u{1b}[2J' devagent alloc --shared gpu0"
    ));
    let metrics = node.http().get("/metrics");
    let metrics = metrics.as_str().unwrap();
    assert!(!metrics.contains('\x1b'));
    assert_eq!(
        metrics.matches(r#"job_id="1\\u{1b}[2J""#).count(),
        1,
        "{metrics}"
    );
}

#[test]
fn an_export_for_a_launch_leaves_out_what_is_held() {
    let mut node = Node::demo("h100");
    let _agent = node.serve();
    let lease = node.alloc("gpu0-6");
    let gpus = |query: &str| {
        let export = node.http().get(&format!("/v1/export/env{query}"));
        export
            .as_str()
            .unwrap()
            .lines()
            .find(|line| line.contains("CUDA_VISIBLE"))
            .unwrap()
            .matches("GPU-")
            .count()
    };
    assert_eq!(
        [
            gpus(""),
            gpus("?select=gpu"),
            gpus(&format!("?lease={lease}"))
        ],
        [1, 8, 7]
    );
}
