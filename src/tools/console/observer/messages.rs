//! The latest messages of the whole cluster, in their final order.

use std::collections::VecDeque;
use std::ops::Not;
use std::sync::Arc;

use serde::Serialize;
use serde_json::{Map, Value};

use super::{MessageKind, Party};

const KEPT: usize = 5000;

#[derive(Clone, Debug, Serialize)]
pub struct Message {
    /// Rises in the order of the messages, in which a cause comes before its effects.
    pub id: u64,
    pub time_ms: i64,
    #[serde(skip)]
    pub(super) time_us: i64,
    pub kind: MessageKind,
    pub name: String,
    pub from: Party,
    /// `None` for what happens inside `from`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub to: Option<Party>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<u64>,
    /// The request that this answers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request: Option<u64>,
    /// The timeline's entry for the same event.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub entry: Option<u64>,
    /// How many like it were folded since the last one that was kept.
    #[serde(skip_serializing_if = "is_zero")]
    pub folded: u64,
    /// Ordinary traffic, which a recording drops first.
    #[serde(skip_serializing_if = "Not::not")]
    pub routine: bool,
    /// More of a partition's unbroken traffic, which the page shows only when it is asked to.
    #[serde(skip_serializing_if = "Not::not")]
    pub steady: bool,
    /// Whether a student's client has sent or received it, whatever id that client gives.
    #[serde(skip_serializing_if = "Not::not")]
    pub student: bool,
    pub fields: Map<String, Value>,
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}

impl Message {
    pub(super) fn new(
        time_us: i64,
        kind: MessageKind,
        name: String,
        (from, to): (Party, Option<Party>),
        mut fields: Map<String, Value>,
    ) -> Self {
        let student = fields.shift_remove("listener").is_some_and(|name| name == "CLASS");
        Self {
            id: 0,
            time_ms: time_us / 1000,
            time_us,
            kind,
            name,
            from,
            to,
            cause: None,
            request: None,
            entry: None,
            folded: 0,
            routine: false,
            steady: false,
            student,
            fields,
        }
    }

    pub fn field(&self, name: &str) -> &Value {
        self.fields.get(name).unwrap_or(&Value::Null)
    }

    /// What the message says of each partition, with `topic` and `partition`.
    pub fn partitions(&self) -> &[Value] {
        self.field("partitions").as_array().map_or(&[], Vec::as_slice)
    }
}

#[derive(Default)]
pub struct Messages(VecDeque<Arc<Message>>);

impl Messages {
    pub fn latest_id(&self) -> u64 {
        self.0.back().map_or(0, |message| message.id)
    }

    /// The messages after the one with this id.
    pub fn since(&self, id: u64) -> impl Iterator<Item = &Arc<Message>> {
        self.0.range(self.0.partition_point(|message| message.id <= id)..)
    }

    pub(super) fn push(&mut self, message: Arc<Message>) {
        if self.0.len() == KEPT {
            self.0.pop_front();
        }
        self.0.push_back(message);
    }
}
