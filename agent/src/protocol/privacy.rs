//! What one user may see of what other users do.

use devagent_catalog::{Holder, HolderKind, Inventory};
use devagent_exporters::{Body, Format};

use crate::base::failure::{Code, Failure};
use crate::protocol::events::TRESPASS_PREFIX;
use crate::protocol::history::{Record, RecordKind};
use crate::protocol::leases::{Grant, LeaseList};
use crate::protocol::usage::DeviceUsage;

/// Stands for the id of a job or a process that the viewer may not see.
pub const HIDDEN_ID: &str = "hidden";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Viewer {
    Everything,
    /// This uid sees who holds a device now, but not other users' commands, notes and past holds.
    WithoutCommands(u32),
    /// As with `WithoutCommands`, and this uid sees no other user, job or process either. `None` is
    /// a reader who could be anyone.
    WithoutIdentities(Option<u32>),
    /// Anyone on a cluster's network. It sees no user, job or process, and no pod either.
    WithoutPods,
}

impl Viewer {
    /// The viewer for an ordinary user or, with no uid, for a client on the network.
    /// `hide_other_users` is the config's setting.
    pub fn new(uid: Option<u32>, hide_other_users: Option<bool>, site_hides: bool) -> Self {
        if site_hides {
            return Self::WithoutIdentities(uid);
        }
        match uid {
            Some(uid) if hide_other_users == Some(true) => Self::WithoutCommands(uid),
            _ => Self::Everything,
        }
    }

    /// Whether the commands and notes of this user are shown.
    pub fn sees_commands_of(self, uid: Option<u32>) -> bool {
        match self {
            Self::Everything => true,
            Self::WithoutCommands(own) | Self::WithoutIdentities(Some(own)) => uid == Some(own),
            Self::WithoutIdentities(None) | Self::WithoutPods => false,
        }
    }

    /// Whether this user, and its jobs and processes, are named.
    pub fn sees_identity_of(self, uid: Option<u32>) -> bool {
        match self {
            Self::Everything | Self::WithoutCommands(_) => true,
            Self::WithoutIdentities(_) | Self::WithoutPods => self.sees_commands_of(uid),
        }
    }

    /// The holders themselves stay, since they are the reason why a request must wait.
    pub fn hide_in_holders(self, holders: &mut [Holder]) {
        for holder in holders {
            if !self.sees_commands_of(holder.uid) {
                holder.command = None;
                holder.note = None;
            }
            if !self.sees_identity_of(holder.uid) {
                // A lease's id is random, and neither `/proc` nor Slurm decides who may know of a
                // pod.
                let keeps_id = match holder.kind {
                    HolderKind::Lease => true,
                    HolderKind::Pod => self != Self::WithoutPods,
                    _ => false,
                };
                if !keeps_id {
                    HIDDEN_ID.clone_into(&mut holder.id);
                }
                holder.uid = None;
                holder.user = None;
                holder.pid = None;
                holder.job = None;
                holder.number = None;
                holder.account = None;
                holder.restarts = None;
            }
        }
    }

    pub fn hide_in_inventory(self, inventory: &mut Inventory) {
        for device in &mut inventory.devices {
            self.hide_in_holders(&mut device.occupancy.holders);
        }
    }

    /// `format` is that of the grant's output.
    pub fn hide_in_grant(
        self,
        grant: &mut Grant,
        format: Option<Format>,
    ) -> serde_json::Result<()> {
        for device in &mut grant.devices {
            self.hide_in_holders(&mut device.occupancy.holders);
        }
        if self == Self::Everything || format != Some(Format::Json) {
            return Ok(());
        }

        if let Some(output) = &mut grant.output
            && let Body::Text(text) = &mut output.body
        {
            let mut inventory: Inventory = serde_json::from_str(text)?;
            self.hide_in_inventory(&mut inventory);
            *text = serde_json::to_string_pretty(&inventory)? + "\n";
        }
        Ok(())
    }

    /// The ledger's refusal to change another user's lease names that user, so it is reworded for a
    /// viewer who may not see the name.
    pub fn redact_refusal(self, failure: Failure, lease: &str) -> Failure {
        if failure.code != Code::Forbidden || self.sees_identity_of(None) {
            return failure;
        }
        Code::Forbidden.because(format!(
            "lease {lease} is another user's; only that user or root may change it"
        ))
    }

