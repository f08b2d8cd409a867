//! The mistakes in a file, the conditions, and what every built-in lesson must have.

use serde_json::json;

use super::condition::Condition;
use super::fields::Node;
use super::names::Names;
use super::vocabulary::all_actions;
use super::*;
use crate::console::Language;

const GOOD: &str = r#"title = "Mine"
[[step]]
title = "One"
about = "Broker {a} leads {orders}"
question = "Who leads?"
choices = ["{a}", "{b}"]
answer = 2
why = "It is {heir}"
show = { picture = "replicas", topic = "orders" }
[[step.prepare]]
do = "create-topic"
name = "orders"
replicas = [["a", "b"]]
settings = { min.insync.replicas = 1 }
[[step.action]]
do = "kill"
broker = "a"
[[step.action]]
do = "partition"
partition = "orders-0"
until = { leader = "b" }
keep = { heir = "leader" }
say = "ISR {isr}"
[[step.action]]
do = "produce"
topic = "orders"
values = [1]
settings = { "linger.ms" = 5 }
expect = { answer = "OK" }
"#;

#[test]
fn each_mistake_is_told_with_its_line_and_what_would_be_right() {
    assert!(file::read("", GOOD.as_bytes()).is_ok());
    let cases = [
        ("answer = 2", "answer = 3", 7, "from 1 to 2"),
        ("answer = 2", "answer = 0", 7, "from 1 to 2"),
        ("answer = 2", "", 2, "answer is missing"),
        ("answer = 2", "answer = 2 2", 7, "not TOML"),
        ("why =", "because =", 8, "Unknown key \"because\""),
        ("why = \"It is {heir}\"", "recap = [\"x\"]", 8, "above the first step"),
        ("leads {orders}", "leads {heir}", 4, "{heir} is not known here"),
        ("leads {orders}", "leads {Orders}", 4, "did you mean orders?"),
        ("ISR {isr}", "ISR {values}", 23, "{values} is not known here"),
        ("\"Mine\"", "\"Mine {a}\"", 1, "{a} is not known here"),
        ("\"Mine\"", "\"\\u001b[2J\"", 1, "control character"),
        ("\"One\"", "[\"One {a}\", \"一\"]", 3, "different placeholders"),
        ("\"kill\"", "\"kil\"", 16, "did you mean kill?"),
        ("\"kill\"", "\"run\"", 16, "Unknown action"),
        ("broker = \"a\"", "broker = \"d\"", 17, "expected one of a, b, c"),
        ("broker = \"a\"", "broker = 1", 17, "No broker is named"),
        ("broker = \"a\"", "brokers = \"a\"", 17, "did you mean broker?"),
        ("broker = \"a\"", "broker = \"a\"\nuntil = { ms = 1 }", 18, "cannot be repeated"),
        ("\"kill\"\nbroker = \"a\"", "\"kill-zookeeper-leader\"", 15, "ensemble = true"),
        ("\"kill\"", "\"empty-disk\"", 15, "only its own logs"),
        ("name = \"orders\"", "name = \"../orders\"", 12, "is no name"),
        ("name = \"orders\"", "name = \"__consumer_offsets\"", 12, "is no name"),
        ("[[\"a\", \"b\"]]", "[[\"a\", \"a\"]]", 13, "different brokers"),
        ("replicas = 1", "replicas = 0", 14, "min.insync.replicas"),
        ("min.insync.replicas", "min.insync.replica", 14, "did you mean min.insync.replicas?"),
        ("min.insync.replicas = 1", "preallocate = true", 14, "cannot set \"preallocate\""),
        ("\"orders-0\"", "\"orders-1\"", 20, "has no partition 1"),
        ("\"orders-0\"", "\"other-0\"", 20, "creates no topic"),
        ("leader = \"b\"", "leeder = \"b\"", 21, "did you mean leader?"),
        ("leader = \"b\"", "leader = { above = 1 }", 21, "cannot be tested"),
        ("leader = \"b\"", "leader = \"leader\"", 21, "with itself"),
        ("leader = \"b\"", "leader = {}", 21, "tests nothing"),
        ("heir = \"leader\"", "orders = \"leader\"", 22, "is taken"),
        ("values = [1]", "count = 1000000", 27, "from 1 to 1000"),
        ("\"linger.ms\" = 5", "\"linger.ms\" = \"soon\"", 28, "linger.ms"),
        ("\"linger.ms\" = 5", "\"bootstrap.servers\" = \"x\"", 28, "cannot set"),
        ("\"linger.ms\" = 5", "\"ssl.keystore.location\" = \"x\"", 28, "cannot set"),
        ("\"OK\"", "\"NOT_ENOUGH_REPLICA\"", 29, "did you mean NOT_ENOUGH_REPLICAS?"),
        ("values = [1]", "values = [1]\ndiffers = \"x\"", 28, "right below [[step]]"),
        ("\"kill\"", "\"message\"\nkind = \"answer\"\nname = \"Fetc\"", 18, "did you mean Fetch?"),
        ("[[step.prepare]]", "[step.prepare]", 10, "double brackets"),
    ];
    for (right, wrong, line, advice) in cases {
        assert_eq!(GOOD.matches(right).count(), 1, "{right}");
        let mistake = file::read("", GOOD.replace(right, wrong).as_bytes()).err().expect(wrong);
        assert!(mistake.line == line && mistake.message.contains(advice), "{wrong}: {mistake:?}");
    }
}

