//! The controller election: the first broker to create `/controller` wins and raises
//! `/controller_epoch`, which fences every earlier controller. Partition leaders are not elected
//! here, but by the broker's `controller/machine/leader_election.rs`.

use serde::Deserialize;
use serde_json::json;
use zookeeper_client::CreateMode::Ephemeral;
use zookeeper_client::Stat;

use crate::brokers::timestamp;
use crate::error::skip_malformed;
use crate::read::{parse_json, parse_text};
use crate::write::{Operation, to_json};
use crate::{BrokerId, ControllerEpoch, Result, Versioned, Zookeeper, paths};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Controller {
    pub broker: BrokerId,
    pub epoch: ControllerEpoch,
}

#[derive(Debug)]
pub enum Claim {
    /// Every write through `fenced` fails as [`crate::Error::Fenced`] once another broker has won.
    Won {
        epoch: ControllerEpoch,
        fenced: Zookeeper,
    },
    HeldBy(BrokerId),
}

#[derive(Deserialize)]
struct ControllerJson {
    brokerid: BrokerId,
}

impl Zookeeper {
    pub async fn controller(&self) -> Result<Option<Controller>> {
        let holder = self.get_json::<ControllerJson>(paths::CONTROLLER).await?;
        let Some(holder) = holder else { return Ok(None) };
        let epoch = self.controller_epoch().await?.map_or(ControllerEpoch(0), |it| it.value);
        Ok(Some(Controller { broker: holder.value.brokerid, epoch }))
    }

    /// Becomes the controller unless another broker is. Only a registered broker that is not
    /// acting as controller may ask: a `/controller` that names it, or nobody, is replaced.
    pub async fn claim_controller(&self, broker: BrokerId) -> Result<Claim> {
        // A session's requests are served in order, so a checkpoint would hold up the winner's
        // reads while partitions lack leaders. Its first write of a state asks for one, as does the
        // mirror.
        let mut claiming = self.clone();
        claiming.fence.skips_checkpoint = true;
        loop {
            // The epoch is read first. Whoever wins after this read changes its version.
            let both = [paths::CONTROLLER_EPOCH, paths::CONTROLLER].map(str::to_owned);
            let mut znodes = self.get_many(&both).await?.into_iter();
            let (epoch, holder) = (znodes.next().flatten(), znodes.next().flatten());
            let Some(Versioned { value: previous, version }) = epoch.map(read_epoch).transpose()?
            else {
                let create = [Operation::create(paths::CONTROLLER_EPOCH, b"0".to_vec())];
                if let Err(conflict) = self.transact(&create).await? {
                    conflict.fail_if_parent_missing()?;
                }
                continue;
            };
            let mut operations = Vec::new();
            if let Some((data, _)) = holder {
                match skip_malformed(parse_json(paths::CONTROLLER, &data)) {
                    Some(ControllerJson { brokerid }) if brokerid != broker => {
                        return Ok(Claim::HeldBy(brokerid));
                    }
                    _ => operations.push(Operation::delete(paths::CONTROLLER, None)),
                }
            }
            let epoch = previous.next();
            let claim = json!({"version": 1, "brokerid": broker, "timestamp": timestamp()});
            operations.extend([
                Operation::create_as(Ephemeral, paths::CONTROLLER, to_json(&claim)),
                Operation::set(paths::CONTROLLER_EPOCH, epoch.to_string().into(), Some(version)),
            ]);
            if claiming.transact(&operations).await?.is_ok() {
                let mut fenced = self.clone();
                fenced.fence.controller_epoch = Some(version.next());
                return Ok(Claim::Won { epoch, fenced });
            }
        }
    }

    pub async fn controller_epoch(&self) -> Result<Option<Versioned<ControllerEpoch>>> {
        self.get(paths::CONTROLLER_EPOCH).await?.map(read_epoch).transpose()
    }
}

fn read_epoch((data, stat): (Vec<u8>, Stat)) -> Result<Versioned<ControllerEpoch>> {
    Ok(Versioned::at(&stat, parse_text(paths::CONTROLLER_EPOCH, data.trim_ascii())?))
}
