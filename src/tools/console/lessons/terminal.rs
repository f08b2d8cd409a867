//! Presents a lesson as lines of text.

use std::io::{self, Write};
use std::sync::Arc;

use serde::Deserialize;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, BufReader, Lines, Stdin, stdin};
use tokio::sync::mpsc;

use super::{Beat, Cue, Lesson};
use crate::console::{Classroom, Language, Phrase, words};

#[derive(Deserialize)]
struct Words {
    step: Phrase,
    prompt: Phrase,
    right: Phrase,
    wrong: Phrase,
    answer: Phrase,
    passed: Phrase,
}

struct Terminal {
    words: Words,
    language: Language,
    /// `None` asks nothing.
    keyboard: Option<Lines<BufReader<Stdin>>>,
    prediction: Cue,
}

/// Gives a lesson. With `auto` it asks for no predictions.
pub async fn present(
    lesson: &Lesson,
    room: Arc<Classroom>,
    language: Language,
    auto: bool,
) -> anyhow::Result<()> {
    let keyboard = (!auto).then(|| BufReader::new(stdin()).lines());
    let words = words::load("terminal");
    let mut terminal = Terminal { words, language, keyboard, prediction: None };
    let heading = lesson.words();
    terminal.say("", &heading.title)?;
    terminal.say("", &heading.summary)?;

    let ((beats, mut heard), (cues, cued)) = (mpsc::unbounded_channel(), mpsc::channel(1));
    let giving = async { Ok(lesson.give(room, move |beat| drop(beats.send(beat)), cued).await) };
    let showing = async {
        while let Some(beat) = heard.recv().await {
            terminal.show(&beat).await?;
            if beat.awaits_cue() {
                let _ = cues.send(terminal.prediction).await;
            }
        }
        io::Result::Ok(())
    };
    tokio::try_join!(giving, showing)?.0
}

impl Terminal {
    async fn show(&mut self, beat: &Beat) -> io::Result<()> {
        match beat {
            Beat::Step { number, of, title, about, question, choices } => {
                let step = self.words.step.fill(&json!({"number": number, "of": of}));
                self.say(&format!("\n{}", step.text(self.language)), title)?;
                self.say("  ", about)?;
                self.say("\n  ", question)?;
                for (number, choice) in (1..).zip(choices) {
                    self.say(&format!("    {number}) "), choice)?;
                }
                self.prediction = self.ask(choices.len()).await?;
                writeln!(io::stdout())
            }
            Beat::Finding { text, held: None } => self.say("  · ", text),
            Beat::Finding { text, held: Some(true) } => self.say("  ✓ ", text),
            Beat::Finding { text, held: Some(false) } => self.say("  ✗ ", text),
            Beat::Answer { choice, why } => {
                let verdict = match self.prediction {
                    None => &self.words.answer,
                    Some(prediction) if prediction == *choice => &self.words.right,
                    Some(_) => &self.words.wrong,
                };
                let verdict = verdict.fill(&json!({"choice": choice}));
                self.say(&format!("\n  {}", verdict.text(self.language)), why)
            }
            Beat::End { failure: None } => self.say("\n", &self.words.passed),
            Beat::End { .. } | Beat::Cued { .. } | Beat::Focus { .. } | Beat::Pause => Ok(()),
        }
    }

    /// An empty line, or the end of the input, predicts nothing.
    async fn ask(&mut self, choices: usize) -> io::Result<Cue> {
        let prompt = self.words.prompt.fill(&json!({"choices": choices}));
        while let Some(keyboard) = &mut self.keyboard {
            write!(io::stdout(), "  {}", prompt.text(self.language))?;
            io::stdout().flush()?;
            let line = keyboard.next_line().await?.unwrap_or_default();
            let choice = line.trim().parse().ok().filter(|it| (1..=choices).contains(it));
            if choice.is_some() || line.trim().is_empty() {
                return Ok(choice);
            }
        }
        Ok(None)
    }

    fn say(&self, lead: &str, phrase: &Phrase) -> io::Result<()> {
        writeln!(io::stdout(), "{lead}{}", phrase.text(self.language).replace('`', ""))
    }
}
