//! One broker that several subjects use one after another, so that Java is warmed up only once.

use anyhow::Result;
use zurau_wire::ids::Address;

use super::load::{Load, Run};
use crate::lab::Lab;
use crate::tls::{self, Trust};
use crate::trial::Trial;

const SETTINGS: &str = "transaction.state.log.num.partitions=1\n";

pub struct SharedBroker {
    pub lab: Lab,
    /// Adding this listener takes a restart, so it cannot wait for the subject that needs it.
    pub tls: (Address, Trust),
}

impl SharedBroker {
    /// The one that the last subject put back in [`Trial::shared`], or else a new one.
    pub async fn take(trial: &mut Trial) -> Result<Self> {
        if let Some(shared) = trial.shared.take() {
            return Ok(shared);
        }
        let mut lab = trial.lab(1, SETTINGS).await?;
        let tls = tls::add_listener(&mut lab).await?;
        // Single records make the most calls in a given time, and calls are what the JVM counts.
        let mut singles = Run::new(Load::SINGLES, &mut lab);
        singles.warm_up(trial, 40).await?;
        singles.finish().await?;
        Ok(Self { lab, tls })
    }
}
