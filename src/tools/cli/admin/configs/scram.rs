//! Turns a user's password into the SCRAM credential that is stored in its place.

use anyhow::{Context, ensure};
use zurau_wire::security::sasl::{Credential, Hash};

/// From `[iterations=N,]password=TEXT`. No error repeats the text, which holds the password.
pub fn credential(hash: Hash, text: &str) -> anyhow::Result<String> {
    let malformed = "A SCRAM credential is written [iterations=4096,password=SECRET]";
    let (least, most) = Credential::ITERATIONS.into_inner();
    let (iterations, rest) = match text.strip_prefix("iterations=") {
        Some(rest) => {
            let (number, rest) = rest.split_once(',').context(malformed)?;
            (number.parse().ok().context(malformed)?, rest)
        }
        None => (least, text),
    };
    let password = rest.strip_prefix("password=").context(malformed)?;
    // An unset shell variable, or the two parts in the wrong order, would become the password.
    ensure!(!password.is_empty(), "The SCRAM password is empty");
    ensure!(!password.contains(",iterations="), "{malformed}, in this order");
    ensure!(
        (least..=most).contains(&iterations),
        "SCRAM iterations must be from {least} to {most}"
    );
    Ok(Credential::new(hash, password, iterations).to_string())
}
