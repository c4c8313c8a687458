//! The fleet as one HTML page. The page's script puts all outside text into text nodes, never into
//! markup.

use std::time::SystemTime;

use serde_json::json;

use crate::cli::commands::fleet::overview::Overview;
use crate::cli::commands::fleet::remarks;
use crate::cli::terminal;

const TEMPLATE: &str = include_str!("page.html");
const SCRIPT: &str = concat!(include_str!("leaves.js"), include_str!("page.js"));

pub(super) fn render(overview: &Overview) -> String {
    let remarks = remarks::by_node(overview);
    let data = json!({
        "headline": remarks::headline(overview, &remarks),
        "time": terminal::time(SystemTime::now()),
        "groups": overview.comparison.groups,
        "without_report": overview.without_report(),
        "network": overview.network,
        "remarks": remarks,
        "skipped": overview.skipped_count,
    });
    // Inside a script element, only a `<` can start markup, so nothing else needs escaping.
    let data = data.to_string().replace('<', "\\u003c");

    TEMPLATE
        .replacen("/* page.js */", SCRIPT, 1)
        .replacen("/* data */", &data, 1)
}
