//! What the page can do under `zurau demo` alone: faults, clients and lessons.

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
use crate::console::lessons::{Beat, Cue, Lesson};
use crate::console::{Classroom, patiently, until};
use crate::demo::Order;

const MOST_READERS: usize = 9;

pub struct Demo {
    pub classroom: Arc<Classroom>,
    pub recital: watch::Sender<Option<Recital>>,
    teaching: Mutex<JoinSet<()>>,
}

/// The lesson that is being given, as far as it has come. All pages see the same.
#[derive(Serialize)]
pub struct Recital {
    name: &'static str,
    beats: Vec<Beat>,
    #[serde(skip)]
    cues: mpsc::Sender<Cue>,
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
enum Teaching {
    Begin {
        name: String,
    },
    /// `after` counts the beats that the page has seen, so that a double click is one cue.
    Cue {
        prediction: Cue,
        after: usize,
    },
    End,
}

type State = axum::extract::State<Arc<Demo>>;

impl Demo {
    pub fn new(classroom: Arc<Classroom>) -> Arc<Self> {
        Arc::new(Self { classroom, recital: watch::Sender::default(), teaching: Mutex::default() })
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
        patiently("the new topic", seen).await.map(|_| topic)
    }

    fn add_reader(&self, topic: TopicName) -> anyhow::Result<()> {
        let count = self.classroom.scene.borrow().readers.len();
        ensure!(count < MOST_READERS, "The page runs at most {MOST_READERS} consumers");
        self.classroom.add_reader(&[topic], &[]).map(drop)
    }

    async fn begin(&self, lesson: &'static Lesson) {
        let mut teaching = self.teaching.lock().await;
        teaching.shutdown().await;
        let (cues, cued) = mpsc::channel(1);
        self.recital.send_replace(Some(Recital { name: lesson.name, beats: Vec::new(), cues }));
        let (classroom, recital) = (self.classroom.clone(), self.recital.clone());
        let tell = move |beat| {
            recital.send_modify(|recital| {
                if let Some(recital) = recital {
                    recital.beats.push(beat);
                }
            });
        };
        // A failure is told as the last beat.
        teaching.spawn(async move { drop(lesson.give(classroom, tell, cued).await) });
    }

    async fn end(&self) -> anyhow::Result<()> {
        let mut teaching = self.teaching.lock().await;
        teaching.shutdown().await;
        self.recital.send_replace(None);
        self.classroom.tidy().await
    }

    fn cue(&self, prediction: Cue, after: usize) {
        self.recital.send_modify(|recital| {
            if let Some(Recital { beats, cues, .. }) = recital
                && beats.len() == after
                && beats.last().is_some_and(Beat::awaits_cue)
                && cues.try_send(prediction).is_ok()
            {
                beats.push(Beat::Cued { prediction });
            }
        });
    }
}

async fn fault(demo: State, Json(order): Json<Order>) -> Answer<()> {
    Ok(demo.classroom.faults.apply(order).await?)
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

async fn lesson(demo: State, Json(action): Json<Teaching>) -> Answer<()> {
    match action {
        Teaching::Begin { name } => {
            demo.begin(Lesson::named(&name).context("There is no such lesson")?).await;
        }
        Teaching::Cue { prediction, after } => demo.cue(prediction, after),
        Teaching::End => demo.end().await?,
    }
    Ok(())
}
