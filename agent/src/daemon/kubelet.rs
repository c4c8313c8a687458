//! The agent as the source of the kubelet's devices.

use std::sync::{Arc, Mutex};

use devagent_catalog::Owner;
use devagent_exporters::kubernetes::{self, Part, PodAllocation, PodReport, Source, View};
use tokio::sync::watch;

use crate::base::sync::lock;
use crate::daemon::input::Input;
use crate::daemon::problems::Topic;
use crate::daemon::state::Agent;
use crate::leases::holdings::Holdings;
use crate::leases::published::PublishedInventory;

struct AgentSource {
    agent: Arc<Agent>,
    reported: Mutex<Option<PodReport>>,
    cordons: Mutex<Option<Vec<String>>>,
}

pub(super) async fn serve(agent: Arc<Agent>) {
    let source = Arc::new(AgentSource { agent: agent.clone(), reported: Mutex::default(), cordons: Mutex::default() });
    if let Some(mode) = agent.kubernetes {
        return kubernetes::serve(mode, source).await;
    }

    // An earlier agent, or an earlier config, may have given devices to pods that still run.
    let mut changes = agent.events.device_changes();
    let awaits_pods = || agent.published().sightings.owners.awaits(Owner::Kubernetes);
    while changes.wait_for(|()| awaits_pods()).await.is_ok() {
        tokio::select! {
            () = kubernetes::follow_pods(source.clone()) => {}
            _ = changes.wait_for(|()| !awaits_pods()) => {}
        }
        *lock(&source.reported) = None;
        source.complain(Part::Pods, None);
    }
}

/// The ledger may still be granting by the owners from before a change. Until it follows, so does the view.
pub(super) fn view(holdings: &Holdings, mut published: PublishedInventory) -> View {
    if let Some(ledgers) = holdings.published().filter(|ledgers| ledgers.generation() != published.generation()) {
        published = ledgers.clone();
    }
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
        self.agent.published().sightings.pods.as_ref().map(|pods| pods.allocations.clone())
    }

    fn changes(&self) -> watch::Receiver<()> {
        self.agent.events.all_changes()
    }

    fn report(&self, pods: PodReport) {
        if lock(&self.reported).replace(pods.clone()).as_ref() != Some(&pods) {
            self.agent.send(Input::Pods(pods));
        }
    }

    fn cordon(&self, selectors: Vec<String>) {
        if lock(&self.cordons).replace(selectors.clone()).as_ref() != Some(&selectors) {
            self.agent.send(Input::NodeCordons(selectors));
        }
    }

    fn awaits(&self, what: &str, is_pending: bool) {
        let mut awaited = lock(&self.agent.awaited);
        if is_pending {
            awaited.insert(what.to_owned());
        } else {
            awaited.remove(what);
        }
    }

    fn complain(&self, part: Part, problem: Option<String>) {
        let next_step = match self.agent.kubernetes {
            Some(_) => "the agent keeps trying",
            None => "its last pods keep their devices; if they are gone for good, root can run `devagent recover`",
        };
        self.agent.problems.set(Topic::Kubernetes(part), next_step, problem);
    }
}
