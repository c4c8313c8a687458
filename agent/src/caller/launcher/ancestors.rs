//! The processes above this one, among which a launcher's own process is found.

use crate::base::process::{self, Process, Variables};
use crate::config::launcher::Launcher;

pub(super) struct Ancestor {
    /// `None` if the process has ended.
    pub process: Option<Process>,
    /// The name of its program.
    pub name: Option<String>,
    /// The variables that it started with. There are none if they cannot be read, as another user's
    /// cannot.
    pub variables: Variables,
}

impl Ancestor {
    fn read(pid: u32) -> Self {
        Self {
            process: Process::of(pid),
            name: process::name(pid),
            variables: process::environment(pid).unwrap_or_default(),
        }
    }
}

/// The process through which a launcher started this rank.
#[derive(Clone, Copy)]
pub(super) struct Starter {
    /// How many wrappers, such as shells, stand between that process and this one.
    pub depth: usize,
    /// `None` if the process has ended.
    pub process: Option<Process>,
    /// Whether its program is one of the launcher's daemons.
    pub is_daemon: bool,
}

/// The ancestors from the parent outwards. Each is read only when it is needed, and only once.
pub struct Ancestors {
    read: Vec<Ancestor>,
    unread: Box<dyn Iterator<Item = Ancestor>>,
}

impl Ancestors {
    pub(super) fn new(ancestors: impl Iterator<Item = Ancestor> + 'static) -> Self {
        Self {
            read: Vec::new(),
            unread: Box::new(ancestors),
        }
    }

    pub fn of_this_process() -> Self {
        Self::new(
            process::lineage(std::process::id())
                .skip(1)
                .map(Ancestor::read),
        )
    }

    /// A rank's wrappers have the same rank variables as the rank itself. The starter is the
    /// nearest ancestor that does not.
    pub(super) fn find_starter(
        &mut self,
        launcher: &Launcher,
        variables: &Variables,
    ) -> Option<Starter> {
        let own_signature = launcher.signature(variables);
        let mut depth = 0;
        loop {
            let ancestor = self.at(depth)?;
            if launcher.signature(&ancestor.variables) != own_signature {
                let name = ancestor.name.as_deref();
                return Some(Starter {
                    depth,
                    process: ancestor.process,
                    is_daemon: name.is_some_and(|name| launcher.daemons.contains(name)),
                });
            }
            depth += 1;
        }
    }

    fn at(&mut self, depth: usize) -> Option<&Ancestor> {
        while self.read.len() <= depth {
            self.read.push(self.unread.next()?);
        }
        self.read.get(depth)
    }
}
