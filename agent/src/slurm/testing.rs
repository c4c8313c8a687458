//! A made-up host and node for the unit tests. Nothing here runs a program or reads `/proc`.

use std::collections::BTreeMap;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Output};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, SystemTime};
use std::{fs, iter, mem};

use devagent_catalog::{
    Cordon, Device, DeviceId, Fault, FaultCode, Health, Inventory, Owner, Remedy, Root,
};
use itertools::Itertools;
use serde_json::json;
use tempfile::TempDir;

use crate::base::failure::{Code, Result};
use crate::base::process::{Process, Variables};
use crate::base::testing::inventory_of;
use crate::base::time::Moment;
use crate::config::keys::Config;
use crate::slurm::host::{Host, Pids};
use crate::slurm::node::{NodeSearch, SlurmNode};
use crate::slurm::share::SlurmCaller;

pub const SLURMD: u32 = 100;
pub const STEPD: u32 = 200;
/// The process in which the code under test believes itself to run.
pub const OWN_PID: u32 = 900;
pub const USER: u32 = 1000;

/// The commands for the node `n1` and the job 12.
pub const ASK_JOB: &str = "scontrol -d --json show job 12";
pub const ASK_STATE: &str =
    "sinfo --noheader --all --Node --nodes n1 --Format StateComplete:200,Reason:1000";
pub const ASK_JOBS: &str = "squeue --noheader --all --nodelist n1 --format %A";
pub const ASK_STATUS: &str = "squeue --noheader --states all --jobs 12 --Format JobID:20,State:30,\
    BatchFlag:9,Requeue:9,RestartCnt:9,HetJobID:20,ArrayJobID:20,ArrayTaskID:20";
pub const REQUEUE: &str = "scontrol requeue 12";
pub const UPDATE: &str = "scontrol update nodename=n1";
pub const UNDRAIN: &str = "scontrol update nodename=n1 state=undrain";
pub const NO_COMMANDS: [&str; 0] = [];

pub fn drain_command(reason: &str) -> String {
    format!("{UPDATE} state=drain reason={reason}")
}

/// The variables in a text such as `A=1 B=2`.
pub fn variables(text: &str) -> Variables {
    let pairs = text
        .split_whitespace()
        .map(|pair| pair.split_once('=').unwrap());
    pairs
        .map(|(name, value)| (name.to_owned(), value.to_owned()))
        .collect()
}

/// The controller's JSON for the job 12, which has these gres on the node `n1`.
pub fn job_json(gres: &str) -> serde_json::Value {
    let job = json!({
        "job_id": 12, "name": "train", "user_id": USER, "nodes": "n1", "gres_detail": [gres]
    });
    json!({"jobs": [job]})
}

#[derive(Clone, Default)]
pub struct MadeUpProcess {
    pub name: String,
    pub parent: u32,
    pub uid: u32,
    pub title: String,
    pub variables: Variables,
    pub cgroups: Vec<String>,
}

impl MadeUpProcess {
    pub fn slurmd(options: &str) -> Self {
        Self {
            name: "slurmd".to_owned(),
            title: format!("slurmd {options}"),
            ..Self::default()
        }
    }

    /// `step` is like `12.batch`.
    pub fn stepd(step: &str) -> Self {
        Self {
            name: "slurmstepd".to_owned(),
            title: format!("slurmstepd: [{step}]"),
            ..Self::default()
        }
    }

    pub fn of_user(parent: u32, text: &str) -> Self {
        Self {
            name: "bash".to_owned(),
            parent,
            uid: USER,
            variables: variables(text),
            ..Self::default()
        }
    }
}

