//! The routes that exist only under `zurau demo`: faults, clients and lessons.

use std::sync::Arc;

use anyhow::{Context, ensure};
use axum::routing::post;
use axum::{Json, Router};
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, mpsc, watch};
use tokio::task::JoinSet;
use zurau_client::admin::Layout;
use zurau_wire::config::Properties;
use zurau_wire::ids::TopicName;

use super::Answer;
use crate::console::lessons::{Lesson, LessonEvent, Prediction};
use crate::console::recording::Weight;
use crate::console::recording::sources::FAST;
use crate::console::{Classroom, until, wait_for};
use crate::demo::FaultRequest;

const MOST_READERS: usize = 9;

pub struct Demo {
    pub classroom: Arc<Classroom>,
    pub progress: watch::Sender<Option<LessonProgress>>,
    lesson_task: Mutex<JoinSet<()>>,
}

/// The running lesson and its events so far. All browsers see the same one.
#[derive(Serialize)]
pub struct LessonProgress {
    name: &'static str,
    beats: Vec<LessonEvent>,
    #[serde(skip)]
    inputs: mpsc::Sender<Prediction>,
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
    /// `after` is the number of events that the page has seen, so that a double click counts once.
    Cue {
        prediction: Prediction,
        after: usize,
    },
    End,
}

type State = axum::extract::State<Arc<Demo>>;

impl Demo {
    pub fn new(classroom: Arc<Classroom>) -> Arc<Self> {
        let (progress, recording) = (watch::Sender::default(), &classroom.observer.recording);
        recording.follow("lesson", Weight::Decision, &progress, FAST, |it| serde_json::json!(it));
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

    fn add_reader(&self, topic: TopicName) -> anyhow::Result<()> {
        let count = self.classroom.scene.borrow().readers.len();
        ensure!(count < MOST_READERS, "The page runs at most {MOST_READERS} consumers");
        self.classroom.add_reader(&[topic], &[]).map(drop)
    }

    async fn begin(&self, lesson: &'static Lesson) {
        let mut lesson_task = self.lesson_task.lock().await;
        lesson_task.shutdown().await;
        let (inputs, input_queue) = mpsc::channel(1);
        self.progress.send_replace(Some(LessonProgress {
            name: lesson.name,
            beats: Vec::new(),
            inputs,
        }));
        let (classroom, progress) = (self.classroom.clone(), self.progress.clone());
        let tell = move |beat| {
            progress.send_modify(|progress| {
                if let Some(progress) = progress {
                    progress.beats.push(beat);
                }
            });
        };
        // The result can be dropped, because a failure is also sent as the lesson's last event.
        lesson_task.spawn(async move { drop(lesson.run(classroom, tell, input_queue).await) });
    }

    async fn end(&self) -> anyhow::Result<()> {
        let mut lesson_task = self.lesson_task.lock().await;
        lesson_task.shutdown().await;
        self.progress.send_replace(None);
        self.classroom.reset().await
    }

    fn cue(&self, prediction: Prediction, after: usize) {
        self.progress.send_modify(|progress| {
            if let Some(LessonProgress { beats, inputs, .. }) = progress
                && beats.len() == after
                && beats.last().is_some_and(LessonEvent::awaits_input)
                && inputs.try_send(prediction).is_ok()
            {
                beats.push(LessonEvent::Cued { prediction });
            }
        });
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
            classroom.start_traffic(&topic, if acks_all { "all" } else { "1" }).await?;
        }
        Clients::StopTraffic => classroom.stop_traffic(),
        Clients::AddReader { topic } => demo.add_reader(topic)?,
        Clients::RemoveReader => classroom.remove_readers(1).await,
    }
    Ok(())
}

async fn lesson(demo: State, Json(action): Json<LessonAction>) -> Answer<()> {
    match action {
        LessonAction::Begin { name } => {
            demo.begin(Lesson::named(&name).context("There is no such lesson")?).await;
        }
        LessonAction::Cue { prediction, after } => demo.cue(prediction, after),
        LessonAction::End => demo.end().await?,
    }
    Ok(())
}
