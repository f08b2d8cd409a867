//! `acks=all` on three replicas that are far from each other, and near their producers.
//!
//! A batch is answered a round trip after its append at the soonest, so no broker can exceed
//! connections × requests in flight × batch / round trip. Kafka works on one request of a
//! connection at a time, and so cannot exceed a fifth of that.

use std::fs::File;
use std::io::Write;
use std::net::TcpListener;
use std::time::Duration;

use anyhow::{Result, ensure};
use futures_util::future::join_all;
use zurau_client::ConnectionOptions;
use zurau_client::cluster::{Cluster, Topics};
use zurau_wire::ids::Address;

use super::ROUNDS;
use super::delay_line::{DelayLine, RoundTrip};
use super::load::{Load, Run, Target, show_floor};
use crate::contender::Contender;
use crate::floor::Floor;
use crate::frames::Acks;
use crate::lab::{CLIENT, Lab, WAIT_LIMIT, eventually};
use crate::replay::{self, Until};
use crate::report::{MB, Samples};
use crate::trial::Trial;

/// The brokers are stopped together, when none could hand anything to another.
const SETTINGS: &str = "min.insync.replicas=3\ncontrolled.shutdown.enable=false\n";
/// The most that the replicas could write in a round of a second, with 1 ms between them.
const BYTES_AT_1_MS: u64 = 750 * MB;

pub async fn measure(trial: &mut Trial) -> Result<()> {
    let (mut lab, round_trip) = (trial.lab(3, SETTINGS).await?, RoundTrip::default());
    let _lines = put_lines_between_brokers(&mut lab, &round_trip).await?;

    // Java compiles its hot code soonest with small requests and no delay.
    let mut singles = Run::new(Load { acks: Acks::All, ..Load::SINGLES }, &mut lab);
    singles.warm_up(trial, 50).await?;
    singles.finish().await?;

    let (load, until) = (Load { acks: Acks::All, ..Load::USUAL }, Until::elapsed(trial.seconds(1)));
    let in_flight = (load.connections * load.in_flight) as f64;
    for (millis, warm_up_seconds) in [(2, 15), (20, 2)] {
        let delay = Duration::from_millis(millis);
        round_trip.set(delay);
        let mut target = Target::new(&load, &mut lab).await?;
        let rate = async || Ok(target.play(until).await?.sent_mb_per_second());
        trial.warm_until_steady(warm_up_seconds, rate).await?;
        let (mut rates, mut floor) = (Samples::default(), Samples::default());
        let warm_pages = || lab.warm_page_cache(trial.of(BYTES_AT_1_MS / millis));
        for _ in 0..ROUNDS {
            trial.pass_turn().await;
            if trial.contender == Contender::Zurau {
                warm_pages()?;
                floor.push(rate_behind_lines(target.floor(&lab)?, &round_trip, until).await?);
            }
            warm_pages()?;
            let tally = target.play(until).await?;
            let most = in_flight * tally.elapsed.div_duration_f64(delay);
            ensure!(tally.requests as f64 <= most, "answers came sooner than a round trip allows");
            rates.push(tally.sent_mb_per_second());
        }
        target.delete(&lab).await?;
        let what = format!("16 KB batches, {millis} ms between brokers");
        trial.show(&what, rates.clone(), "MB/s").beats_3_9(3.0);
        show_floor(trial, &rates, floor, "MB/s", None);
    }
    Ok(())
}

/// Restarts the brokers with a second listener, at which they reach each other through a line.
async fn put_lines_between_brokers(
    lab: &mut Lab,
    round_trip: &RoundTrip,
) -> Result<Vec<DelayLine>> {
    join_all(lab.cluster.brokers.iter_mut().map(|broker| broker.process.stop())).await;
    let mut lines = Vec::new();
    for broker in &mut lab.cluster.brokers {
        let peers: Address = TcpListener::bind("127.0.0.1:0")?.local_addr()?.to_string().parse()?;
        let (clients, line) = (broker.address(), round_trip.line_to(&peers)?);
        writeln!(
            File::options().append(true).open(broker.settings_file())?,
            "listeners=PLAINTEXT://{clients},PEERS://{peers}\n\
             advertised.listeners=PLAINTEXT://{clients},PEERS://{}\n\
             listener.security.protocol.map=PLAINTEXT:PLAINTEXT,PEERS:PLAINTEXT\n\
             inter.broker.listener.name=PEERS",
            line.address,
        )?;
        broker.process.spawn()?;
        lines.push(line);
    }
    for address in lab.cluster.bootstrap() {
        eventually("the brokers to meet again", async || {
            tokio::time::sleep(Duration::from_millis(20)).await;
            let alone =
                Cluster::new(vec![address.clone()], ConnectionOptions::new(CLIENT, WAIT_LIMIT));
            let known = alone.metadata(Topics::Named(&[])).await;
            Ok(known.is_ok_and(|known| known.brokers.len() == lines.len()))
        })
        .await?;
    }
    Ok(lines)
}

/// The floor's replicas are near each other, so its one round trip is put in front of it.
async fn rate_behind_lines(floor: Floor, round_trip: &RoundTrip, until: Until) -> Result<f64> {
    let (mut scripts, mut lines) = (floor.scripts.clone(), Vec::new());
    for script in &mut scripts {
        script.address = lines.push_mut(round_trip.line_to(&script.address)?).address.clone();
    }
    let tally = replay::play(scripts, until).await?;
    floor.finish().map(|_| tally.sent_mb_per_second())
}