#[derive(Clone)]
pub enum Reply {
    Prints(String),
    Fails(&'static str),
    /// The program uses up its time.
    Hangs,
}

#[derive(Default)]
pub struct Facts {
    pub uptime: Duration,
    pub processes: BTreeMap<u32, MadeUpProcess>,
    /// The device files that a cgroup denies.
    pub denied: Vec<String>,
    /// The device files that do not exist.
    pub absent: Vec<String>,
    /// By how the command starts. The last that fits counts, and any other command fails.
    replies: Vec<(String, Reply)>,
    commands: Vec<String>,
}

pub struct MadeUpHost {
    facts: Mutex<Facts>,
    cache: TempDir,
}

impl MadeUpHost {
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            facts: Mutex::default(),
            cache: tempfile::tempdir().unwrap(),
        })
    }

    pub fn facts(&self) -> MutexGuard<'_, Facts> {
        self.facts.lock().unwrap()
    }

    pub fn start(&self, pid: u32, process: MadeUpProcess) {
        self.facts().processes.insert(pid, process);
    }

    pub fn end(&self, pid: u32) {
        self.facts().processes.remove(&pid);
    }

    /// Makes the code under test a child of this step's slurmstepd.
    pub fn enter_step(&self, step: &str) {
        self.start(STEPD, MadeUpProcess::stepd(step));
        self.start(OWN_PID, MadeUpProcess::of_user(STEPD, ""));
    }

    pub fn wait(&self, seconds: u64) {
        self.facts().uptime += Duration::from_secs(seconds);
    }

    pub fn reply(&self, command: &str, reply: Reply) {
        self.facts().replies.push((command.to_owned(), reply));
    }

    pub fn answer(&self, command: &str, output: impl ToString) {
        self.reply(command, Reply::Prints(output.to_string()));
    }

    /// The commands that have been run since the last call.
    pub fn take_commands(&self) -> Vec<String> {
        mem::take(&mut self.facts().commands)
    }

    fn entry(&self, pid: u32) -> Option<MadeUpProcess> {
        self.facts().processes.get(&pid).cloned()
    }
}

fn output(status: i32, stdout: &str, stderr: &str) -> Output {
    Output {
        status: ExitStatus::from_raw(status << 8),
        stdout: stdout.into(),
        stderr: stderr.into(),
    }
}

impl Host for MadeUpHost {
    fn now(&self) -> Moment {
        let uptime = self.facts().uptime;
        Moment {
            time: SystemTime::UNIX_EPOCH + uptime,
            uptime,
        }
    }

    fn sleep(&self, time: Duration) {
        self.facts().uptime += time;
    }

    fn own_pid(&self) -> u32 {
        OWN_PID
    }

    fn pids(&self) -> Option<Pids<'_>> {
        let pids = self.facts().processes.keys().copied().collect_vec();
        Some(Box::new(pids.into_iter()))
    }

    fn newest_pid(&self) -> Option<u32> {
        self.facts().processes.keys().last().copied()
    }

    fn lineage(&self, pid: u32) -> Pids<'_> {
        Box::new(iter::successors(Some(pid), |&pid| self.parent(pid)))
    }

    fn parent(&self, pid: u32) -> Option<u32> {
        Some(self.entry(pid)?.parent)
    }

    fn name(&self, pid: u32) -> Option<String> {
        Some(self.entry(pid)?.name)
    }

    fn real_uid(&self, pid: u32) -> Option<u32> {
        Some(self.entry(pid)?.uid)
    }

    fn executable(&self, _pid: u32) -> Option<PathBuf> {
        None
    }

    fn arguments(&self, pid: u32) -> Vec<String> {
        self.entry(pid)
            .unwrap_or_default()
            .title
            .split_whitespace()
            .map(str::to_owned)
            .collect()
    }

    fn environment(&self, pid: u32) -> Option<Variables> {
        Some(self.entry(pid)?.variables)
    }

    fn cgroups(&self, pid: u32) -> Vec<String> {
        self.entry(pid).unwrap_or_default().cgroups
    }

    fn process(&self, pid: u32) -> Option<Process> {
        self.entry(pid)?;
        Some(Process::made_up(pid))
    }

    fn is_alive(&self, process: Process) -> bool {
        self.entry(process.pid).is_some()
    }

    fn started(&self, _process: Process) -> SystemTime {
        self.now().time
    }

    fn has_device_file(&self, file: &str) -> bool {
        !self.facts().absent.iter().any(|absent| absent == file)
    }

    fn is_denied(&self, file: &str, _root: Option<&Path>) -> bool {
        self.facts().denied.iter().any(|denied| denied == file)
    }

    fn has_program(&self, path: &Path) -> bool {
        path.starts_with("/usr/bin")
    }

    fn run(&self, command: &mut Command, timeout: Duration) -> Result<Output> {
        let program = Path::new(command.get_program()).file_name().unwrap();
        let line = iter::once(program)
            .chain(command.get_args())
            .map(|word| word.display())
            .join(" ");

        let mut facts = self.facts();
        let reply = facts
            .replies
            .iter()
            .rfind(|(start, _)| line.starts_with(start))
            .cloned();
        facts.commands.push(line);
        match reply {
            Some((_, Reply::Prints(text))) => Ok(output(0, &text, "")),
            Some((_, Reply::Fails(text))) => Ok(output(1, "", text)),
            Some((_, Reply::Hangs)) => {
                facts.uptime += timeout;
                Err(Code::Failed.because("it did not end"))
            }
            None => Ok(output(1, "", "no such option")),
        }
    }

    fn cache_folder(&self) -> Result<PathBuf> {
        Ok(self.cache.path().to_owned())
    }
}

