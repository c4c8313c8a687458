//! The value of `NCCL_IB_HCA`, read as NCCL reads it: `[^][=]NAME[:PORT[:RAIL:PLANE]],…`.

pub(super) struct HcaList<'a> {
    /// The list starts with `^`, so its entries are the ports to leave out.
    excludes: bool,
    /// The list has `=`, so an entry is a NIC's whole name, and not just a prefix.
    is_exact: bool,
    entries: Vec<HcaEntry<'a>>,
}

struct HcaEntry<'a> {
    name: &'a str,
    /// `None` stands for every port.
    port: Option<u32>,
}

impl<'a> HcaList<'a> {
    pub fn parse(value: &'a str) -> Self {
        let excludes = value.starts_with('^');
        let value = value.strip_prefix('^').unwrap_or(value);

        let is_exact = value.starts_with('=');
        let value = value.strip_prefix('=').unwrap_or(value);

        Self {
            excludes,
            is_exact,
            entries: value.split(',').filter_map(HcaEntry::parse).collect(),
        }
    }

    /// Whether an entry names this NIC, to include it or to exclude it.
    pub fn mentions(&self, nic: &str) -> bool {
        self.entries
            .iter()
            .any(|entry| self.matches_name(entry, nic))
    }

    pub fn allows(&self, nic: &str, port: u32) -> bool {
        let is_listed = self.entries.is_empty()
            || self
                .entries
                .iter()
                .any(|entry| self.matches_name(entry, nic) && entry.matches_port(port));
        if self.excludes { !is_listed } else { is_listed }
    }

    fn matches_name(&self, entry: &HcaEntry<'_>, nic: &str) -> bool {
        if self.is_exact {
            nic == entry.name
        } else {
            nic.starts_with(entry.name)
        }
    }
}

impl<'a> HcaEntry<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let mut fields = text.trim().split(':');
        let name = fields.next()?;
        if name.is_empty() {
            return None;
        }

        let port = fields.next().and_then(|port| port.parse().ok());
        Some(Self { name, port })
    }

    fn matches_port(&self, port: u32) -> bool {
        self.port.is_none_or(|listed| listed == port)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_selects_what_nccl_would() {
        let ports = [("mlx5_0", 1), ("mlx5_0", 2), ("mlx5_1", 1), ("mlx5_10", 1)];
        for (value, allowed) in [
            ("", [true, true, true, true]),
            ("mlx5", [true, true, true, true]),
            ("mlx5_1", [false, false, true, true]),
            ("=mlx5_1", [false, false, true, false]),
            ("^mlx5_1", [true, true, false, false]),
            ("^=mlx5_1,mlx5_0:2", [true, false, false, true]),
            ("=mlx5_0:2:0:1, mlx5_10::1:0,", [false, true, false, true]),
            ("ib", [false, false, false, false]),
        ] {
            let list = HcaList::parse(value);
            assert_eq!(
                ports.map(|(nic, port)| list.allows(nic, port)),
                allowed,
                "{value}"
            );
        }
    }
}
