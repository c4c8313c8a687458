//! The state machine and its runner on a made-up node, which can be killed at any call.

mod bench;
mod kills;
mod rules;
