//! Tests of the ledger's rules, with a made-up clock and made-up processes.

mod adoption;
mod bench;
mod cap;
mod ends;
mod fairness;
mod grants;
mod invariants;
mod jobs;
mod waiting;
