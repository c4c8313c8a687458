//! Why a claim cannot be prepared or unprepared. The kubelet is given the text.

use std::io;
use std::path::{Path, PathBuf};

use devagent_catalog::{HealthState, Owner};

use crate::kubernetes::api_server::ApiError;

#[derive(Debug, thiserror::Error)]
pub(super) enum ClaimError {
    #[error("{0:?} is not a claim's UID")]
    BadUid(String),
    #[error(transparent)]
    Api(#[from] ApiError),
    #[error("the claim has been replaced by another of its name")]
    Replaced,
    #[error("the claim is not allocated")]
    NotAllocated,
    #[error("devagent is no longer a DRA driver on this node; delete the pod")]
    NoLongerDriver,
    #[error("this node has no device {0}")]
    UnknownDevice(String),
    #[error("the owner of {device} is {owner}")]
    OtherOwner { device: String, owner: Owner },
    #[error("{device} is {obstacle}")]
    Occupied { device: String, obstacle: String },
    #[error(
        "pod {pod} got {device} first, as a plain resource; wait for it, or submit this pod anew"
    )]
    TakenFromPlugin { device: String, pod: String },
    #[error("{device} is {state}: {reason}")]
    Absent {
        device: String,
        state: HealthState,
        reason: String,
    },
    #[error("{rule}; {advice}")]
    BrokenRule { rule: String, advice: String },
    #[error("one request got two slots of {0}; make the claim anew")]
    SameDevice(String),
    #[error("cannot {verb} {}: {error}", path.display())]
    File {
        verb: &'static str,
        path: PathBuf,
        error: io::Error,
    },
}

impl ClaimError {
    pub fn file(verb: &'static str, path: &Path, error: io::Error) -> Self {
        Self::File {
            verb,
            path: path.to_owned(),
            error,
        }
    }
}
