//! The config's `[slurm]` section, and the gres names and types of its `[[devices]]`.

use std::path::PathBuf;

use serde::Deserialize;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SlurmSettings {
    /// These come from the config's `[[devices]]`. Later entries win.
    #[serde(skip)]
    pub overrides: Vec<GresOverride>,
    /// Slurm's `numa_node_as_socket` or `l3cache_as_socket` is on, so sockets are not the
    /// hardware's.
    pub omit_cores: bool,
    /// A new gres.conf has the form in which Slurm keeps Neuron's and Gaudi's groups, and not the
    /// hardware's cores and links.
    pub prefer_groups: bool,
    /// Names the partitions on a node with whole cards `slice`, so that a job that asks for any
    /// `gpu` gets none of them.
    pub partitions_apart: bool,
    /// Keeps the fleet summary in the node's `Extra`.
    pub summary: bool,
    /// Requeues a batch job whose device fails, once at most.
    pub requeue_on_fault: bool,
    /// The gres.conf that slurmd reads, where it is in none of the usual places.
    pub gres_conf: Option<PathBuf>,
    /// The topologies that a dynamic node joins, if not the default one.
    pub topology: Option<TopologyNames>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TopologyNames {
    pub tree: Option<GresWord>,
    pub block: Option<GresWord>,
}

impl Default for SlurmSettings {
    fn default() -> Self {
        Self {
            overrides: Vec::new(),
            omit_cores: false,
            prefer_groups: true,
            partitions_apart: false,
            summary: false,
            requeue_on_fault: false,
            gres_conf: None,
            topology: None,
        }
    }
}

/// The name or type that the config gives the devices that a selector matches. A NIC is listed only
/// if it has a name.
#[derive(Clone, Debug, PartialEq)]
pub struct GresOverride {
    pub selector: String,
    pub name: Option<GresWord>,
    pub gres_type: Option<GresWord>,
}

/// A name or type that Slurm's parsers all take.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct GresWord(pub(crate) String);

impl TryFrom<String> for GresWord {
    type Error = String;

    fn try_from(word: String) -> Result<Self, String> {
        let is_valid = word.starts_with(|c: char| c.is_ascii_alphabetic())
            && word
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte));
        if !is_valid {
            return Err(format!(
                "{word:?} must start with a letter and hold only letters, digits and _-."
            ));
        }
        Ok(Self(word))
    }
}
