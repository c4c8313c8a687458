//! How the descriptors that the agent may open are divided.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

const MIN_CONNECTIONS: usize = 8;
const MAX_CONNECTIONS: usize = 8192;
const MAX_CONNECTIONS_PER_USER: usize = 1024;
/// The descriptors that are set aside for scans, exports and the connections over a limit.
const OWN_FILES: usize = 128;

#[derive(Clone, Copy)]
pub(super) struct Limits {
    pub connections: usize,
    pub connections_per_user: usize,
    pub pidfds: usize,
}

/// Raises the soft limit of open files to the hard one. If that fails, [`Limits`] follows the lower
/// one.
pub(super) fn raise_file_limit() {
    let limit = getrlimit(Resource::Nofile);
    if let Err(error) = setrlimit(
        Resource::Nofile,
        Rlimit {
            current: limit.maximum,
            ..limit
        },
    ) {
        tracing::debug!("cannot raise the limit of open files: {error}");
    }
}

impl Limits {
    pub fn current() -> Self {
        let files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        Self::for_open_files(usize::try_from(files).unwrap_or(usize::MAX))
    }

    fn for_open_files(files: usize) -> Self {
        let shared = files.saturating_sub(OWN_FILES);
        let kept_for_pidfds = (files / 16).max(64);
        let connections = shared
            .saturating_sub(kept_for_pidfds)
            .clamp(MIN_CONNECTIONS, MAX_CONNECTIONS);

        Self {
            connections,
            // One user never gets all of the connections.
            connections_per_user: MAX_CONNECTIONS_PER_USER.min(connections * 3 / 4),
            pidfds: shared.saturating_sub(connections),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shares_fit_the_limit_and_one_user_leaves_connections_for_the_others() {
        for files in [256, 1024, 4096, 524_288, usize::MAX] {
            let limits = Limits::for_open_files(files);
            assert_eq!(limits.connections + limits.pidfds + OWN_FILES, files);
            assert!(limits.connections_per_user < limits.connections, "{files}");
            assert!(limits.pidfds >= 64, "{files}");
        }
    }

    #[test]
    fn connections_have_a_floor_and_a_ceiling() {
        let tiny = Limits::for_open_files(64);
        assert_eq!(
            (tiny.connections, tiny.connections_per_user, tiny.pidfds),
            (8, 6, 0)
        );

        let huge = Limits::for_open_files(524_288);
        assert_eq!((huge.connections, huge.connections_per_user), (8192, 1024));
    }
}
