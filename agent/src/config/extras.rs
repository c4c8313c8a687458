//! The `nodes` and `mounts` of a `[[devices]]` entry: what containers get with its devices, beyond what is detected.

use devagent_catalog::{Extras, Mount, Problem, Root};
use itertools::Itertools;
use serde::Deserialize;

/// An absolute path of the host, whose last part may have one `*`.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct HostPath(String);

/// `HOST[:CONTAINER][:ro|:rw]`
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
    #[error("{0:?} must hold no colon, comma or control character, which container engines cannot take")]
    Punctuated(String),
    #[error("{0:?} may have one `*`, in its last part, and then no container path")]
    Wildcard(String),
    #[error("{0:?} is not HOST[:CONTAINER][:ro|:rw]")]
    NotAMount(String),
}

fn is_punctuated(path: &str) -> bool {
    path.contains(|c: char| c == ':' || c == ',' || c.is_control())
}

impl TryFrom<String> for HostPath {
    type Error = BadPath;

    fn try_from(text: String) -> Result<Self, BadPath> {
        let path = text.trim_end_matches('/');
        if !path.starts_with('/') || path.split('/').any(|part| part == "..") {
            Err(BadPath::NotAbsolute(text))
        } else if is_punctuated(path) {
            Err(BadPath::Punctuated(text))
        } else if path.split_once('*').is_some_and(|(_, rest)| rest.contains(['*', '/'])) {
            Err(BadPath::Wildcard(text))
        } else {
            Ok(Self(path.to_owned()))
        }
    }
}

impl TryFrom<String> for MountRule {
    type Error = BadPath;

    fn try_from(text: String) -> Result<Self, BadPath> {
        let mut fields = text.split(':').collect_vec();
        let writable = fields.pop_if(|last| matches!(*last, "ro" | "rw")) == Some("rw");
        let path = |field: &str| HostPath::try_from(field.to_owned());
        match fields[..] {
            [host] => Ok(Self { host: path(host)?, container: None, writable }),
            [_, _] if text.contains('*') => Err(BadPath::Wildcard(text)),
            [host, container] => Ok(Self { host: path(host)?, container: Some(path(container)?), writable }),
            _ => Err(BadPath::NotAMount(text)),
        }
    }
}

/// What exists of `nodes` and `mounts`, and a note for each that does not. An engine would refuse a missing one.
pub fn find(root: &Root, nodes: &[HostPath], mounts: &[MountRule]) -> (Extras, Vec<Problem>) {
    let mut notes = Vec::new();
    let mut find = |HostPath(pattern): &HostPath| {
        let found = root.find(pattern).into_iter().filter(|path| !is_punctuated(path)).collect_vec();
        if found.is_empty() {
            let problem = format!("the config gives its containers {pattern}, which does not exist");
            notes.push(Problem::note(problem, "create it, or take it out of the config; containers go without it"));
        }
        found
    };
    let mut extras = Extras { nodes: nodes.iter().flat_map(&mut find).collect(), mounts: Vec::new() };
    for rule in mounts {
        for host in find(&rule.host) {
            let mut mount = Mount::new(&host, rule.container.as_ref().map_or(&host, |path| &path.0));
            mount.writable = rule.writable;
            extras.mounts.push(mount);
        }
    }
    (extras, notes)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<(String, Option<String>, bool), BadPath> {
        MountRule::try_from(text.to_owned()).map(|rule| (rule.host.0, rule.container.map(|path| path.0), rule.writable))
    }

    #[test]
    fn a_mount_is_written_as_for_docker() {
        assert_eq!(parse("/a/"), Ok(("/a".into(), None, false)));
        assert_eq!(parse("/a:rw"), Ok(("/a".into(), None, true)));
        assert_eq!(parse("/a:/b:ro"), Ok(("/a".into(), Some("/b".into()), false)));
    }

    #[test]
    fn what_an_engine_would_misread_is_refused() {
        for text in ["", "/", "a", "/a/../b", "/a,b", "/a\n", "/*/a", "/a**", "/a*:/b", "/a:b", "/a:/b:/c", "rw"] {
            assert!(parse(text).is_err(), "{text:?}");
        }
    }
}
