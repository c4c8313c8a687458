//! Adds the holders to an inventory, and hands it to the other threads and to the exports.

use std::sync::{Arc, mpsc};

use devagent_catalog::{Inventory, Owner};
use devagent_exporters::kubernetes::{Mode, PodReport};

use crate::base::sync::lock;
use crate::config::keys::Config;
use crate::daemon::export_threads::ExportThreads;
use crate::daemon::last_holders::LastHolders;
use crate::daemon::problems::Topic;
use crate::daemon::slurm_thread;
use crate::daemon::state::Agent;
use crate::health::saved::History;
use crate::leases::published::PublishedInventory;
use crate::machine::nvidia::dcgm::CardFacts;
use crate::occupancy::slurm_report::SlurmReport;
use crate::protocol::events::Event;
use crate::slurm::installed::InstalledGres;

pub(super) struct Publisher {
    agent: Arc<Agent>,
    pub holders: LastHolders,
    pub exports: ExportThreads,
    /// Whether the site's own rules hide users from each other. That is assumed until they are
    /// read.
    pub site_hides_users: bool,
    slurm_thread: mpsc::Sender<slurm_thread::Message>,
}

/// An inventory, with what is published beside it.
pub(super) struct Publication {
    pub published: PublishedInventory,
    pub history: History,
    pub vendor_facts: CardFacts,
    /// A probe has yet to say which devices there are.
    pub is_settling: bool,
}

impl Publisher {
    pub fn new(
        agent: Arc<Agent>,
        holders: LastHolders,
        slurm_thread: mpsc::Sender<slurm_thread::Message>,
    ) -> Self {
        let exports = ExportThreads::new(agent.problems.clone());
        Self {
            agent,
            holders,
            exports,
            site_hides_users: true,
            slurm_thread,
        }
    }

    pub fn set_pods(&mut self, pods: PodReport) {
        tracing::debug!(
            is_stale = pods.is_stale,
            "the kubelet's pods hold {:?}",
            pods.holds
        );
        self.holders.sightings_mut().pods = Some(pods);
    }

    pub fn set_slurm_report(&mut self, report: SlurmReport) {
        tracing::debug!(
            listed = ?report.listed,
            undrained = report.undrained,
            "Slurm has {} jobs here",
            report.jobs.len()
        );
        self.holders.sightings_mut().slurm = report;
    }

    /// Stops waiting for the pods of a kubelet that this agent does not serve and that does not
    /// answer. Returns whether there was such a kubelet.
    pub fn dismiss_silent_kubelet(&mut self) -> bool {
        let sightings = self.holders.sightings_mut();
        let is_answering = sightings.pods.as_ref().is_some_and(|pods| !pods.is_stale);
        if self.agent.kubernetes.is_some()
            || is_answering
            || !sightings.owners.awaits(Owner::Kubernetes)
        {
            return false;
        }

        sightings.owners.dismiss(Owner::Kubernetes);
        true
    }

    /// The default owner of the devices, where only the agent can know it.
    pub fn scheduler(&self) -> Option<Owner> {
        if self.agent.kubernetes.is_some() {
            Some(Owner::Kubernetes)
        } else if self.holders.sightings().slurm.has_gres_conf {
            Some(Owner::Slurm)
        } else {
            None
        }
    }

    /// Also saves the owners, before anyone acts on them. `damage` says why the saved cordons
    /// cannot be read, if they cannot.
    pub fn add_holders(
        &mut self,
        mut inventory: Inventory,
        config: &Config,
        damage: Option<String>,
    ) -> PublishedInventory {
        self.holders.follow(&inventory);
        let sightings = self.holders.sightings_mut();
        sightings.damage = damage;

        // An agent that serves no kubelet follows the pods only until the earlier ones have ended.
        if self.agent.kubernetes.is_none() && !sightings.owners.awaits(Owner::Kubernetes) {
            sightings.pods = None;
        }
        if let Some(pods) = &sightings.pods {
            mark_withheld(&mut inventory, pods);
        }

        let mut settings = config.settings();
        settings.kubernetes.is_dra = self.agent.kubernetes == Some(Mode::Dra);
        let mut published =
            PublishedInventory::with_sightings(inventory, Arc::new(settings), sightings.clone())
                .with_policy(config.lease_policy());
        published.hides_users = config
            .privacy
            .hide_other_users
            .unwrap_or(self.site_hides_users);

        let problems = &self.agent.problems;
        match self.holders.save(published.file_mode()) {
            Ok(()) => problems.clear(Topic::Holders),
            Err(failure) => {
                problems.set(Topic::Holders, "check the state folder", [failure.message])
            }
        }
        published
    }

    pub fn publish(&mut self, publication: Publication, config: &Config) {
        let Publication {
            published,
            history,
            vendor_facts,
            is_settling,
        } = publication;
        let before = self.agent.published();
        let warnings = Event::new_warnings(&before.inventory, &published.inventory);

        self.agent.publish(published.clone(), history, is_settling);
        // A fault is to drain the node at once. This fails only while the agent is stopping.
        let _ = self.slurm_thread.send(slurm_thread::Message::Wake);
        *lock(&self.agent.vendor_facts) = vendor_facts;
        self.agent.events.publish_all(warnings);

        if *self.agent.metrics_address.borrow() != config.metrics.listen {
            self.agent
                .metrics_address
                .send_replace(config.metrics.listen);
        }

        let root = self.agent.root_folder.as_deref();
        let installed = InstalledGres::new(root, config, &published.inventory);
        let progress = self
            .exports
            .render(config.exports(), &published, &installed);
        *lock(&self.agent.exports) = progress;

        if published.generation() != before.generation() {
            self.wake_slurm_thread_after_ledger();
        }
    }

    /// Slurm's thread needs the leases too, so the lease thread wakes it after following the new
    /// owners.
    fn wake_slurm_thread_after_ledger(&self) {
        let slurm_thread = self.slurm_thread.clone();
        self.agent.send_lease_job(move |_, _| {
            // This fails only while the agent is stopping.
            let _ = slurm_thread.send(slurm_thread::Message::Wake);
        });
    }
}

/// Notes why a device is not offered to the kubelet, unless the device has such a reason already.
fn mark_withheld(inventory: &mut Inventory, pods: &PodReport) {
    for (id, why) in &pods.withheld {
        if let Some(device) = inventory.devices.iter_mut().find(|device| device.id == *id) {
            device.occupancy.withheld.get_or_insert_with(|| why.clone());
        }
    }
    for (id, resource) in &pods.vfio_resources {
        if let Some(device) = inventory.devices.iter_mut().find(|device| device.id == *id) {
            device.occupancy.vfio_resource = Some(resource.clone());
        }
    }
}
