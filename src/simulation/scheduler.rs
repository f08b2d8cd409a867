//! Runs tasks on one thread, with a clock that jumps to the next timer and one source of chance.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::future::poll_fn;
use std::ops::RangeInclusive;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use futures_util::future::{Either, LocalBoxFuture, select};

/// Simulated time, and spans of it.
pub type Millis = u64;

thread_local! {
    static SCHEDULER: RefCell<Scheduler> = RefCell::new(Scheduler::new(0));
}

struct Scheduler {
    origin: Instant,
    now: Millis,
    random: fastrand::Rng,
    /// By id. A task that has ended leaves its place empty.
    tasks: Vec<Option<Slot>>,
    ready: VecDeque<usize>,
    /// By time, and then in the order in which they were set.
    timers: BTreeMap<(Millis, u64), Waker>,
    timers_set: u64,
}

struct Slot {
    /// Absent while it is being polled.
    future: Option<(LocalBoxFuture<'static, ()>, Waker)>,
    process: Rc<Process>,
}

impl Scheduler {
    fn new(seed: u64) -> Self {
        let (tasks, ready, timers) = Default::default();
        let (origin, random) = (Instant::now(), fastrand::Rng::with_seed(seed));
        Self { origin, now: 0, random, tasks, ready, timers, timers_set: 0 }
    }

    fn set_timer(&mut self, time: Millis, waker: Waker) -> (Millis, u64) {
        self.timers_set += 1;
        self.timers.insert((time, self.timers_set), waker);
        (time, self.timers_set)
    }
}

fn with<T>(act: impl FnOnce(&mut Scheduler) -> T) -> T {
    SCHEDULER.with_borrow_mut(act)
}

/// This thread's simulation. Dropping it ends every task.
pub struct Run(());

impl Run {
    pub fn new(seed: u64) -> Self {
        SCHEDULER.set(Scheduler::new(seed));
        // The product draws the ids of fetch sessions from this one.
        fastrand::seed(seed);
        Self(())
    }

    /// Lets one task run until it waits.
    pub fn step(&self) {
        let id = next_ready();
        let runnable = with(|scheduler| {
            let slot = scheduler.tasks[id].as_mut()?;
            let thaw = slot.process.frozen_until.get();
            if thaw <= scheduler.now {
                return slot.future.take();
            }
            // What piled up during a pause is taken up in any order.
            let (waker, delay) = (slot.future.as_ref()?.1.clone(), scheduler.random.u64(0..20));
            scheduler.set_timer(thaw + delay, waker);
            None
        });
        let Some((mut future, waker)) = runnable else { return };
        if future.as_mut().poll(&mut Context::from_waker(&waker)).is_ready() {
            abort(id);
        } else if with(|scheduler| scheduler.tasks[id].is_some()) {
            with(|it| it.tasks[id].as_mut().map(|slot| slot.future = Some((future, waker))));
        }
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        (0..with(|scheduler| scheduler.tasks.len())).for_each(abort);
    }
}

fn next_ready() -> usize {
    loop {
        if let Some(id) = with(|scheduler| scheduler.ready.pop_front()) {
            return id;
        }
        let due = with(|scheduler| {
            let ((time, _), waker) = scheduler.timers.pop_first().expect("somebody has a timer");
            scheduler.now = time;
            waker
        });
        due.wake();
    }
}

fn abort(id: usize) {
    // Dropped out here, because a future takes its timers and its own tasks with it.
    drop(with(|scheduler| scheduler.tasks.get_mut(id).and_then(Option::take)));
}

struct Wakeup(usize);

impl Wake for Wakeup {
    fn wake(self: Arc<Self>) {
        with(|scheduler| scheduler.ready.push_back(self.0));
    }
}

/// Tasks that are frozen and killed together.
#[derive(Default)]
pub struct Process {
    frozen_until: Cell<Millis>,
    is_dead: Cell<bool>,
    tasks: RefCell<Vec<usize>>,
}

/// Ends its task when it is dropped.
pub struct Task(usize);

impl Drop for Task {
    fn drop(&mut self) {
        abort(self.0);
    }
}

impl Process {
    #[must_use]
    pub fn start(self: &Rc<Self>, future: impl Future<Output = ()> + 'static) -> Task {
        let id = with(|scheduler| scheduler.tasks.len());
        let future = Some((Box::pin(future) as _, Waker::from(Arc::new(Wakeup(id)))));
        let slot = (!self.is_dead.get()).then(|| Slot { future, process: self.clone() });
        self.tasks.borrow_mut().push(id);
        with(|scheduler| {
            scheduler.tasks.push(slot);
            scheduler.ready.push_back(id);
        });
        Task(id)
    }

    /// Starts a task that ends only by itself, or with the process.
    pub fn spawn(self: &Rc<Self>, future: impl Future<Output = ()> + 'static) {
        std::mem::forget(self.start(future));
    }

    pub fn freeze(&self, span: Millis) {
        self.frozen_until.set(self.frozen_until.get().max(now() + span));
    }

    pub fn kill(&self) {
        self.is_dead.set(true);
        self.tasks.take().into_iter().for_each(abort);
    }

    pub fn is_running(&self) -> bool {
        !self.is_dead.get() && self.frozen_until.get() <= now()
    }
}

pub fn now() -> Millis {
    with(|scheduler| scheduler.now)
}

/// The time as the state machines take it.
pub fn instant() -> Instant {
    with(|scheduler| scheduler.origin + Duration::from_millis(scheduler.now))
}

pub fn random(range: RangeInclusive<u64>) -> u64 {
    with(|scheduler| scheduler.random.u64(range))
}

pub fn chance(percent: u64) -> bool {
    random(0..=99) < percent
}

pub fn pick<T: Clone>(choices: &[T]) -> T {
    choices[random(0..=choices.len() as u64 - 1) as usize].clone()
}

pub fn shuffle<T>(items: &mut [T]) {
    with(|scheduler| scheduler.random.shuffle(items));
}

pub struct Sleep {
    until: Millis,
    timer: Option<(Millis, u64)>,
}

pub fn sleep(span: Millis) -> Sleep {
    Sleep { until: now() + span, timer: None }
}

pub fn sleep_until(deadline: Instant) -> Sleep {
    sleep(deadline.saturating_duration_since(instant()).as_nanos().div_ceil(1_000_000) as Millis)
}

impl Future for Sleep {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<()> {
        with(|scheduler| {
            if self.until <= scheduler.now {
                return Poll::Ready(());
            }
            if self.timer.is_none() {
                self.timer = Some(scheduler.set_timer(self.until, context.waker().clone()));
            }
            Poll::Pending
        })
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        if let Some(timer) = self.timer {
            with(|scheduler| scheduler.timers.remove(&timer));
        }
    }
}

pub async fn timeout<T>(span: Millis, future: impl Future<Output = T>) -> Option<T> {
    match select(pin!(future), sleep(span)).await {
        Either::Left((output, _)) => Some(output),
        Either::Right(_) => None,
    }
}

/// Wakes those who wait for something to change.
#[derive(Default)]
pub struct Signal(RefCell<Vec<Waker>>);

impl Signal {
    pub fn notify(&self) {
        self.0.borrow_mut().drain(..).for_each(Waker::wake);
    }

    pub async fn until(&self, condition: impl Fn() -> bool) {
        poll_fn(|context| {
            if condition() {
                return Poll::Ready(());
            }
            self.0.borrow_mut().push(context.waker().clone());
            Poll::Pending
        })
        .await;
    }
}
