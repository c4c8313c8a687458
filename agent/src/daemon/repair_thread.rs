//! The thread that repairs cards. It joins the state machine to the monitor, the disk, the
//! privileged process and the scheduler.

use std::path::PathBuf;
use std::sync::mpsc;
use std::time::Duration;

use devagent_catalog::{Device, DeviceId, Family, Inventory, ResetScope, TestLevel};
use tokio::sync::oneshot;

use crate::base::failure::{Code, Result};
use crate::base::sync::lock;
use crate::base::time::Moment;
use crate::config::global::Global;
use crate::daemon::input::{Input, Reply};
use crate::daemon::problems::Topic;
use crate::daemon::state::Agent;
use crate::health::fences::RepairChange;
use crate::machine::host::Machine;
use crate::protocol::events::Event;
use crate::protocol::selftest::TestResult;
use crate::repair::order::{self, Order, Receipt, Task};
use crate::repair::plain_node::PlainNode;
use crate::repair::plan::Card;
use crate::repair::runner::{Node, Runner, Sight};
use crate::repair::scheduler::Scheduler;
use crate::repair::state::Repairs;
use crate::repair::store::Store;
use crate::repair::under_kubernetes::UnderKubernetes;
use crate::repair::under_slurm::UnderSlurm;
use crate::repair::users::{self, Daemons};
use crate::repair::{test_run, ticket};
use crate::slurm::node::SlurmNode;
use crate::slurm::{faults, maintenance};

const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
const IDLE_PAUSE: Duration = Duration::from_secs(1);
/// A repair may wait for days, and each look may search all processes.
const LONGEST_PAUSE: Duration = Duration::from_secs(3);

pub(super) struct RepairSettings {
    pub machine: Machine,
    /// The agent's options, which name its socket.
    pub global: Global,
    pub state_dir: PathBuf,
}

struct AgentNode<'a> {
    agent: &'a Agent,
    settings: &'a RepairSettings,
    store: Store,
    is_under_slurm: bool,
}

/// Start this once the agent's socket answers, since a test needs it.
pub(super) fn run(agent: &Agent, settings: &RepairSettings) {
    let (store, mut repairs) = loop {
        match Store::open(&settings.state_dir) {
            Ok(opened) => break opened,
            Err(failure) => {
                let next_step = "mend or remove it; no device is repaired or tested meanwhile";
                agent
                    .problems
                    .set(Topic::Repair, next_step, [failure.message]);
                std::thread::sleep(LONGEST_PAUSE);
            }
        }
    };
    repairs.is_under_kubernetes = agent.kubernetes.is_some();
    let boot = settings.machine.boot();
    repairs.start(&boot, &lock(&agent.repairs.fences), Moment::now());
    agent.repairs.set_entries(repairs.entries());

    let mut node = AgentNode {
        agent,
        settings,
        store,
        is_under_slurm: repairs.is_under_slurm,
    };
    let mut runner = Runner::new(repairs);
    let mut pause = SHORTEST_PAUSE;
    loop {
        node.take_requests(&mut runner.repairs);
        if !node.has_work(&runner.repairs) {
            node.note_problems(&runner.repairs, None);
            pause = SHORTEST_PAUSE;
            agent.repairs.wait(IDLE_PAUSE);
            continue;
        }

        let progress = runner.step(&mut node);
        node.note_problems(
            &runner.repairs,
            progress.as_ref().err().map(|it| &it.message),
        );
        if progress == Ok(true) {
            pause = SHORTEST_PAUSE;
        } else {
            agent.repairs.wait(pause);
            pause = LONGEST_PAUSE.min(pause * 9 / 8);
        }
    }
}

impl AgentNode<'_> {
    fn has_work(&self, repairs: &Repairs) -> bool {
        if !repairs.is_idle() || !lock(&self.agent.repairs.fences).is_empty() {
            return true;
        }
        let inventory = self.agent.published().inventory;
        let mut worst = inventory
            .devices
            .iter()
            .filter_map(|it| it.faults().first());
        !self.agent.config().repair.allow.is_empty() && worst.any(|it| it.remedy.is_restart())
    }

    fn take_requests(&mut self, repairs: &mut Repairs) {
        let inventory = self.agent.published().inventory;
        let requests = self.agent.repairs.read_requests();
        let resumes = self.agent.repairs.take_resumes();
        if requests.is_empty() && resumes.is_empty() && !self.has_work(repairs) {
            return;
        }

        // The answer stands until the last repair is over, unless Slurm shows up.
        let root = &self.settings.machine.root;
        repairs.is_under_slurm = (repairs.is_under_slurm && !repairs.is_idle())
            || maintenance::is_slurm_node(root, &self.agent.config(), &inventory);
        self.is_under_slurm = repairs.is_under_slurm;

        let has_requests = !requests.is_empty();
        for mut request in requests {
            // A scheduler reboots a node only as its site has set it up to.
            request.asked.may_reboot |= self.is_under_slurm;
            if let Some(card) = Card::find(&request.card, &inventory) {
                repairs.ask(&card, request.asked);
            }
        }
        if has_requests && repairs.is_idle() {
            self.agent.repairs.set_entries(repairs.entries());
        }

        for reply in resumes {
            repairs.has_lost_count = false;
            let saved = self.save(repairs);
            // The client may have gone.
            let _ = reply.send(saved.and_then(|()| self.scheduler().forget_failures()));
        }
    }

    /// Tells `doctor` why the repairs do not go on, where that takes a person.
    fn note_problems(&self, repairs: &Repairs, failure: Option<&String>) {
        let mut messages = Vec::new();
        if let Some(failure) = failure {
            messages.push(format!("a repair cannot go on: {failure}"));
        }
        if repairs.has_lost_count {
            messages.push(
                "the count of earlier repairs is lost, so the agent begins none until \
                 `devagent repair --resume`"
                    .to_owned(),
            );
        }
        let next_step = "the agent keeps trying";
        self.agent.problems.set(Topic::Repair, next_step, messages);
    }

    /// Returns once the monitor has acted on an input and published the result.
    fn ask_monitor(&self, input: impl FnOnce(Reply) -> Input) -> Result<()> {
        let (reply, answer) = oneshot::channel();
        self.agent.send(input(reply));
        answer
            .blocking_recv()
            .map_err(|_| Code::Failed.because("the agent has stopped watching the devices"))?
    }
}

