//! Reads the text files that people write in UTF-8: JAAS files, JSON and the console's password.

use std::path::Path;
use std::{fs, io};

/// A byte order mark is honoured and dropped. A byte that is not text becomes U+FFFD, which does
/// no harm in a comment; whoever takes a password from the text must refuse one that holds it.
pub fn read(path: &Path) -> io::Result<String> {
    Ok(encoding_rs::UTF_8.decode(&fs::read(path)?).0.into_owned())
}
