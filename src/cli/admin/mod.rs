//! The tools that administer a cluster.

#[derive(clap::Subcommand)]
pub enum Tool {}

impl Tool {
    pub async fn run(self) -> anyhow::Result<()> {
        match self {}
    }
}
