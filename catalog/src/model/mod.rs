//! The data that discovery produces. Its serde form is the public JSON.
//!
//! The comments on a type that derives `ToSchema`, and on its fields, are published in the API's
//! OpenAPI document.

pub(crate) mod announcement;
pub(crate) mod bus_faults;
pub(crate) mod condition;
pub(crate) mod cpu_layout;
pub(crate) mod cpu_list;
pub(crate) mod degradation;
pub(crate) mod device;
pub(crate) mod digest;
mod display;
pub(crate) mod family;
pub(crate) mod fault;
pub(crate) mod fault_code;
pub(crate) mod form;
pub mod gpudirect;
pub(crate) mod grade;
pub(crate) mod health;
pub(crate) mod held;
pub(crate) mod holder;
pub(crate) mod identity;
pub(crate) mod inventory;
mod label_facts;
pub(crate) mod mount;
pub(crate) mod neighbour;
pub(crate) mod nic;
pub(crate) mod nic_rank;
pub(crate) mod nic_role;
pub(crate) mod occupancy;
pub(crate) mod owner;
pub(crate) mod pci;
pub(crate) mod policy;
pub(crate) mod problem;
pub(crate) mod sample;
pub(crate) mod selftest;
pub(crate) mod settings;
pub(crate) mod startup;
pub(crate) mod storage_nics;
pub(crate) mod vfio_group;
pub(crate) mod vitals;
