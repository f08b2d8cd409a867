//! Keeps credentials out of the settings that the tools print from ZooKeeper.

use anyhow::ensure;
use serde_json::Value;
use zurau_wire::security::sasl::Mechanism;

/// The endings of the names of broker settings that hold a password or a private key. A name may
/// begin with a listener's prefix.
const SECRET_ENDINGS: [&str; 4] = [".password", ".secret", ".key", "sasl.jaas.config"];

/// The part of a secret setting's value that may be printed. `None` if the setting is no secret.
fn masked<'a>(name: &str, value: &'a str) -> Option<&'a str> {
    if matches!(Mechanism::named(name), Some(Mechanism::Scram(_))) {
        let iterations = value.split(',').find(|field| field.starts_with("iterations="));
        Some(iterations.unwrap_or("[hidden]"))
    } else {
        SECRET_ENDINGS.iter().any(|ending| name.ends_with(ending)).then_some("[hidden]")
    }
}

/// Replaces a secret setting's value with the part that may be printed.
pub fn hide(name: &str, value: &mut String) {
    if let Some(shown) = masked(name, value) {
        *value = shown.to_owned();
    }
}

/// A znode's data as text. It is unchanged unless it holds secret settings.
///
/// The content decides rather than the path, because another cluster's chroot may lie anywhere.
pub fn printable(data: &[u8]) -> String {
    let stored: Value = serde_json::from_slice(data).unwrap_or_default();
    let mut shown = stored.clone();
    for (name, value) in
        shown.get_mut("config").and_then(Value::as_object_mut).into_iter().flatten()
    {
        if let Value::String(value) = value {
            hide(name, value);
        }
    }
    if shown == stored { String::from_utf8_lossy(data).into_owned() } else { shown.to_string() }
}

/// Refuses data that was copied from [`printable`], and so would replace a secret with its mask.
pub fn ensure_unmasked(data: &str) -> anyhow::Result<()> {
    let data: Value = serde_json::from_str(data).unwrap_or_default();
    for (name, value) in data["config"].as_object().into_iter().flatten() {
        ensure!(
            value.as_str().is_none_or(|value| masked(name, value) != Some(value)),
            "Nothing was written, because {name} has only the part that `get` shows, and its \
             secret would be lost; change settings with `zurau configs`"
        );
    }
    Ok(())
}
