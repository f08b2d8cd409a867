//! Turns a client's certificate into a user's name, exactly as a Java broker would: ACLs that deny
//! a name must go on matching it.

use std::sync::LazyLock;

use itertools::Itertools;
use openssl::x509::X509Ref;
use regex::Regex;

use super::der::Element;
use crate::config::keys;
use crate::security::SetupError;

/// The attributes that RFC 2253 names. Any other is written as numbers and hex.
const KEYWORDS: [(&str, &str); 9] = [
    ("2.5.4.3", "CN"),
    ("2.5.4.6", "C"),
    ("2.5.4.7", "L"),
    ("2.5.4.8", "ST"),
    ("2.5.4.9", "STREET"),
    ("2.5.4.10", "O"),
    ("2.5.4.11", "OU"),
    ("0.9.2342.19200300.100.1.1", "UID"),
    ("0.9.2342.19200300.100.1.25", "DC"),
];

#[derive(Debug, thiserror::Error)]
pub enum PrincipalError {
    #[error("the subject of its certificate cannot be read")]
    Unreadable,
    #[error("no rule of ssl.principal.mapping.rules applies to {0:?}")]
    NoRule(String),
    #[error("{0:?} has a letter that (?i) in ssl.principal.mapping.rules would take for k or s")]
    Ambiguous(String),
}

enum Rule {
    WholeName,
    Rewrite {
        whole: Regex,
        pattern: Regex,
        replacement: String,
        case: fn(&str) -> String,
        ignores_ascii_case: bool,
    },
}

/// `ssl.principal.mapping.rules`. The first that matches a whole name decides.
pub struct NameRules(Vec<Rule>);

impl NameRules {
    pub fn parse(text: &str) -> Result<Self, SetupError> {
        static RULE: LazyLock<Regex> = LazyLock::new(|| {
            let part = r"((?:\\.|[^\\/])*)";
            Regex::new(&format!(r"^\s*(?:DEFAULT|RULE:{part}/{part}/([LU]?))\s*(?:,|$)")).unwrap()
        });
        let invalid = |reason| SetupError::invalid(keys::SSL_PRINCIPAL_MAPPING_RULES.name, reason);
        let (mut rules, mut rest) = (Vec::new(), text.trim());
        while !rest.is_empty() {
            let expected = || {
                invalid(format!("expected DEFAULT or RULE:pattern/replacement/[LU] at {rest:?}"))
            };
            let rule = RULE.captures(rest).ok_or_else(expected)?;
            rest = &rest[rule[0].len()..];
            let Some(pattern) = rule.get(1).map(|pattern| pattern.as_str()) else {
                rules.push(Rule::WholeName);
                continue;
            };
            let compile = |text: &str| {
                Regex::new(&with_ascii_classes(text)).map_err(|_| {
                    invalid(format!("{pattern:?} is not a regular expression without look-around"))
                })
            };
            rules.push(Rule::Rewrite {
                whole: compile(&format!("^(?:{pattern})$"))?,
                pattern: compile(pattern)?,
                replacement: replacement(&rule[2]),
                ignores_ascii_case: check_flags(pattern).map_err(invalid)?,
                case: match &rule[3] {
                    "L" => str::to_lowercase,
                    "U" => str::to_uppercase,
                    _ => str::to_owned,
                },
            });
        }
        Ok(Self(rules))
    }

    pub fn user_of(&self, certificate: &X509Ref) -> Result<String, PrincipalError> {
        let subject = certificate.subject_name().to_der().ok();
        self.apply(subject.and_then(|der| rfc_2253(&der)).ok_or(PrincipalError::Unreadable)?)
    }

    pub fn apply(&self, name: String) -> Result<String, PrincipalError> {
        for rule in &self.0 {
            let Rule::Rewrite { whole, pattern, replacement, case, ignores_ascii_case } = rule
            else {
                return Ok(name);
            };
            // These two, the Kelvin sign and the long s, are all that Unicode folds into ASCII.
            if *ignores_ascii_case && name.contains(['\u{212a}', '\u{17f}']) {
                return Err(PrincipalError::Ambiguous(name));
            }
            if whole.is_match(&name) {
                return Ok(case(&pattern.replace_all(&name, replacement)));
            }
        }
        Err(PrincipalError::NoRule(name))
    }
}

/// Refuses flags that would mean something else here than in Java, and says whether Java would
/// ignore the case of ASCII letters alone. Here `(?i)` covers all letters, as Java's `(?iu)` does,
/// and `(?U)` makes repetitions lazy.
fn check_flags(java: &str) -> Result<bool, String> {
    static FLAGS: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"\\.|\(\?([a-zA-Z]+)[-:)]").unwrap());
    let flags = FLAGS.captures_iter(java).filter_map(|found| found.get(1));
    let flags = flags.map(|it| it.as_str()).collect_vec();
    let ignores_ascii_case = flags.iter().any(|it| it.contains('i') && !it.contains('u'));
    if flags.iter().any(|it| it.contains('U')) {
        Err(format!("{java:?} has the flag U; write classes such as \\p{{L}} instead"))
    } else if ignores_ascii_case && !java.is_ascii() {
        Err(format!("{java:?} has more than ASCII, so it needs (?iu) to ignore case"))
    } else {
        Ok(ignores_ascii_case)
    }
}

