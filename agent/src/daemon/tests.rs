//! No device has two holders, in whichever order the agent's threads, Slurm, the kubelet and
//! failures take their turns.
//!
//! The ledger with its files, the owners, the occupancy, the plugin's offer and the kubelet's list
//! are the real ones. The test plays the two schedulers and the threads' hand-offs, each of which
//! may lag behind by any number of steps.

use std::cell::Cell;
use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use devagent_catalog::{Holder, HolderKind, Inventory, Owner};
use devagent_exporters::kubernetes::{KnownPods, PluginDevices, PodAllocation, PodList, PodReport};
use proptest::prelude::*;
use proptest::test_runner::Config as Cases;

use crate::base::process::Variables;
use crate::base::testing::{inventory_of, seeded};
use crate::config::keys::Config;
use crate::daemon::kubelet::view;
use crate::daemon::last_holders::{LastHolders, Start};
use crate::leases::copy::LedgerCopy;
use crate::leases::credentials::Credentials;
use crate::leases::exits::ExitWatch;
use crate::leases::holdings::Holdings;
use crate::leases::published::PublishedInventory;
use crate::leases::service::LeaseService;
use crate::leases::store::Store;
use crate::occupancy::slurm_report::{JobHold, SlurmReport};
use crate::protocol::leases::LeaseRequest;
use crate::protocol::privacy::Viewer;
use crate::slurm::faults;
use crate::slurm::node::SlurmNode;

const GPUS: usize = 2;
/// The GPU that gres.conf lists.
const LISTED: usize = 0;
const RESOURCE: &str = "nvidia.com/gpu";
const OWNERS: [Owner; 3] = [Owner::Local, Owner::Slurm, Owner::Kubernetes];
const FILES: [&str; 5] = [
    "ledger.json",
    "ledger.journal",
    "ledger.copy.json",
    "ledger.copy.journal",
    "holders.json",
];

#[derive(Clone, Copy, Debug)]
enum Step {
    /// Everyone who can tries to start something on this GPU.
    Take(usize),
    End(usize),
    ChangeOwner(usize, Owner),
    MonitorGetsPods,
    LedgerFollows,
    PluginPolls,
    SlurmThreadLooks,
    ControllerIsSilent(bool),
    KubeletRestarts,
    KubeletLearnsPods,
    /// `damaged` has a bit for each file that is cut short meanwhile, to `kept` 256ths of its
    /// length.
    AgentRestarts {
        damaged: u8,
        kept: u8,
    },
    EveryoneCatchesUp,
}

#[derive(Clone, Debug)]
enum User {
    Lease(String),
    Job,
    Pod(PodAllocation),
}

struct Agent {
    holders: LastHolders,
    published: PublishedInventory,
    service: LeaseService,
    holdings: Holdings,
    known_pods: KnownPods,
    admitted: Vec<PodAllocation>,
    offer: Option<PluginDevices>,
    unsent_report: Option<PodReport>,
    drained_for: Option<u64>,
}

struct World<'a> {
    state: &'a Path,
    slurm: &'a SlurmNode,
    inventory: Inventory,
    /// Who really runs on each GPU.
    users: [Vec<User>; GPUS],
    is_drained: bool,
    is_controller_silent: bool,
    /// Counts the kubelet's restarts.
    kubelet: u64,
    kubelet_age: u64,
    kubelet_knows_pods: bool,
    agent: Agent,
}

fn publish(holders: &mut LastHolders, inventory: &Inventory) -> PublishedInventory {
    holders.follow(inventory);
    holders.save(0o644).unwrap();
    PublishedInventory::with_sightings(
        inventory.clone(),
        Arc::default(),
        holders.sightings().clone(),
    )
}

