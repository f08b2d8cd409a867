//! Kafka's JAAS syntax, in which users and passwords are configured.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::sync::LazyLock;

use regex::Regex;

use super::SetupError;
use crate::config::{Settings, keys};

/// The Java option that names the JAAS file, looked for in `KAFKA_OPTS` as Kafka's scripts do.
pub(super) const FILE_OPTION: &str = "-Djava.security.auth.login.config";

/// `CLASS required name="value" ...;`. It holds passwords, and so cannot be printed.
pub struct Module {
    pub class: String,
    pub options: BTreeMap<String, String>,
}

/// Says where, but never what stands there.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("expected {expected} on line {line}")]
pub struct Malformed {
    expected: &'static str,
    line: usize,
}

/// The modules for one mechanism of a listener, and a description of where they belong.
pub fn of_listener(
    settings: &Settings,
    listener: &str,
    mechanism: &str,
) -> Result<(Vec<Module>, String), SetupError> {
    let setting = format!("listener.name.{listener}.{mechanism}.sasl.jaas.config").to_lowercase();
    let modules = match settings.for_mechanism(listener, mechanism)?.get(keys::SASL_JAAS_CONFIG) {
        Some(text) => parse_setting(&text.0)?,
        None => from_file(&[&format!("{}.KafkaServer", listener.to_lowercase()), "KafkaServer"])?,
    };
    Ok((modules, setting))
}

/// The first of these sections that the JAAS file has. Empty without one, or without a file.
pub fn from_file(sections: &[&str]) -> Result<Vec<Module>, SetupError> {
    let Some(file) = java_option(FILE_OPTION) else { return Ok(Vec::new()) };
    let unusable =
        |reason: String| SetupError::File { setting: FILE_OPTION, file: (&file).into(), reason };
    let bytes = std::fs::read(&file).map_err(|cause| unusable(cause.to_string()))?;
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    let mut all = parse_file(&text).map_err(|cause| unusable(cause.to_string()))?;
    Ok(sections.iter().find_map(|section| all.remove(*section)).unwrap_or_default())
}

/// The value that `KAFKA_OPTS` gives an option such as `-Dname`.
pub(super) fn java_option(name: &str) -> Option<String> {
    let options = std::env::var("KAFKA_OPTS").ok()?;
    let value = |option: &str| Some(option.strip_prefix(name)?.strip_prefix('=')?.to_owned());
    options.split_whitespace().rev().find_map(value)
}

pub fn parse_setting(text: &str) -> Result<Vec<Module>, SetupError> {
    let mut parser = Parser::new(text);
    let modules =
        parser.modules().and_then(|all| parser.expect(None, "a login module").map(|()| all));
    modules.map_err(|cause| SetupError::invalid(keys::SASL_JAAS_CONFIG.name, cause))
}

pub fn parse_file(text: &str) -> Result<BTreeMap<String, Vec<Module>>, Malformed> {
    let (mut parser, mut sections) = (Parser::new(text), BTreeMap::new());
    while parser.tokens.peek().is_some() {
        let name = parser.word("the name of a section")?;
        parser.expect(Some("{"), "'{'")?;
        sections.insert(name, parser.modules()?);
        parser.expect(Some("}"), "'}'")?;
        parser.expect(Some(";"), "';'")?;
    }
    Ok(sections)
}

/// Skips blanks and comments, and captures a quoted string, a word or any other character.
static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    let token = r#""(?:\\.|[^"\\\n])*"|'[^'\n]*'|[\w.$*-]+|."#;
    Regex::new(&format!(r"\s+|//.*|/\*(?s:.*?)(?:\*/|\z)|({token})")).unwrap()
});

struct Parser<'a> {
    text: &'a str,
    tokens: Peekable<std::vec::IntoIter<regex::Match<'a>>>,
}

impl<'a> Parser<'a> {
    fn new(text: &'a str) -> Self {
        let tokens: Vec<_> = TOKEN.captures_iter(text).filter_map(|found| found.get(1)).collect();
        Self { text, tokens: tokens.into_iter().peekable() }
    }

    fn modules(&mut self) -> Result<Vec<Module>, Malformed> {
        let mut modules = Vec::new();
        while self.tokens.peek().is_some_and(|token| token.as_str() != "}") {
            let class = self.word("a login module")?;
            let flags = ["required", "requisite", "sufficient", "optional"];
            let is_flag = |token: &str| flags.iter().any(|flag| flag.eq_ignore_ascii_case(token));
            self.take(is_flag, "a flag such as 'required'")?;
            let mut options = BTreeMap::new();
            while self.tokens.next_if(|token| token.as_str() == ";").is_none() {
                let name = self.word("an option or ';'")?;
                self.expect(Some("="), "'='")?;
                options.insert(name, self.word("a value")?);
            }
            modules.push(Module { class, options });
        }
        Ok(modules)
    }

    fn word(&mut self, expected: &'static str) -> Result<String, Malformed> {
        static ESCAPE: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\\(.)").unwrap());
        let is_word = |token: &str| token.len() > 1 || token.chars().all(char::is_alphanumeric);
        let is_garbled = |token: &str| token.contains(char::REPLACEMENT_CHARACTER);
        if self.tokens.peek().is_some_and(|token| is_garbled(token.as_str())) {
            self.take(|_| false, "UTF-8 text")?;
        }
        let token = self.take(is_word, expected)?;
        Ok(match token.as_bytes()[0] {
            b'"' | b'\'' => ESCAPE.replace_all(&token[1..token.len() - 1], "$1").into_owned(),
            _ => token.to_owned(),
        })
    }

    /// `None` is the end of the text.
    fn expect(&mut self, token: Option<&str>, expected: &'static str) -> Result<(), Malformed> {
        if token.is_none() && self.tokens.peek().is_none() {
            return Ok(());
        }
        self.take(|found| Some(found) == token, expected).map(drop)
    }

    fn take(
        &mut self,
        fits: impl Fn(&str) -> bool,
        expected: &'static str,
    ) -> Result<&'a str, Malformed> {
        match self.tokens.next() {
            Some(token) if fits(token.as_str()) => Ok(token.as_str()),
            other => {
                let at = other.map_or(self.text.trim_end().len(), |token| token.start());
                Err(Malformed { expected, line: 1 + self.text[..at].matches('\n').count() })
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_read_as_people_save_it() {
        let text = "// 用户\r\nKafkaServer {\r\n a.PlainLoginModule REQUIRED /* x; */\r\n \
                    username=admin  password=\"s;\\\"//密码\" \r\n user_bob='b';\r\n};\r\nClient {};";
        let sections = parse_file(text).unwrap();
        let [module] = &sections["KafkaServer"][..] else { panic!("one module") };
        assert_eq!(module.class, "a.PlainLoginModule");
        assert_eq!(Vec::from_iter(module.options.values()), ["s;\"//密码", "b", "admin"]);
        assert!(sections["Client"].is_empty());
    }

    #[test]
    fn an_error_names_the_line_and_not_the_secret() {
        let error = parse_file("A {\n m required\n password=\"secret\"\n};").err().unwrap();
        assert_eq!(error.to_string(), "expected an option or ';' on line 4");
        assert!(parse_setting("m required password=\"secret;").is_err());
        let garbled = parse_file("// \u{fffd}\nA { m required a=\"\u{fffd}\"; };").err().unwrap();
        assert_eq!(garbled.to_string(), "expected UTF-8 text on line 2");
        assert!(parse_setting("m required; }").is_err());
    }
}
