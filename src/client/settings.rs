//! Reads a producer's or a consumer's settings, which have the names of Java's.

use std::fmt::Display;
use std::str::FromStr;
use std::time::Duration;

use zurau_wire::config::Properties;

#[derive(Debug, thiserror::Error)]
pub enum InvalidSetting {
    #[error("The setting {name}={value} is not valid: {reason}")]
    Value { name: &'static str, value: String, reason: String },
    #[error("These settings conflict: {0}")]
    Conflict(&'static str),
}

/// Removes each setting from the properties as it is read, so that only unknown ones remain.
pub struct Settings<'a>(pub &'a mut Properties);

impl Settings<'_> {
    pub fn take_with<T, Reason: Display>(
        &mut self,
        name: &'static str,
        parse: impl FnOnce(&str) -> Result<T, Reason>,
    ) -> Result<Option<T>, InvalidSetting> {
        let Some(value) = self.0.remove(name) else { return Ok(None) };
        parse(&value).map(Some).map_err(|reason| {
            let reason = reason.to_string();
            InvalidSetting::Value { name, value, reason }
        })
    }

    pub fn take<T>(&mut self, name: &'static str, default: T) -> Result<T, InvalidSetting>
    where
        T: FromStr<Err: Display>,
    {
        Ok(self
            .take_with(name, |text| text.trim().to_ascii_lowercase().parse())?
            .unwrap_or(default))
    }

    /// A number that fits the wire's 32 bits and is not negative.
    pub fn count(&mut self, name: &'static str, default: i32) -> Result<i32, InvalidSetting> {
        let parse = |text: &str| {
            text.parse().ok().filter(|&count| count >= 0).ok_or("expected 0 to 2147483647")
        };
        Ok(self.take_with(name, parse)?.unwrap_or(default))
    }

    /// Java's way of saying "for ever" is `i64::MAX`, so longer times are cut to 24 days.
    pub fn millis(&mut self, name: &'static str, default: u64) -> Result<Duration, InvalidSetting> {
        Ok(Duration::from_millis(self.take(name, default)?.min(i32::MAX as u64)))
    }

    /// `None`, which is written -1, leaves a socket's buffer to the kernel.
    pub fn buffer_size(&mut self, name: &'static str) -> Result<Option<usize>, InvalidSetting> {
        Ok(self.take(name, -1i32)?.try_into().ok())
    }

    /// An id that fits a string on the wire. An empty one counts as none.
    pub fn id(&mut self, name: &'static str) -> Result<Option<String>, InvalidSetting> {
        let parse = |id: &str| match id.len() {
            ..=0x7fff => Ok(id.to_owned()),
            _ => Err("it is longer than 32767 bytes"),
        };
        Ok(self.take_with(name, parse)?.filter(|id| !id.is_empty()))
    }
}

/// A Java class's name without its package.
pub fn simple_name(class: &str) -> &str {
    class.trim().rsplit(['.', '$']).next().unwrap_or(class)
}