fn start_agent(state: &Path, inventory: &Inventory) -> Agent {
    let start = Start {
        boot: "boot".to_owned(),
        machine: "/".to_owned(),
        is_first_of_boot: false,
        is_restart: true,
        serves_kubernetes: true,
        config: &Config::default(),
    };
    let mut holders = LastHolders::load(state, start);
    holders.sightings_mut().slurm.listed = vec![inventory.devices[LISTED].id.clone()];
    let published = publish(&mut holders, inventory);
    let store = Store::new(state, LedgerCopy::of_agent(state), "boot".to_owned());
    let mut service = LeaseService::new(published.clone(), store, ExitWatch::default());
    let holdings = service.holdings();
    service.store.check(0o644);
    Agent {
        known_pods: KnownPods::new(
            holders
                .sightings()
                .pods
                .as_ref()
                .map(|pods| pods.allocations.clone()),
        ),
        holders,
        published,
        service,
        holdings,
        admitted: Vec::new(),
        offer: None,
        unsent_report: None,
        drained_for: None,
    }
}

impl<'a> World<'a> {
    fn new(state: &'a Path, slurm: &'a SlurmNode, inventory: &Inventory) -> Self {
        Self {
            state,
            slurm,
            inventory: inventory.clone(),
            users: Default::default(),
            is_drained: false,
            is_controller_silent: false,
            kubelet: 0,
            kubelet_age: 600,
            kubelet_knows_pods: true,
            agent: start_agent(state, inventory),
        }
    }

    fn take(&mut self, step: Step) {
        match step {
            Step::Take(gpu) => {
                self.start_lease(gpu);
                self.start_job(gpu);
                self.start_pod(gpu);
            }
            Step::End(gpu) => self.end(gpu),
            Step::ChangeOwner(gpu, owner) => {
                self.inventory.devices[gpu].policy.owner = owner;
                self.monitor_publishes();
            }
            Step::MonitorGetsPods => {
                if let Some(pods) = self.agent.unsent_report.take() {
                    self.agent.holders.sightings_mut().pods = Some(pods);
                }
                self.monitor_publishes();
            }
            Step::LedgerFollows => {
                self.agent.service.published = self.agent.published.clone();
                self.agent.holdings = self.agent.service.holdings();
            }
            Step::PluginPolls => self.plugin_polls(),
            Step::SlurmThreadLooks => self.slurm_thread_looks(),
            Step::ControllerIsSilent(is_silent) => self.is_controller_silent = is_silent,
            Step::KubeletRestarts => {
                self.kubelet += 1;
                self.kubelet_age = 0;
                self.kubelet_knows_pods = false;
            }
            Step::KubeletLearnsPods => self.kubelet_knows_pods = true,
            Step::AgentRestarts { damaged, kept } => self.restart_agent(damaged, kept),
            Step::EveryoneCatchesUp => {
                self.take(Step::LedgerFollows);
                self.take(Step::PluginPolls);
                self.take(Step::MonitorGetsPods);
                self.take(Step::SlurmThreadLooks);
                self.take(Step::LedgerFollows);
                self.take(Step::PluginPolls);
            }
        }
    }

    /// Ends every failure and every user, lets everyone catch up, and then tries each GPU again.
    fn start_afresh(&mut self) {
        self.take(Step::ControllerIsSilent(false));
        self.take(Step::KubeletLearnsPods);
        for gpu in 0..GPUS {
            self.take(Step::End(gpu));
        }
        for _ in 0..4 {
            self.take(Step::EveryoneCatchesUp);
        }
        for gpu in 0..GPUS {
            self.take(Step::Take(gpu));
        }
    }

    fn monitor_publishes(&mut self) {
        let agent = &mut self.agent;
        agent.holders.settle(&agent.holdings);
        agent.published = publish(&mut agent.holders, &self.inventory);
    }

    fn start_lease(&mut self, gpu: usize) {
        let request = LeaseRequest {
            terms: vec![format!("gpu{gpu}")],
            ..LeaseRequest::default()
        };
        let caller = Credentials::own()
            .caller(&request, false, Viewer::Everything)
            .unwrap();
        if let Ok(granted) = self.agent.service.lease(&request, &caller, None)
            && let Some(lease) = granted.new_lease
        {
            self.users[gpu].push(User::Lease(lease));
        }
    }