/// The node `n1`: a built-in machine whose devices are Slurm's, with a folder for Slurm's files.
pub struct Bench {
    pub host: Arc<MadeUpHost>,
    pub inventory: Inventory,
    folder: TempDir,
}

impl Bench {
    pub fn new(machine: &str, gres_conf: &str) -> Self {
        let mut inventory = inventory_of(machine);
        for device in &mut inventory.devices {
            device.policy.owner = Owner::Slurm;
        }
        inventory.node.hostname = Some("n1".to_owned());

        let bench = Self {
            host: MadeUpHost::new(),
            inventory,
            folder: tempfile::tempdir().unwrap(),
        };
        bench.write("gres.conf", gres_conf);
        bench
    }

    /// Slurm's index 0 is the file of gpu1, while CUDA's is gpu0. The other pairs are swapped too.
    pub fn gpus() -> Self {
        Self::new("h100", "Name=gpu Type=h100 File=/dev/nvidia[0-7]")
    }

    /// Slurm's index N is accelN.
    pub fn npus() -> Self {
        Self::new("hl205", "Name=npu Type=hl205 File=/dev/accel/accel[0-7]")
    }

    /// Slurm's index N is gpuN. Three whole cards come before four MIG instances.
    pub fn cards_and_partitions() -> Self {
        let gres_conf = "Name=gpu Type=a100 File=/dev/nvidia1,/dev/nvidia0,/dev/nvidia3
            Name=gpu Type=a100_3g.20gb File=/dev/nvidia-caps/nvidia-cap291
            Name=gpu Type=a100_2g.10gb File=/dev/nvidia-caps/nvidia-cap300
            Name=gpu Type=a100_1g.5gb File=/dev/nvidia-caps/nvidia-cap[354,363]";
        Self::new("a100-mig", gres_conf)
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.folder.path().join(file)
    }

    pub fn write(&self, file: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(file), content).unwrap();
    }

    pub fn constrain_devices(&self) {
        self.write("cgroup.conf", "ConstrainDevices=yes");
        self.write("slurm.conf", "TaskPlugin=task/cgroup");
    }

    /// Has a cgroup deny the files of all devices but these.
    pub fn deny_all_but(&self, names: &[&str]) {
        let (own, others): (Vec<_>, Vec<_>) = self
            .inventory
            .devices
            .iter()
            .partition(|device| names.contains(&device.name.as_str()));
        let files = others.iter().flat_map(|device| &device.nodes);
        let denied = files.filter(|file| own.iter().all(|device| !device.nodes.contains(file)));
        self.host.facts().denied = denied.cloned().collect();
    }

    pub fn root(&self) -> Root {
        Root::open(self.folder.path()).unwrap()
    }

    pub fn config(&self) -> Config {
        let mut config = Config::default();
        config.slurm.gres_conf = Some(self.path("gres.conf"));
        config
    }

    pub fn node(&self) -> SlurmNode {
        let gres_conf = self.path("gres.conf");
        let search = NodeSearch {
            host: self.host.clone(),
            root: None,
            configured: Some(&gres_conf),
            hostname: Some("n1"),
        };
        search.find(&Variables::new())
    }

    pub fn caller<'a>(&self, variables: &'a Variables) -> SlurmCaller<'a> {
        SlurmCaller::new(None, variables, Duration::from_secs(3), || self.node()).unwrap()
    }

    pub fn device(&mut self, name: &str) -> &mut Device {
        self.inventory
            .devices
            .iter_mut()
            .find(|device| device.name == name)
            .unwrap()
    }

    /// Gives a device a fault whose reason is `it broke`.
    pub fn break_device(&mut self, name: &str, code: FaultCode, remedy: Remedy) {
        let fault = Fault::new(code, remedy, "it broke", "it is mended");
        self.device(name).set_health(Health::faulty(fault));
    }

    pub fn cordon(&mut self, name: &str) {
        let cordon = Cordon {
            reason: "fans".to_owned(),
            by: None,
            since: None,
        };
        self.device(name).set_cordon(cordon, "it is lifted");
    }

    /// Sets what the controller says of the job 12: its state, whether it is a batch job, whether
    /// it may be requeued, and its restarts. That is like `RUNNING 1 1 0`.
    pub fn set_job(&self, status: &str) {
        self.host
            .answer(ASK_STATUS, format!("12 {status} N/A 12 N/A"));
    }

    /// `gpu0 gpu1`
    pub fn names(&self, ids: &[DeviceId]) -> String {
        ids.iter()
            .map(|id| &self.inventory.device(id).unwrap().name)
            .join(" ")
    }
}
