//! One znode: its data, its metadata and its children.

use anyhow::Context;
use axum::Json;
use axum::extract::Query;
use serde::Deserialize;
use serde_json::json;

use super::{Answer, State};
use crate::console::observer::Payload;

const SHOWN_BYTES: usize = 64 << 10;
const SHOWN_CHILDREN: usize = 1000;
/// Below these lie SCRAM credentials, brokers' encrypted passwords and delegation tokens. Another
/// cluster's chroot may lie in this tree, so they count anywhere in a path.
const MAY_HOLD_SECRETS: [&str; 3] = ["/config/users/", "/config/brokers/", "/delegation_token/"];

#[derive(Deserialize)]
pub struct Znode {
    path: String,
}

pub async fn describe(console: State, Query(Znode { path }): Query<Znode>) -> Answer {
    let zookeeper = console.observer.zookeeper()?;
    let (znode, children) = tokio::try_join!(zookeeper.get(&path), zookeeper.list(&path))?;
    let (data, stat) = znode.with_context(|| format!("There is no znode {path}"))?;
    let mut children = children.unwrap_or_default();
    children.sort_by_key(|name| name.parse::<u64>().ok());
    children.truncate(SHOWN_CHILDREN);
    let is_secret = MAY_HOLD_SECRETS.iter().any(|place| path.contains(place));
    Ok(Json(json!({
        "data": (!is_secret).then(|| Payload::new(&data, SHOWN_BYTES)),
        "children": children,
        "child_count": stat.num_children,
        "version": stat.version,
        "czxid": stat.czxid.to_string(),
        "created_ms": stat.ctime,
        "modified_ms": stat.mtime,
        "owner": (stat.ephemeral_owner != 0).then(|| format!("{:#x}", stat.ephemeral_owner)),
    })))
}
