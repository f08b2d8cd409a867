//! Writes to a broker that holds 10,000 ACLs, in turns with one that has no authorizer.

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::Result;
use zurau_client::admin::Admin;
use zurau_zk::{
    AclEntries, AclEntry, AclOperation, PatternType, Permission, ResourcePattern, ResourceType,
};

use super::cost;
use crate::report::Goal;
use crate::trial::Trial;

const ACLS: usize = 10_000;
/// The client is no super user. The cluster itself has no ACL, which leaves it open to the broker.
const AUTHORIZER: &str = "\
    authorizer.class.name=kafka.security.authorizer.AclAuthorizer\n\
    allow.everyone.if.no.acl.found=true\n";

pub async fn measure(trial: &mut Trial) -> Result<()> {
    let (mut open, mut guarded) = (trial.lab(1, "").await?, trial.lab(1, AUTHORIZER).await?);
    let (acls, started) = (acls()?, Instant::now());
    Admin::new(guarded.client()).add_acls(&acls).await?;
    trial.show("adding 10,000 ACLs", started.elapsed().as_secs_f64(), "s");

    cost::show_throughput_lost(trial, &mut guarded, &mut open, Goal::Under(5.0)).await
}

/// A third each: names and prefixes close to the topics', and other users under the topics' prefix.
fn acls() -> Result<BTreeMap<ResourcePattern, AclEntries>> {
    let mut acls = BTreeMap::<_, AclEntries>::new();
    for number in 0..ACLS {
        let (pattern_type, name) = match number % 3 {
            0 => (PatternType::Prefixed, "topic-".to_owned()),
            1 => (PatternType::Prefixed, format!("topic-{number}-")),
            _ => (PatternType::Literal, format!("topic-{number}")),
        };
        let user = if number == 0 { "ANONYMOUS".to_owned() } else { format!("user-{number}") };
        let pattern = ResourcePattern::new(ResourceType::Topic, pattern_type, &name)?;
        acls.entry(pattern).or_default().insert(AclEntry {
            permission: Permission::Allow,
            principal: format!("User:{user}").parse()?,
            operation: AclOperation::All,
            host: ResourcePattern::WILDCARD.to_owned(),
        });
    }
    Ok(acls)
}
