//! The agent as the source of the kubelet's devices.

use std::sync::{Arc, Mutex};

use devagent_catalog::Owner;
use devagent_exporters::kubernetes::{
    self, ForgetRequest, Part, PodAllocation, PodReport, Source, View,
};
use tokio::sync::{oneshot, watch};

use crate::base::sync::lock;
use crate::daemon::input::Input;
use crate::daemon::problems::Topic;
use crate::daemon::state::Agent;
use crate::leases::holdings::Holdings;
use crate::leases::published::PublishedInventory;

/// It sends the monitor a report or a list of cordons only if that differs from the last one.
struct AgentSource {
    agent: Arc<Agent>,
    last_report: Mutex<Option<PodReport>>,
    last_cordons: Mutex<Option<Vec<String>>>,
}

pub(super) async fn serve(agent: Arc<Agent>) {
    let source = Arc::new(AgentSource {
        agent: agent.clone(),
        last_report: Mutex::default(),
        last_cordons: Mutex::default(),
    });
    match agent.kubernetes {
        Some(mode) => kubernetes::serve(mode, source).await,
        // Only the successor of an agent that served the kubelet may touch the kubelet's sockets.
        None if source.last_allocations().is_some() => {
            tokio::join!(
                kubernetes::release_claims(source.clone()),
                follow_earlier_pods(&agent, source)
            );
        }
        None => follow_earlier_pods(&agent, source).await,
    }
}

/// An earlier agent, or an earlier config, may have given devices to pods that still run. This
/// follows the kubelet's pods whenever there may be such pods.
async fn follow_earlier_pods(agent: &Agent, source: Arc<AgentSource>) {
    let mut changes = agent.events.device_changes();
    while changes.wait_for(|()| awaits_pods(agent)).await.is_ok() {
        tokio::select! {
            () = kubernetes::follow_pods(source.clone()) => {}
            _ = changes.wait_for(|()| !awaits_pods(agent)) => {}
        }
        *lock(&source.last_report) = None;
        source.set_problem(Part::Pods, None);
    }
}

fn awaits_pods(agent: &Agent) -> bool {
    agent.published().sightings.owners.awaits(Owner::Kubernetes)
}

/// After a change of owner, the ledger may still be granting by the earlier owners. The view keeps
/// to those until the ledger has followed the change.
pub(super) fn view(holdings: &Holdings, newest: PublishedInventory) -> View {
    let published = match holdings.published() {
        Some(followed) if followed.generation() != newest.generation() => followed.clone(),
        _ => newest,
    };
    View {
        generation: published.generation(),
        occupancy: holdings.occupancy().map_or(published.occupancy, Arc::new),
        inventory: published.inventory,
        settings: published.settings,
    }
}

impl Source for AgentSource {
    fn current(&self) -> View {
        view(&self.agent.holdings(), self.agent.published())
    }

    fn last_allocations(&self) -> Option<Vec<PodAllocation>> {
        self.agent
            .published()
            .sightings
            .pods
            .as_ref()
            .map(|pods| pods.allocations.clone())
    }

    fn changes(&self) -> watch::Receiver<()> {
        self.agent.events.all_changes()
    }

    fn report(&self, pods: PodReport) {
        let last = lock(&self.last_report).replace(pods.clone());
        if last.as_ref() != Some(&pods) {
            self.agent.send(Input::Pods(pods));
        }
    }

    fn forget(&self, request: Option<ForgetRequest>) -> oneshot::Receiver<Vec<String>> {
        let (reply, refusals) = oneshot::channel();
        self.agent.send(Input::NodeForget(request, reply));
        refusals
    }

    fn cordon(&self, selectors: Vec<String>) {
        let last = lock(&self.last_cordons).replace(selectors.clone());
        if last.as_ref() != Some(&selectors) {
            self.agent.send(Input::NodeCordons(selectors));
        }
    }

    fn release_driver(&self, label: Option<String>) {
        self.agent.send(Input::DriverRequest(label));
    }

    fn awaits(&self, what: &str, is_pending: bool) {
        let mut awaited = lock(&self.agent.awaited);
        if is_pending {
            awaited.insert(what.to_owned());
        } else {
            awaited.remove(what);
        }
    }

    fn set_problem(&self, part: Part, problem: Option<String>) {
        let next_step = if self.agent.kubernetes.is_some() {
            "the agent keeps trying"
        } else {
            "its last pods keep their devices; if they are gone for good, root can run \
             `devagent recover`"
        };
        self.agent
            .problems
            .set(Topic::Kubernetes(part), next_step, problem);
    }
}
