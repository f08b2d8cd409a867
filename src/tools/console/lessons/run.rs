//! One run of a lesson: its steps in order, each waiting for the teacher for as long as it takes.
//!
//! A step's claims are true only of the cluster that the earlier steps left. So after a step has
//! failed, or the teacher has broken something by hand, the run mends the cluster and plays the
//! earlier steps again, silently and on new topics.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Result, anyhow, ensure};
use tokio::sync::{oneshot, watch};

use super::progress::{Beat, LessonProgress, Prediction};
use super::stage::Stage;
use super::vocabulary::Action;
use super::{Lesson, Step};
use crate::console::recording::Weight;
use crate::console::{Classroom, Phrase, until};

/// The votes of a class belong to a step's id, so no two steps of a demo have the same one.
static NEXT_STEP_ID: AtomicU64 = AtomicU64::new(1);

pub struct LessonRun {
    lesson: Arc<Lesson>,
    audience: Audience,
}

/// Those who follow a lesson: its page or terminal, and the recording.
#[derive(Clone)]
pub struct Audience {
    pub room: Arc<Classroom>,
    progress: watch::Sender<Option<LessonProgress>>,
    /// Pictures keep the brokers busy, and a terminal shows none.
    sees_pictures: bool,
}

/// One step's attempts share these.
struct Turn<'a> {
    id: u64,
    index: usize,
    step: &'a Step,
    /// The teacher's cue, which is asked for only once.
    cue: Option<Prediction>,
}

impl LessonRun {
    /// Puts the lesson into `progress`, unless this cluster is too small for it.
    pub fn begin(
        lesson: Arc<Lesson>,
        room: Arc<Classroom>,
        progress: watch::Sender<Option<LessonProgress>>,
    ) -> Result<Self> {
        let brokers = room.brokers().len();
        ensure!(brokers >= 3, "Lessons need three brokers, and this demo has {brokers}");
        ensure!(
            !lesson.needs_ensemble || room.faults.zookeeper_servers.borrow().len() >= 3,
            "This lesson needs three ZooKeeper servers; start the demo with --ensemble"
        );
        room.observer.show(None);
        room.observer.recording.restart();
        progress.send_replace(Some(LessonProgress::new(&lesson)));
        Ok(Self { lesson, audience: Audience { room, progress, sees_pictures: true } })
    }

    pub fn without_pictures(&mut self) {
        self.audience.sees_pictures = false;
    }

    /// Returns once every claim has held. A step that fails waits to be tried again.
    pub async fn give(self) {
        let mut stage = None;
        for (index, step) in self.lesson.steps.iter().enumerate() {
            let id = NEXT_STEP_ID.fetch_add(1, Ordering::Relaxed);
            let mut turn = Turn { id, index, step, cue: None };
            stage = loop {
                match self.attempt(&mut turn, stage.take()).await {
                    Ok(stage) => break Some(stage),
                    Err(why) => {
                        let failure = Phrase::of_error(&format!("{why:#}"));
                        self.audience.ask(Beat::Failed { failure }).await;
                        self.audience.tell(Beat::Retry);
                    }
                }
            };
            self.audience.ask(Beat::Pause).await;
        }
        let names = stage.expect("a lesson has a step").scope();
        let fill = |phrases: &[Phrase]| phrases.iter().map(|it| it.fill(&names)).collect();
        let (points, discussion) = (fill(&self.lesson.recap), fill(&self.lesson.discussion));
        self.audience.room.stop_traffic();
        self.audience.tell(Beat::Recap { points, discussion });
    }

