//! The card and render nodes of a DRM device: `<device>/drm/`.

use crate::model::device::{Device, Numbering};
use crate::root::{Entry, Root};
use crate::text;

/// Gives a device the nodes that `drm` lists. Returns whether one is a render node.
pub(crate) fn attach(root: &Root, device: &mut Device, drm: &Entry<'_>) -> bool {
    let entries = drm.list();
    for (prefix, numbering) in [("renderD", Numbering::Render), ("card", Numbering::Card)] {
        let number = entries
            .iter()
            .find_map(|entry| text::number_after(prefix, entry.name()));
        if let Some(number) = number {
            let node = root.dev(format_args!("dri/{prefix}{number}"));
            device.numbers.insert(numbering, number);
            device.nodes.push(node.into_path());
        }
    }

    device.number(Numbering::Render).is_some()
}
