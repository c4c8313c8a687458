//! The one error that reaches a user: a line and an exit status, or JSON and an HTTP status.

use std::fmt::Display;
use std::io;
use std::path::Path;

use devagent_catalog::SelectError;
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
}

pub type Result<T, E = Failure> = std::result::Result<T, E>;

impl Code {
    pub fn because(self, message: impl Display) -> Failure {
        Failure {
            code: self,
            message: message.to_string(),
            term_index: None,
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