    /// Takes a step from its preparations to its answer, on the stage that the last one left.
    async fn attempt(&self, turn: &mut Turn<'_>, mut left: Option<Stage>) -> Result<Stage> {
        let (audience, step) = (&self.audience, turn.step);
        let stage = loop {
            let left = left.take().filter(|stage| !stage.is_disturbed());
            let again = left.is_none() && (turn.index > 0 || turn.cue.is_some());
            audience.tell(Beat::Prepare { number: turn.index + 1, again });
            let stage = match left {
                Some(stage) => stage,
                None => self.replay(&self.lesson.steps[..turn.index]).await?,
            };
            undisturbed(&stage, prepare(step, &stage)).await?;
            let announcement = turn.announcement(&stage, self.lesson.steps.len());
            let prediction = match turn.cue {
                Some(prediction) => {
                    audience.tell(announcement);
                    prediction
                }
                None => audience.ask(announcement).await,
            };
            turn.cue = Some(prediction);
            audience.tell(Beat::Cued { prediction });
            // The picture must have seen a broker's log before the step kills that broker.
            audience.room.observer.settle().await;
            if !stage.is_disturbed() {
                break stage;
            }
        };
        let outcome = undisturbed(&stage, act(step, &stage)).await;
        audience.room.observer.settle().await;
        outcome?;
        let names = stage.scope();
        let fill = |phrase: &Option<Phrase>| phrase.as_ref().map(|it| it.fill(&names));
        let choice = step.question.as_ref().map(|question| question.answer);
        audience.tell(Beat::Answer { choice, why: fill(&step.why), differs: fill(&step.differs) });
        Ok(stage)
    }

    /// A mended cluster, on which these steps have been played.
    async fn replay(&self, steps: &[Step]) -> Result<Stage> {
        let stage = Stage::set(self.audience.clone(), &self.lesson.own_names).await?;
        stage.state.lock().is_silent = true;
        for step in steps {
            undisturbed(&stage, prepare(step, &stage)).await?;
            undisturbed(&stage, act(step, &stage)).await?;
        }
        stage.state.lock().is_silent = false;
        Ok(stage)
    }
}

impl Turn<'_> {
    fn announcement(&self, stage: &Stage, of: usize) -> Beat {
        let (names, Step { title, about, question, .. }) = (stage.scope(), self.step);
        let choices = question.iter().flat_map(|question| &question.choices);
        Beat::Step {
            id: self.id,
            number: self.index + 1,
            of,
            title: title.fill(&names),
            about: about.fill(&names),
            question: question.as_ref().map(|question| question.text.fill(&names)),
            choices: choices.map(|choice| choice.fill(&names)).collect(),
        }
    }
}

async fn prepare(step: &Step, stage: &Stage) -> Result<()> {
    stage.start_clock();
    for instruction in &step.preparations {
        instruction.perform(stage).await?;
    }
    match &step.picture {
        Some(picture) => picture.run(stage).await.map(drop)?,
        None => stage.show_latest_topic(),
    }
    Ok(())
}

async fn act(step: &Step, stage: &Stage) -> Result<()> {
    stage.start_clock();
    for instruction in &step.actions {
        instruction.perform(stage).await?;
    }
    Ok(())
}

/// Does a part of a step, with the lesson's traffic running. A change by hand ends it, because what
/// was measured after that would not show what the step says.
async fn undisturbed(stage: &Stage, work: impl Future<Output = Result<()>>) -> Result<()> {
    let changes = &stage.room.changes_by_hand;
    let disturbed = until(changes, |&count| (count != stage.changes_by_hand).then_some(()));
    tokio::select! {
        biased;
        () = disturbed => Err(anyhow!("The cluster was changed by hand in the middle of the step")),
        outcome = work => outcome,
        never = stage.keep_traffic_going() => match never {},
    }
}

impl Audience {
    pub fn tell(&self, beat: Beat) {
        self.add(beat, None);
    }

    /// Tells a beat, and waits for the teacher's cue.
    async fn ask(&self, beat: Beat) -> Prediction {
        let (awaited, cue) = oneshot::channel();
        self.add(beat, Some(awaited));
        match cue.await {
            Ok(prediction) => prediction,
            // The lesson has been left, and this run is about to be dropped.
            Err(_) => std::future::pending().await,
        }
    }

    fn add(&self, beat: Beat, awaited: Option<oneshot::Sender<Prediction>>) {
        if let Beat::Show { picture } = &beat
            && self.sees_pictures
        {
            self.room.observer.show(Some(picture));
        }
        self.progress.send_modify(|progress| {
            if let Some(progress) = progress {
                progress.beats.push(beat);
                progress.awaited = awaited;
            }
            self.room.observer.recording.set("lesson", Weight::Decision, progress);
        });
    }
}
