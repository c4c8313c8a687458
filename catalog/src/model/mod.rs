//! The data that discovery produces. Its serde form is the public JSON.

pub mod cpu_list;
pub mod device;
pub mod health;
pub mod holder;
pub mod inventory;
pub mod nic;
pub mod pci;
