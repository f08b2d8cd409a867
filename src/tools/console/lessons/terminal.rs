//! Presents a lesson as lines of text.

use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use serde::Deserialize;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, BufReader, Lines, Stdin, stdin};
use tokio::sync::watch;
use tokio::time::sleep;

use super::progress::Beat;
use super::{Lesson, LessonProgress, LessonRun, Prediction};
use crate::console::{Classroom, Language, Phrase, until, words};

#[derive(Deserialize)]
struct Words {
    step: Phrase,
    prompt: Phrase,
    go_on: Phrase,
    right: Phrase,
    wrong: Phrase,
    answer: Phrase,
    differs: Phrase,
    retry: Phrase,
    again: Phrase,
    recap: Phrase,
    discussion: Phrase,
    passed: Phrase,
}

/// What lets a step go on.
#[derive(Clone, Copy)]
pub enum Pace {
    Keyboard,
    /// Nothing is asked, and each step acts after this pause.
    Timed(Duration),
}

struct Terminal {
    words: Words,
    language: Language,
    pace: Pace,
    keyboard: Lines<BufReader<Stdin>>,
    prediction: Prediction,
}

/// Runs a lesson in the terminal. It fails if a step does, and is not tried again.
pub async fn present(
    lesson: Arc<Lesson>,
    room: Arc<Classroom>,
    language: Language,
    pace: Pace,
    is_saved: bool,
) -> Result<()> {
    let (words, keyboard) = (words::load("terminal"), BufReader::new(stdin()).lines());
    let mut terminal = Terminal { words, language, pace, keyboard, prediction: None };
    terminal.say("", &lesson.title)?;
    terminal.say("", &lesson.summary)?;

    let progress = watch::Sender::<Option<LessonProgress>>::default();
    let mut run = LessonRun::begin(lesson, room, progress.clone())?;
    if !is_saved {
        run.without_pictures();
    }
    let giving = async {
        run.give().await;
        anyhow::Ok(())
    };
    tokio::try_join!(giving, terminal.follow(&progress)).map(drop)
}

impl Terminal {
    async fn follow(&mut self, progress: &watch::Sender<Option<LessonProgress>>) -> Result<()> {
        let mut shown = 0;
        loop {
            let next = until(progress, |progress| {
                let LessonProgress { beats, awaited, .. } = progress.as_ref()?;
                Some((beats.get(shown)?.clone(), awaited.is_some() && beats.len() == shown + 1))
            });
            let (beat, is_awaited) = next.await;
            shown += 1;
            self.show(&beat)?;
            match &beat {
                Beat::Recap { .. } => return Ok(()),
                Beat::Step { choices, .. } if is_awaited => {
                    self.prediction = self.ask(choices.len()).await?;
                    writeln!(io::stdout())?;
                }
                Beat::Failed { failure } => self.offer_retry(failure).await?,
                _ => {}
            }
            if is_awaited {
                let cue = |progress: &mut LessonProgress| progress.cue(self.prediction, shown);
                progress.send_modify(|progress| progress.iter_mut().for_each(cue));
            }
        }
    }

    fn show(&self, beat: &Beat) -> io::Result<()> {
        let (words, language) = (&self.words, self.language);
        match beat {
            Beat::Prepare { again: true, .. } => self.say("\n  ", &words.again),
            Beat::Step { number, of, title, about, question, choices, .. } => {
                let step = words.step.fill(&json!({"number": number, "of": of}));
                self.say(&format!("\n{}", step.text(language)), title)?;
                self.say("  ", about)?;
                question.iter().try_for_each(|question| self.say("\n  ", question))?;
                (1..).zip(choices).try_for_each(|(nth, it)| self.say(&format!("    {nth}) "), it))
            }
            Beat::Finding { text, held: None } => self.say("  · ", text),
            Beat::Finding { text, held: Some(true) } => self.say("  ✓ ", text),
            Beat::Finding { text, held: Some(false) } => self.say("  ✗ ", text),
            Beat::Answer { choice, why, differs } => {
                let verdict = choice.map(|choice| {
                    let verdict = match self.prediction {
                        None => &words.answer,
                        Some(prediction) if prediction == choice => &words.right,
                        Some(_) => &words.wrong,
                    };
                    verdict.fill(&json!({"choice": choice}))
                });
                let verdict = verdict.as_ref().map_or("", |verdict| verdict.text(language));
                self.say(&format!("\n  {verdict}"), why.as_ref().unwrap_or(&Phrase::verbatim("")))?;
                let lead = format!("  {}", words.differs.text(language));
                differs.iter().try_for_each(|differs| self.say(&lead, differs))
            }
            Beat::Recap { points, discussion } => {
                for (heading, items) in [(&words.recap, points), (&words.discussion, discussion)] {
                    items.first().map(|_| self.say("\n", heading)).transpose()?;
                    items.iter().try_for_each(|item| self.say("  - ", item))?;
                }
                self.say("\n", &words.passed)
            }
            Beat::Prepare { .. }
            | Beat::Show { .. }
            | Beat::Cued { .. }
            | Beat::Pause
            | Beat::Failed { .. }
            | Beat::Retry => Ok(()),
        }
    }

    /// An empty line, or the end of the input, predicts nothing.
    async fn ask(&mut self, choices: usize) -> io::Result<Prediction> {
        if let Pace::Timed(pause) = self.pace {
            sleep(pause).await;
            return Ok(None);
        }
        let prompt = if choices == 0 { &self.words.go_on } else { &self.words.prompt };
        let prompt = prompt.fill(&json!({"choices": choices}));
        loop {
            let line = self.read_line(&prompt).await?.unwrap_or_default();
            let choice = line.trim().parse().ok().filter(|it| (1..=choices).contains(it));
            if choice.is_some() || choices == 0 || line.trim().is_empty() {
                return Ok(choice);
            }
        }
    }

    /// Fails with the step's failure, unless the reader wants another attempt.
    async fn offer_retry(&mut self, failure: &Phrase) -> Result<()> {
        if let Pace::Keyboard = self.pace {
            self.say("\n  ", failure)?;
            let line = self.read_line(&self.words.retry.clone()).await?.unwrap_or_default();
            if line.trim().eq_ignore_ascii_case("r") {
                return Ok(());
            }
        }
        bail!(printable(failure.text(Language::En)))
    }

    async fn read_line(&mut self, prompt: &Phrase) -> io::Result<Option<String>> {
        write!(io::stdout(), "  {}", prompt.text(self.language))?;
        io::stdout().flush()?;
        self.keyboard.next_line().await
    }

    fn say(&self, lead: &str, phrase: &Phrase) -> io::Result<()> {
        let text = printable(phrase.text(self.language)).replace('`', "");
        writeln!(io::stdout(), "{lead}{text}")
    }
}

/// A finding may quote records that others have written, which must not command the terminal.
fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && !matches!(c, '\n' | '\t'), "\u{fffd}")
}
