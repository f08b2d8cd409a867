//! The routes of `zurau demo --class`.
//!
//! There are two sockets. The teacher's is on the loopback and has every route, so the teacher's
//! token never crosses the network, and is of no use to one who reads it off the projector. The
//! [`students`] have a socket and a router of their own, which has no route that is not listed there.

mod socket;
pub mod students;
pub mod teacher;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;

pub use self::socket::ClassSocket;
use super::Console;
use super::demo::Demo;
use crate::console::Class;
use crate::console::class::{Question, Roster};
use crate::console::recording::Weight;

/// The least time between two tallies in the recording.
const BETWEEN_TALLIES: Duration = Duration::from_millis(200);

/// Serves the students, and counts their votes. `cluster` has the console's routes, without a guard.
pub async fn serve(
    socket: ClassSocket,
    class: Arc<Class>,
    console: Arc<Console>,
    cluster: Router,
) -> anyhow::Result<Infallible> {
    let demo = console.demo.clone().expect("only a demo has a class");
    let recording = &console.observer.recording;
    recording.follow("class", Weight::Decision, &class.roster, BETWEEN_TALLIES, Roster::tally);
    let routes = students::routes(class.clone(), console, cluster, socket.address().port());
    let _serving = socket.serve(routes)?;
    let mut progress = demo.progress.subscribe();
    loop {
        follow_lesson(&class, &demo);
        progress.changed().await?;
    }
}

/// Opens or closes the lesson's current question.
fn follow_lesson(class: &Class, demo: &Demo) {
    class.roster.send_if_modified(|roster| {
        let current = demo.progress.borrow().as_ref().and_then(|progress| progress.question());
        roster.ask(current.map(|(id, choices, is_open)| Question { id, choices, is_open }))
    });
}
