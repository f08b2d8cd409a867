//! Turns the recording into server-sent events, out of bytes that all connections share.

use std::str::FromStr;

use anyhow::Context;
use bytes::Bytes;
use itertools::Itertools;
use serde_json::json;
use tokio::sync::watch;
use zurau_wire::clock::now_ms;

use super::{Frame, Log, Recording, to_json};

/// The last frame that a page has, written `RUN.SEQUENCE`. A page that has none gives `0.0`.
#[derive(Clone, Copy, Default)]
pub struct Cursor {
    run: u32,
    sequence: u64,
}

impl FromStr for Cursor {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let numbers = text.split_once('.').and_then(|(run, sequence)| {
            Some(Self { run: run.parse().ok()?, sequence: sequence.parse().ok()? })
        });
        numbers.context("A place in the recording is written RUN.SEQUENCE")
    }
}

/// One connection's place in the recording.
pub struct Reader {
    log: watch::Receiver<Log>,
    cursor: Cursor,
    /// Announcements are not part of what a page has, so a new connection is told them all.
    announced_through: u64,
}

impl Recording {
    pub fn reader(&self, cursor: Cursor) -> Reader {
        self.catch_up();
        let mut log = self.log.subscribe();
        log.mark_changed();
        Reader { log, cursor, announced_through: 0 }
    }

    /// The lines of a `start` event, without their `data:`.
    pub fn lines(&self) -> Vec<Bytes> {
        self.catch_up();
        self.log.borrow().lines().map(|line| line.slice("data:".len()..)).collect()
    }
}

impl Reader {
    /// Waits for news, and gives it as the page reads it: a `start` event with a header and every
    /// frame, or a `frames` event with the new ones; and an `announced` event for each part of the
    /// present that has changed.
    pub async fn frames(&mut self) -> Option<Vec<Bytes>> {
        self.log.changed().await.ok()?;
        let log = self.log.borrow_and_update();
        let mut out = Vec::new();
        let can_resume = self.cursor.run == log.run
            && (log.thinned_through..=log.last_sequence).contains(&self.cursor.sequence);
        if !can_resume {
            out.extend([text("event: start\n")].into_iter().chain(log.lines()).chain([text("\n")]));
        } else if let frames @ [_, ..] = log.after(self.cursor.sequence) {
            let lines = frames.iter().map(|frame| frame.line.clone());
            out.extend([text("event: frames\n")].into_iter().chain(lines).chain([text("\n")]));
        }
        for (name, json) in log.announced_after(self.announced_through) {
            let head = format!("event: announced\ndata:[\"{name}\",");
            out.extend([head.into(), json, text("]\n\n")]);
        }
        self.cursor = Cursor { run: log.run, sequence: log.last_sequence };
        self.announced_through = log.last_sequence;
        Some(out)
    }

    /// Waits for news, and gives it as a script reads it: an event for each part that has changed,
    /// with the whole value or with a list's new items. `wants` chooses among values with keys.
    pub async fn parts(&mut self, wants: impl Fn(&str) -> bool) -> Option<Vec<Bytes>> {
        self.log.changed().await.ok()?;
        let (log, seen) = (self.log.borrow_and_update(), self.cursor.sequence);
        let values = log.values.iter().filter(|(part, latest)| {
            let is_wanted = |key: &str| key.is_empty() || (wants(key) && !latest.value.is_null());
            latest.sequence > seen
                && !log.announced.contains_key(part.name)
                && part.key.as_deref().is_some_and(is_wanted)
        });
        let values = values.map(|(part, latest)| {
            (part.name, latest.json.get_or_init(|| to_json(&latest.value).into()).clone())
        });
        let mut out = Vec::new();
        for (name, json) in log.announced_after(seen).chain(values) {
            out.extend([format!("event: {name}\ndata: ").into(), json, text("\n\n")]);
        }
        let items = log.after(seen).iter().filter(|frame| frame.part.key.is_none());
        let mut lists = items.map(|frame| (frame.part.name, frame.payload())).into_group_map();
        if seen == 0 {
            lists.entry("events").or_default();
        }
        for (name, items) in lists {
            out.push(format!("event: {name}\ndata: [").into());
            out.extend(Itertools::intersperse(items.into_iter(), text(",")).chain([text("]\n\n")]));
        }
        self.cursor.sequence = log.last_sequence;
        Some(out)
    }
}

impl Log {
    fn after(&self, sequence: u64) -> &[Frame] {
        &self.frames[self.frames.partition_point(|frame| frame.sequence <= sequence)..]
    }

    fn announced_after(&self, seen: u64) -> impl Iterator<Item = (&'static str, Bytes)> {
        let news = self.announced.iter().filter(move |(_, (sequence, _))| *sequence > seen);
        news.map(|(&name, (_, json))| (name, json.clone()))
    }

    fn lines(&self) -> impl Iterator<Item = Bytes> {
        let header = json!({
            "run": self.run,
            "sequence": self.last_sequence,
            "now_ms": now_ms(),
            "begins_ms": self.begins_ms,
            "gaps": self.gaps,
            "budget": self.budget + self.overdraft,
        });
        let frames = self.frames.iter().map(|frame| frame.line.clone());
        [format!("data:{header}\n").into()].into_iter().chain(frames)
    }
}

fn text(text: &'static str) -> Bytes {
    Bytes::from_static(text.as_bytes())
}
