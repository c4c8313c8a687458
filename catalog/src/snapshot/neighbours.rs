//! Takes out of a snapshot's neighbours what identifies the site's switches.

use std::collections::HashMap;

use serde_json::{Value, json};

use crate::scan::recorded_neighbours::SECTION;

/// Numbers the switches in the order of their first appearance, so ports that share one still do.
pub(super) fn anonymise(answers: &mut Value) {
    let Some(Value::Object(nics)) = answers.get_mut(SECTION) else {
        return;
    };

    let mut numbers = HashMap::new();
    let ports = nics.values_mut().filter_map(Value::as_object_mut);
    for neighbour in ports.flat_map(|ports| ports.values_mut()) {
        let Some(switch) = neighbour["switch"].as_str() else {
            *neighbour = Value::Null;
            continue;
        };
        let next = numbers.len() + 1;
        let number = *numbers.entry(switch.to_owned()).or_insert(next);

        // Any other name of a port may be an address, or an administrator's description.
        let port = neighbour["port"].as_str();
        let port = port.filter(|port| port.parse::<u16>().is_ok());
        *neighbour = json!({
            "switch": format!("{number:#018x}"),
            "name": format!("switch{number}"),
            "port": port,
        });
    }
}