/// In Java `\w`, `\d`, `\s` and the POSIX classes match only ASCII.
fn with_ascii_classes(java: &str) -> String {
    static ESCAPE: LazyLock<Regex> = LazyLock::new(|| {
        let posix = "Alnum|Alpha|Blank|Cntrl|Digit|Graph|Lower|Print|Punct|Space|Upper|XDigit";
        Regex::new(&format!(r"\\(?:[pP]\{{({posix})\}}|.)")).unwrap()
    });
    let rewritten = ESCAPE.replace_all(java, |found: &regex::Captures| {
        let escaped = &found[0][1..];
        let class = match (found.get(1), escaped) {
            (Some(posix), _) => &posix.as_str().to_lowercase(),
            (None, "w" | "W") => "word",
            (None, "d" | "D") => "digit",
            (None, "s" | "S") => "space",
            (None, _) => return found[0].to_owned(),
        };
        let not = if escaped.starts_with(char::is_uppercase) { "^" } else { "" };
        format!("[[:{not}{class}:]]")
    });
    rewritten.into_owned()
}

/// Java reads `$1x` as a group and a letter, and escapes with a backslash.
fn replacement(java: &str) -> String {
    static SPECIAL: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\\(.)|\$(\d)").unwrap());
    let rewritten = SPECIAL.replace_all(java, |found: &regex::Captures| match found.get(1) {
        Some(escaped) => escaped.as_str().replace('$', "$$"),
        None => format!("${{{}}}", &found[2]),
    });
    rewritten.into_owned()
}

pub(super) fn rfc_2253(name: &[u8]) -> Option<String> {
    let parts = Element::parse(name)?.children()?.into_iter().rev().map(|part| {
        Some(part.children()?.into_iter().map(attribute).collect::<Option<Vec<_>>>()?.join("+"))
    });
    Some(parts.collect::<Option<Vec<_>>>()?.join(","))
}

fn attribute(pair: Element) -> Option<String> {
    /// UTF8String, PrintableString, TeletexString and IA5String.
    const TEXT_TAGS: [u8; 4] = [0x0c, 0x13, 0x14, 0x16];
    let (oid, value) = (pair.identifier()?, pair.at(&[1])?);
    let keyword = KEYWORDS.iter().find(|(known, _)| *known == oid).map(|(_, keyword)| *keyword);
    Some(match (keyword, str::from_utf8(value.content)) {
        (Some(keyword), Ok(text)) if TEXT_TAGS.contains(&value.tag) => {
            format!("{keyword}={}", escaped(text))
        }
        _ => format!("{}=#{:02x}", keyword.unwrap_or(&oid), value.encoding.iter().format("")),
    })
}

fn escaped(text: &str) -> String {
    let is_blank = |c| c == ' ' || c == '\r';
    let inner =
        text.len() - text.trim_start_matches(is_blank).len()..text.trim_end_matches(is_blank).len();
    let escape = |(at, c): (usize, char)| match c {
        '\0' => r"\00".to_owned(),
        _ if r#",=+<>#;"\"#.contains(c) || !inner.contains(&at) => format!(r"\{c}"),
        _ => c.to_string(),
    };
    text.char_indices().map(escape).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn user(rules: &str, name: &str) -> Option<String> {
        NameRules::parse(rules).unwrap().apply(name.to_owned()).ok()
    }

    #[test]
    fn the_first_rule_that_matches_the_whole_name_decides() {
        let rules = r"RULE:^CN=(.*?),OU=Services.*$/$1_svc/U, RULE:CN=(\w+),O=a\/b/$1\/x/,DEFAULT";
        assert_eq!(user(rules, "CN=orders,OU=Services,O=x").unwrap(), "ORDERS_SVC");
        assert_eq!(user(rules, "CN=bob,O=a/b").unwrap(), "bob/x");
        assert_eq!(user(rules, "CN=bob,O=a/b,C=CN").unwrap(), "CN=bob,O=a/b,C=CN");
        assert_eq!(user("RULE:CN=x/y/", "CN=eve"), None);
    }

    #[test]
    fn classes_of_characters_match_what_they_match_in_java() {
        let matches = |pattern, name| user(&format!("RULE:{pattern}/x/"), name).is_some();
        for (pattern, inside, outside) in [
            (r"\w+", "ops_1", "北京"),
            (r"[\d.]+", "1.2", "１.２"),
            (r"\s", " ", "\u{3000}"),
            (r"\W+", "北京", "ops"),
            (r"[^\w]+", "北京", "ops"),
            (r"\p{Lower}+", "abc", "é"),
            (r"\P{Alpha}+", "é", "e"),
            (r"\p{L}+", "北京", "1"),
            (r"\\w", r"\w", r"\a"),
        ] {
            assert!(matches(pattern, inside), "{pattern} and {inside}");
            assert!(!matches(pattern, outside), "{pattern} and {outside}");
        }
    }

    #[test]
    fn a_malformed_rule_is_refused() {
        for rules in ["RULE:a/b", "DEFAULTS", "RULE:(/x/", "RULE:a/b/X"] {
            assert!(NameRules::parse(rules).is_err(), "{rules}");
        }
    }

    #[test]
    fn names_are_written_as_java_writes_them() {
        let mut name = openssl::x509::X509Name::builder().unwrap();
        for (field, text) in
            [("C", "CN"), ("OU", " 北京"), ("CN", "Doe, J=1"), ("emailAddress", "a@b")]
        {
            name.append_entry_by_text(field, text).unwrap();
        }
        let java = r"1.2.840.113549.1.9.1=#1603614062,CN=Doe\, J\=1,OU=\ 北京,C=CN";
        assert_eq!(rfc_2253(&name.build().to_der().unwrap()).unwrap(), java);
    }
}
