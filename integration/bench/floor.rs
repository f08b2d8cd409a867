//! The floor, a baseline for the broker: a server that only copies each request to a file and
//! answers it.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::thread;

use anyhow::Result;

use crate::frames::Script;
use crate::replay::{self, Tally, Until};

/// A response of about the size of Produce's. It is all zeros, so any error code reads as none.
const ANSWER: [u8; 64] = {
    let mut answer = [0; 64];
    answer[3] = 60;
    answer
};

/// Plays the scripts against the floor instead of their brokers.
pub async fn play(mut scripts: Vec<Script>, until: Until, directory: &Path) -> Result<Tally> {
    let mut copiers = Vec::new();
    for script in &mut scripts {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        script.address = listener.local_addr()?.to_string().parse()?;
        let file = tempfile::tempfile_in(directory)?;
        copiers.push(thread::spawn(move || copy(listener.accept()?.0, file)));
    }
    let tally = replay::play(scripts, until).await?;
    for copier in copiers {
        copier.join().expect("copying does not panic")?;
    }
    Ok(tally)
}

/// Returns the file, so that its pages are freed only after the clock has stopped.
fn copy(mut socket: TcpStream, mut file: File) -> io::Result<File> {
    socket.set_nodelay(true)?;
    let mut buffer = vec![0; 256 << 10];
    let mut held = 0;
    loop {
        match socket.read(&mut buffer[held..])? {
            0 => return Ok(file),
            read => held += read,
        }
        let (mut whole, mut frames) = (0, 0);
        while let Some(&size) = buffer[whole..held].first_chunk()
            && let end = whole + 4 + u32::from_be_bytes(size) as usize
            && end <= held
        {
            (whole, frames) = (end, frames + 1);
        }
        file.write_all(&buffer[..whole])?;
        socket.write_all(&ANSWER.repeat(frames))?;
        buffer.copy_within(whole..held, 0);
        held -= whole;
    }
}
