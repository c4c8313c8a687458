//! The types that earlier releases gave to Radeons and vGPUs, which an installed gres.conf keeps.

use itertools::Itertools;

use crate::formats::slurm::conf::{GresConf, applies_to};
use crate::formats::slurm::model::Model;
use crate::formats::slurm::types::Naming;
use crate::render::{Body, EarlierTypes, Output, RenderContext, RenderError};

/// Writes one of Slurm's formats.
type Writer = for<'a> fn(&Model<'a>, &mut RenderContext<'a>) -> Result<Output, RenderError>;

/// Writes a format with the types of a new file, and with the earlier ones where those differ.
pub(super) fn write_both(
    context: &mut RenderContext<'_>,
    write: Writer,
) -> Result<Output, RenderError> {
    let model = Model::new(context, Naming::Product)?;
    let new_types = model.types();
    let mut output = write(&model, context)?;
    output.warnings = std::mem::take(&mut context.warnings);

    let model = Model::new(context, Naming::Chip)?;
    let types = model.types();
    if types != new_types {
        let earlier = write(&model, context)?;
        output.earlier_types = Some(EarlierTypes {
            types: replaced(&types, &new_types),
            new_types: new_types
                .into_iter()
                .filter(|new| !types.contains(new))
                .unique()
                .collect(),
            text: earlier.body.into_text(),
            other_forms: earlier.other_forms,
        });
    }
    Ok(output)
}

/// The types of the devices that have another one in `new_types`.
fn replaced(types: &[String], new_types: &[String]) -> Vec<String> {
    types
        .iter()
        .zip(new_types)
        .filter(|(earlier, new)| earlier != new)
        .map(|(earlier, _)| earlier.clone())
        .unique()
        .collect()
}

impl GresConf {
    /// The types on the lines that apply to a node, or on all lines. `None` stands for the lines
    /// that have none, such as that of `AutoDetect`.
    pub fn types(&self, node: Option<&str>) -> Vec<Option<String>> {
        let of_devices = self
            .devices
            .iter()
            .map(|device| (device.nodes.as_deref(), device.gres_type.as_deref()));
        let of_other_lines = self
            .other_lines
            .iter()
            .map(|line| (line.get("nodename"), line.get("type")));

        of_devices
            .chain(of_other_lines)
            .filter(|(nodes, _)| node.is_none_or(|node| applies_to(*nodes, node)))
            .map(|(_, gres_type)| gres_type.map(str::to_owned))
            .unique()
            .collect()
    }
}

impl Output {
    /// Changes to the earlier types, unless a gres.conf with the `installed` types has no line for
    /// the node, or has a new type. Whatever else a site has written there, its slurm.conf may have
    /// the earlier types. Returns whether the output has changed.
    pub fn keep_types(&mut self, installed: &[Option<String>]) -> bool {
        let Some(earlier) = self.earlier_types.take() else {
            return false;
        };
        let is_new = |own: &String| {
            earlier
                .new_types
                .iter()
                .any(|new| new.eq_ignore_ascii_case(own))
        };
        if installed.is_empty() || installed.iter().flatten().any(is_new) {
            return false;
        }

        self.body = Body::Text(earlier.text);
        self.other_forms = earlier.other_forms;
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::formats::slurm::node::dynamic_conf;
    use crate::testing::{inventory_of, rendered};

    /// The `Gres=` of node `n1`, which has a vGPU and an H100, beside this gres.conf.
    fn gres_beside(gres_conf: &str) -> String {
        let mut inventory = inventory_of("h100");
        inventory.devices[0].model = Some("NVIDIA A16-2Q".to_owned());
        let mut output = rendered(&inventory, "gpu0,gpu1", dynamic_conf).unwrap();
        output.keep_types(&GresConf::parse(gres_conf, &|_| None).types(Some("n1")));
        output
            .body
            .into_text()
            .split(' ')
            .next()
            .unwrap()
            .to_owned()
    }

    #[test]
    fn the_node_follows_the_types_of_its_own_lines() {
        for earlier in [
            "Name=gpu Type=a16 File=/dev/a\nName=gpu Type=h100 File=/dev/b",
            "AutoDetect=nvml\nName=gpu Type=a16",
            "AutoDetect=nvml",
            "Name=gpu File=/dev/a",
            "Name=gpu Type=A16 File=/dev/a",
            "Name=gpu Type=virtual File=/dev/a",
            "NodeName=n1 Name=gpu Type=a16 File=/dev/a\n\
             NodeName=n2 Name=gpu Type=a16_2q File=/dev/a",
        ] {
            assert_eq!(
                gres_beside(earlier),
                "Gres=gpu:a16:1,gpu:h100:1",
                "{earlier}"
            );
        }
        for new in [
            "",
            "Name=gpu Type=a16_2q File=/dev/a\nName=gpu Type=h100 File=/dev/b",
            "# Name=gpu Type=a16 File=/dev/a",
            "AutoDetect=nvml\nName=gpu Type=A16_2Q",
            "NodeName=n2 Name=gpu Type=a16 File=/dev/a",
        ] {
            assert_eq!(gres_beside(new), "Gres=gpu:a16_2q:1,gpu:h100:1", "{new}");
        }
    }

    #[test]
    fn most_nodes_have_no_earlier_types() {
        let output = rendered(&inventory_of("a100-mig"), "all", dynamic_conf).unwrap();
        assert_eq!(output.earlier_types, None);
    }
}
