//! A log records the id of its topic. This decides what becomes of one whose id is not the one that
//! LeaderAndIsr gives.
//!
//! Two things look alike here. The log may be of an earlier topic of that name, whose deletion the
//! broker missed. Or the topic has lost its id, as when an old tool rewrites its znode, and has been
//! given a new one; the log may then hold the only copy of its records. So such a log is not served
//! unless it is known to be the topic's, and is not replaced unless the topic can do without it.

use zurau_wire::ids::{TopicId, TopicIncarnation};
use zurau_zk::StoredTopic;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TopicIdVerdict {
    /// The log is used as it is.
    Use,
    /// The log is used, and is given the id.
    Store,
    /// The log is set aside, and a new one is given the id.
    Replace,
    /// The log stays where it is, but the replica is offline.
    Refuse { logs: TopicId },
    /// The request is about an earlier topic, and changes nothing.
    Outdated,
}

pub struct TopicIdEvidence<'a> {
    pub given: TopicId,
    /// What the log records, if there is one and it does.
    pub log_id: Option<TopicId>,
    pub log_incarnation: Option<TopicIncarnation>,
    /// The topic that has the log's name now.
    pub topic: Option<&'a StoredTopic>,
    /// Whether the controller has just created the replica.
    pub is_new: bool,
    pub is_in_isr: bool,
}

impl TopicIdEvidence<'_> {
    pub fn verdict(&self) -> TopicIdVerdict {
        let stored_id = self.topic.and_then(|topic| topic.id);
        let is_same_znode =
            self.topic.is_some_and(|it| self.log_incarnation == Some(it.incarnation));
        match (self.log_id, stored_id) {
            (Some(logs), _) if logs == self.given => TopicIdVerdict::Use,
            (_, Some(stored)) if stored != self.given => TopicIdVerdict::Outdated,
            // Nothing is changed on the word of a request that ZooKeeper does not confirm.
            (None, None) => TopicIdVerdict::Use,
            (Some(logs), None) => TopicIdVerdict::Refuse { logs },
            (None, Some(_)) => TopicIdVerdict::Store,
            (Some(_), Some(_)) if is_same_znode => TopicIdVerdict::Store,
            (Some(_), Some(_)) if self.is_new || !self.is_in_isr => TopicIdVerdict::Replace,
            (Some(logs), Some(_)) => TopicIdVerdict::Refuse { logs },
        }
    }
}

#[cfg(test)]
mod tests {
    use zurau_zk::Zxid;

    use super::TopicIdVerdict::*;
    use super::*;

    #[test]
    fn a_log_with_another_id_is_replaced_only_if_the_topic_can_do_without_it() {
        let (given, other, incarnation) =
            (TopicId::random(), TopicId::random(), Default::default());
        let topic = |id| StoredTopic { incarnation, created: Zxid(0), assignment: None, id };
        let (confirming, later, without_id) = (topic(Some(given)), topic(Some(other)), topic(None));
        let in_sync = TopicIdEvidence {
            given,
            log_id: Some(other),
            log_incarnation: None,
            topic: Some(&confirming),
            is_new: false,
            is_in_isr: true,
        };
        let verdict = |evidence: TopicIdEvidence| evidence.verdict();

        assert_eq!(in_sync.verdict(), Refuse { logs: other });
        assert_eq!(verdict(TopicIdEvidence { is_new: true, ..in_sync }), Replace);
        assert_eq!(verdict(TopicIdEvidence { is_in_isr: false, ..in_sync }), Replace);
        assert_eq!(
            verdict(TopicIdEvidence { log_incarnation: Some(incarnation), ..in_sync }),
            Store
        );
        assert_eq!(verdict(TopicIdEvidence { log_id: None, ..in_sync }), Store);
        assert_eq!(verdict(TopicIdEvidence { log_id: Some(given), ..in_sync }), Use);

        let new = TopicIdEvidence { is_new: true, ..in_sync };
        assert_eq!(verdict(TopicIdEvidence { topic: Some(&later), ..new }), Outdated);
        let unconfirmed = TopicIdEvidence { topic: Some(&without_id), ..new };
        assert_eq!(unconfirmed.verdict(), Refuse { logs: other });
        assert_eq!(verdict(TopicIdEvidence { log_id: None, ..unconfirmed }), Use);
    }
}
