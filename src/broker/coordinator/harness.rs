//! Drives a coordinator in tests, with a log in memory and a clock that moves only when told.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::time::{Duration, Instant};

use zurau_wire::protocol::ErrorCode;

use super::{Coordinator, Effect, Entry, Now, Reply};

pub struct Harness<C: Coordinator> {
    coordinator: C,
    settings: C::Settings,
    pub now: Now,
    pub log: Vec<Arc<Entry<C::Record>>>,
    /// While set, writes stay in flight until [`Self::finish_write`].
    pub stalled: bool,
    in_flight: VecDeque<Arc<Entry<C::Record>>>,
    pub tasks: VecDeque<C::Task>,
    decisions: Vec<String>,
}

pub struct Answer<T>(Receiver<Result<T, ErrorCode>>);

impl<T> Answer<T> {
    #[track_caller]
    pub fn get(&self) -> Result<T, ErrorCode> {
        self.poll().expect("the request is still waiting")
    }

    pub fn poll(&self) -> Option<Result<T, ErrorCode>> {
        match self.0.try_recv() {
            Ok(answer) => Some(answer),
            Err(TryRecvError::Disconnected) => Some(Err(ErrorCode::NotCoordinator)),
            Err(TryRecvError::Empty) => None,
        }
    }
}

impl<C: Coordinator> Harness<C> {
    pub fn new(settings: C::Settings) -> Self {
        let now = Now { instant: Instant::now(), timestamp: 1_600_000_000_000 };
        Self {
            coordinator: C::resume(C::Stored::default(), settings.clone(), now),
            settings,
            now,
            log: Vec::new(),
            stalled: false,
            in_flight: VecDeque::new(),
            tasks: VecDeque::new(),
            decisions: Vec::new(),
        }
    }

    pub fn call<T>(&mut self, call: impl FnOnce(&mut C, Now) -> T) -> T {
        let result = call(&mut self.coordinator, self.now);
        self.settle();
        result
    }

    pub fn ask<T: Send + 'static>(&mut self, ask: impl FnOnce(&mut C, Now, Reply<T>)) -> Answer<T> {
        let (sender, receiver) = mpsc::channel();
        let reply = Reply::new(move |answer| drop(sender.send(answer)));
        self.call(|coordinator, now| ask(coordinator, now, reply));
        Answer(receiver)
    }

    pub fn finish_write(&mut self, result: Result<(), ErrorCode>) {
        self.report(result);
        self.settle();
    }

    pub fn unstall(&mut self) {
        self.stalled = false;
        self.settle();
    }

    /// Lets time pass, stopping at each deadline on the way.
    pub fn wait(&mut self, duration: Duration) {
        let end = self.now.instant + duration;
        while self.coordinator.deadline() <= end {
            self.move_clock(self.coordinator.deadline());
            self.call(C::tick);
        }
        self.move_clock(end);
    }

    /// Replaces the coordinator with one that knows only the log.
    pub fn fail_over(&mut self) {
        self.fail_over_to(self.settings.clone());
    }

    pub fn fail_over_to(&mut self, settings: C::Settings) {
        let mut stored = C::Stored::default();
        self.log.iter().for_each(|entry| C::replay(&mut stored, entry));
        self.coordinator = C::resume(stored, settings, self.now);
        self.in_flight.clear();
        self.tasks.clear();
        self.settle();
    }

    pub fn records(&self) -> impl Iterator<Item = &C::Record> {
        self.log.iter().flat_map(|entry| entry.records())
    }

    pub fn decided(&self, words: &str) -> bool {
        self.decisions.iter().any(|decision| decision.contains(words))
    }

    fn move_clock(&mut self, to: Instant) {
        let step = to.saturating_duration_since(self.now.instant);
        self.now.instant += step;
        self.now.timestamp += step.as_millis() as i64;
    }

    fn report(&mut self, result: Result<(), ErrorCode>) {
        let entry = self.in_flight.pop_front().expect("no write is in flight");
        self.log.extend(result.is_ok().then_some(entry));
        self.coordinator.written(result, self.now);
    }

    fn settle(&mut self) {
        loop {
            for effect in self.coordinator.take_effects() {
                match effect {
                    Effect::Write(entry) => self.in_flight.push_back(entry),
                    Effect::Decide(decision) => self.decisions.push(decision.to_string()),
                    Effect::Run(task) => self.tasks.push_back(task),
                }
            }
            if self.stalled || self.in_flight.is_empty() {
                return;
            }
            self.report(Ok(()));
        }
    }
}
