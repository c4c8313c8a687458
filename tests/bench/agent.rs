//! The agent: how soon it reacts, and what it costs while nothing happens.

use std::io::{BufRead, BufReader};
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::time::{Duration, Instant, UNIX_EPOCH};
use std::{fs, mem, thread};

use devagent_tests::*;

use crate::machines::{Machines, P5};
use crate::process::{bare_command, kill_and_wait, parse_mib, percent_of_a_core};
use crate::report::{row_cpu, row_resident, row_under};
use crate::timing::time;

const IDLE: Duration = Duration::from_secs(120);
/// The unit of the CPU times in `/proc/PID/stat`.
const TICK: Duration = Duration::from_millis(10);

/// A client that follows the agent's events.
pub struct Subscriber {
    http: Http,
    events: BufReader<UnixStream>,
}

impl Subscriber {
    pub fn connect(node: &Node) -> Self {
        let http = node.http();
        let events = BufReader::new(http.send("GET", "/v1/events", "").unwrap());
        Self { http, events }
    }

    /// Fetches the devices after each event, until the one at `index` has this value of `usable`.
    pub fn wait_for_usable(&mut self, index: usize, usable: bool) {
        for line in (&mut self.events).lines() {
            if !line.unwrap().starts_with("data:") {
                continue;
            }
            if self.http.get("/v1/devices")["devices"][index]["usable"] == usable {
                return;
            }
        }
    }
}

pub fn changes(machines: &Machines) {
    let mut node = machines.node(P5);
    node.use_socket();
    measure_start(&node);

    let _agent = node.serve();
    let mut subscriber = Subscriber::connect(&node);
    let devices = node.devices();
    measure_hotplug(&node, &mut subscriber, &devices);

    // Let the scan that follows every event pass.
    thread::sleep(Duration::from_secs(2));
    measure_polled_faults(&node, &mut subscriber, &devices);
}

fn measure_start(node: &Node) {
    let systemd = UnixDatagram::bind(node.path("notify")).unwrap();
    let mut serve = bare_command(node, "devagent serve --state-dir state");
    serve.env("NOTIFY_SOCKET", node.path("notify"));

    let state = node.path("state");
    let mut slowest = Duration::ZERO;
    for _ in 0..20 {
        // The folder does not exist before the first start.
        let _ = fs::remove_dir_all(&state);

        let start = Instant::now();
        let agent = serve.spawn().unwrap();
        systemd.recv(&mut [0; 64]).unwrap();
        slowest = slowest.max(start.elapsed());
        kill_and_wait(agent);
    }
    row_under(
        "Start to ready, with no saved state, slowest of 20",
        Duration::from_millis(50),
        slowest,
    );
}

/// Moves the first device's file away and back again.
fn measure_hotplug(node: &Node, subscriber: &mut Subscriber, devices: &[Value]) {
    let mut from = node.path(format!("root{}", devices[0]["nodes"][0].as_str().unwrap()));
    let mut to = node.path("unplugged");

    let mut slowest = Duration::ZERO;
    for turn in 0..40 {
        thread::sleep(Duration::from_millis(250));
        let is_plugged_in = turn % 2 == 1;
        let taken = time(|| {
            fs::rename(&from, &to).unwrap();
            subscriber.wait_for_usable(0, is_plugged_in);
        });
        slowest = slowest.max(taken);
        mem::swap(&mut from, &mut to);
    }
    row_under(
        "A device change reaches a client, slowest of 40",
        Duration::from_millis(100),
        slowest,
    );
}

/// Takes down the ports of the last five devices, which are NICs.
fn measure_polled_faults(node: &Node, subscriber: &mut Subscriber, devices: &[Value]) {
    let mut slowest = Duration::ZERO;
    for (index, nic) in devices.iter().enumerate().skip(devices.len() - 5) {
        let state = format!("root{}/ports/1/state", nic["sysfs"].as_str().unwrap());
        let taken = time(|| {
            node.write(&state, "1: DOWN");
            subscriber.wait_for_usable(index, false);
        });
        slowest = slowest.max(taken);
    }
    row_under(
        "A polled fault reaches a client, slowest of 5",
        Duration::from_secs(5),
        slowest,
    );
}

pub fn kubelet(machines: &Machines) {
    let mut node = machines.node(P5);
    node.use_socket();
    let Some(rig) = Rig::up("k8s", &node) else {
        return;
    };
    let agent = rig.serve("--kubernetes plugin");
    rig.wait_for_allocatable("nvidia.com/gpu", 8);

    measure_idle_plugin(&rig);

    let mut slowest = Duration::ZERO;
    for restart in 1..=20 {
        slowest = slowest.max(time_registration(&rig, &agent, restart));
    }
    row_under(
        "Registered after a new kubelet's socket, slowest of 20",
        Duration::from_millis(200),
        slowest,
    );
}

fn measure_idle_plugin(rig: &Rig<'_>) {
    let before = agent_cpu_time(rig);
    thread::sleep(IDLE);
    let percent = percent_of_a_core(agent_cpu_time(rig) - before, IDLE);
    row_cpu("Idle agent serving the device plugin, CPU", 0.3, percent);

    let status = read_agent_proc(rig, "status");
    row_resident(parse_mib(&status, "VmRSS:").unwrap());
}

/// Reads one of the agent's files in the rig's own `/proc`.
fn read_agent_proc(rig: &Rig<'_>, file: &str) -> String {
    rig.ok(&format!("cat /proc/$(cat agent.pid)/{file}"))
}

fn agent_cpu_time(rig: &Rig<'_>) -> Duration {
    let stat = read_agent_proc(rig, "stat");
    let fields: Vec<&str> = stat.split(' ').collect();
    let user_ticks: u32 = fields[13].parse().unwrap();
    let system_ticks: u32 = fields[14].parse().unwrap();
    TICK * (user_ticks + system_ticks)
}

/// Restarts the kubelet, and returns the time from its new socket to the agent's registration.
/// Restarts count from 1.
fn time_registration(rig: &Rig<'_>, agent: &Background, restart: usize) -> Duration {
    rig.restart_kubelet();
    wait_for(true, || registrations(agent).len() > restart);

    let seconds = rig.ok("stat -c %.6Y /var/lib/kubelet/device-plugins/kubelet.sock");
    let socket_made = UNIX_EPOCH + Duration::from_secs_f64(seconds.parse().unwrap());
    let line = &registrations(agent)[restart];
    let registered = humantime::parse_rfc3339(line.split(' ').next().unwrap()).unwrap();
    registered.duration_since(socket_made).unwrap()
}

/// Returns the lines of the agent's log that report a registration with the kubelet.
fn registrations(agent: &Background) -> Vec<String> {
    agent
        .stderr()
        .lines()
        .filter(|line| line.contains("registered nvidia.com/gpu"))
        .map(str::to_owned)
        .collect()
}
