//! What replication decides. An event and the time go in, and effects come out.
//!
//! | To see | Read |
//! |---|---|
//! | A replica's roles, and where the high watermark rises | [`replica`] |
//! | Who is in the ISR, and how far the high watermark may rise | [`leader`] |
//! | What a leader makes of the controller's answer to an ISR change | [`alter_partition`] |
//! | How a follower truncates its log and fetches | [`fetcher`] |
//! | Why a replica that may have lost records does not lead | [`doubt`] |
//! | Which of the controller's requests are refused, and which logs are deleted | [`control`] |
//! | What becomes of a log that has another topic id than the controller gives | [`topic_id`] |

pub mod alter_partition;
pub mod control;
pub mod doubt;
pub mod fetch;
pub mod fetcher;
pub mod leader;
pub mod replica;
pub mod topic_id;
