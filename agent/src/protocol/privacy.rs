//! What one user may see of the others' doings.

use devagent_catalog::{Holder, HolderKind, Inventory};
use devagent_exporters::{Body, Format};

use crate::base::failure::{Code, Failure};
use crate::protocol::history::{Record, RecordKind};
use crate::protocol::leases::{Grant, LeaseList};
use crate::protocol::usage::DeviceUsage;

/// Stands for the id of a job or a process that the viewer may not see.
const HIDDEN_ID: &str = "hidden";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Viewer {
    Everything,
    /// This uid sees who holds a device now, but not other users' commands, notes and past holds.
    WithoutCommands(u32),
    /// This uid also sees no other user, job or process. `None` is a reader who could be anyone.
    WithoutIdentities(Option<u32>),
}

impl Viewer {
    /// An ordinary user, or with no uid a client on the network. `setting` is the config's `hide_other_users`.
    pub fn new(uid: Option<u32>, setting: Option<bool>, site_hides: bool) -> Self {
        match uid {
            _ if site_hides => Self::WithoutIdentities(uid),
            Some(uid) if setting == Some(true) => Self::WithoutCommands(uid),
            _ => Self::Everything,
        }
    }

    /// Whether the commands and notes of this user are shown.
    pub fn sees_commands_of(self, uid: Option<u32>) -> bool {
        match self {
            Self::Everything => true,
            Self::WithoutCommands(own) | Self::WithoutIdentities(Some(own)) => uid == Some(own),
            Self::WithoutIdentities(None) => false,
        }
    }

    /// Whether this user, and its jobs and processes, are named.
    pub fn sees_identity_of(self, uid: Option<u32>) -> bool {
        !matches!(self, Self::WithoutIdentities(_)) || self.sees_commands_of(uid)
    }

    /// That a device is held stays visible, since that is why a request must wait.
    pub fn hide_in_holders(self, holders: &mut [Holder]) {
        for holder in holders {
            if !self.sees_commands_of(holder.uid) {
                holder.command = None;
                holder.note = None;
            }
            if !self.sees_identity_of(holder.uid) {
                // A lease's id is random, and neither `/proc` nor Slurm decides who may know of a pod.
                if !matches!(holder.kind, HolderKind::Lease | HolderKind::Pod) {
                    HIDDEN_ID.clone_into(&mut holder.id);
                }
                holder.uid = None;
                holder.user = None;
                holder.pid = None;
                holder.job = None;
            }
        }
    }

    pub fn hide_in_inventory(self, inventory: &mut Inventory) {
        for device in &mut inventory.devices {
            self.hide_in_holders(&mut device.occupancy.holders);
        }
    }

    /// `format` is that of the grant's output.
    pub fn hide_in_grant(self, grant: &mut Grant, format: Option<Format>) -> serde_json::Result<()> {
        for device in &mut grant.devices {
            self.hide_in_holders(&mut device.occupancy.holders);
        }
        if self != Self::Everything
            && format == Some(Format::Json)
            && let Some(Body::Text(text)) = grant.output.as_mut().map(|output| &mut output.body)
        {
            let mut inventory: Inventory = serde_json::from_str(text)?;
            self.hide_in_inventory(&mut inventory);
            *text = serde_json::to_string_pretty(&inventory)? + "\n";
        }
        Ok(())
    }

    /// The ledger's refusal to touch another user's lease names that user.
    pub fn of_refusal(self, failure: Failure, lease: &str) -> Failure {
        if failure.code != Code::Forbidden || self.sees_identity_of(None) {
            return failure;
        }
        Code::Forbidden.because(format!("lease {lease} is another user's; only that user or root may change it"))
    }

    pub fn hide_in_leases(self, list: &mut LeaseList) {
        list.leases.retain(|lease| self.sees_identity_of(Some(lease.uid)));
        list.waiting.retain(|waiter| self.sees_identity_of(Some(waiter.uid)));
        for lease in list.leases.iter_mut().filter(|lease| !self.sees_commands_of(Some(lease.uid))) {
            lease.note = None;
        }
    }

    pub fn hide_in_usage(self, device: &mut DeviceUsage) {
        device.processes.retain(|process| self.sees_identity_of(process.uid));
        for process in &mut device.processes {
            if !self.sees_commands_of(process.uid) {
                process.command = None;
            }
            let owner = device.holders.iter().find(|holder| process.holder.as_ref() == Some(&holder.id));
            if owner.is_some_and(|owner| owner.kind == HolderKind::Job && !self.sees_identity_of(owner.uid)) {
                process.holder = Some(HIDDEN_ID.to_owned());
            }
        }
        self.hide_in_holders(&mut device.holders);
    }

    /// What happened to a device is everyone's concern, but not who held it then.
    pub fn of_record(self, mut record: Record) -> Option<Record> {
        let trespasser = record.holders.first().filter(|_| record.kind == RecordKind::Trespass);
        if trespasser.is_some_and(|process| !self.sees_identity_of(process.uid)) {
            record.reason = Some("trespass: a process of another user uses it".to_owned());
        }
        record.holders.retain(|holder| self.sees_commands_of(holder.uid));

        let is_about_holders = matches!(record.kind, RecordKind::Held | RecordKind::Released | RecordKind::Trespass);
        (!record.holders.is_empty() || !is_about_holders).then_some(record)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn holder(kind: &str, id: &str, uid: u32) -> serde_json::Value {
        json!({"type": kind, "id": id, "uid": uid, "pid": 77, "user": "alice", "command": "train", "note": "thesis",
               "job": "4711", "shared": false, "since": null})
    }

    #[test]
    fn each_viewer_sees_its_own_and_no_more_of_others_than_it_may() {
        let shown = |viewer: Viewer| {
            let all = json!([holder("lease", "1f", 1000), holder("job", "4711", 1000), holder("process", "77", 1000)]);
            let mut holders: Vec<Holder> = serde_json::from_value(all).unwrap();
            viewer.hide_in_holders(&mut holders);
            let text = json!(holders).to_string();
            ["1f", "1000", "77", "alice", "4711", "train", "thesis"]
                .into_iter()
                .filter(|word| text.contains(word))
                .count()
        };
        assert_eq!([Viewer::Everything, Viewer::WithoutIdentities(Some(1000))].map(shown), [7, 7]);
        assert_eq!(shown(Viewer::WithoutCommands(5)), 5);
        assert_eq!([Some(5), None].map(Viewer::WithoutIdentities).map(shown), [1, 1]);
    }

    #[test]
    fn a_trespass_is_told_to_the_holder_without_the_hidden_process() {
        let record = json!({"time": "2026-01-02T03:04:05Z", "type": "trespass", "devices": [], "names": [],
                            "holders": [holder("process", "99", 1001), holder("lease", "1f", 5)], "reason": "pid 99"});
        let record: Record = serde_json::from_value(record).unwrap();
        let names_it =
            |viewer: Viewer| viewer.of_record(record.clone()).map(|seen| json!(seen).to_string().contains("99"));
        assert_eq!(
            [5, 1001, 6].map(|uid| names_it(Viewer::WithoutIdentities(Some(uid)))),
            [Some(false), Some(true), None]
        );
    }
}