    fn has_job(&self, gpu: usize) -> bool {
        self.users[gpu].iter().any(|user| matches!(user, User::Job))
    }

    /// Slurm knows only its gres.conf, its own jobs and whether the node is drained.
    fn start_job(&mut self, gpu: usize) {
        if gpu == LISTED && !self.has_job(gpu) && !self.is_drained && !self.is_controller_silent {
            self.users[gpu].push(User::Job);
        }
    }

    /// The kubelet knows only the offer, and which of its tokens are taken.
    fn start_pod(&mut self, gpu: usize) {
        let Some(offer) = &self.agent.offer else {
            return;
        };
        if !self.kubelet_knows_pods {
            return;
        }

        let pods = self.pods();
        let free = offer.tokens(RESOURCE).iter().find(|token| {
            token.device == gpu && token.is_offered && pods.iter().all(|pod| pod.id != token.id)
        });
        let Some(id) = free.map(|token| token.id.clone()) else {
            return;
        };

        let pod = PodAllocation {
            pod: format!("default/{gpu}"),
            resource: RESOURCE.to_owned(),
            id,
            container: String::new(),
        };
        self.agent.admitted.push(pod.clone());
        self.users[gpu].push(User::Pod(pod));
    }

    fn pods(&self) -> Vec<PodAllocation> {
        let mut pods = Vec::new();
        for user in self.users.iter().flatten() {
            if let User::Pod(pod) = user {
                pods.push(pod.clone());
            }
        }
        pods
    }

    /// Root gives up a ledger that cannot be read once no program runs under it.
    fn end(&mut self, gpu: usize) {
        for user in std::mem::take(&mut self.users[gpu]) {
            if let User::Lease(id) = user
                && self.agent.service.is_loaded()
            {
                self.agent.service.release(Credentials::own(), &id).unwrap();
            }
        }
        if !self
            .users
            .iter()
            .flatten()
            .any(|user| matches!(user, User::Lease(_)))
        {
            self.agent.service.recover().unwrap();
        }
    }

    fn plugin_polls(&mut self) {
        let mut listed = Vec::new();
        if self.kubelet_knows_pods {
            listed = self.pods();
            self.kubelet_age += 20;
        }

        let agent = &mut self.agent;
        agent.known_pods.take(PodList {
            kubelet: SystemTime::UNIX_EPOCH + Duration::from_secs(self.kubelet),
            age: Duration::from_secs(self.kubelet_age),
            has_scheduled_pod: !listed.is_empty(),
            allocations: listed,
            is_cut_off: false,
        });
        if agent.known_pods.is_complete() {
            agent.admitted.clear();
        }

        let Some(known) = agent.known_pods.allocations() else {
            return;
        };
        agent.holdings = agent.service.holdings();
        let view = view(&agent.holdings, agent.published.clone());
        let offer = PluginDevices::new(&view, &[known, &agent.admitted].concat());
        agent.unsent_report = Some(offer.report.clone());
        agent.offer = Some(offer);
    }

    fn slurm_thread_looks(&mut self) {
        let agent = &mut self.agent;
        let generation = agent.published.generation();
        let followed_generation = agent
            .holdings
            .published()
            .map(PublishedInventory::generation);
        if !self.is_controller_silent && followed_generation == Some(generation) {
            let inventory = agent.holdings.devices(&agent.published.inventory);
            let policy = Config::default().slurm_policy();
            let faults = faults::all(&inventory, self.slurm, &policy, &Variables::new());
            self.is_drained = faults::has_contest(&inventory, self.slurm)
                || (self.is_drained && !faults.is_empty());
            agent.drained_for = if self.is_drained {
                Some(generation)
            } else {
                None
            };
        }

        let listed = vec![self.inventory.devices[LISTED].id.clone()];
        let job = JobHold {
            holder: Holder::new(HolderKind::Job, "1".to_owned()),
            devices: if self.is_controller_silent {
                Vec::new()
            } else {
                listed.clone()
            },
            stepd: None,
            is_complete: !self.is_controller_silent,
        };
        let mut report = SlurmReport {
            generation,
            listed,
            ..SlurmReport::default()
        };
        if agent.drained_for != Some(generation) {
            report.undrained = Some("not yet".to_owned());
        }
        if self.has_job(LISTED) {
            report.jobs.push(job);
        }
        self.agent.holders.sightings_mut().slurm = report;
        self.monitor_publishes();
    }

