//! The page and the recording as one file, which replays with no server.
//!
//! The recording is compressed and written in Base64, so no name or record in it can end its
//! element. The page's files become `data:` URLs, and its policy forbids every other source.

use std::io::{self, Write};
use std::sync::LazyLock;

use axum::http::header;
use axum::response::IntoResponse;
use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::Compression;
use flate2::write::GzEncoder;
use regex::{Captures, Regex};
use serde_json::{Map, json};
use sha2::{Digest, Sha256};
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;

use super::page::{Files, vocabulary};
use super::{Answer, State};
use crate::console::Observer;

/// A whole class may press the button at once, and must leave the cluster its processors.
static SAVING: Semaphore = Semaphore::const_new(1);
static PAGE: LazyLock<String> = LazyLock::new(inline_page);
static IMPORT: LazyLock<Regex> = LazyLock::new(|| pattern(r#"(from|import) "(\.[^"]+)";"#));

pub async fn download(console: State) -> Answer<impl IntoResponse> {
    let turn = SAVING.acquire().await?;
    let observer = console.observer.clone();
    // The work goes on if the browser hangs up, so it holds the turn itself.
    let saving = spawn_blocking(move || {
        let _turn = turn;
        save_page(&observer)
    });
    let page = saving.await?;
    let headers = [
        (header::CONTENT_TYPE, "text/html; charset=utf-8"),
        (header::CONTENT_DISPOSITION, "attachment"),
    ];
    Ok((headers, page))
}

/// Nothing of a login, of the console's settings or of what is only announced goes into it.
pub fn save_page(observer: &Observer) -> String {
    let packed = pack(observer).expect("writing to memory cannot fail");
    let recording = BASE64_STANDARD.encode(packed);
    let element = format!(r#"<script type="application/gzip" id="recording">{recording}</script>"#);
    PAGE.replacen("</body>", &format!("{element}</body>"), 1)
}

/// The first line is the page's words, and the others are those of a `start` event.
fn pack(observer: &Observer) -> io::Result<Vec<u8>> {
    let mut packed = GzEncoder::new(Vec::new(), Compression::default());
    packed.write_all(format!("{}\n", vocabulary()).as_bytes())?;
    packed.write_all(&observer.recording.lines().concat())?;
    packed.finish()
}

fn inline_page() -> String {
    let modules = Files::iter().filter(|path| path.ends_with(".js") && path != "app.js");
    let imports: Map<_, _> =
        modules.map(|path| (path.to_string(), json!(data_url(&path)))).collect();
    let import_map = json!({"imports": imports}).to_string();
    let digest = BASE64_STANDARD.encode(Sha256::digest(&import_map));
    let head = format!(
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; \
         script-src data: 'sha256-{digest}'; style-src data:; img-src data:; \
         connect-src data:; base-uri 'none'; form-action 'none'; \
         require-trusted-types-for 'script'\">\n\
         <script type=\"importmap\">{import_map}</script>\n<title>"
    );
    let inline = |found: &Captures| format!("{}=\"{}\"", &found[1], data_url(&found[2]));
    let page =
        pattern(r#"\b(href|src)="([^"]+)""#).replace_all(&read("index.html"), inline).into_owned();
    page.replacen("<title>", &head, 1)
}

/// A module in a `data:` URL has no directory, so it imports the others by their whole paths.
fn data_url(path: &str) -> String {
    let absolute = |found: &Captures| format!("{} \"{}\";", &found[1], resolve(path, &found[2]));
    let text = read(path);
    let file = Files::get(path).expect("it has just been read");
    let content = BASE64_STANDARD.encode(IMPORT.replace_all(&text, absolute).as_bytes());
    format!("data:{};charset=utf-8;base64,{content}", file.metadata.mimetype())
}

fn resolve(importer: &str, relative: &str) -> String {
    let mut path: Vec<_> = importer.split('/').collect();
    path.pop();
    for step in relative.split('/') {
        match step {
            "." => {}
            ".." => drop(path.pop()),
            name => path.push(name),
        }
    }
    path.join("/")
}

fn read(path: &str) -> String {
    let file = Files::get(path).unwrap_or_else(|| panic!("the page has no file {path}"));
    String::from_utf8_lossy(&file.data).into_owned()
}

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the pattern is valid")
}