impl Node for AgentNode<'_> {
    fn now(&self) -> Moment {
        Moment::now()
    }

    fn look(&self) -> Result<Option<Sight>> {
        // `devagent test` reads the file, and would run none of the site's tests from a bad one.
        self.settings.global.config_file().load()?;

        // The lease thread follows the newest inventory before it runs a job.
        let (reply, answer) = mpsc::channel();
        self.agent.send_lease_job(move |service, _| {
            // This thread waits for as long as the agent runs.
            let _ = reply.send(service.holdings());
        });
        let holdings = answer
            .recv()
            .map_err(|_| Code::Failed.because("the agent has stopped keeping leases"))?;
        let Some(published) = holdings.published() else {
            return Ok(None);
        };
        if faults::is_settling(&published.inventory) {
            return Ok(None);
        }

        Ok(Some(Sight {
            inventory: holdings.devices(&published.inventory),
            config: self.agent.config(),
            is_recording: !self.settings.machine.root.is_live(),
        }))
    }

    fn find_opener(&self, devices: &[&Device], inventory: &Inventory) -> Option<String> {
        let root = &self.settings.machine.root;
        users::find_opener(devices, inventory, root, Daemons::Ignored)
    }

    fn save(&mut self, repairs: &Repairs) -> Result<()> {
        self.store.save(repairs)?;
        self.agent.repairs.set_entries(repairs.entries());
        Ok(())
    }

    fn publish(&mut self, event: Event) {
        self.agent.events.publish(event);
    }

    fn change_health(&mut self, change: RepairChange) -> Result<()> {
        if let RepairChange::Fence(fences) = &change
            && *fences == *lock(&self.agent.repairs.fences)
        {
            return Ok(());
        }
        self.ask_monitor(|reply| Input::Repair(change, reply))
    }

    fn reset(&mut self, order: &str, scope: &ResetScope) -> Result<Receipt> {
        let inventory = self.agent.published().inventory;
        let hits = scope.devices(&inventory);
        let uses_nvml = hits.iter().any(|device| device.family == Family::Nvidia);
        if uses_nvml {
            self.ask_monitor(|reply| Input::Resetting(true, reply))?;
        }

        let order = Order {
            id: order.to_owned(),
            task: Task::Reset(scope.clone()),
        };
        let receipt = order::send(&self.settings.global, &order);
        if uses_nvml {
            self.ask_monitor(|reply| Input::Resetting(false, reply))?;
        }
        Ok(receipt)
    }

    fn test(&mut self, names: &[String], level: TestLevel) -> Result<Vec<TestResult>> {
        test_run::run(&self.settings.global, names, level)
    }

    fn before_giving_up(&mut self, card: &DeviceId) {
        let inventory = self.agent.published().inventory;
        let Some(card) = Card::find(card, &inventory) else {
            return;
        };
        let name = &card.main_device().name;
        match ticket::write(&self.settings.global, &self.settings.state_dir, &card) {
            Ok(path) => tracing::warn!("the ticket of {name} is {}", path.display()),
            Err(failure) => tracing::warn!("cannot write the ticket of {name}: {failure}"),
        }
    }

    fn scheduler(&mut self) -> Box<dyn Scheduler + '_> {
        let root = &self.settings.machine.root;
        let is_in_kubernetes = self.agent.kubernetes.is_some();
        if self.is_under_slurm && !is_in_kubernetes {
            let config = self.agent.config();
            let gres_conf = config.slurm.gres_conf.as_deref();
            let inventory = self.agent.published().inventory;
            let hostname = inventory.node.hostname.as_deref();
            return Box::new(UnderSlurm {
                node: SlurmNode::of_slurmd(root.folder(), gres_conf, hostname),
                policy: config.slurm_policy(),
                inventory,
            });
        }
        if is_in_kubernetes && !self.is_under_slurm {
            return Box::new(UnderKubernetes {
                global: &self.settings.global,
                config: self.agent.config(),
                inventory: self.agent.published().inventory.clone(),
            });
        }
        Box::new(PlainNode {
            root,
            global: &self.settings.global,
            is_in_cluster: is_in_kubernetes,
        })
    }
}
