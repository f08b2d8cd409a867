//! One run of a lesson. It reports steps, findings and claims, and looks up their text by name.

use std::sync::Arc;

use anyhow::{Context, ensure};
use serde_json::Value;
use tokio::sync::mpsc;
use zurau_wire::ids::TopicPartition;

use super::{LessonEvent, LessonWords, Prediction};
use crate::console::{Classroom, Language, Phrase};

pub struct LessonRun {
    pub room: Arc<Classroom>,
    words: LessonWords,
    /// The values for placeholders, which all later phrases may use.
    known: Value,
    steps_begun: usize,
    /// The timeline's revision when the current step began to act.
    pub since: u64,
    tell: Box<dyn Fn(LessonEvent) + Send + Sync>,
    inputs: mpsc::Receiver<Prediction>,
}

impl LessonRun {
    pub fn new(
        room: Arc<Classroom>,
        words: LessonWords,
        tell: Box<dyn Fn(LessonEvent) + Send + Sync>,
        inputs: mpsc::Receiver<Prediction>,
    ) -> Self {
        Self { room, words, known: Value::Null, steps_begun: 0, since: 0, tell, inputs }
    }

    /// Adds values for the placeholders of all later phrases.
    pub fn add_facts(&mut self, facts: Value) {
        self.known = self.with(facts);
    }

    /// Ends the last step, announces the next, and waits for the prediction.
    pub async fn step(&mut self, name: &str) -> anyhow::Result<()> {
        self.room.observer.settle().await;
        if self.answer() {
            self.ask(LessonEvent::Pause).await?;
        }
        let step = &self.words.steps[self.steps_begun];
        assert_eq!(step.name, name, "the words list the steps in the order of the actions");
        self.steps_begun += 1;
        let beat = LessonEvent::Step {
            number: self.steps_begun,
            of: self.words.steps.len(),
            title: step.title.clone(),
            about: step.about.fill(&self.known),
            question: step.question.fill(&self.known),
            choices: step.choices.iter().map(|choice| choice.fill(&self.known)).collect(),
        };
        self.ask(beat).await?;
        self.since = self.room.observer.timeline.borrow().revision();
        Ok(())
    }

    pub fn focus(&self, partition: &TopicPartition) {
        self.room.observer.choose(partition);
        (self.tell)(LessonEvent::Focus { partition: partition.clone() });
    }

    /// Reports a measurement.
    pub fn note(&self, finding: &str, facts: Value) {
        (self.tell)(LessonEvent::Finding { text: self.word(finding, facts), held: None });
    }

    /// Reports a measurement, and fails the lesson unless `held` is true.
    pub fn claim(&self, finding: &str, held: bool, facts: Value) -> anyhow::Result<()> {
        let text = self.word(finding, facts);
        (self.tell)(LessonEvent::Finding { text: text.clone(), held: Some(held) });
        ensure!(held, "This is not what the lesson claims: {}", text.text(Language::En));
        Ok(())
    }

    pub fn end(&self, outcome: &anyhow::Result<()>) {
        if outcome.is_ok() {
            assert_eq!(self.steps_begun, self.words.steps.len(), "every step has its actions");
            self.answer();
        }
        (self.tell)(LessonEvent::End {
            failure: outcome.as_ref().err().map(|why| format!("{why:#}")),
        });
    }

    /// Answers the current step's question, if a step has begun.
    fn answer(&self) -> bool {
        let Some(step) = self.words.steps[..self.steps_begun].last() else { return false };
        (self.tell)(LessonEvent::Answer { choice: step.answer, why: step.why.fill(&self.known) });
        true
    }

    async fn ask(&mut self, beat: LessonEvent) -> anyhow::Result<()> {
        (self.tell)(beat);
        self.inputs.recv().await.map(drop).context("The lesson was broken off")
    }

    fn word(&self, finding: &str, facts: Value) -> Phrase {
        self.words.findings[finding].fill(&self.with(facts))
    }

    fn with(&self, facts: Value) -> Value {
        let both = [&self.known, &facts].into_iter().filter_map(Value::as_object).flatten();
        both.map(|(name, fact)| (name.clone(), fact.clone())).collect()
    }
}
