//! What a client has to tell its user beside the result.

pub enum Notice {
    Note(String),
    Warning(String),
}

/// Shows a notice. Only the command line prints, so it hands this function to the client.
pub type Notify = fn(Notice);
