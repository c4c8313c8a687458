//! The one error that reaches a user: a line and an exit status, or JSON and an HTTP status.

use std::fmt::Display;
use std::io;
use std::path::Path;

use devagent_catalog::{Holder, SelectError};
use devagent_exporters::RenderError;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Code {
    Usage,
    Forbidden,
    Unknown,
    Busy,
    Never,
    Limit,
    #[serde(other)]
    Failed,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error, ToSchema)]
#[error("{message}")]
pub struct Failure {
    pub code: Code,
    pub message: String,
    /// The place in the request, from 0, of the term that could not be met.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub term_index: Option<usize>,
    /// What stands in the way of a request for busy devices.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub busy: Option<Box<Busy>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Busy {
    /// The position in the queue, from 1, that the request has or would have.
    pub place: usize,
    pub holders: Vec<BusyHolder>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct BusyHolder {
    #[serde(flatten)]
    pub holder: Holder,
    /// The names of its devices that the request could use.
    pub names: Vec<String>,
    /// How much of each one's memory a lease has set aside.
    pub memory_bytes: Option<u64>,
}

pub type Result<T, E = Failure> = std::result::Result<T, E>;

impl Busy {
    /// The end of a refusal's message.
    pub fn describe_place(&self, is_waiting: bool) -> String {
        let place = self.place;
        let suffix = match (place % 10, place % 100) {
            (_, 11..=13) => "th",
            (1, _) => "st",
            (2, _) => "nd",
            (3, _) => "rd",
            _ => "th",
        };

        if is_waiting {
            format!("; you are {place}{suffix} in line")
        } else if place > 1 {
            format!("; you would be {place}{suffix} in line")
        } else {
            String::new()
        }
    }
}

impl Failure {
    /// The message of a refusal, for a caller that goes on to wait.
    pub fn as_wait(&self) -> String {
        let Some(busy) = &self.busy else {
            return self.message.clone();
        };
        let causes = self.message.strip_suffix(&busy.describe_place(false));
        causes.unwrap_or(&self.message).to_owned() + &busy.describe_place(true)
    }
}

impl Code {
    pub fn because(self, message: impl Display) -> Failure {
        Failure {
            code: self,
            message: message.to_string(),
            term_index: None,
            busy: None,
        }
    }

    pub fn exit_status(self) -> u8 {
        match self {
            Self::Failed | Self::Forbidden | Self::Unknown => 1,
            Self::Usage => 2,
            Self::Never => 3,
            Self::Busy | Self::Limit => 4,
        }
    }

    pub fn http_status(self) -> u16 {
        match self {
            Self::Usage => 400,
            Self::Forbidden => 403,
            Self::Unknown => 404,
            Self::Busy => 409,
            Self::Never => 422,
            Self::Limit => 429,
            Self::Failed => 500,
        }
    }
}

/// Gives `map_err` a function that makes a failure such as `cannot write /x: No space left on
/// device`.
pub fn cannot<E: Into<io::Error>>(verb: &str, path: &Path) -> impl FnOnce(E) -> Failure {
    move |cause| {
        let cause: io::Error = cause.into();
        Code::Failed.because(format!("cannot {verb} {}: {cause}", path.display()))
    }
}

impl From<SelectError> for Failure {
    fn from(error: SelectError) -> Self {
        Code::Usage.because(error)
    }
}

impl From<RenderError> for Failure {
    fn from(error: RenderError) -> Self {
        Code::Failed.because(error)
    }
}
