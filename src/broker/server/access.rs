//! How a handler asks what its caller may do. Without an authorizer, that is everything.
//!
//! Ask before looking anything up, so that a refusal does not tell what exists.

use zurau_wire::protocol::ErrorCode;
use zurau_wire::security::acl::{Operation, Operations, Requester, Resource};

use super::{Broker, Call};

impl Broker {
    /// Fails with the error code for that type of resource, and logs the denial.
    pub fn authorize(
        &self,
        call: &Call,
        operation: Operation,
        resource: Resource,
    ) -> Result<(), ErrorCode> {
        match &self.authorizer {
            Some(authorizer) if !self.allows(call, operation, resource) => {
                authorizer.report_denial(call.requester(), operation, resource);
                Err(resource.refusal())
            }
            _ => Ok(()),
        }
    }

    /// For filtering a list, or for the first of two ways to be allowed: a no is not logged.
    pub fn allows(&self, call: &Call, operation: Operation, resource: Resource) -> bool {
        self.granted(call, resource).contains(operation)
    }

    /// The `authorized_operations` field of a response.
    pub fn authorized_operations(&self, call: &Call, resource: Resource) -> i32 {
        self.granted(call, resource).field_for(resource)
    }

    fn granted(&self, call: &Call, resource: Resource) -> Operations {
        let authorizer = self.authorizer.as_ref();
        authorizer.map_or(Operations::ALL, |it| it.granted(call.requester(), resource))
    }
}

impl Call {
    fn requester(&self) -> Requester<'_> {
        Requester { user: &self.user, host: self.peer.ip() }
    }
}
