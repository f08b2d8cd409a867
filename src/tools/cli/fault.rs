//! `zurau demo FAULT`: does something to a demo that runs in another terminal.

use std::path::Path;

use zurau_wire::ids::BrokerId;

use super::output::say;
use crate::console::Language;
use crate::demo::{Fault, FaultRequest, remote};

#[derive(clap::Args)]
pub struct FaultArgs {
    /// Instead of starting a demo, do this to the one that is running
    #[arg(conflicts_with_all = ["brokers", "port", "zookeeper", "ensemble", "lessons"])]
    #[arg(conflicts_with_all = ["ClassArgs", "Serving"])]
    fault: Option<Fault>,
    /// The broker's id, for a fault that is done to a broker
    broker: Option<BrokerId>,
    /// What slow-peers and slow-zookeeper add to each message, in each direction [default: 300]
    #[arg(long, value_name = "MS", requires = "fault")]
    delay_ms: Option<u32>,
}

impl FaultArgs {
    /// `None` if a demo is to be started instead.
    pub fn request(&self) -> Option<FaultRequest> {
        Some(FaultRequest {
            delay_ms: self.delay_ms,
            ..FaultRequest::new(self.fault?, self.broker)
        })
    }
}

pub async fn send(
    request: FaultRequest,
    directory: Option<&Path>,
    language: Language,
) -> anyhow::Result<()> {
    request.check()?;
    let (text, facts) = remote::send(request, directory).await?;
    say!("{}", language.event(&text, &facts));
    Ok(())
}
