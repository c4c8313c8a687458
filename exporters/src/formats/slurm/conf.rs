//! Reads a gres.conf, whoever wrote it.

use itertools::Itertools;

use crate::formats::slurm::hostlist;
use crate::formats::slurm::syntax::{self, Line};

/// The gres names that subdivide the GPUs which other lines list.
const SHARING_NAMES: [&str; 2] = ["shard", "mps"];

/// One device of a gres.conf.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GresDevice {
    /// The `NodeName=` of the device's line.
    pub(super) nodes: Option<String>,
    pub name: String,
    pub gres_type: Option<String>,
    pub files: Vec<String>,
    flags: Vec<String>,
    pub(super) has_cores: bool,
    pub(super) links: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub struct GresConf {
    /// The devices of all nodes, in the order in which slurmd takes them.
    pub(super) devices: Vec<GresDevice>,
    /// The lines that list no device, or that also have `AutoDetect`.
    pub(super) other_lines: Vec<Line>,
    /// The node's `Gres=` in slurm.conf, where that is known.
    node_gres: Option<String>,
}

impl GresDevice {
    fn new(line: &Line, name: &str, files: Vec<String>) -> Self {
        let flags = match line.get("flags") {
            Some(flags) => flags.split(',').map(str::to_ascii_lowercase).collect(),
            None => Vec::new(),
        };
        Self {
            nodes: line.get("nodename").map(str::to_owned),
            name: name.to_owned(),
            gres_type: line.get("type").map(str::to_owned),
            files,
            flags,
            has_cores: line.get("cores").is_some(),
            links: line.get("links").map(str::to_owned),
        }
    }

    /// Whether Slurm puts this GPU's index into the variable that `flag` stands for. If the line
    /// has no flag for any variable, Slurm sets them all.
    pub fn has_env_flag(&self, flag: &str) -> bool {
        let names_variables = self.flags.iter().any(|own| own.ends_with("_env"));
        !names_variables || self.flags.iter().any(|own| own == flag)
    }

    fn name_and_type(&self) -> (&str, Option<&str>) {
        (&self.name, self.gres_type.as_deref())
    }

    /// Whether an item of a node's `Gres=` counts this device. `gpu:a100:4` counts one type.
    /// `gpu:4` names no type, and takes all of them in file order.
    fn is_counted_by(&self, item: &str) -> bool {
        let fields = item.split(':').collect_vec();
        match fields[..] {
            [name, count] if count.starts_with(|c: char| c.is_ascii_digit()) => name == self.name,
            [name, gres_type, ..] => (name, Some(gres_type)) == self.name_and_type(),
            _ => item == self.name,
        }
    }
}

impl GresConf {
    /// `include` gives the text of a file that an `Include` line names.
    pub fn parse(text: &str, include: &dyn Fn(&str) -> Option<String>) -> Self {
        // slurmd takes all lines for every node before those with a NodeName.
        let mut lines = syntax::lines(text, include);
        lines.sort_by_key(|line| line.get("nodename").is_some());

        let mut conf = Self::default();
        for line in lines {
            let devices = devices_in(&line);
            if devices.is_empty() || line.get("autodetect").is_some() {
                conf.other_lines.push(line);
            }
            conf.devices.extend(devices);
        }
        conf
    }

    /// Whether one of a node's gres names has several types. The order of its devices then depends
    /// on the node's line in slurm.conf.
    pub fn has_several_types(&self, node: &str) -> bool {
        let types = self
            .devices_of(node)
            .into_iter()
            .map(GresDevice::name_and_type)
            .unique();
        !types.map(|(name, _)| name).all_unique()
    }

    /// Takes the order of a node's types from slurm.conf.
    pub fn order_by(
        &mut self,
        slurm_conf: &str,
        include: &dyn Fn(&str) -> Option<String>,
        node: &str,
    ) {
        let lines = syntax::lines(slurm_conf, include);
        let mut default_gres = None;
        for line in &lines {
            let Some(nodes) = line.get("nodename") else {
                continue;
            };
            let gres = line.get("gres").or(default_gres);
            if nodes.eq_ignore_ascii_case("default") {
                default_gres = gres;
            } else if hostlist::names(nodes, node) {
                self.node_gres = gres.map(str::to_owned);
            }
        }
    }

    /// The plugin by which slurmd finds this node's GPUs itself, in lower case. A node's own line
    /// wins.
    pub fn autodetect(&self, node: &str) -> Option<String> {
        let plugin = self
            .other_lines
            .iter()
            .filter(|line| applies_to(line.get("nodename"), node))
            .filter_map(|line| line.get("autodetect"))
            .next_back()?;
        if plugin.eq_ignore_ascii_case("off") {
            return None;
        }
        Some(plugin.to_ascii_lowercase())
    }

    /// A node's devices in the order of Slurm's indices, which count within each name. That is file
    /// order with each type kept together. The types come as in the node's `Gres=`, if
    /// [`Self::order_by`] has been given it.
    pub fn devices_of(&self, node: &str) -> Vec<&GresDevice> {
        let mut devices = self
            .devices
            .iter()
            .filter(|device| applies_to(device.nodes.as_deref(), node))
            .collect_vec();
        let types_in_file = devices
            .iter()
            .map(|device| device.name_and_type())
            .unique()
            .collect_vec();
        let node_gres = match &self.node_gres {
            Some(list) => hostlist::split(list).collect_vec(),
            None => Vec::new(),
        };

        devices.sort_by_cached_key(|device| type_rank(device, &node_gres, &types_in_file));
        devices
    }
}

