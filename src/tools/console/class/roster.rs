//! Who has joined the class, and how each has voted.
//!
//! A student votes once on a question, and only while it is open. Its counts are told only while it
//! is closed, so that nobody follows the majority.

use std::collections::{BTreeMap, VecDeque};

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

const MOST_STUDENTS: usize = 500;
const LONGEST_NAME: usize = 40;
/// Earlier questions are forgotten here, and stay in the recording.
const QUESTIONS_KEPT: usize = 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct StudentId(u32);

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Question {
    pub id: u64,
    pub choices: usize,
    pub is_open: bool,
}

struct Poll {
    question: Question,
    /// Each choice is counted from 1.
    ballots: BTreeMap<StudentId, usize>,
}

#[derive(Default)]
pub struct Roster {
    /// Whether the teacher lets nobody else join.
    pub is_locked: bool,
    names: BTreeMap<StudentId, String>,
    ever_joined: u32,
    /// Oldest first. At most one is open.
    polls: VecDeque<Poll>,
}

impl Roster {
    pub fn names(&self) -> &BTreeMap<StudentId, String> {
        &self.names
    }

    pub fn join(&mut self, name: &str) -> anyhow::Result<StudentId> {
        let name = name.trim();
        ensure!(!self.is_locked, "The teacher lets nobody else join");
        ensure!(
            self.names.len() < MOST_STUDENTS,
            "The class is full, with {MOST_STUDENTS} students"
        );
        ensure!(
            (1..=LONGEST_NAME).contains(&name.chars().count()) && !name.contains(char::is_control),
            "A name has 1 to {LONGEST_NAME} characters, on one line"
        );
        self.ever_joined += 1;
        let student = StudentId(self.ever_joined);
        self.names.insert(student, name.to_owned());
        Ok(student)
    }

    /// The student's votes go too.
    pub fn remove(&mut self, student: StudentId) -> anyhow::Result<()> {
        self.names.remove(&student).context("There is no such student")?;
        for poll in &mut self.polls {
            poll.ballots.remove(&student);
        }
        Ok(())
    }

    /// Follows the lesson's current question, and says whether that has changed anything.
    pub fn ask(&mut self, current: Option<Question>) -> bool {
        let mut has_changed = false;
        for Poll { question, .. } in &mut self.polls {
            let is_open = current.is_some_and(|it| it.id == question.id && it.is_open);
            has_changed |= std::mem::replace(&mut question.is_open, is_open) != is_open;
        }
        let is_new = |it: &Question| self.polls.iter().all(|poll| poll.question.id != it.id);
        if let Some(question) = current.filter(|it| it.choices > 0 && is_new(it)) {
            self.polls.push_back(Poll { question, ballots: BTreeMap::new() });
            self.polls.drain(..self.polls.len().saturating_sub(QUESTIONS_KEPT));
            has_changed = true;
        }
        has_changed
    }

    pub fn vote(&mut self, student: StudentId, question: u64, choice: usize) -> anyhow::Result<()> {
        ensure!(self.names.contains_key(&student), "There is no such student");
        let poll =
            self.polls.iter_mut().find(|it| it.question.id == question && it.question.is_open);
        let poll = poll.context("This question is not open")?;
        ensure!((1..=poll.question.choices).contains(&choice), "The question has no such choice");
        ensure!(!poll.ballots.contains_key(&student), "You have voted on this question already");
        poll.ballots.insert(student, choice);
        Ok(())
    }

    /// A student's own choices, by question.
    pub fn votes_of(&self, student: StudentId) -> BTreeMap<u64, usize> {
        let vote = |poll: &Poll| Some((poll.question.id, *poll.ballots.get(&student)?));
        self.polls.iter().filter_map(vote).collect()
    }

    /// What everybody may know.
    pub fn tally(&self) -> Value {
        let questions = self.polls.iter().map(|Poll { question, ballots }| {
            let count = |choice| ballots.values().filter(|&&it| it == choice).count();
            let counts =
                (!question.is_open).then(|| Vec::from_iter((1..=question.choices).map(count)));
            (question.id, json!({"voted": ballots.len(), "counts": counts}))
        });
        json!({"joined": self.names.len(), "questions": BTreeMap::from_iter(questions)})
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn question(id: u64, is_open: bool) -> Option<Question> {
        Some(Question { id, choices: 2, is_open })
    }

    #[test]
    fn a_vote_counts_once_while_its_question_is_open_and_is_told_afterwards() {
        let mut roster = Roster::default();
        let [ann, bo, cy] = ["Ann", "Bo", "Cy"].map(|name| roster.join(name).unwrap());
        assert!(roster.vote(ann, 7, 1).is_err());
        roster.ask(question(7, true));
        assert!([0, 3].iter().all(|&choice| roster.vote(ann, 7, choice).is_err()));
        roster.vote(ann, 7, 2).and(roster.vote(bo, 7, 2)).unwrap();
        assert!(roster.vote(ann, 7, 1).is_err());
        assert_eq!(roster.tally()["questions"]["7"], json!({"voted": 2, "counts": null}));

        roster.ask(None);
        assert!(roster.vote(cy, 7, 1).is_err());
        assert_eq!(roster.tally()["questions"]["7"]["counts"], json!([0, 2]));

        // A step that is tried again takes the missing votes, and no second ones.
        roster.ask(question(7, true));
        assert!(roster.vote(cy, 7, 1).is_ok() && roster.vote(ann, 7, 1).is_err());
        roster.remove(bo).unwrap();
        roster.ask(question(8, true));
        assert_eq!(roster.tally()["questions"]["7"]["counts"], json!([1, 1]));
    }

    #[test]
    fn the_roster_is_bounded() {
        let mut roster = Roster::default();
        for name in [" ", "a\nb", &"字".repeat(LONGEST_NAME + 1)] {
            assert!(roster.join(name).is_err(), "{name:?}");
        }
        let joined = (0..600).filter(|_| roster.join(&"字".repeat(LONGEST_NAME)).is_ok());
        assert_eq!(joined.count(), MOST_STUDENTS);
        assert!((0..100).all(|id| roster.ask(question(id, false))));
        assert_eq!(roster.polls.len(), QUESTIONS_KEPT);
    }
}
