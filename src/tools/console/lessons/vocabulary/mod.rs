//! Everything that a lesson file can do. Nothing here takes a path, an address or a program.
//!
//! An action reads its parameters, and when it runs gives its facts as a JSON object. The
//! reference for teachers is `docs/lesson-files.md`.

mod cluster;
mod consumers;
mod faults;
mod files;
mod pictures;
mod producers;
mod timeline;
mod topics;

use anyhow::Result;
use clap::ValueEnum;
use futures_util::future::BoxFuture;
use itertools::Itertools;
use serde_json::Value;
use zurau_wire::protocol::{ErrorCode, outcome};

pub use self::pictures::Show;
#[cfg(test)]
pub use self::timeline::EVENTS;
use super::fields::{Fields, Parsed, advice};
use super::stage::Stage;
use crate::demo::Fault;

/// The answer of a broker that cannot be reached, or that stays silent.
const NO_ANSWER: &str = "NO_ANSWER";

type Reader = fn(&mut Fields) -> Parsed<Box<dyn AnyAction>>;

/// The faults are actions too, each by its name in `zurau demo`.
const ACTIONS: &[(&str, Reader)] = &[
    ("cast", boxed::<cluster::Cast>),
    ("serving", boxed::<cluster::Serving>),
    ("wait", boxed::<cluster::Wait>),
    ("controller", boxed::<cluster::Controller>),
    ("registration", boxed::<cluster::Registration>),
    ("zookeeper", boxed::<cluster::Zookeeper>),
    ("setting", boxed::<cluster::Setting>),
    ("stale-order", boxed::<faults::StaleOrder>),
    ("show", boxed::<Show>),
    ("create-topic", boxed::<topics::Create>),
    ("grow-topic", boxed::<topics::Grow>),
    ("configure", boxed::<topics::Configure>),
    ("delete-records", boxed::<topics::DeleteRecords>),
    ("partition", boxed::<topics::State>),
    ("metadata", boxed::<topics::Metadata>),
    ("replica", boxed::<topics::Replica>),
    ("write", boxed::<producers::Write>),
    ("produce", boxed::<producers::Produce>),
    ("end-transaction", boxed::<producers::EndTransaction>),
    ("flood", boxed::<producers::Flood>),
    ("quota", boxed::<producers::Quota>),
    ("start-traffic", boxed::<producers::StartTraffic>),
    ("stop-traffic", boxed::<producers::StopTraffic>),
    ("traffic", boxed::<producers::Traffic>),
    ("consume", boxed::<consumers::Consume>),
    ("add-consumers", boxed::<consumers::Add>),
    ("remove-consumers", boxed::<consumers::Remove>),
    ("group", boxed::<consumers::Progress>),
    ("offsets-topic", boxed::<consumers::OffsetsTopic>),
    ("files", boxed::<files::Files>),
    ("look-up", boxed::<files::LookUp>),
    ("fetch-segment", boxed::<files::FetchSegment>),
    ("event", boxed::<timeline::AwaitEvent>),
    ("count-events", boxed::<timeline::CountEvents>),
    ("message", boxed::<timeline::AwaitMessage>),
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Nature {
    /// It runs once, and an error fails the step.
    Once,
    /// It runs again after an error, and for as long as the file's `until` does not hold.
    Repeatable,
    /// It waits for something to happen, which is a claim by itself.
    Awaited,
}

pub trait Action: Sized + Send + Sync + 'static {
    const NATURE: Nature = Nature::Once;
    const FACTS: &[&str] = &[];

    fn read(fields: &mut Fields) -> Parsed<Self>;

    /// If the object has `time_ms`, that is when the thing happened which it tells of.
    fn run(&self, stage: &Stage) -> impl Future<Output = Result<Value>> + Send;

    /// For an action whose facts depend on its parameters.
    fn fact_names(&self) -> Vec<&'static str> {
        Self::FACTS.to_vec()
    }
}

/// An [`Action`] of any type.
pub trait AnyAction: Send + Sync {
    fn nature(&self) -> Nature;
    fn facts(&self) -> Vec<&'static str>;
    fn start<'a>(&'a self, stage: &'a Stage) -> BoxFuture<'a, Result<Value>>;
}

impl<T: Action> AnyAction for T {
    fn nature(&self) -> Nature {
        T::NATURE
    }

    fn facts(&self) -> Vec<&'static str> {
        self.fact_names()
    }

    fn start<'a>(&'a self, stage: &'a Stage) -> BoxFuture<'a, Result<Value>> {
        Box::pin(self.run(stage))
    }
}

fn boxed<T: Action>(fields: &mut Fields) -> Parsed<Box<dyn AnyAction>> {
    Ok(Box::new(T::read(fields)?))
}

/// Reads the action that the key `do` names, with its parameters.
pub fn read(fields: &mut Fields) -> Parsed<Box<dyn AnyAction>> {
    let node = fields.need_node("do")?;
    let word = node.text()?;
    if Fault::from_str(word, false).is_ok() {
        return boxed::<faults::Inject>(fields);
    }
    match ACTIONS.iter().find(|(name, _)| *name == word) {
        Some((_, read)) => read(fields),
        None => {
            let known = all_actions();
            let advice = advice(word, known.iter().map(String::as_str));
            Err(node.mistake(format!("Unknown action {word:?}: {advice}")))
        }
    }
}

pub fn all_actions() -> Vec<String> {
    let faults = Fault::value_variants().iter().filter_map(Fault::to_possible_value);
    let faults = faults.map(|fault| fault.get_name().to_owned());
    faults.chain(ACTIONS.iter().map(|(name, _)| (*name).to_owned())).collect()
}

/// Every value of the fact `answer`.
pub fn all_answers() -> Vec<String> {
    let answers = (-1..=120).map(|code| answer_name(&outcome(code)));
    answers.chain([NO_ANSWER.to_owned()]).collect()
}

/// The protocol's name for a result, such as `NOT_ENOUGH_REPLICAS`.
fn answer_name<T>(answer: &Result<T, ErrorCode>) -> String {
    let name = match answer {
        Ok(_) => "Ok".to_owned(),
        // Kafka renamed this code after 2.4.1.
        Err(ErrorCode::NotLeaderOrFollower) => "NotLeaderForPartition".to_owned(),
        Err(code) => format!("{code:?}"),
    };
    let words = name.as_bytes().chunk_by(|_, next| next.is_ascii_lowercase());
    words.map(|word| String::from_utf8_lossy(word).to_uppercase()).join("_")
}

/// The name of a client's failure, which has a code only if a broker has answered.
fn failure_name(code: Option<ErrorCode>) -> String {
    code.map_or(NO_ANSWER.to_owned(), |code| answer_name::<()>(&Err(code)))
}
