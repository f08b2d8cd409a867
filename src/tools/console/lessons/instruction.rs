//! One action of a lesson file, with what the file claims of its facts, keeps and says.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};
use zurau_wire::clock::now_ms;

use super::condition::{Condition, check_fact};
use super::fields::{Fields, FromNode, Node, Parsed};
use super::names::{Kind, Names};
use super::progress::Beat;
use super::stage::{ASK_AGAIN_AFTER, Stage};
use super::vocabulary::{self, AnyAction, Nature};
use crate::console::words::plain;
use crate::console::{Phrase, WAIT_LIMIT};

const LONGEST_WAIT_MS: u64 = 300_000;

pub struct Instruction {
    line: usize,
    action: Box<dyn AnyAction>,
    facts: Vec<&'static str>,
    /// The action is repeated until these hold.
    until: Vec<Condition>,
    within: Duration,
    expect: Vec<Condition>,
    /// Whether the file claims anything here, so that the finding gets a tick or a cross.
    pub is_claim: bool,
    /// Each is a name and the fact that it is given to.
    keep: Vec<(String, String)>,
    pub say: Option<Phrase>,
}

impl Instruction {
    pub fn read(node: &Node, names: &mut Names) -> Parsed<Self> {
        let mut fields = Fields::of(node, names)?;
        let action = vocabulary::read(&mut fields)?;
        let mut facts = action.facts();
        facts.extend(["ms", "elapsed_ms"]);

        let until = fields.node("until");
        if let Some(until) = until.filter(|_| action.nature() != Nature::Repeatable) {
            return Err(until.mistake("This action cannot be repeated; use expect, not until"));
        }
        let until = Condition::read_all(until, &facts, fields.names)?;
        let mut expect = Condition::read_all(fields.node("expect"), &facts, fields.names)?;
        let is_claim = until.len() + expect.len() > 0 || action.nature() == Nature::Awaited;
        if facts.contains(&"answer") && until.iter().chain(&expect).all(|it| it.fact != "answer") {
            expect.insert(0, Condition::answer_is_ok());
        }
        let within = fields.duration("within_ms", LONGEST_WAIT_MS)?.unwrap_or(WAIT_LIMIT);

        let mut keep = Vec::new();
        for (name, node) in fields.node("keep").map(Node::table).transpose()?.unwrap_or_default() {
            let fact = node.text()?;
            check_fact(node, fact, &facts)?;
            fields.names.declare(node, name, Kind::of_fact(fact))?;
            keep.push((name.clone(), fact.to_owned()));
        }
        let say = fields.node("say");
        let say = say.map(|say| Phrase::from_node(say, &fields.names.with_facts(&facts)));
        let say = say.transpose()?;
        fields.finish()?;
        Ok(Self { line: node.line, action, facts, until, within, expect, is_claim, keep, say })
    }

    /// Fails if the action does, or if what the file claims does not hold.
    pub async fn perform(&self, stage: &Stage) -> Result<()> {
        let line = self.line;
        let measured = self.measure(stage).await;
        let facts = measured.with_context(|| format!("The action in line {line} has failed"))?;
        let scope = stage.scope_with(&facts);
        let broken = self.until.iter().chain(&self.expect).find(|it| !it.holds(&scope));
        for (name, fact) in &self.keep {
            stage.name(name, facts[fact].clone());
        }
        if let Some(say) = &self.say {
            let held = (self.is_claim || broken.is_some()).then_some(broken.is_none());
            stage.tell(Beat::Finding { text: say.fill(&stage.scope_with(&facts)), held });
        }
        if let Some(broken) = broken {
            let (claim, found) = (broken.spelt(&scope), plain(&scope[&broken.fact]));
            bail!("This is not what the lesson claims in line {line}: {claim}, but it is {found}");
        }
        Ok(())
    }

    /// The facts of the attempt that met `until`, or those of the last one when time has run out.
    async fn measure(&self, stage: &Stage) -> Result<Value> {
        let (began, limit_ms) = (Instant::now(), self.within.as_millis());
        let mut latest = Err(anyhow!("Waited {limit_ms} ms in vain"));
        let attempts = async {
            loop {
                latest = self.action.start(stage).await.map(|it| self.complete(it, stage, began));
                let is_met = latest.as_ref().is_ok_and(|facts| {
                    let scope = stage.scope_with(facts);
                    self.until.iter().all(|it| it.holds(&scope))
                });
                if is_met || self.action.nature() != Nature::Repeatable {
                    return;
                }
                sleep(ASK_AGAIN_AFTER).await;
            }
        };
        let _ = timeout(self.within, attempts).await;
        latest
    }

    /// Gives exactly the declared facts, so that every placeholder has a value.
    fn complete(&self, measured: Value, stage: &Stage, began: Instant) -> Value {
        let time_ms = measured["time_ms"].as_i64().unwrap_or_else(now_ms);
        let times = json!({
            "ms": began.elapsed().as_millis() as u64,
            "elapsed_ms": (time_ms - stage.state.lock().clock_zero_ms).max(0),
        });
        let value = |fact: &str| measured.get(fact).unwrap_or(&times[fact]).clone();
        self.facts.iter().map(|&fact| (fact, value(fact))).collect()
    }
}
