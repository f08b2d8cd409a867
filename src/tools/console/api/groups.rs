//! The routes for consumer groups: a summary of all, and the details of one.

use anyhow::Context;
use axum::Json;
use axum::extract::Query;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Answer, State};
use crate::console::observer::Groups;

#[derive(Deserialize)]
pub struct Named {
    name: String,
}

pub fn summary(groups: &Groups) -> Value {
    let lines = groups.known.iter().map(|(name, group)| {
        json!({
            "name": name,
            "state": group.description.state,
            "members": group.description.members.len(),
            "partitions": group.partitions.len(),
            "lag": group.lag,
            "growing": group.history.keeps_growing(),
            "history": group.history.latest(60),
            "heard_ms": group.heard_ms,
        })
    });
    json!({"trouble": groups.trouble, "list": lines.collect::<Vec<_>>()})
}

pub async fn describe(console: State, Query(Named { name }): Query<Named>) -> Answer {
    let groups = console.observer.groups.borrow();
    let group = groups.known.get(&name).with_context(|| format!("There is no group {name:?}"))?;
    Ok(Json(json!(group)))
}
