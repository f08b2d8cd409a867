//! The fuzz targets for JAAS, SASL's messages and the rules that map certificates to users.

use std::sync::LazyLock;

use itertools::Itertools;

use super::jaas::{Module, parse_file, parse_setting};
use super::sasl::{
    Credential, Credentials, EnabledMechanisms, Exchange, Hash, Login, Mechanism, Progress,
};
use super::tls::NameRules;
use crate::config::Settings;

/// What can be read is the same once it is written with every word in quotes.
pub fn jaas(data: &[u8]) -> Option<()> {
    let text = str::from_utf8(data).ok()?;
    let in_file = || Some(parse_file(text).ok()?.into_values().flatten().collect());
    let written = write_modules(&parse_setting(text).ok().or_else(in_file)?);
    assert_eq!(write_modules(&parse_setting(&written).unwrap()), written);
    Some(())
}

fn write_modules(modules: &[Module]) -> String {
    let quoted = |word: &str| format!("\"{}\"", word.replace('\\', r"\\").replace('"', "\\\""));
    let write = |Module { class, options }: &Module| {
        let options = options.iter().map(|(name, value)| [quoted(name), quoted(value)].join("="));
        format!("{} required {};", quoted(class), options.format(" "))
    };
    modules.iter().map(write).collect()
}

pub fn jaas_seeds() -> Vec<Vec<u8>> {
    let module = "a.PlainLoginModule required /* x */ username=a\n password=\"密\\\"\" user_b='c';";
    vec![module.into(), format!("// c\r\nKafkaServer {{\r\n{module}\r\n}};\nClient {{}};").into()]
}

/// No tokens but those with the password log a client in, and no broker without the credential
/// convinces a client. The first byte chooses the mechanism, and 0xff parts the tokens.
pub fn sasl(data: &[u8]) -> Option<()> {
    static BROKER: LazyLock<(EnabledMechanisms, Credentials)> = LazyLock::new(|| {
        let users = "x.PlainLoginModule required user_a=secret;";
        let file = [
            ("sasl.enabled.mechanisms", "PLAIN"),
            ("listener.name.in.plain.sasl.jaas.config", users),
        ];
        let settings = Settings::new(file.map(|(name, text)| (name.into(), text.into())).into());
        let stored = [Hash::Sha256, Hash::Sha512].map(|hash| {
            (Mechanism::Scram(hash).name().into(), Credential::new(hash, "x", 4096).to_string())
        });
        let credentials = Credentials::default();
        credentials.set("a", &stored.into());
        let settings = settings.unwrap();
        let users = EnabledMechanisms::read_users(&settings, "IN", false).unwrap();
        (EnabledMechanisms::new(&settings, "IN", users).unwrap(), credentials)
    });
    let (&choice, tokens) = data.split_first()?;
    let mechanism = *Mechanism::ALL.get(usize::from(choice))?;
    let (first, second) = tokens.split(|&byte| byte == 0xff).collect_tuple()?;
    let second = String::from_utf8_lossy(second);
    Credentials::default().set("a", &[(mechanism.name().into(), second.to_string())].into());

    let modules = [Module {
        class: String::new(),
        options: ["username", "password"].map(|name| (name.into(), "a".into())).into(),
    }];
    let login = Login::new(mechanism, &modules, "").unwrap();
    let answer = login.step(login.begin().0, second.as_bytes());
    assert!(mechanism == Mechanism::Plain || !matches!(answer, Ok(None)));

    match Exchange::Begun(mechanism).step(first, &BROKER.0, &BROKER.1).ok()? {
        (Progress::LoggedIn { user }, _) => {
            assert!(user == "a" && first.ends_with(b"\0a\0secret"));
            assert_eq!(mechanism, Mechanism::Plain);
        }
        (Progress::Continues(exchange), challenge) => {
            // The nonce is no secret, and without it the proof would never be looked at.
            let proof = second.replace("NONCE", challenge.split(',').next()?);
            assert!(exchange.step(proof.as_bytes(), &BROKER.0, &BROKER.1).is_err());
        }
    }
    Some(())
}

pub fn sasl_seeds() -> Vec<Vec<u8>> {
    vec![
        b"\0a\0a\0secret\xff".into(),
        b"\x01n,,n=a,r=abc\xffc=biws,NONCE,p=AAAA".into(),
        b"\x01n,,n=a,r=abc,tokenauth=no\xffr=abc,s=AAAA,i=4096".into(),
        b"\x02n,a=a,n=a,r=abc\xffsalt=AAAA,stored_key=AAAA,server_key=AAAA,iterations=4096".into(),
    ]
}

/// A rule that is added at the end changes no name that an earlier one maps. The first line is the
/// name, and the rest the rules.
pub fn principal_rules(data: &[u8]) -> Option<()> {
    let (name, rules) = str::from_utf8(data).ok()?.split_once('\n')?;
    let user = NameRules::parse(rules).ok()?.apply(name.into()).unwrap_or(name.into());
    if let Ok(with_default) = NameRules::parse(&format!("{rules},DEFAULT")) {
        assert_eq!(with_default.apply(name.into()).unwrap(), user);
    }
    Some(())
}

pub fn principal_rule_seeds() -> Vec<Vec<u8>> {
    vec![
        "CN=a,OU=S\nRULE:^CN=(.*?),OU=S$/$1_svc/U, DEFAULT".into(),
        "CN=b,O=a/b\nRULE:CN=(b),O=a\\/b/$1\\/x/,RULE:x/y/L".into(),
    ]
}
