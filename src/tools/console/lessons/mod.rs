//! The lessons: scripts of real actions and observations, for the page and the terminal.
//!
//! A lesson's actions are a file here, and its text is the file of the same name in
//! `words/lessons/`. It reports to a [`LessonRun`], which sends [`LessonEvent`]s to the page or the
//! terminal.

mod actions;
mod controller_failover;
mod delivery;
mod isr;
mod lost_disk;
mod partitioning;
mod quota;
mod rebalance;
mod run;
mod split_brain;
mod storage;
mod terminal;
mod unclean_election;

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use zurau_wire::ids::TopicPartition;

use self::run::LessonRun;
pub use self::terminal::present;
use super::{Classroom, Phrase, words};

pub struct Lesson {
    pub name: &'static str,
    teach: for<'a> fn(&'a mut LessonRun) -> BoxFuture<'a, anyhow::Result<()>>,
}

pub const LESSONS: [Lesson; 10] = [
    Lesson { name: "controller-failover", teach: |it| Box::pin(controller_failover::teach(it)) },
    Lesson { name: "split-brain", teach: |it| Box::pin(split_brain::teach(it)) },
    Lesson { name: "isr", teach: |it| Box::pin(isr::teach(it)) },
    Lesson { name: "unclean-election", teach: |it| Box::pin(unclean_election::teach(it)) },
    Lesson { name: "lost-disk", teach: |it| Box::pin(lost_disk::teach(it)) },
    Lesson { name: "delivery", teach: |it| Box::pin(delivery::teach(it)) },
    Lesson { name: "partitioning", teach: |it| Box::pin(partitioning::teach(it)) },
    Lesson { name: "rebalance", teach: |it| Box::pin(rebalance::teach(it)) },
    Lesson { name: "storage", teach: |it| Box::pin(storage::teach(it)) },
    Lesson { name: "quota", teach: |it| Box::pin(quota::teach(it)) },
];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LessonWords {
    pub title: Phrase,
    pub summary: Phrase,
    pub steps: Vec<StepWords>,
    findings: BTreeMap<String, Phrase>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StepWords {
    name: String,
    pub title: Phrase,
    /// What is about to happen.
    about: Phrase,
    question: Phrase,
    choices: Vec<Phrase>,
    /// The correct choice, counted from 1.
    answer: usize,
    why: Phrase,
}

/// What a running lesson reports to the page or the terminal.
#[derive(Serialize)]
#[serde(tag = "beat", rename_all = "snake_case")]
pub enum LessonEvent {
    /// Awaits a prediction.
    Step {
        number: usize,
        of: usize,
        title: Phrase,
        about: Phrase,
        question: Phrase,
        choices: Vec<Phrase>,
    },
    /// The user's input, which the console records so that every browser shows it.
    Cued {
        prediction: Prediction,
    },
    /// The partition that the page should show.
    Focus {
        partition: TopicPartition,
    },
    /// A measurement. If it tests a claim, `held` says whether the claim was true.
    Finding {
        text: Phrase,
        held: Option<bool>,
    },
    /// Told only once all of a step's claims have held.
    Answer {
        choice: usize,
        why: Phrase,
    },
    /// Waits for the user before the next step.
    Pause,
    End {
        failure: Option<String>,
    },
}

/// The choice that the user predicts, counted from 1. `None` continues without a prediction.
pub type Prediction = Option<usize>;

impl LessonEvent {
    pub fn awaits_input(&self) -> bool {
        matches!(self, Self::Step { .. } | Self::Pause)
    }
}

impl Lesson {
    pub fn named(name: &str) -> Option<&'static Self> {
        LESSONS.iter().find(|lesson| lesson.name == name)
    }

    pub fn words(&self) -> LessonWords {
        words::load(&format!("lessons/{}", self.name))
    }

    /// Runs the lesson, after undoing all faults. Fails as soon as a claim does not hold.
    pub(super) async fn run(
        &self,
        room: Arc<Classroom>,
        tell: impl Fn(LessonEvent) + Send + Sync + 'static,
        inputs: mpsc::Receiver<Prediction>,
    ) -> anyhow::Result<()> {
        let mut run = LessonRun::new(room, self.words(), Box::new(tell), inputs);
        let outcome = (self.teach)(&mut run).await;
        run.room.observer.settle().await;
        run.end(&outcome);
        outcome
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_lesson_has_its_words_in_both_languages_and_an_answer_among_its_choices() {
        for step in LESSONS.iter().flat_map(|lesson| lesson.words().steps) {
            assert!((1..=step.choices.len()).contains(&step.answer), "{}", step.name);
        }
    }
}
