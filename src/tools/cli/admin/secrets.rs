//! Keeps credentials out of the settings that the tools print from ZooKeeper.

use serde_json::Value;
use zurau_wire::security::sasl::Mechanism;

/// The endings of the names of broker settings that hold a password or a private key. A name may
/// begin with a listener's prefix.
const SECRET_ENDINGS: [&str; 4] = [".password", ".secret", ".key", "sasl.jaas.config"];

/// Replaces a secret setting's value with the part that may be printed.
pub fn hide(name: &str, value: &mut String) {
    if matches!(Mechanism::named(name), Some(Mechanism::Scram(_))) {
        let iterations = value.split(',').find(|field| field.starts_with("iterations="));
        *value = iterations.unwrap_or("[hidden]").to_owned();
    } else if SECRET_ENDINGS.iter().any(|ending| name.ends_with(ending)) {
        *value = "[hidden]".to_owned();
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
