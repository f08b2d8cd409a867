//! Presents a lesson as lines of text.

use std::io::{self, Write};
use std::sync::Arc;

use serde::Deserialize;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, BufReader, Lines, Stdin, stdin};
use tokio::sync::mpsc;

use super::{Lesson, LessonEvent, Prediction};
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
    prediction: Prediction,
}

/// Runs a lesson in the terminal. With `auto` it asks for no predictions.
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

    let ((beats, mut heard), (inputs, input_queue)) = (mpsc::unbounded_channel(), mpsc::channel(1));
    let giving =
        async { Ok(lesson.run(room, move |beat| drop(beats.send(beat)), input_queue).await) };
    let showing = async {
        while let Some(beat) = heard.recv().await {
            terminal.show(&beat).await?;
            if beat.awaits_input() {
                let _ = inputs.send(terminal.prediction).await;
            }
        }
        io::Result::Ok(())
    };
    tokio::try_join!(giving, showing)?.0
}

impl Terminal {
    async fn show(&mut self, beat: &LessonEvent) -> io::Result<()> {
        match beat {
            LessonEvent::Step { number, of, title, about, question, choices } => {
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
            LessonEvent::Finding { text, held: None } => self.say("  · ", text),
            LessonEvent::Finding { text, held: Some(true) } => self.say("  ✓ ", text),
            LessonEvent::Finding { text, held: Some(false) } => self.say("  ✗ ", text),
            LessonEvent::Answer { choice, why } => {
                let error_name = match self.prediction {
                    None => &self.words.answer,
                    Some(prediction) if prediction == *choice => &self.words.right,
                    Some(_) => &self.words.wrong,
                };
                let error_name = error_name.fill(&json!({"choice": choice}));
                self.say(&format!("\n  {}", error_name.text(self.language)), why)
            }
            LessonEvent::End { failure: None } => self.say("\n", &self.words.passed),
            LessonEvent::End { .. }
            | LessonEvent::Cued { .. }
            | LessonEvent::Focus { .. }
            | LessonEvent::Pause => Ok(()),
        }
    }

    /// An empty line, or the end of the input, predicts nothing.
    async fn ask(&mut self, choices: usize) -> io::Result<Prediction> {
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
