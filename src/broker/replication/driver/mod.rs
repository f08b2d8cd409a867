//! Carries out what the rules decide: the locks, the waiting and the tasks, on any platform.
//!
//! | File | Job |
//! |---|---|
//! | [`partition`] | One replica: applies its state machine's effects to its log, under one lock |
//! | [`manager`] | All replicas of the broker, and the controller's three requests |
//! | [`fetch`], [`fetch_session`], [`subscription`] | Serving Fetch, and waiting for records |
//! | [`fetcher`] | The tasks that copy from leaders |
//! | [`isr_writer`] | The task that has ISR changes stored, and checks on lagging followers |
//!
//! Every `select!` here is `biased`, so that a seed of the simulator replays exactly.

pub mod fetch;
mod fetch_session;
pub mod fetcher;
pub mod isr_writer;
pub mod manager;
pub mod partition;
mod subscription;
