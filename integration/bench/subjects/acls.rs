//! Writes to a broker that holds 10,000 ACLs, in turns with one that has no authorizer.

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::Result;
use zurau_client::admin::Admin;
use zurau_zk::{
    AclEntries, AclEntry, AclOperation, PatternType, Permission, ResourcePattern, ResourceType,
};

use super::load::Load;
use super::produce::SINGLES;
use crate::lab::Lab;
use crate::report::{Goal, MB, Samples};
use crate::trial::Trial;

const ACLS: usize = 10_000;
/// The machine's speed drifts by more than the cost that is sought, so turns are many and short.
const TURNS: usize = 100;
/// The client is no super user. The cluster itself has no ACL, which leaves it open to the broker.
const AUTHORIZER: &str = "\
    authorizer.class.name=kafka.security.authorizer.AclAuthorizer\n\
    allow.everyone.if.no.acl.found=true\n";

pub async fn measure(trial: &mut Trial) -> Result<()> {
    let (mut open, mut guarded) = (trial.lab(1, "").await?, trial.lab(1, AUTHORIZER).await?);
    let (acls, started) = (acls()?, Instant::now());
    Admin::new(guarded.client()).add_acls(&acls).await?;
    trial.show("adding 10,000 ACLs", started.elapsed().as_secs_f64(), "s");

    let batches = Load { bytes: 200 * MB, ..Load::USUAL };
    let singles = Load { bytes: 30 * MB, ..SINGLES };
    for (what, load) in [("16 KB batches", batches), ("single records", singles)] {
        let rate = async |lab: &mut Lab| {
            anyhow::Ok(load.round(trial, lab).await?.broker.sent_mb_per_second())
        };
        let mut loss = Samples::default();
        for turn in 0..TURNS {
            let (with, without);
            if turn % 2 == 0 {
                (with, without) = (rate(&mut guarded).await?, rate(&mut open).await?);
            } else {
                (without, with) = (rate(&mut open).await?, rate(&mut guarded).await?);
            }
            loss.push(100.0 * (1.0 - with / without));
        }
        trial.show(&format!("throughput lost, {what}"), loss, "%").goal(Goal::Under(5.0));
    }
    Ok(())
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
