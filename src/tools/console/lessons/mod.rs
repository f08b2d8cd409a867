//! The lessons: files of text, questions, actions and checks, given in the page or in a terminal.
//!
//! [`file`] reads a lesson and finds its mistakes before anything starts. Each action is one word
//! of the [`vocabulary`], and works on a [`stage`]. A [`run`] goes through the steps, and adds what
//! happens to the [`progress`], which the page or the [`terminal`] shows. The built-in lessons are
//! the files in `words/lessons/`.

mod condition;
mod fields;
mod file;
mod instruction;
mod names;
mod progress;
mod run;
mod stage;
mod terminal;
#[cfg(test)]
mod tests;
mod vocabulary;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use anyhow::{Context, anyhow, ensure};
use itertools::Itertools;
use serde_json::{Value, json};

use self::instruction::Instruction;
pub use self::progress::{LessonProgress, Prediction};
pub(super) use self::run::LessonRun;
pub use self::terminal::{Pace, present};
use self::vocabulary::Show;
use super::{Phrase, words};

/// In the order in which a course would take them.
pub const BUILT_IN: &[&str] = &[
    "partitioning",
    "batching",
    "storage",
    "retention",
    "write-path",
    "isr",
    "controller-failover",
    "split-brain",
    "zookeeper-quorum",
    "leader-epoch",
    "unclean-election",
    "lost-disk",
    "delivery",
    "rebalance",
    "offsets",
    "lag",
    "quota",
];

const LARGEST_FILE: usize = 256 << 10;

static LESSONS: LazyLock<Vec<Arc<Lesson>>> = LazyLock::new(|| {
    let read = |name: &&str| match file::read(name, &Lesson::source(name)) {
        Ok(lesson) => Arc::new(lesson),
        Err(mistake) => panic!("words/lessons/{name}.toml: {mistake:?}"),
    };
    BUILT_IN.iter().map(read).collect()
});

pub struct Lesson {
    pub name: String,
    pub title: Phrase,
    pub summary: Phrase,
    /// Whether it needs three ZooKeeper servers.
    pub needs_ensemble: bool,
    steps: Vec<Step>,
    recap: Vec<Phrase>,
    discussion: Vec<Phrase>,
    /// The file's names for its topics and groups.
    own_names: Vec<String>,
}

struct Step {
    title: Phrase,
    /// What is about to happen.
    about: Phrase,
    question: Option<Question>,
    why: Option<Phrase>,
    /// Where zurau differs from Kafka in what the step shows.
    differs: Option<Phrase>,
    picture: Option<Show>,
    /// These run before the step is shown, and `actions` once the class has made its prediction.
    preparations: Vec<Instruction>,
    actions: Vec<Instruction>,
}

struct Question {
    text: Phrase,
    choices: Vec<Phrase>,
    /// The correct choice, counted from 1.
    answer: usize,
}

impl Lesson {
    pub fn built_in() -> &'static [Arc<Self>] {
        &LESSONS
    }

    pub fn named(name: &str) -> Option<Arc<Self>> {
        LESSONS.iter().find(|lesson| lesson.name == name).cloned()
    }

    /// The file of a lesson in [`BUILT_IN`].
    pub fn source(name: &str) -> Vec<u8> {
        words::source(&format!("lessons/{name}"))
    }

    /// Reads a teacher's own lesson, which is named after its file.
    pub fn from_file(path: &Path) -> anyhow::Result<Arc<Self>> {
        let (mut bytes, path_text) = (Vec::new(), path.display());
        File::open(path)
            .and_then(|file| file.take(LARGEST_FILE as u64 + 1).read_to_end(&mut bytes))
            .with_context(|| format!("Cannot read {path_text}"))?;
        let most = LARGEST_FILE >> 10;
        ensure!(bytes.len() <= LARGEST_FILE, "{path_text} is over {most} KiB, a lesson's limit");
        let stem = path.file_stem().unwrap_or_default().to_string_lossy();
        let lesson = file::read(&format!("{stem}.toml"), &bytes).map_err(|mistake| {
            let line = mistake.line;
            anyhow!(mistake.message).context(format!("{path_text}, line {line}"))
        });
        lesson.map(Arc::new)
    }

    pub fn from_files(paths: &[PathBuf]) -> anyhow::Result<Vec<Arc<Self>>> {
        let lessons: Vec<_> = paths.iter().map(|path| Self::from_file(path)).try_collect()?;
        match lessons.iter().map(|lesson| &lesson.name).duplicates().next() {
            Some(name) => Err(anyhow!("Two lesson files are named {name}; rename one")),
            None => Ok(lessons),
        }
    }

    /// What the page's list says of it.
    pub fn card(&self) -> Value {
        json!({
            "name": self.name,
            "title": self.title,
            "summary": self.summary,
            "steps": self.steps.len(),
            "needs_ensemble": self.needs_ensemble,
        })
    }
}
