//! One client, as the handlers of its requests see it.

use std::sync::{Arc, Mutex};

use crate::base::sync::lock;
use crate::daemon::account::Account;
use crate::daemon::admission::Excess;
use crate::leases::credentials::Credentials;

pub(super) struct Connection {
    /// `None` over TCP.
    pub peer: Option<Credentials>,
    pub account: Arc<Account>,
    pub excess: Option<Excess>,
    /// The new lease that the current answer grants, until some of that answer has been written.
    unsent_lease: Mutex<Option<String>>,
    /// That lease from then on, until the client shows that it has read the answer.
    sent_lease: Mutex<Option<String>>,
}

impl Connection {
    pub fn new(peer: Option<Credentials>, account: Arc<Account>, excess: Option<Excess>) -> Self {
        Self {
            peer,
            account,
            excess,
            unsent_lease: Mutex::default(),
            sent_lease: Mutex::default(),
        }
    }

    /// Notes the new lease that the next answer grants, if it grants one.
    pub fn set_unsent_lease(&self, lease: Option<String>) {
        *lock(&self.unsent_lease) = lease;
    }

    pub fn note_write(&self) {
        if let Some(lease) = self.take_unsent_lease() {
            *lock(&self.sent_lease) = Some(lease);
        }
    }

    /// A client that sends another request has read the last answer.
    pub fn note_request(&self) {
        *lock(&self.sent_lease) = None;
    }

    pub fn take_unsent_lease(&self) -> Option<String> {
        lock(&self.unsent_lease).take()
    }

    pub fn take_sent_lease(&self) -> Option<String> {
        lock(&self.sent_lease).take()
    }
}
