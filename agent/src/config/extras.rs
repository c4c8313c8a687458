//! The `nodes` and `mounts` of a `[[devices]]` entry: what containers get with its devices, beyond
//! what is detected.

use devagent_catalog::{Extras, Mount, Problem, Root};
use itertools::Itertools;
use serde::Deserialize;

/// An absolute path of the host, whose last part may have one `*`.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct HostPath(String);

/// A mount, written as `HOST[:CONTAINER][:ro|:rw]`.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct MountRule {
    host: HostPath,
    container: Option<HostPath>,
    writable: bool,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum BadPath {
    #[error("{0:?} must be an absolute path below /, with no `..`")]
    NotAbsolute(String),
    #[error(
        "{0:?} must hold no colon, comma or control character, which container engines cannot take"
    )]
    ForbiddenCharacter(String),
    #[error("{0:?} may have one `*`, in its last part, and then no container path")]
    Wildcard(String),
    #[error("{0:?} is not HOST[:CONTAINER][:ro|:rw]")]
    NotAMount(String),
}

impl TryFrom<String> for HostPath {
    type Error = BadPath;

    fn try_from(text: String) -> Result<Self, BadPath> {
        let path = text.trim_end_matches('/');
        if !path.starts_with('/') || path.split('/').any(|part| part == "..") {
            return Err(BadPath::NotAbsolute(text));
        }
        if has_forbidden_character(path) {
            return Err(BadPath::ForbiddenCharacter(text));
        }
        if let Some((_, after_wildcard)) = path.split_once('*')
            && after_wildcard.contains(['*', '/'])
        {
            return Err(BadPath::Wildcard(text));
        }
        Ok(Self(path.to_owned()))
    }
}

impl TryFrom<String> for MountRule {
    type Error = BadPath;

    fn try_from(text: String) -> Result<Self, BadPath> {
        let mut fields = text.split(':').collect_vec();
        let access = fields.pop_if(|last| matches!(*last, "ro" | "rw"));
        let writable = access == Some("rw");

        match fields[..] {
            [host] => Ok(Self {
                host: HostPath::try_from(host.to_owned())?,
                container: None,
                writable,
            }),
            [_, _] if text.contains('*') => Err(BadPath::Wildcard(text)),
            [host, container] => Ok(Self {
                host: HostPath::try_from(host.to_owned())?,
                container: Some(HostPath::try_from(container.to_owned())?),
                writable,
            }),
            _ => Err(BadPath::NotAMount(text)),
        }
    }
}

/// Finds what exists of `nodes` and `mounts`, with a note for each that does not. A container
/// engine would refuse a missing path.
pub fn find(root: &Root, nodes: &[HostPath], mounts: &[MountRule]) -> (Extras, Vec<Problem>) {
    let mut extras = Extras {
        nodes: Vec::new(),
        mounts: Vec::new(),
    };
    let mut notes = Vec::new();

    for node in nodes {
        extras.nodes.extend(expand(root, node, &mut notes));
    }

    for rule in mounts {
        for host in expand(root, &rule.host, &mut notes) {
            let container = match &rule.container {
                Some(HostPath(container)) => container,
                None => &host,
            };
            let mut mount = Mount::new(&host, container);
            mount.writable = rule.writable;
            extras.mounts.push(mount);
        }
    }
    (extras, notes)
}

/// The existing paths that a pattern matches. If there are none, a note is added.
fn expand(root: &Root, HostPath(pattern): &HostPath, notes: &mut Vec<Problem>) -> Vec<String> {
    let paths = root
        .find(pattern)
        .into_iter()
        .filter(|path| !has_forbidden_character(path))
        .collect_vec();
    if paths.is_empty() {
        notes.push(Problem::note(
            format!("the config gives its containers {pattern}, which does not exist"),
            "create it, or take it out of the config; containers go without it",
        ));
    }
    paths
}

fn has_forbidden_character(path: &str) -> bool {
    path.contains([':', ',']) || path.contains(char::is_control)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<MountRule, BadPath> {
        MountRule::try_from(text.to_owned())
    }

    fn rule(host: &str, container: Option<&str>, writable: bool) -> MountRule {
        MountRule {
            host: HostPath(host.to_owned()),
            container: container.map(|path| HostPath(path.to_owned())),
            writable,
        }
    }

    #[test]
    fn a_mount_is_written_as_for_docker() {
        assert_eq!(parse("/a/"), Ok(rule("/a", None, false)));
        assert_eq!(parse("/a:rw"), Ok(rule("/a", None, true)));
        assert_eq!(parse("/a:/b:ro"), Ok(rule("/a", Some("/b"), false)));
    }

    #[test]
    fn what_an_engine_would_misread_is_refused() {
        for text in [
            "", "/", "a", "/a/../b", "/a,b", "/a\n", "/*/a", "/a**", "/a*:/b", "/a:b", "/a:/b:/c",
            "rw",
        ] {
            assert!(parse(text).is_err(), "{text:?}");
        }
    }
}
