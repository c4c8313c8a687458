//! The process that makes a request.

use std::fmt::Display;

use crate::base::process::Variables;
use crate::caller::launcher::DetectedLauncher;
use crate::caller::scope::User;
use crate::cli::terminal;
use crate::config::global::Global;

pub struct Requester<'a> {
    pub global: &'a Global,
    pub variables: &'a Variables,
    pub launcher: &'a DetectedLauncher<'a>,
    pub user: User,
    /// Whether cores are to be chosen for the process too.
    pub binds_cores: bool,
}

impl Requester<'_> {
    /// Prints a warning that concerns this rank alone, and so names the rank.
    pub fn warn(&self, message: impl Display) {
        match self.launcher.ranks.rank {
            Some(rank) => terminal::warn(format_args!("rank {rank}: {message}")),
            None => terminal::warn(message),
        }
    }
}