    fn restart_agent(&mut self, damaged: u8, kept: u8) {
        for (bit, file) in FILES.iter().enumerate() {
            let path = self.state.join(file);
            if damaged >> bit & 1 == 1
                && let Ok(bytes) = fs::read(&path)
            {
                fs::write(&path, &bytes[..bytes.len() * usize::from(kept) / 256]).unwrap();
            }
        }
        self.agent = start_agent(self.state, &self.inventory);
    }
}

fn any_step() -> impl Strategy<Value = Step> {
    let simple = vec![
        Step::MonitorGetsPods,
        Step::LedgerFollows,
        Step::PluginPolls,
        Step::SlurmThreadLooks,
        Step::KubeletLearnsPods,
    ];
    let owner = prop::sample::select(&OWNERS[..]);
    prop_oneof![
        8 => (0..GPUS).prop_map(Step::Take),
        2 => (0..GPUS).prop_map(Step::End),
        4 => (0..GPUS, owner).prop_map(|(gpu, owner)| Step::ChangeOwner(gpu, owner)),
        10 => prop::sample::select(simple),
        3 => Just(Step::EveryoneCatchesUp),
        1 => prop::bool::weighted(0.3).prop_map(Step::ControllerIsSilent),
        1 => Just(Step::KubeletRestarts),
        1 => Just(Step::AgentRestarts { damaged: 0, kept: 0 }),
        1 => (0..32_u8, any::<u8>())
            .prop_map(|(damaged, kept)| Step::AgentRestarts { damaged, kept }),
    ]
}

#[test]
fn no_device_ever_has_two_holders_and_each_comes_free_in_the_end() {
    let mut inventory = inventory_of("h100");
    inventory.devices.truncate(GPUS);
    inventory.devices[LISTED].policy.owner = Owner::Slurm;
    let conf = tempfile::tempdir().unwrap();
    let gres_conf = conf.path().join("gres.conf");
    let file = &inventory.devices[LISTED].nodes[0];
    fs::write(&gres_conf, format!("Name=gpu File={file}\n")).unwrap();
    let slurm = SlurmNode::find(None, Some(&gres_conf), None, &Variables::new());

    // How many cases ended with a lease, a job and a pod on a GPU.
    let seen: [Cell<usize>; 3] = Default::default();
    let cases = Cases {
        cases: 400,
        ..seeded()
    };
    proptest!(cases, |(steps in prop::collection::vec(any_step(), 1..80))| {
        let state = tempfile::tempdir().unwrap();
        let mut world = World::new(state.path(), &slurm, &inventory);
        for step in steps {
            world.take(step);
            let users = &world.users;
            prop_assert!(users.iter().all(|users| users.len() <= 1), "{users:?} after {step:?}");
        }

        for user in world.users.iter().flatten() {
            let count = match user {
                User::Lease(_) => &seen[0],
                User::Job => &seen[1],
                User::Pod(_) => &seen[2],
            };
            count.set(count.get() + 1);
        }

        world.start_afresh();
        for gpu in 0..GPUS {
            // Nobody can use a GPU that Slurm owns and that its gres.conf lacks.
            let owner = world.inventory.devices[gpu].policy.owner;
            let is_usable = gpu == LISTED || owner != Owner::Slurm;
            prop_assert_eq!(world.users[gpu].len(), usize::from(is_usable), "gpu{}", gpu);
        }
    });
    assert!(
        seen.iter().all(|count| count.get() > 20),
        "too few leases, jobs or pods: {seen:?}"
    );
}
