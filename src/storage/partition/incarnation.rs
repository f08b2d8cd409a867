//! The file that says which topic a log belongs to, among all that have had its name.
//!
//! It lies in the log's folder, so that it goes with the log when a Java broker deletes that. Kafka
//! ignores it. A log without the file is taken for the topic that has its name when it is next used.

use zurau_wire::ids::TopicIncarnation;

use super::Log;
use crate::disk;
use crate::error::{Result, if_space};
use crate::names::INCARNATION_FILE;

impl Log {
    /// Blocks.
    pub fn topic_incarnation(&self) -> Option<TopicIncarnation> {
        let file = self.state.lock().contents.path.join(INCARNATION_FILE);
        serde_json::from_slice(&disk::read(&file).ok()?).ok()
    }

    /// The file is not synced, so that creating many partitions stays fast. Blocks.
    pub fn set_topic_incarnation(&self, incarnation: TopicIncarnation) -> Result<()> {
        if self.topic_incarnation() == Some(incarnation) {
            return Ok(());
        }
        let _maintenance = self.maintenance.lock();
        let file = self.open_state()?.contents.path.join(INCARNATION_FILE);
        let text = serde_json::to_vec(&incarnation).expect("it holds only numbers");
        self.watch(if_space(disk::write(&file, &text)).map(drop))
    }
}
