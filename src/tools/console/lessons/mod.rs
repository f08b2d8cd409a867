//! The lessons: each a script of real actions and observations, for the page and the terminal.
//!
//! A lesson's actions are a file here, and its words are the file of its name in `words/lessons/`.
//! It speaks to a [`Class`], which turns what it says into [`Beat`]s for whoever presents them.

mod acts;
mod class;
mod controller_failover;
mod delivery;
mod isr;
mod partitioning;
mod quota;
mod rebalance;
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

use self::class::Class;
pub use self::terminal::present;
use super::{Classroom, Phrase, words};

pub struct Lesson {
    pub name: &'static str,
    teach: for<'a> fn(&'a mut Class) -> BoxFuture<'a, anyhow::Result<()>>,
}

pub const LESSONS: [Lesson; 9] = [
    Lesson { name: "controller-failover", teach: |it| Box::pin(controller_failover::teach(it)) },
    Lesson { name: "split-brain", teach: |it| Box::pin(split_brain::teach(it)) },
    Lesson { name: "isr", teach: |it| Box::pin(isr::teach(it)) },
    Lesson { name: "unclean-election", teach: |it| Box::pin(unclean_election::teach(it)) },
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
    /// The choice that the step's claims bear out, counted from 1.
    answer: usize,
    why: Phrase,
}

/// One thing that a lesson has to tell.
#[derive(Serialize)]
#[serde(tag = "beat", rename_all = "snake_case")]
pub enum Beat {
    /// Awaits a prediction.
    Step {
        number: usize,
        of: usize,
        title: Phrase,
        about: Phrase,
        question: Phrase,
        choices: Vec<Phrase>,
    },
    /// A presenter's own record of the cue that it gave.
    Cued {
        prediction: Cue,
    },
    /// Where to look.
    Focus {
        partition: TopicPartition,
    },
    /// A measurement. If it was made to test a claim, whether that held.
    Finding {
        text: Phrase,
        held: Option<bool>,
    },
    /// Told only once all of a step's claims have held.
    Answer {
        choice: usize,
        why: Phrase,
    },
    /// Awaits a cue to go on to the next step.
    Pause,
    End {
        failure: Option<String>,
    },
}

/// The word to go on, with the predicted choice, counted from 1, if there is one.
pub type Cue = Option<usize>;

impl Beat {
    pub fn awaits_cue(&self) -> bool {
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

    /// Mends the cluster first. Fails as soon as one of the lesson's claims does not hold.
    pub(super) async fn give(
        &self,
        room: Arc<Classroom>,
        tell: impl Fn(Beat) + Send + Sync + 'static,
        cues: mpsc::Receiver<Cue>,
    ) -> anyhow::Result<()> {
        let mut class = Class::new(room, self.words(), Box::new(tell), cues);
        let outcome = (self.teach)(&mut class).await;
        class.end(&outcome);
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
