//! A machine in a folder of its own, with a config, a ledger and a socket that no other test
//! shares.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, PoisonError};

use serde_json::Value;
use tempfile::TempDir;

use crate::http::Http;
use crate::paths::{binary, checkout};
use crate::shell::{Background, Shell};
use crate::wait::wait_for;

/// A config under which health changes at once.
pub const FAST: &str = "[health]\npoll = '20ms'\nrecovery = '50ms'\n";

/// The only variables that a node takes from the caller. A launcher might have set any other.
const INHERITED_VARIABLES: [&str; 6] = [
    "HOME",
    "PATH",
    "RIG_KUBERNETES",
    "RIG_SLURM_PREFIX",
    "RIG_TOOLS",
    "XDG_CACHE_HOME",
];

/// A temporary folder in which lines run. The machine's files are in its `root/`.
pub struct Node {
    folder: TempDir,
    pub variables: BTreeMap<String, String>,
}

impl Shell for Node {
    fn command(&self) -> Command {
        let mut command = Command::new("env");
        command
            .env_clear()
            .envs(&self.variables)
            .current_dir(self.folder.path());
        command
    }
}

impl Node {
    /// Makes a node that has no machine of its own.
    pub fn empty() -> Self {
        let folder = tempfile::Builder::new()
            .prefix("devagent-test-")
            .permissions(Permissions::from_mode(0o755))
            .tempdir_in("/tmp")
            .unwrap();
        let variables = std::env::vars()
            .filter(|(name, _)| INHERITED_VARIABLES.contains(&name.as_str()))
            .collect();
        let mut node = Self { folder, variables };

        fs::create_dir(node.path("bin")).unwrap();
        symlink(binary(), node.path("bin/devagent")).unwrap();
        fs::create_dir(node.path("local")).unwrap();
        fs::set_permissions(node.path("local"), Permissions::from_mode(0o1777)).unwrap();

        node.add_to_path(&node.path("bin").to_string_lossy());
        node.set("BINARY", binary().display());
        node.set("CHECKOUT", checkout().display());
        node.set("DEVAGENT_LOCAL_DIR", node.path("local").display());
        node.set("DEVAGENT_CONFIG", node.path("config.toml").display());
        node.configure("");
        node
    }

    /// Makes a node with a demo's machine written out in `root/`, where a test can change it.
    pub fn new(demo: &str) -> Self {
        let mut node = Self::empty();
        node.ok(&format!("devagent demo {demo} root"));
        node.set("DEVAGENT_ROOT", node.path("root").display());
        node
    }

    /// Makes a node with a demo's machine in memory, for a test that never changes the machine.
    pub fn demo(demo: &str) -> Self {
        let mut node = Self::empty();
        node.set("DEVAGENT_DEMO", demo);
        node
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn set(&mut self, name: &str, value: impl ToString) {
        self.variables.insert(name.to_owned(), value.to_string());
    }

    pub fn add_to_path(&mut self, folders: &str) {
        self.set("PATH", format!("{folders}:{}", self.variables["PATH"]));
    }

    /// Returns the text of a file, which is empty if the file cannot be read yet.
    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    /// Replaces a file in one step, so that no poll sees half of it.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();

        let draft = tempfile::Builder::new()
            .permissions(Permissions::from_mode(0o755))
            .tempfile_in(self.folder.path())
            .unwrap()
            .into_temp_path();
        fs::write(&draft, content).unwrap();
        draft.persist(path).unwrap();
    }

    pub fn configure(&self, config: &str) {
        self.write("config.toml", config);
    }

    /// Lets `nobody` run a line as `nobody devagent …`.
    pub fn admit_nobody(&self) {
        // The build folder may be closed to that user.
        self.ok("rm bin/devagent; ln $BINARY bin/ || cp $BINARY bin/");
        self.write(
            "bin/nobody",
            "#!/bin/sh\nexec setpriv --reuid 65534 --regid 65534 --clear-groups \"$@\"\n",
        );
    }

    /// Builds the NVML stand-in and has devagent load it. Files in `nvml/` set its answers.
    pub fn use_nvml_stand_in(&mut self) {
        self.build_nvml_stand_in("");
    }

    /// Does the same with a stand-in that has only the calls of driver 470, 535, 570 or 580.
    pub fn use_nvml_of(&mut self, driver: u32) {
        self.build_nvml_stand_in(&format!("-DDRIVER={driver}"));
    }

    fn build_nvml_stand_in(&mut self, options: &str) {
        // Each kind of library is compiled once for all tests.
        static BUILT: Mutex<BTreeMap<String, Vec<u8>>> = Mutex::new(BTreeMap::new());
        let mut built = BUILT.lock().unwrap_or_else(PoisonError::into_inner);
        let library = built.entry(options.to_owned()).or_insert_with(|| {
            self.ok(&format!(
                "cc -shared -fPIC -Wall -Werror {options} \
                 -o nvml.so $CHECKOUT/tests/stand-ins/nvml.c"
            ));
            fs::read(self.path("nvml.so")).unwrap()
        });
        self.write("nvml.so", library);

        fs::create_dir(self.path("nvml")).unwrap();
        self.set("NVML_STAND_IN", self.path("nvml").display());
        self.set("DEVAGENT_NVML_LIBRARY", self.path("nvml.so").display());
    }

    /// Has every later line use the agent.
    pub fn use_socket(&mut self) {
        self.set("DEVAGENT_SOCKET", self.path("agent.sock").display());
    }

    /// Starts an agent, and waits until it answers.
    pub fn serve(&mut self) -> Background {
        self.use_socket();
        let agent = self.spawn("exec devagent serve --state-dir state");
        agent.wait_to_say(" serving ");
        agent
    }

    pub fn http(&self) -> Http {
        Http(self.path("agent.sock"))
    }

    pub fn devices(&self) -> Vec<Value> {
        self.json("devagent ls --json")["devices"]
            .as_array()
            .unwrap()
            .clone()
    }

    /// Returns the device with this name, or `null` if there is none.
    pub fn device(&self, name: &str) -> Value {
        self.devices()
            .into_iter()
            .find(|device| device["name"] == name)
            .unwrap_or_default()
    }

    /// Waits until a device's health has this state, and returns the device as it then is.
    #[track_caller]
    pub fn wait_until(&self, name: &str, state: &str) -> Value {
        let mut device = Value::Null;
        wait_for(state, || {
            device = self.device(name);
            device["health"]["state"].clone()
        });
        device
    }

    pub fn leases(&self) -> Vec<Value> {
        self.json("devagent leases --json")["leases"]
            .as_array()
            .unwrap()
            .clone()
    }

    /// Takes a lease, and returns its id.
    #[track_caller]
    pub fn alloc(&self, arguments: &str) -> String {
        let grant = self.json(&format!("devagent alloc --json {arguments}"));
        grant["lease"].as_str().unwrap().to_owned()
    }

    /// Starts `devagent run` with a command that prints its variables and sleeps, and waits until
    /// that command runs.
    pub fn hold(&self, variables: &str, arguments: &str) -> Background {
        let holder = self.spawn(&format!(
            "exec env {variables} devagent run {arguments} -- sh -c 'env; \
             echo started; exec sleep 600'"
        ));
        holder.wait_to_say("started");
        holder
    }

    /// Waits until the agent has polled or scanned at least once more from start to end.
    pub fn wait_for_a_round(&self) {
        let device = self
            .devices()
            .into_iter()
            .find(|device| device["usable"] == true)
            .unwrap();
        self.ok(&format!(
            "devagent uncordon {}",
            device["id"].as_str().unwrap()
        ));
    }
}