    pub fn hide_in_leases(self, list: &mut LeaseList) {
        list.leases
            .retain(|lease| self.sees_identity_of(Some(lease.uid)));
        list.waiting
            .retain(|waiter| self.sees_identity_of(Some(waiter.uid)));
        for lease in &mut list.leases {
            if !self.sees_commands_of(Some(lease.uid)) {
                lease.note = None;
            }
        }
    }

    pub fn hide_in_usage(self, device: &mut DeviceUsage) {
        device
            .processes
            .retain(|process| self.sees_identity_of(process.uid));
        for process in &mut device.processes {
            if !self.sees_commands_of(process.uid) {
                process.command = None;
            }
            if let Some(id) = &process.holder
                && let Some(holder) = device.holders.iter().find(|holder| holder.id == *id)
                && holder.kind == HolderKind::Job
                && !self.sees_identity_of(holder.uid)
            {
                process.holder = Some(HIDDEN_ID.to_owned());
            }
        }
        self.hide_in_holders(&mut device.holders);
    }

    /// The record as this viewer may see it, if at all. Everyone may see what happened to a device,
    /// but not who held it then.
    pub fn redact_record(self, mut record: Record) -> Option<Record> {
        if record.kind == RecordKind::Trespass
            && let Some(trespasser) = record.holders.first()
            && !self.sees_identity_of(trespasser.uid)
        {
            record.reason = Some(format!(
                "{TRESPASS_PREFIX}a process of another user uses it"
            ));
        }
        record
            .holders
            .retain(|holder| self.sees_commands_of(holder.uid));

        let is_about_holders = matches!(
            record.kind,
            RecordKind::Held | RecordKind::Released | RecordKind::Trespass | RecordKind::Idle
        );
        if is_about_holders && record.holders.is_empty() {
            return None;
        }
        Some(record)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn holder(kind: &str, id: &str, uid: u32) -> serde_json::Value {
        json!({
            "type": kind, "id": id, "uid": uid, "pid": 77, "user": "alice", "command": "train",
            "note": "thesis", "job": "4711", "shared": false, "since": null
        })
    }

    /// How many of seven facts about the holders of uid 1000 this viewer sees.
    fn facts_shown(viewer: Viewer) -> usize {
        let holders = [
            holder("lease", "1f", 1000),
            holder("job", "4711", 1000),
            holder("process", "77", 1000),
        ];
        let mut holders: Vec<Holder> = serde_json::from_value(json!(holders)).unwrap();
        viewer.hide_in_holders(&mut holders);

        let text = json!(holders).to_string();
        let facts = ["1f", "1000", "77", "alice", "4711", "train", "thesis"];
        facts.into_iter().filter(|fact| text.contains(fact)).count()
    }

    #[test]
    fn each_viewer_sees_its_own_and_no_more_of_others_than_it_may() {
        assert_eq!(facts_shown(Viewer::Everything), 7);
        assert_eq!(facts_shown(Viewer::WithoutIdentities(Some(1000))), 7);
        assert_eq!(facts_shown(Viewer::WithoutCommands(5)), 5);
        assert_eq!(facts_shown(Viewer::WithoutIdentities(Some(5))), 1);
        assert_eq!(facts_shown(Viewer::WithoutIdentities(None)), 1);
    }

    #[test]
    fn a_trespass_is_told_to_the_holder_without_the_hidden_process() {
        let record = json!({
            "time": "2026-01-02T03:04:05Z", "type": "trespass", "devices": [], "names": [],
            "holders": [holder("process", "99", 1001), holder("lease", "1f", 5)], "reason": "pid 99"
        });
        let record: Record = serde_json::from_value(record).unwrap();

        for (uid, expected) in [(5, Some(false)), (1001, Some(true)), (6, None)] {
            let seen = Viewer::WithoutIdentities(Some(uid)).redact_record(record.clone());
            let names_process = seen.map(|seen| json!(seen).to_string().contains("99"));
            assert_eq!(names_process, expected, "uid {uid}");
        }
    }
}
