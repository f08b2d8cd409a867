//! The teacher's routes about the class: its link, who has joined, and who may.

use std::sync::Arc;

use axum::http::header;
use axum::response::IntoResponse;
use axum::routing::{get, post};
use axum::{Json, Router};
use qrcode::render::svg;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::console::api::Answer;
use crate::console::class::StudentId;
use crate::console::{Class, wait_for};

type State = axum::extract::State<Arc<Class>>;

pub fn routes<Outer>(class: Arc<Class>) -> Router<Outer> {
    Router::new()
        .route("/api/class", get(describe))
        .route("/api/class/qr", get(qr_code))
        .route("/api/class/lock", post(lock))
        .route("/api/class/remove", post(remove))
        .with_state(class)
}

async fn describe(class: State) -> Json<Value> {
    let roster = class.roster.borrow();
    let students = (roster.names().iter())
        .map(|(&id, name)| json!({"id": id, "name": name, "user": class.accounts.user_of(id)}));
    Json(json!({
        "link": class.link(),
        "code": class.code,
        "locked": roster.is_locked,
        "students": Vec::from_iter(students),
    }))
}

async fn qr_code(class: State) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, "image/svg+xml")], class.qr_code().render::<svg::Color>().build())
}

#[derive(Deserialize)]
struct Lock {
    locked: bool,
}

async fn lock(class: State, Json(Lock { locked }): Json<Lock>) {
    class.roster.send_modify(|roster| roster.is_locked = locked);
}

#[derive(Deserialize)]
struct Removal {
    student: StudentId,
}

async fn remove(class: State, Json(Removal { student }): Json<Removal>) -> Answer<()> {
    let leave = || class.change(|roster| roster.remove(student));
    Ok(wait_for("the student's removal", class.accounts.remove(student, leave)).await??)
}
