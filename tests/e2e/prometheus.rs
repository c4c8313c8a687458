//! The metrics, the dashboard and the alert rules, with a real Prometheus.

use std::net::TcpListener;

use devagent_tests::*;

use crate::readings::EAGER;

const MONITORING: &str = "$CHECKOUT/packaging/monitoring";

fn free_address() -> String {
    TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .to_string()
}

#[test]
fn dcgm_names_have_its_units_and_labels() {
    let mut node = Node::new("a100-mig");
    node.use_nvml_stand_in();
    node.configure(&format!("metrics.dcgm_names = true\n{EAGER}"));
    node.ok("echo 87 >nvml/busy1; echo 1 >nvml/process1");
    let _agent = node.serve();
    let series = |name: &str, label: &str| {
        let text = node.http().get("/metrics");
        text.as_str()
            .unwrap()
            .lines()
            .find(|line| line.starts_with(name) && line.contains(label))
            .unwrap_or_default()
            .to_owned()
    };
    wait_for(true, || {
        series("DCGM_FI_DEV_GPU_UTIL{", "gpu=\"1\"").ends_with("} 87")
    });
    assert_has(
        &series("DCGM_FI_DEV_FB_USED{", "gpu=\"1\""),
        &[
            "UUID=\"GPU-00000001-",
            "pci_bus_id=\"00000000:1B:00.0\"",
            "modelName=\"NVIDIA A100 Stand-In\"",
            "} 3072",
        ],
    );
    assert_has(
        &series("DCGM_FI_DEV_FB_FREE{", "GPU_I_ID=\"2\""),
        &["UUID=\"GPU-00000003-", "GPU_I_PROFILE=\"3g.20gb\""],
    );
}

#[test]
#[ignore = "needs a rig"]
fn prometheus_scrapes_the_agent_and_answers_the_dashboard() {
    let mut node = Node::demo("h100");
    if !programs("viewers", &mut node) {
        return;
    }
    let [agent, server] = [free_address(), free_address()];
    node.configure(&format!(
        "metrics = {{ listen = '{agent}', dcgm_names = true }}\n{EAGER}"
    ));
    let _agent = node.serve();
    node.alloc("gpu:8");
    node.ok("devagent cordon mlx5_0");
    node.ok(&format!(
        "promtool check rules {MONITORING}/alerts.yml; \
         promtool test rules $CHECKOUT/tests/fixtures/alerts.yml"
    ));
    // promtool dislikes dcgm-exporter's own names.
    node.ok(&format!(
        "curl -sS --retry 9 --retry-connrefused --noproxy '*' {agent}/metrics | \
         grep -v DCGM_FI_ | promtool check metrics"
    ));

    let scrape = json!({
        "job_name": "devagent",
        "scrape_interval": "200ms",
        "scrape_timeout": "200ms",
        "static_configs": [{"targets": [agent]}],
    });
    node.write(
        "prometheus.yml",
        json!({"scrape_configs": [scrape]}).to_string(),
    );
    let prometheus = node.spawn(&format!(
        "exec prometheus --config.file prometheus.yml --storage.tsdb.path data \
         --web.listen-address {server}"
    ));
    prometheus.wait_to_say("ready to receive web requests");
    let dashboard = node.json(&format!("cat {MONITORING}/dashboard.json"));
    let targets = dashboard["panels"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|panel| column(&panel["targets"], "expr"));
    let queries: Vec<String> = targets
        .chain(["DCGM_FI_DEV_GPU_UTIL{gpu=\"0\"}".to_owned()])
        .collect();
    assert!(queries.len() > 12);
    for query in queries {
        node.write(
            "query",
            query
                .replace("$instance", ".*")
                .replace("$__range", "1h")
                .replace("$__rate_interval", "1m"),
        );
        let ask =
            format!("curl -sS --noproxy '*' --data-urlencode query@query {server}/api/v1/query");
        wait_for("data", || {
            let answer = node.json(&ask);
            if answer["data"]["result"][0].is_null() {
                format!("{query}: {answer}")
            } else {
                "data".to_owned()
            }
        });
    }
}
