//! A short name for a long text.

pub use devagent_catalog::Digest;

pub fn of(text: &str) -> String {
    Digest::new(text.as_bytes()).to_string()
}
