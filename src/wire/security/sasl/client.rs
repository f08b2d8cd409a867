//! The client's side of a login.

use base64::prelude::{BASE64_STANDARD, Engine};

use super::scram::{bytes_field, field, nonce};
use super::{Credential, Hash, Mechanism, Rejected};
use crate::security::SetupError;
use crate::security::jaas::Module;

/// Who we log in as.
pub struct Login {
    pub mechanism: Mechanism,
    pub user: String,
    password: String,
}

/// A login that waits for the broker's next token.
pub enum Attempt {
    Plain,
    ScramBegun { hash: Hash, first: String },
    ScramProven { signature: String },
}

impl Login {
    /// From the mechanism's own login module, or else from any that has a name and a password.
    pub(in crate::security) fn new(
        mechanism: Mechanism,
        modules: &[Module],
        setting: &str,
    ) -> Result<Self, SetupError> {
        let own = modules.iter().filter(|module| module.class.ends_with(mechanism.login_module()));
        let login = own.chain(modules).find_map(|Module { options, .. }| {
            let (user, password) = (options.get("username")?, options.get("password")?);
            Some(Self { mechanism, user: user.clone(), password: password.clone() })
        });
        login.ok_or_else(|| {
            SetupError::Missing(format!(
                "Logging in with {} needs a username and a password, in {setting} or in the JAAS file",
                mechanism.name()
            ))
        })
    }

    /// The first token.
    pub fn begin(&self) -> (Attempt, String) {
        let Mechanism::Scram(hash) = self.mechanism else {
            return (Attempt::Plain, format!("\0{}\0{}", self.user, self.password));
        };
        let first =
            format!("n={},r={}", self.user.replace('=', "=3D").replace(',', "=2C"), nonce());
        let token = format!("n,,{first}");
        (Attempt::ScramBegun { hash, first }, token)
    }

    /// Takes the broker's token, and gives the next one unless the login is complete.
    pub fn step(
        &self,
        attempt: Attempt,
        token: &[u8],
    ) -> Result<Option<(Attempt, String)>, Rejected> {
        let token = str::from_utf8(token).map_err(|_| Rejected::Malformed)?;
        match attempt {
            Attempt::Plain => Ok(None),
            Attempt::ScramBegun { hash, first } => self.prove(hash, &first, token).map(Some),
            Attempt::ScramProven { signature } if token.split(',').next() == Some(&signature) => {
                Ok(None)
            }
            Attempt::ScramProven { .. } => Err(Rejected::Impostor),
        }
    }

    fn prove(
        &self,
        hash: Hash,
        first: &str,
        challenge: &str,
    ) -> Result<(Attempt, String), Rejected> {
        let nonce = field(challenge, "r")?;
        let iterations = field(challenge, "i")?.parse().map_err(|_| Rejected::Malformed)?;
        if !nonce.starts_with(field(first, "r")?) || !Credential::ITERATIONS.contains(&iterations) {
            return Err(Rejected::Malformed);
        }
        let salt = bytes_field(challenge, "s")?;
        let (credential, client_key) = Credential::derive(hash, &self.password, salt, iterations);
        // `biws` is `n,,` in Base64: no channel binding.
        let unproven = format!("c=biws,r={nonce}");
        let conversation = format!("{first},{challenge},{unproven}");
        let proof = BASE64_STANDARD.encode(credential.mask(&client_key, &conversation));
        let signature = credential.signature(&conversation);
        Ok((Attempt::ScramProven { signature }, format!("{unproven},p={proof}")))
    }
}