/// The types that the node's `Gres=` counts come first, in its order. The others follow in the
/// order of the file.
fn type_rank(
    device: &GresDevice,
    node_gres: &[&str],
    types_in_file: &[(&str, Option<&str>)],
) -> usize {
    if let Some(rank) = node_gres.iter().position(|item| device.is_counted_by(item)) {
        return rank;
    }
    let earlier_types = types_in_file
        .iter()
        .take_while(|other| **other != device.name_and_type());
    node_gres.len() + earlier_types.count()
}

/// Whether a line with this `NodeName=` is for a node. A line with none is for every node.
pub(super) fn applies_to(nodes: Option<&str>, node: &str) -> bool {
    nodes.is_none_or(|nodes| hostlist::names(nodes, node))
}

/// A line's `Name=`. The names that Slurm itself knows are put into lower case.
pub(super) fn name_of(line: &Line) -> Option<&str> {
    let name = line.get("name")?;
    let known = ["gpu"]
        .into_iter()
        .chain(SHARING_NAMES)
        .find(|known| name.eq_ignore_ascii_case(known));
    Some(known.unwrap_or(name))
}

/// Each file of `File=` is a device, while the files of `MultipleFiles=` make one device together.
fn devices_in(line: &Line) -> Vec<GresDevice> {
    let Some(name) = name_of(line) else {
        return Vec::new();
    };
    if SHARING_NAMES.contains(&name) {
        return Vec::new();
    }

    let mut devices = Vec::new();
    if let Some(list) = line.get("file").or(line.get("files")) {
        for file in expand_files(list) {
            devices.push(GresDevice::new(line, name, vec![file]));
        }
    }
    if let Some(list) = line.get("multiplefiles") {
        devices.push(GresDevice::new(line, name, expand_files(list)));
    }
    devices
}

/// A malformed list is taken for one path.
fn expand_files(list: &str) -> Vec<String> {
    hostlist::expand(list).unwrap_or_else(|| vec![list.to_owned()])
}

/// The comments of a gres.conf, one on each line, for the file that replaces it.
pub fn comments(text: &str) -> String {
    let mut comments = String::new();
    for line in text.lines() {
        let (_, comment) = syntax::split_comment(line);
        if !comment.is_empty() {
            comments += comment.trim_end();
            comments.push('\n');
        }
    }
    comments
}

#[cfg(test)]
mod tests {
    use super::*;

    fn conf(text: &str) -> GresConf {
        GresConf::parse(text, &|path| match path {
            "more" => Some("Name=nic File=/dev/n".to_owned()),
            _ => None,
        })
    }

    /// The N of each `/dev/gN` of the node `n1`.
    fn order(conf: &GresConf) -> String {
        conf.devices_of("n1")
            .iter()
            .map(|device| &device.files[0][6..])
            .join("")
    }

    #[test]
    fn indices_keep_types_together_and_skip_other_nodes() {
        let conf = conf(
            "name=gpu type=a file=/dev/g[0-1] # two\r\n\
             NodeName=m[1-2] Name=gpu File=/dev/x\n\
             Name=gpu Type=b MultipleFiles=/dev/g2,/dev/c2\n\
             NodeName=n[1-2] Name=gpu Type=a File=/dev/g3\n\
             Name=shard Count=4 File=/dev/g0\n\
             Include more",
        );
        let files = conf
            .devices_of("n2")
            .iter()
            .map(|device| device.files.join("+"))
            .collect_vec();
        assert_eq!(
            files,
            ["/dev/g0", "/dev/g1", "/dev/g3", "/dev/g2+/dev/c2", "/dev/n"]
        );
    }

    #[test]
    fn lines_for_every_node_come_first_and_slurm_conf_orders_the_types() {
        let mut conf = conf(
            "NodeName=n1 Name=gpu Type=a File=/dev/g0\n\
             Name=gpu Type=b File=/dev/g1\n\
             Name=gpu Type=a File=/dev/g2\n\
             Name=gpu Type=b File=/dev/g3",
        );
        assert_eq!(order(&conf), "1320");
        conf.order_by(
            "NodeName=n[1-2] Gres=gpu:a:2,gpu:b:2\nNodeName=n3 Gres=gpu:4",
            &|_| None,
            "n1",
        );
        assert_eq!(order(&conf), "2013");
        conf.order_by("NodeName=DEFAULT Gres=gpu:4\nNodeName=n1", &|_| None, "n1");
        assert_eq!(order(&conf), "1230");
    }

    #[test]
    fn a_nodes_own_autodetect_wins() {
        let conf = conf(
            "NodeName=n2 AutoDetect=off\nNodeName=n3 AutoDetect=RSMI Name=gpu\nAutoDetect=nvml",
        );
        assert_eq!(
            ["n1", "n2", "n3"].map(|node| conf.autodetect(node).unwrap_or_default()),
            ["nvml", "", "rsmi"]
        );
    }

    #[test]
    fn each_comment_gets_a_line_of_its_own() {
        assert_eq!(comments("# a\r\nName=gpu # b\n\n"), "# a\n# b\n");
    }
}
