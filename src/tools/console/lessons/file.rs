//! Reads a lesson file, and finds its mistakes before anything starts.

use super::fields::{Fields, FromNode, Item, Node, Parsed};
use super::instruction::Instruction;
use super::names::{Kind, Names};
use super::vocabulary::{Action, Show};
use super::{Lesson, Question, Step};
use crate::console::Phrase;

const MOST_STEPS: usize = 30;
const MOST_ACTIONS: usize = 40;
const MOST_CHOICES: usize = 6;
/// Of topics and groups together.
const MOST_OWN_NAMES: usize = 30;

pub fn read(name: &str, bytes: &[u8]) -> Parsed<Lesson> {
    let (document, mut names) = (Node::parse(bytes)?, Names::new());
    let mut fields = Fields::of(&document, &mut names)?;
    let title = fixed(fields.need_node("title")?)?;
    let summary = fields.node("summary").map(fixed).transpose()?;
    let needs_ensemble = fields.get("ensemble")?.unwrap_or(false);

    let steps = tables(fields.need_node("step")?, MOST_STEPS)?;
    let own_names = declare_topics_and_groups(steps, fields.names)?;
    fields.names.has_ensemble = needs_ensemble;
    let steps = steps.iter().map(|step| read_step(step, fields.names)).collect::<Parsed<_>>()?;
    let recap = fields.get("recap")?.unwrap_or_default();
    let discussion = fields.get("discussion")?.unwrap_or_default();
    fields.finish()?;
    let (name, summary) = (name.to_owned(), summary.unwrap_or_else(|| Phrase::verbatim("")));
    Ok(Lesson { name, title, summary, needs_ensemble, steps, recap, discussion, own_names })
}

/// A text that is shown before the lesson runs, when no name has a value.
fn fixed(node: &Node) -> Parsed<Phrase> {
    let mut nothing = Names::new();
    nothing.kinds.clear();
    Phrase::from_node(node, &nothing)
}

fn tables(node: &Node, most: usize) -> Parsed<&[Node]> {
    match node.item {
        Item::Table(_) => Err(node.mistake("Write this heading in double brackets, [[like.this]]")),
        _ => node.list(1..=most),
    }
}

/// A step's text may speak of a topic or group that only its actions bring about.
fn declare_topics_and_groups(steps: &[Node], names: &mut Names) -> Parsed<Vec<String>> {
    let lists = steps.iter().flat_map(|step| [step.entry("prepare"), step.entry("action")]);
    let actions = lists.flatten().flat_map(|list| list.list(0..=usize::MAX).unwrap_or_default());
    let mut own_names = Vec::new();
    for action in actions {
        let (node, kind) = match action.entry("do").and_then(|word| word.text().ok()) {
            Some("create-topic") => (action.entry("name"), Kind::Topic),
            Some("add-consumers" | "consume") => (action.entry("group"), Kind::Group),
            _ => continue,
        };
        let Some(node) = node else { continue };
        let name = node.text()?.to_owned();
        names.declare(node, &name, kind)?;
        if !own_names.contains(&name) {
            own_names.push(name);
        }
        if own_names.len() > MOST_OWN_NAMES {
            let most = MOST_OWN_NAMES;
            return Err(node.mistake(format!("A lesson has at most {most} topics and groups")));
        }
    }
    Ok(own_names)
}

/// The keys are read in the order in which a run uses them, because each may use the names so far.
fn read_step(node: &Node, names: &mut Names) -> Parsed<Step> {
    let mut fields = Fields::of(node, names)?;
    let preparations = instructions(&mut fields, "prepare")?;
    let (title, about) = (fields.need("title")?, fields.need("about")?);
    let question = read_question(&mut fields)?;
    let mut picture = None;
    if let Some(node) = fields.node("show") {
        let mut fields = Fields::of(node, fields.names)?;
        picture = Some(Show::read(&mut fields)?);
        fields.finish()?;
    }
    let actions = instructions(&mut fields, "action")?;
    let (why, differs) = (fields.get("why")?, fields.get("differs")?);
    fields.finish()?;
    Ok(Step { title, about, question, why, differs, picture, preparations, actions })
}

fn read_question(fields: &mut Fields) -> Parsed<Option<Question>> {
    let parts = ["question", "choices", "answer"].map(|key| fields.node(key));
    if parts.iter().all(Option::is_none) {
        return Ok(None);
    }
    let text = fields.need("question")?;
    let choices = fields.need_node("choices")?.list(2..=MOST_CHOICES)?.iter();
    let choices: Vec<_> =
        choices.map(|choice| Phrase::from_node(choice, fields.names)).collect::<Parsed<_>>()?;
    let answer = fields.need_node("answer")?.number(1..=choices.len())?;
    Ok(Some(Question { text, choices, answer }))
}

fn instructions(fields: &mut Fields, key: &'static str) -> Parsed<Vec<Instruction>> {
    let Some(list) = fields.node(key) else { return Ok(Vec::new()) };
    tables(list, MOST_ACTIONS)?.iter().map(|node| Instruction::read(node, fields.names)).collect()
}
