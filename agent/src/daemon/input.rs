//! What the monitor thread is told.

use std::time::Duration;

use devagent_catalog::DeviceId;
use devagent_exporters::kubernetes::PodReport;
use tokio::sync::oneshot;

use crate::base::failure::Result;
use crate::health::tracker::OperatorAction;
use crate::leases::credentials::Credentials;
use crate::machine::probe_process::message::Message;
use crate::occupancy::slurm_report::SlurmReport;

pub(super) type Reply = oneshot::Sender<Result<()>>;

pub(super) enum Input {
    /// The rescan trigger has had an event.
    Wake,
    Reload,
    Probe(Message),
    Pods(PodReport),
    Slurm(SlurmReport),
    /// Whether the site's own rules hide users from each other.
    SiteHides(bool),
    /// The selectors in the Node's cordon annotation.
    NodeCordons(Vec<String>),
    Action(OperatorAction, DeviceId, Credentials, Reply),
    /// For how long to let go of the vendor's driver. `None` takes it again.
    Pause(Option<Duration>, Reply),
    /// Root goes on without what cannot be read. The answer is what was given up.
    Recover(oneshot::Sender<Result<Vec<String>>>),
    Ping(Reply),
}