#[test]
fn a_file_is_read_as_an_editor_on_windows_saves_it() {
    let text = GOOD.replace("\"One\"", "\"\"\"One\ntwo\"\"\"").replace('\n', "\r\n");
    let lesson = file::read("", format!("\u{feff}{text}").as_bytes()).unwrap();
    assert_eq!(lesson.steps[0].title.text(Language::Zh), "One\ntwo");

    let gbk = [b"title = 1\n# ".as_slice(), b"\xd6\xd0\xce\xc4"].concat();
    let mistake = file::read("", &gbk).err().unwrap();
    assert_eq!((mistake.line, mistake.message.contains("UTF-8")), (2, true));
}

#[test]
fn deep_nesting_is_refused() {
    for text in [format!("title = {}", "[".repeat(100_000)), "a.".repeat(100_000) + "a = 1"] {
        assert!(file::read("", text.as_bytes()).is_err());
    }
}

#[test]
fn a_condition_holds_only_of_what_it_says() {
    let scope = json!({
        "a": 1, "b": 2, "c": 3, "leader": null, "isr": [2, 1], "lag": 5, "read": 7,
        "values": ["1", "x"], "offset": null,
    });
    let holds = |text: &str| {
        let facts = ["leader", "isr", "lag", "read", "values", "offset"];
        let table = Node::parse(text.as_bytes()).unwrap();
        let conditions = Condition::read_all(Some(&table), &facts, &Names::new()).unwrap();
        conditions.iter().all(|condition| condition.holds(&scope))
    };
    let pairs = [
        ("leader = 'none'", "leader = 'a'"),
        ("leader.not = 'a'", "leader.not = 'none'"),
        ("isr = ['b', 'a']", "isr = ['a', 'b']"),
        ("isr.any_order = ['a', 'b']", "isr.any_order = ['a', 'c']"),
        ("isr.has = 'a'", "isr.has = 'c'"),
        ("isr.lacks = 'c'", "isr.lacks = 'a'"),
        ("isr.count = 2", "isr.count = 3"),
        ("lag.above = 4", "lag.above = 5"),
        ("lag.below = 'read'", "lag.below = 5"),
        ("lag = { at_least = 5, at_most = 5 }", "lag = { at_least = 5, at_most = 4 }"),
        ("values = [1, 'x']", "values = ['1, x']"),
        ("offset = 'none'", "offset.at_most = 9"),
    ];
    for (true_claim, false_claim) in pairs {
        assert!(holds(true_claim), "{true_claim}");
        assert!(!holds(false_claim), "{false_claim}");
    }
}

#[test]
fn every_built_in_lesson_is_whole_and_in_both_languages() {
    for lesson in Lesson::built_in() {
        let name = &lesson.name;
        assert!(lesson.recap.len() >= 2 && lesson.discussion.len() >= 2, "{name}");
        let mut prose = vec![&lesson.summary];
        prose.extend(lesson.recap.iter().chain(&lesson.discussion));
        for step in &lesson.steps {
            assert!(step.picture.is_some(), "a step of {name} has no picture");
            assert!(step.actions.iter().any(|it| it.is_claim && it.say.is_some()), "{name}");
            let (question, why) = (step.question.as_ref().expect(name), step.why.as_ref());
            prose.extend([&step.about, &question.text, why.expect(name)]);
            prose.extend(&step.differs);
        }
        for phrase in prose {
            assert!(!phrase.text(Language::Zh).is_ascii(), "{name}: {phrase:?}");
        }
    }
}

#[test]
fn the_place_of_a_choice_does_not_give_the_answer_away() {
    let steps = Lesson::built_in().iter().flat_map(|lesson| &lesson.steps);
    let questions = steps.filter_map(|step| step.question.as_ref()).collect_vec();
    for place in 1..=4 {
        let right = questions.iter().filter(|it| it.answer == place).count() as f64;
        let having = questions.iter().filter(|it| it.choices.len() >= place);
        let by_chance: f64 = having.map(|it| 1.0 / it.choices.len() as f64).sum();
        assert!((right - by_chance).abs() <= 3.0, "choice {place}: {right}, not {by_chance}");
    }
}

#[test]
fn the_reference_names_every_action() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/lesson-files.md");
    let reference = std::fs::read_to_string(path).unwrap();
    let events = vocabulary::EVENTS.iter().map(|(kind, _)| (*kind).to_owned());
    for word in all_actions().into_iter().chain(events) {
        assert!(reference.contains(&format!("`{word}`")), "{word}");
    }
}
