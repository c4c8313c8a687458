//! Reads version 1 of `devices.json`, in which a fault was a device's whole health, with no code.

use devagent_catalog::{FaultCode, FaultSource, Remedy};
use serde_json::{Map, Value, json};

/// Turns a file of version 1 into one of version 2. What is not as version 1 has it is left for
/// the decoder to refuse.
pub(super) fn from_version_1(file: &mut Value) {
    let Some(Value::Object(records)) = file.get_mut("records") else {
        return;
    };

    // The beginning of a latched fault is in the history already.
    let mut reported = Map::new();
    for (id, record) in records {
        let Value::Object(record) = record else {
            continue;
        };
        migrate_record(record);
        if let Some(latched) = record.get("announced")
            && latched[0]["since"].is_string()
        {
            reported.insert(id.clone(), latched.clone());
        }
    }
    file["reported"] = Value::Object(reported);
}

fn migrate_record(record: &mut Map<String, Value>) {
    if let Some(Value::Object(health)) = record.remove("fault") {
        let fault = fault_of(health, Remedy::Wait);
        record.insert("polled".to_owned(), json!([fault]));
    }
    if let Some(Value::Object(health)) = record.remove("latched") {
        let fault = fault_of(health, Remedy::Reboot);
        record.insert("announced".to_owned(), json!([fault]));
    }

    let reason = record.remove("acknowledged");
    if let Some(counts) = record.remove("acknowledged_counts") {
        record.insert("acknowledged_counts".to_owned(), json!([counts]));
    } else if let Some(reason) = reason {
        record.insert("acknowledged_reason".to_owned(), reason);
    }
}

/// A fault keeps its reason, time and counters. The next poll gives a polled one its code.
fn fault_of(mut health: Map<String, Value>, remedy_of_xid: Remedy) -> Value {
    let reason = health.get("reason").and_then(Value::as_str);
    let (code, source, remedy) = match reason.and_then(xid_in) {
        Some(xid) => (FaultCode::Xid(xid), FaultSource::Nvml, remedy_of_xid),
        None => (FaultCode::Uncoded, FaultSource::Agent, Remedy::Inspect),
    };

    health.retain(|_, value| !value.is_null());
    health.insert("code".to_owned(), json!(code));
    health.insert("source".to_owned(), json!(source));
    health.insert("remedy".to_owned(), json!(remedy));
    Value::Object(health)
}

/// The number in a reason such as `XID 79: fallen off the bus`.
fn xid_in(reason: &str) -> Option<u32> {
    reason.strip_prefix("XID ")?.split(':').next()?.parse().ok()
}
