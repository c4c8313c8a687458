//! `env`: visibility variables for a POSIX shell's `eval`.

use devagent_catalog::{Environment, Site};

use crate::quote;
use crate::render::RenderContext;

pub(crate) fn render(context: &mut RenderContext<'_>) -> String {
    let subject = context.subject;
    let held = context.usable_together();
    let site = Site::Host {
        hidden: subject.hidden,
    };
    let environment = Environment::new(subject.inventory, &held, &held, site, subject.preferences);
    context.warnings.extend(environment.warnings);

    let mut script = String::new();
    for (name, value) in &environment.set {
        script += &format!("export {name}={}\n", quote::shell(value));
    }
    for name in &environment.unset {
        script += &format!("unset {name}\n");
    }
    script
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{inventory_of, rendered};

    #[test]
    fn a_name_cannot_add_a_command() {
        let mut inventory = inventory_of("trn1.32xlarge");
        inventory.devices.last_mut().unwrap().name = "a;b".to_owned();
        assert_eq!(
            rendered(&inventory, "a0:1a.0", render),
            "export FI_EFA_IFACE='a;b'\n"
        );
    }
}
