//! What a running lesson has told so far, and the answer from the teacher that it waits for.

use serde::Serialize;
use tokio::sync::oneshot;

use super::Lesson;
use crate::console::{Phrase, Picture};

/// The choice that the class predicts, counted from 1. `None` goes on without a prediction.
pub type Prediction = Option<usize>;

/// One thing that a running lesson tells the page or the terminal.
#[derive(Clone, Serialize)]
#[serde(tag = "beat", rename_all = "snake_case")]
pub enum Beat {
    /// The cluster is being made ready for a step. With `again`, it is mended first, and the
    /// earlier steps are played once more without a word.
    Prepare {
        number: usize,
        again: bool,
    },
    Show {
        picture: Picture,
    },
    /// Awaits a prediction. It is told again, with the same `id`, if the step begins anew.
    Step {
        id: u64,
        number: usize,
        of: usize,
        title: Phrase,
        about: Phrase,
        question: Option<Phrase>,
        choices: Vec<Phrase>,
    },
    Cued {
        prediction: Prediction,
    },
    /// A measurement. If it tests a claim, `held` says whether the claim was true.
    Finding {
        text: Phrase,
        held: Option<bool>,
    },
    /// Told only once all of a step's claims have held.
    Answer {
        choice: Option<usize>,
        why: Option<Phrase>,
        differs: Option<Phrase>,
    },
    /// Awaits the teacher before the next step.
    Pause,
    /// Awaits the teacher before the step is tried again.
    Failed {
        failure: Phrase,
    },
    Retry,
    /// The last beat of a lesson whose claims have all held.
    Recap {
        points: Vec<Phrase>,
        discussion: Vec<Phrase>,
    },
}

/// The lesson that is being given. All browsers see the same one.
#[derive(Serialize)]
pub struct LessonProgress {
    name: String,
    title: Phrase,
    steps: usize,
    pub(super) beats: Vec<Beat>,
    /// Present while the last beat awaits the teacher.
    #[serde(skip)]
    pub(super) awaited: Option<oneshot::Sender<Prediction>>,
}

impl LessonProgress {
    pub(super) fn new(lesson: &Lesson) -> Self {
        let (name, title, steps) = (lesson.name.clone(), lesson.title.clone(), lesson.steps.len());
        Self { name, title, steps, beats: Vec::new(), awaited: None }
    }

    pub fn is_over(&self) -> bool {
        matches!(self.beats.last(), Some(Beat::Recap { .. }))
    }

    /// Lets the lesson go on. `after` is the number of beats that the teacher has seen, so that a
    /// double click, or a click in a browser that is behind, counts for nothing.
    pub fn cue(&mut self, prediction: Prediction, after: usize) {
        let choices = match self.beats.last() {
            Some(Beat::Step { choices, .. }) => choices.len(),
            _ => 0,
        };
        if let Some(awaited) = self.awaited.take_if(|_| self.beats.len() == after) {
            let _ = awaited.send(prediction.filter(|choice| (1..=choices).contains(choice)));
        }
    }

    /// The current step's id, its number of choices, and whether it still awaits the teacher.
    pub fn question(&self) -> Option<(u64, usize, bool)> {
        let is_open =
            matches!(self.beats.last(), Some(Beat::Step { .. })) && self.awaited.is_some();
        let latest = self.beats.iter().rev().find_map(|beat| match beat {
            Beat::Step { id, choices, .. } => Some((*id, choices.len(), is_open)),
            _ => None,
        });
        latest.filter(|&(_, choices, _)| choices > 0)
    }
}
