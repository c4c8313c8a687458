//! Keeps the config's `[[export]]` files current.

use devagent_catalog::text;
use devagent_exporters::Output;

use crate::config::ExportRule;
use crate::desk::{Desk, Stock};
use crate::failure::Result;
use crate::files::Change;

#[derive(Default)]
pub(super) struct Exports {
    rendered: Vec<(ExportRule, Result<Output>)>,
}

impl Exports {
    pub fn render(&mut self, rules: &[ExportRule], stock: Stock) {
        let mut desk = Desk::without_leases(stock);
        let rendered: Vec<_> =
            rules.iter().map(|rule| (rule.clone(), desk.export(rule.format, &rule.query()))).collect();
        for (rule, output) in rendered.iter().filter_map(|(rule, output)| Some((rule, output.as_ref().ok()?))) {
            let earlier = self.rendered.iter().filter(|(other, _)| other == rule).flat_map(|(_, output)| output).next();
            for warning in output
                .warnings
                .iter()
                .filter(|warning| earlier.is_none_or(|earlier| !earlier.warnings.contains(warning)))
            {
                tracing::warn!("{}: {}", rule.path.display(), text::printable(warning));
            }
        }
        self.rendered = rendered;
    }

    /// Mends the files that differ, whoever changed them. Returns what could not be written.
    pub fn write(&self) -> Vec<String> {
        let write = |rule: &ExportRule, output: &Result<Output>| {
            for change in Change::all(&rule.path, output.clone()?.body)? {
                change.apply(rule.format, false)?;
                tracing::info!("updated {}", change.path.display());
            }
            Ok(())
        };
        let failure = |(rule, output): &(ExportRule, Result<Output>)| {
            let result: Result<()> = write(rule, output);
            result.err().map(|failure| {
                format!("the {} export to {} is not current: {failure}", rule.format, rule.path.display())
            })
        };
        self.rendered.iter().filter_map(failure).collect()
    }
}
