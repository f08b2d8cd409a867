use base64::prelude::{BASE64_STANDARD, Engine};

use super::*;
use crate::config::Properties;
use crate::security::jaas;

const USER: &str = "a=l,ice";

fn broker() -> (EnabledMechanisms, Credentials) {
    let users = format!("x.PlainLoginModule required \"user_{USER}\"=secret;");
    let file = [
        ("sasl.enabled.mechanisms", "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512"),
        ("listener.name.in.plain.sasl.jaas.config", &users),
    ];
    let settings = Settings::new(file.map(|(name, text)| (name.into(), text.into())).into());
    let stored = [Hash::Sha256, Hash::Sha512].map(|hash| {
        let credential = Credential::new(hash, "secret", 4096);
        (Mechanism::Scram(hash).name().to_owned(), credential.to_string())
    });
    let credentials = Credentials::default();
    credentials.set(USER, &Properties::from(stored));
    let settings = settings.unwrap();
    let users = EnabledMechanisms::read_users(&settings, "IN", false).unwrap();
    (EnabledMechanisms::new(&settings, "IN", users).unwrap(), credentials)
}

fn login(mechanism: Mechanism, user: &str, password: &str) -> Login {
    let module = format!("m required username=\"{user}\" password=\"{password}\";");
    Login::new(mechanism, &jaas::parse_setting(&module).unwrap(), "").unwrap()
}

/// Gives the user that the broker saw, and the client's tokens.
fn converse(
    login: &Login,
    broker: &(EnabledMechanisms, Credentials),
) -> Result<(String, Vec<String>), Rejected> {
    let (mut exchange, (mut attempt, first)) = (Exchange::Begun(login.mechanism), login.begin());
    let mut tokens = vec![first];
    loop {
        let token = tokens.last().unwrap().as_bytes();
        let (progress, answer) = exchange.step(token, &broker.0, &broker.1)?;
        match (progress, login.step(attempt, answer.as_bytes())?) {
            (Progress::LoggedIn { user }, None) => return Ok((user, tokens)),
            (Progress::Continues(next), Some((further, token))) => {
                (exchange, attempt) = (next, further);
                tokens.push(token);
            }
            _ => panic!("one side has finished without the other"),
        }
    }
}

#[test]
fn each_mechanism_admits_the_right_password_and_no_other() {
    let broker = broker();
    for mechanism in Mechanism::ALL {
        assert_eq!(converse(&login(mechanism, USER, "secret"), &broker).unwrap().0, USER);
        for (user, password) in [(USER, "secret2"), (USER, ""), ("bob", "secret")] {
            let outcome = converse(&login(mechanism, user, password), &broker);
            assert_eq!(outcome, Err(Rejected::Credentials));
        }
    }
}

#[test]
fn a_recorded_scram_login_cannot_be_replayed() {
    let (broker, mechanism) = (broker(), Mechanism::Scram(Hash::Sha256));
    let (_, tokens) = converse(&login(mechanism, USER, "secret"), &broker).unwrap();
    let step =
        |exchange: Exchange, token: &str| exchange.step(token.as_bytes(), &broker.0, &broker.1);
    let Ok((Progress::Continues(challenged), _)) = step(Exchange::Begun(mechanism), &tokens[0])
    else {
        panic!("the first token alone proves nothing");
    };
    assert_eq!(step(challenged, &tokens[1]).err(), Some(Rejected::Credentials));
}

#[test]
fn a_user_whose_credential_was_removed_cannot_log_in() {
    let broker = broker();
    broker.1.set(USER, &Properties::new());
    let outcome = converse(&login(Mechanism::Scram(Hash::Sha512), USER, "secret"), &broker);
    assert_eq!(outcome, Err(Rejected::Credentials));
}

#[test]
fn a_published_credential_admits_its_broker_and_nobody_else_with_that_password() {
    let (mut broker, mechanism) = (broker(), Mechanism::Scram(Hash::Sha256));
    let account = Account { user: USER.into(), password: "earlier".into(), salt: nonce() };
    let peer = Login::of(mechanism, Arc::new(account));
    assert_eq!(converse(&peer, &broker), Err(Rejected::Credentials));

    broker.1.set_of_brokers(vec![(USER.into(), peer.credential(&broker.1).unwrap())]);

    assert_eq!(converse(&peer, &broker), Err(Rejected::Credentials), "on a clients' listener");
    broker.0.is_between_brokers = true;
    assert!(converse(&peer, &broker).is_ok());
    assert!(converse(&login(mechanism, USER, "secret"), &broker).is_ok());
    assert_eq!(converse(&login(mechanism, USER, "earlier"), &broker), Err(Rejected::Credentials));
    assert!(broker.0.admits(USER, "secret", &broker.1));
    assert!(!broker.0.admits(USER, "earlier", &broker.1));
    broker.1.set(USER, &Properties::new());
    assert_eq!(converse(&peer, &broker), Err(Rejected::Credentials), "once the user is deleted");
}

#[test]
fn nobody_logs_in_as_one_user_to_act_as_another() {
    let (offer, credentials) = broker();
    let token = format!("admin\0{USER}\0secret");
    let outcome = Exchange::Begun(Mechanism::Plain).step(token.as_bytes(), &offer, &credentials);
    assert_eq!(outcome.err(), Some(Rejected::OtherUser));
}

#[test]
#[ignore = "needs ZURAU_KAFKA_FIXTURES"]
fn the_same_password_and_salt_give_the_credential_that_kafka_stored() {
    let fixtures = std::env::var("ZURAU_KAFKA_FIXTURES").unwrap();
    let znodes = std::fs::read_to_string(format!("{fixtures}/znodes.txt")).unwrap();
    let stored = regex::Regex::new(r#""(SCRAM-[^"]+)":"(salt=([^,]+),[^"]+=(\d+))""#).unwrap();
    let credentials: Vec<_> = stored.captures_iter(&znodes).map(|it| it.extract().1).collect();
    assert_eq!(credentials.len(), 2);
    for [mechanism, credential, salt, iterations] in credentials {
        let Some(Mechanism::Scram(hash)) = Mechanism::named(mechanism) else {
            panic!("{mechanism}")
        };
        let (salt, iterations) =
            (BASE64_STANDARD.decode(salt).unwrap(), iterations.parse().unwrap());
        let (ours, _) = Credential::derive(hash, "alice-secret", salt, iterations);
        assert_eq!(ours.to_string(), credential);
    }
}
