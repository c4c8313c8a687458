//! What NVIDIA's driver needs of the agent: its library in a child process, and its device files.

pub mod dcgm;
pub mod device_files;
pub mod driver;
pub mod maintenance;
pub mod rest;
