//! The messages that the monitor thread receives.

use std::collections::BTreeSet;
use std::time::Duration;

use devagent_catalog::{Announcement, DeviceId, PciAddress};
use devagent_exporters::kubernetes::{ForgetRequest, PodReport};
use tokio::sync::oneshot;

use crate::base::failure::Result;
use crate::health::fences::RepairChange;
use crate::health::tracker::OperatorAction;
use crate::leases::credentials::Credentials;
use crate::machine::probe_process::message::Message;
use crate::occupancy::slurm_report::SlurmReport;

pub(super) type Reply<T = ()> = oneshot::Sender<Result<T>>;

pub(super) enum Input {
    /// The rescan trigger has had an event, or the kernel's log has news.
    Wake,
    Reload,
    Probe(Message),
    /// A request may be granted these cards, which are left alone to sleep.
    Rouse(BTreeSet<PciAddress>),
    /// What a uevent says of the recovery from a PCIe error.
    PcieRecovery(Announcement),
    Pods(PodReport),
    Slurm(SlurmReport),
    /// Whether the site's own rules hide users from each other.
    SiteHides(bool),
    /// The selectors in the Node's cordon annotation.
    NodeCordons(Vec<String>),
    /// The Node's forget annotation. The answer says why any device was not forgotten.
    NodeForget(Option<ForgetRequest>, oneshot::Sender<Vec<String>>),
    Operator(OperatorRequest, Reply),
    Repair(RepairChange, Reply),
    /// Lets go of the vendor's driver for this long.
    Pause(Duration, Reply),
    /// The Node's label by which the GPU Operator asks for its driver to be unused.
    DriverRequest(Option<String>),
    /// Ends a pause.
    Resume(Reply),
    /// Whether a reset needs the vendor's driver unused. An operator's pause is apart from this.
    Resetting(bool, Reply),
    /// Goes on without the state that cannot be read. The answer lists what was given up.
    Recover(Reply<Vec<String>>),
    Ping(Reply),
}

pub(super) struct OperatorRequest {
    pub action: OperatorAction,
    pub device: DeviceId,
    pub operator: Credentials,
}
