//! The CPU and memory that the kubelet leaves to pods, as the Node's status gives them.

use std::time::Duration;

use devagent_catalog::Inventory;
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

use crate::kubernetes::api_server::{ApiError, ApiServer};
use crate::settings::kubernetes::Allocatable;

/// This is short, because a person is waiting for an export.
const TIMEOUT: Duration = Duration::from_secs(3);

/// What the kubelet leaves to pods on this node. `None` if no API server is configured, or if the
/// Node does not say.
pub async fn allocatable(
    inventory: &Inventory,
) -> Result<Option<Allocatable>, impl std::error::Error + use<>> {
    let api = ApiServer::new(inventory);
    match tokio::time::timeout(TIMEOUT, api.get_own_node()).await {
        Ok(Ok(node)) => Ok(allocatable_of(node)),
        Ok(Err(ApiError::NotConfigured)) => Ok(None),
        Ok(Err(error)) => Err(error),
        Err(_) => Err(ApiError::TimedOut),
    }
}

fn allocatable_of(node: Node) -> Option<Allocatable> {
    let amounts = node.status?.allocatable?;
    let millicpu = parse_thousandths(amounts.get("cpu")?)?;
    let memory_bytes = parse_thousandths(amounts.get("memory")?)? / 1000;
    Some(Allocatable {
        millicpu: millicpu.try_into().ok()?,
        memory_bytes: memory_bytes.try_into().ok()?,
    })
}

/// Parses a quantity as the API server writes it: a whole number and a suffix.
fn parse_thousandths(Quantity(text): &Quantity) -> Option<u128> {
    let suffix_start = text.find(|c: char| !c.is_ascii_digit());
    let (digits, suffix) = text.split_at(suffix_start.unwrap_or(text.len()));
    let number: u128 = digits.parse().ok()?;
    if suffix == "m" {
        return Some(number);
    }
    number.checked_mul(1000 * multiplier(suffix)?)
}

fn multiplier(suffix: &str) -> Option<u128> {
    const DECIMAL: [&str; 6] = ["k", "M", "G", "T", "P", "E"];
    const BINARY: [&str; 6] = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];

    if suffix.is_empty() {
        return Some(1);
    }
    for (base, suffixes) in [(1000_u128, DECIMAL), (1024, BINARY)] {
        for (power, candidate) in (1..).zip(suffixes) {
            if candidate == suffix {
                return Some(base.pow(power));
            }
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_are_read_in_thousandths() {
        for (text, expected) in [
            ("1930m", Some(1930)),
            ("96", Some(96_000)),
            ("2Ki", Some(2_048_000)),
            ("3M", Some(3_000_000_000)),
            ("1x", None),
        ] {
            assert_eq!(
                parse_thousandths(&Quantity(text.to_owned())),
                expected,
                "{text}"
            );
        }
    }
}
