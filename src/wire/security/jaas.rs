//! Kafka's JAAS syntax, in which users and passwords are configured.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::sync::LazyLock;

use regex::{Captures, Regex};

use super::SetupError;
use crate::config::{Settings, java, keys, placeholders, text};

/// The Java option that names the JAAS file.
pub(super) const FILE_OPTION: &str = "-Djava.security.auth.login.config";

/// `CLASS required name="value" ...;`. It holds passwords, and so cannot be printed.
pub struct Module {
    pub class: String,
    pub options: BTreeMap<String, String>,
}

/// A syntax error. It gives the place but never the text there, which may be a password.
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

/// The first of these sections that the JAAS file has, with each `${NAME}` in its values resolved.
/// Empty without such a section, or without a file.
pub fn from_file(sections: &[&str]) -> Result<Vec<Module>, SetupError> {
    let Some(file) = &file() else { return Ok(Vec::new()) };
    let unusable =
        |reason: String| SetupError::File { setting: FILE_OPTION, file: file.into(), reason };
    let text = text::read(file.as_ref()).map_err(|cause| unusable(cause.to_string()))?;
    let mut all = parse_file(&text).map_err(|cause| unusable(cause.to_string()))?;
    let mut modules = sections.iter().find_map(|section| all.remove(*section)).unwrap_or_default();
    for (name, value) in modules.iter_mut().flat_map(|module| &mut module.options) {
        let place = format!("the option {name} of {file}");
        *value = placeholders::resolve_system_properties(value, &place)?;
    }
    Ok(modules)
}

pub(super) fn file() -> Option<String> {
    // Java also takes a URL, and a second `=` that tells it to read no other file.
    Some(java_option(FILE_OPTION)?.trim_start_matches('=').trim_start_matches("file:").to_owned())
}

/// The value of an option such as `-Dname`, from `KAFKA_OPTS` or another of Java's variables.
pub(super) fn java_option(option: &str) -> Option<String> {
    java::system_property(option.strip_prefix("-D")?)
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
    let token = r#""(?:\\.|[^"\\\r\n])*"|'(?:\\.|[^'\\\r\n])*'|[\w.$*-]+|."#;
    // Java refuses `#`. Only at a line's start can it not be part of a password.
    let comment = r"(?:\A|[\r\n])[ \t]*#[^\r\n]*|//[^\r\n]*|/\*(?s:.*?)(?:\*/|\z)";
    Regex::new(&format!(r"{comment}|\s|({token})")).unwrap()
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
        let is_word = |token: &str| token.len() > 1 || token.chars().all(char::is_alphanumeric);
        let is_garbled = |token: &str| token.contains(char::REPLACEMENT_CHARACTER);
        if self.tokens.peek().is_some_and(|token| is_garbled(token.as_str())) {
            self.take(|_| false, "UTF-8 text")?;
        }
        let token = self.take(is_word, expected)?;
        Ok(match token.as_bytes()[0] {
            b'"' | b'\'' => unescape(&token[1..token.len() - 1]),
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
                let line = self.text[..at].replace("\r\n", "\n").split(['\r', '\n']).count();
                Err(Malformed { expected, line })
            }
        }
    }
}

/// The escapes of Java's `StreamTokenizer`, so that both kinds of broker read the same password.
fn unescape(quoted: &str) -> String {
    static ESCAPE: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"\\([0-3][0-7]{2}|[0-7]{1,2}|.)").unwrap());
    let meaning = |found: &Captures| match &found[1] {
        "a" => "\x07".to_owned(),
        "b" => "\x08".to_owned(),
        "f" => "\x0c".to_owned(),
        "n" => "\n".to_owned(),
        "r" => "\r".to_owned(),
        "t" => "\t".to_owned(),
        "v" => "\x0b".to_owned(),
        other => u8::from_str_radix(other, 8).map_or(other.into(), |code| char::from(code).into()),
    };
    ESCAPE.replace_all(quoted, meaning).into_owned()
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
    fn a_carriage_return_ends_a_comment_and_a_line() {
        let sections = parse_file("// users\rA {\r m required a=\"b\"; // one\r};\r").unwrap();
        assert_eq!(sections["A"][0].options["a"], "b");
        assert_eq!(parse_file("A {\r m required\r a=;").err().unwrap().line, 3);
    }

    #[test]
    fn a_hash_begins_a_comment_only_at_the_start_of_a_line() {
        let sections = parse_file("# users\nA {\r\n  # a=c\r\n m required a=b; };").unwrap();
        assert_eq!(sections["A"][0].options["a"], "b");
        assert!(parse_setting("m required a=b#c\n;").is_err());
    }

    #[test]
    fn escapes_mean_what_they_mean_to_java() {
        let modules = parse_setting(r#"m required a="\t\101\\n\q\8" b='it\'s';"#).unwrap();
        assert_eq!(Vec::from_iter(modules[0].options.values()), ["\tA\\nq8", "it's"]);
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
