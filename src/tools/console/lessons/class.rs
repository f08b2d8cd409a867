//! How a lesson speaks: steps, findings and claims, each by the name of its words.

use std::sync::Arc;

use anyhow::{Context, ensure};
use serde_json::Value;
use tokio::sync::mpsc;
use zurau_wire::ids::TopicPartition;

use super::{Beat, Cue, LessonWords};
use crate::console::{Classroom, Language, Phrase};

pub struct Class {
    pub room: Arc<Classroom>,
    words: LessonWords,
    /// What any later phrase may mention.
    known: Value,
    steps_begun: usize,
    /// The timeline's revision when the current step began to act.
    pub since: u64,
    tell: Box<dyn Fn(Beat) + Send + Sync>,
    cues: mpsc::Receiver<Cue>,
}

impl Class {
    pub fn new(
        room: Arc<Classroom>,
        words: LessonWords,
        tell: Box<dyn Fn(Beat) + Send + Sync>,
        cues: mpsc::Receiver<Cue>,
    ) -> Self {
        Self { room, words, known: Value::Null, steps_begun: 0, since: 0, tell, cues }
    }

    /// Gives names to facts, for the words of all that follows.
    pub fn know(&mut self, facts: Value) {
        self.known = self.with(facts);
    }

    /// Ends the last step, announces the next, and waits for the prediction.
    pub async fn step(&mut self, name: &str) -> anyhow::Result<()> {
        if self.answer() {
            self.ask(Beat::Pause).await?;
        }
        let step = &self.words.steps[self.steps_begun];
        assert_eq!(step.name, name, "the words list the steps in the order of the actions");
        self.steps_begun += 1;
        let beat = Beat::Step {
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
        (self.tell)(Beat::Focus { partition: partition.clone() });
    }

    /// Tells what was measured.
    pub fn note(&self, finding: &str, facts: Value) {
        (self.tell)(Beat::Finding { text: self.word(finding, facts), held: None });
    }

    /// Tells what was measured, and ends the lesson unless it is what the lesson teaches.
    pub fn claim(&self, finding: &str, held: bool, facts: Value) -> anyhow::Result<()> {
        let text = self.word(finding, facts);
        (self.tell)(Beat::Finding { text: text.clone(), held: Some(held) });
        ensure!(held, "This is not what the lesson claims: {}", text.text(Language::En));
        Ok(())
    }

    pub fn end(&self, outcome: &anyhow::Result<()>) {
        if outcome.is_ok() {
            assert_eq!(self.steps_begun, self.words.steps.len(), "every step has its actions");
            self.answer();
        }
        (self.tell)(Beat::End { failure: outcome.as_ref().err().map(|why| format!("{why:#}")) });
    }

    /// Answers the current step's question, if a step has begun.
    fn answer(&self) -> bool {
        let Some(step) = self.words.steps[..self.steps_begun].last() else { return false };
        (self.tell)(Beat::Answer { choice: step.answer, why: step.why.fill(&self.known) });
        true
    }

    async fn ask(&mut self, beat: Beat) -> anyhow::Result<()> {
        (self.tell)(beat);
        self.cues.recv().await.map(drop).context("The lesson was broken off")
    }

    fn word(&self, finding: &str, facts: Value) -> Phrase {
        self.words.findings[finding].fill(&self.with(facts))
    }

    fn with(&self, facts: Value) -> Value {
        let both = [&self.known, &facts].into_iter().filter_map(Value::as_object).flatten();
        both.map(|(name, fact)| (name.clone(), fact.clone())).collect()
    }
}
