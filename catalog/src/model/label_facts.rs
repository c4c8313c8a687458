//! The model and the size by which schedulers select a device.
//!
//! These are what the driver states. People may be shown better ones, such as a name from one of
//! the system's databases. That name changes with the database, and a label that changes ends the
//! pods that require it.

use crate::model::device::Device;

// The vendor facts that hold the driver's values, on a device that shows others.
const MODEL: &str = "label-model";
const MEMORY: &str = "label-memory";

impl Device {
    /// The model for labels and attributes.
    pub fn label_model(&self) -> Option<&str> {
        match self.vendor_facts.get(MODEL) {
            Some(model) => Some(model),
            None => self.model.as_deref(),
        }
    }

    /// The same, without a partition's profile.
    pub fn label_card_model(&self) -> Option<&str> {
        self.label_model()?.split(" MIG ").next()
    }

    /// The size for labels and attributes.
    pub fn label_memory_bytes(&self) -> Option<u64> {
        let stated = self.vendor_facts.get(MEMORY);
        match stated.map(|bytes| bytes.parse()) {
            Some(Ok(bytes)) => Some(bytes),
            _ => self.memory_bytes,
        }
    }

    /// Whether the model comes from a database, and not from the driver or the config.
    pub fn has_looked_up_model(&self) -> bool {
        self.vendor_facts.contains_key(MODEL)
    }

    /// Sets the model for people and schedulers alike.
    pub fn set_model(&mut self, model: String) {
        self.vendor_facts.remove(MODEL);
        self.model = Some(model);
    }

    /// Sets the model, and leaves the one for labels as it is.
    pub(crate) fn show_model(&mut self, model: String) {
        let stated = self.model.replace(model);
        self.set_vendor_fact(MODEL, stated);
    }

    /// Sets the size, and leaves the one for labels as it is.
    pub(crate) fn show_memory(&mut self, bytes: u64) {
        let stated = self.memory_bytes.replace(bytes);
        self.set_vendor_fact(MEMORY, stated);
    }

    /// Takes from an earlier scan the labels' values that go with an unknown model or size.
    pub(crate) fn fill_label_facts_from(&mut self, earlier: &Self) {
        if self.model.is_none() {
            self.set_vendor_fact(MODEL, earlier.vendor_fact(MODEL));
        }
        if self.memory_bytes.is_none() {
            self.set_vendor_fact(MEMORY, earlier.vendor_fact(MEMORY));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::family::{DeviceRole, Family, FamilySpec, Kind};

    fn unknown() -> Device {
        let spec = FamilySpec::new(Family::Amd, Kind::Gpu, None, DeviceRole::Gpu);
        Device::new(&spec, 0)
    }

    fn named() -> Device {
        let mut apu = unknown();
        apu.model = Some("gfx1103".to_owned());
        apu.memory_bytes = Some(2 << 30);
        apu.show_model("AMD Radeon 780M".to_owned());
        apu.show_memory(18 << 30);
        apu
    }

    #[test]
    fn the_labels_values_survive_the_socket_and_a_failed_probe() {
        let sent: Device = serde_json::from_value(serde_json::json!(named())).unwrap();
        let mut lost = unknown();
        lost.fill_unknown_from(&sent);

        assert_eq!(lost.model.as_deref(), Some("AMD Radeon 780M"));
        assert_eq!(lost.memory_bytes, Some(18 << 30));
        assert_eq!(lost.label_model(), Some("gfx1103"));
        assert_eq!(lost.label_memory_bytes(), Some(2 << 30));
    }

    #[test]
    fn a_model_that_is_set_is_the_labels_too() {
        let mut apu = named();
        apu.set_model("AMD Radeon 780M".to_owned());
        assert_eq!(apu.label_model(), Some("AMD Radeon 780M"));
    }
}
