//! Writes to a broker that holds 10,000 ACLs, in turns with one that has no authorizer.

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::Result;
use zurau::client::admin::Admin;
use zurau_zk::{
    AclEntries, AclEntry, AclOperation, PatternType, Permission, ResourcePattern, ResourceType,
};

use super::ROUNDS;
use crate::Scale;
use crate::lab::{CONNECTIONS, Lab};
use crate::replay::{self, Acks, FULL_BATCH, Until};
use crate::report::{GB, Goal, MB, Samples, judge, show};

const ACLS: usize = 10_000;
/// The client is no super user. The cluster itself has no ACL, which leaves it open to the broker.
const AUTHORIZER: &str = "\
    authorizer.class.name=kafka.security.authorizer.AclAuthorizer\n\
    allow.everyone.if.no.acl.found=true\n";

pub async fn measure(scale: Scale) -> Result<()> {
    let (mut open, mut guarded) = (Lab::start(1, "").await?, Lab::start(1, AUTHORIZER).await?);
    let (acls, started) = (acls()?, Instant::now());
    Admin::new(guarded.client()).add_acls(&acls).await?;
    show("adding 10,000 ACLs", started.elapsed().as_secs_f64(), "s");

    for (load, records, in_flight, bytes) in
        [("16 KB batches", FULL_BATCH, 5, GB / 2), ("single records", 1, 50, 100 * MB)]
    {
        let mut loss = Samples::default();
        for _ in 0..3 * ROUNDS {
            let without = rate(&mut open, records, in_flight, scale.of(bytes)).await?;
            let with = rate(&mut guarded, records, in_flight, scale.of(bytes)).await?;
            loss.push(100.0 * (1.0 - with / without));
        }
        judge(&format!("throughput lost, {load}"), loss, "%", Goal::Under(5.0));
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

async fn rate(lab: &mut Lab, records: u64, in_flight: u64, bytes: u64) -> Result<f64> {
    let partitions = lab.new_topic(CONNECTIONS).await?;
    let mut scripts = lab.producers(&partitions, records, Acks::Leader);
    scripts.iter_mut().for_each(|script| script.in_flight = in_flight);
    lab.warm_page_cache(bytes)?;
    let tally = replay::play(scripts, Until::Sent(bytes / CONNECTIONS)).await?;
    lab.delete_topic(&partitions[0].topic).await?;
    Ok(tally.sent_mb_per_second())
}
