//! The tools that write and read records.

#[derive(clap::Subcommand)]
pub enum Tool {}

impl Tool {
    pub async fn run(self) -> anyhow::Result<()> {
        match self {}
    }
}
