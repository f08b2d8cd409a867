//! The routes that exist only under `zurau demo`: faults, clients and lessons.

use std::sync::Arc;

use anyhow::{Context, ensure};
use axum::routing::post;
use axum::{Json, Router};
use serde::Deserialize;
use tokio::sync::{Mutex, watch};
use tokio::task::JoinSet;
use zurau_client::admin::Layout;
use zurau_wire::config::Properties;
use zurau_wire::ids::TopicName;

use super::Answer;
use crate::console::classroom::ReaderPlan;
use crate::console::lessons::{Lesson, LessonProgress, LessonRun, Prediction};
use crate::console::recording::Weight;
use crate::console::{Classroom, until, wait_for};
use crate::demo::FaultRequest;

pub struct Demo {
    pub classroom: Arc<Classroom>,
    pub progress: watch::Sender<Option<LessonProgress>>,
    lesson_task: Mutex<JoinSet<()>>,
}

#[derive(Deserialize)]
#[serde(tag = "action", rename_all = "snake_case")]
enum Clients {
    /// Without a topic, one is created.
    StartTraffic {
        topic: Option<TopicName>,
        acks_all: bool,
    },
    StopTraffic,
    AddReader {
        topic: TopicName,
    },
    RemoveReader,
}

#[derive(Deserialize)]
#[serde(tag = "action", rename_all = "snake_case")]
enum LessonAction {
    Begin {
        name: String,
    },
    /// `after` is the number of beats that the page has seen, so that a double click counts once.
    Cue {
        prediction: Prediction,
        after: usize,
    },
    End,
}

type State = axum::extract::State<Arc<Demo>>;

impl Demo {
    pub fn new(classroom: Arc<Classroom>) -> Arc<Self> {
        let progress = watch::Sender::<Option<LessonProgress>>::default();
        classroom.observer.recording.set("lesson", Weight::Decision, &*progress.borrow());
        Arc::new(Self { classroom, progress, lesson_task: Mutex::default() })
    }

    pub fn routes<Outer>(self: &Arc<Self>) -> Router<Outer> {
        Router::new()
            .route("/fault", post(fault))
            .route("/clients", post(clients))
            .route("/lesson", post(lesson))
            .with_state(self.clone())
    }

    async fn first_topic(&self) -> anyhow::Result<TopicName> {
        let (topic, observer) = (TopicName::new("orders")?, &self.classroom.observer);
        let layout = Layout::Spread { partitions: Some(3), replication_factor: None };
        observer.admin().create_topic(&topic, &layout, &Properties::new()).await?;
        let seen = until(&observer.layout, |layout| layout.leader(&topic.partition(0)));
        wait_for("the new topic", seen).await.map(|_| topic)
    }

    /// A lesson that is under way is never replaced, for a second browser may not know of it.
    async fn begin(&self, name: &str) -> anyhow::Result<()> {
        let own = self.classroom.own_lessons.lock().iter().find(|it| it.name == name).cloned();
        let lesson = own.or_else(|| Lesson::named(name)).context("There is no such lesson")?;
        let mut lesson_task = self.lesson_task.lock().await;
        let is_free = self.progress.borrow().as_ref().is_none_or(LessonProgress::is_over);
        ensure!(is_free, "A lesson is under way; finish or leave it first");
        lesson_task.shutdown().await;
        let run = LessonRun::begin(lesson, self.classroom.clone(), self.progress.clone())?;
        lesson_task.spawn(run.give());
        Ok(())
    }

    async fn end(&self) -> anyhow::Result<()> {
        let mut lesson_task = self.lesson_task.lock().await;
        lesson_task.shutdown().await;
        self.progress.send_replace(None);
        self.classroom.observer.show(None);
        self.classroom.observer.recording.set("lesson", Weight::Decision, &*self.progress.borrow());
        self.classroom.reset().await
    }

    fn cue(&self, prediction: Prediction, after: usize) {
        let cue = |progress: &mut LessonProgress| progress.cue(prediction, after);
        self.progress.send_modify(|progress| progress.iter_mut().for_each(cue));
    }
}

async fn fault(demo: State, Json(request): Json<FaultRequest>) -> Answer<()> {
    Ok(demo.classroom.faults.apply(request).await.map(drop)?)
}

async fn clients(demo: State, Json(action): Json<Clients>) -> Answer<()> {
    let classroom = &demo.classroom;
    match action {
        Clients::StartTraffic { topic, acks_all } => {
            let topic = match topic {
                Some(topic) => topic,
                None => demo.first_topic().await?,
            };
            let acks = if acks_all { "all" } else { "1" };
            if classroom.has_traffic(&topic, acks) {
                classroom.resume_traffic().await?;
            } else {
                classroom.note_change_by_hand();
                classroom.start_traffic(&topic, acks).await?;
            }
        }
        // This does not disturb a lesson, which lets its traffic go on when it needs to.
        Clients::StopTraffic => classroom.stop_traffic(),
        Clients::AddReader { topic } => {
            classroom.add_reader(&ReaderPlan { topics: vec![topic], ..ReaderPlan::default() })?;
            classroom.note_change_by_hand();
        }
        Clients::RemoveReader => {
            classroom.note_change_by_hand();
            classroom.remove_readers(1).await;
        }
    }
    Ok(())
}

async fn lesson(demo: State, Json(action): Json<LessonAction>) -> Answer<()> {
    match action {
        LessonAction::Begin { name } => demo.begin(&name).await?,
        LessonAction::Cue { prediction, after } => demo.cue(prediction, after),
        LessonAction::End => demo.end().await?,
    }
    Ok(())
}
