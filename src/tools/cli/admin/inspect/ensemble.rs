//! Why ZooKeeper gives no session: each of its servers is asked whether it is part of a quorum.

use futures_util::future::join_all;
use itertools::Itertools;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use zurau_wire::ids::{Address, BrokerId};
use zurau_zk::Options;

use super::best_effort;

const LONGEST_ANSWER: u64 = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Serving,
    /// It runs, and finds too few of the others.
    WithoutQuorum,
    Down,
    /// It takes only TLS, or does not allow the question.
    Unknown,
}

pub struct Ensemble(Vec<(Address, State)>);

impl Ensemble {
    pub async fn ask(connect: &str) -> Self {
        let hosts = Options::for_tool(connect).hosts().unwrap_or_default();
        let servers = hosts.into_iter().map(async |(host, port)| {
            let address = Address { host, port };
            let state = best_effort(state_of(&address)).await.unwrap_or(State::Down);
            (address, state)
        });
        Self(join_all(servers).await)
    }

    fn servers(&self, state: State) -> Vec<&Address> {
        self.0.iter().filter(|it| it.1 == state).map(|(address, _)| address).collect()
    }

    /// What to do, if some server says that there is no quorum and none says that there is.
    pub fn lost_quorum(&self) -> Option<String> {
        if self.servers(State::WithoutQuorum).is_empty() || !self.servers(State::Serving).is_empty()
        {
            return None;
        }
        let cause = match &self.servers(State::Down)[..] {
            [] => {
                "its servers run, but do not find each other; check the network between them, and \
                   their logs"
                    .to_owned()
            }
            down => format!(
                "{} of its {} servers do not answer; start {} with `zurau zookeeper-server FILE`",
                down.len(),
                self.0.len(),
                down.iter().format(" and ")
            ),
        };
        Some(format!("ZooKeeper has lost its quorum, because {cause}"))
    }

    /// The problem of brokers that have no connection to this ensemble.
    pub fn explain(&self, cut_off: &[BrokerId]) -> String {
        let cause = self.lost_quorum().unwrap_or_else(|| {
            if !self.servers(State::Serving).is_empty() {
                "It serves this tool, so look at the brokers' network and logs".to_owned()
            } else if self.0.is_empty() || !self.servers(State::Unknown).is_empty() {
                "Check that most of its servers run".to_owned()
            } else {
                format!(
                    "None of its servers answers this tool either; start {} with `zurau \
                     zookeeper-server FILE`",
                    self.servers(State::Down).iter().format(" and ")
                )
            }
        });
        format!(
            "Broker {} cannot reach ZooKeeper, so no leader, ISR or setting can change there. \
             {cause}.",
            cut_off.iter().format(" and ")
        )
    }
}

/// `srvr` is the one four-letter word that ZooKeeper allows by default.
async fn state_of(address: &Address) -> std::io::Result<State> {
    let mut socket = TcpStream::connect((address.host.as_str(), address.port)).await?;
    socket.write_all(b"srvr").await?;
    let mut answer = Vec::new();
    // A server may reset the connection once it has answered.
    let _ = socket.take(LONGEST_ANSWER).read_to_end(&mut answer).await;
    Ok(match String::from_utf8_lossy(&answer) {
        text if text.contains("not currently serving") || text.contains("Mode: read-only") => {
            State::WithoutQuorum
        }
        text if text.contains("Mode: ") => State::Serving,
        _ => State::Unknown,
    })
}
