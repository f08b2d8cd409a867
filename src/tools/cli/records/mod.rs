//! The tools that write and read records.

mod clients;
mod console_consumer;
mod console_producer;
mod consumer_groups;
mod consumer_perf;
mod dump_log;
mod internal_json;
mod producer_perf;

#[derive(clap::Subcommand)]
pub enum Tool {
    /// Send each line of standard input to a topic
    ConsoleProducer(console_producer::Args),
    /// Print a topic's records
    ConsoleConsumer(console_consumer::Args),
    /// List, describe or delete consumer groups, or move their offsets
    ConsumerGroups(consumer_groups::Args),
    /// Print what a partition's files hold, or how an offset is found in them
    DumpLog(dump_log::Args),
    /// Measure how fast records can be written
    ProducerPerfTest(producer_perf::Args),
    /// Measure how fast records can be read
    ConsumerPerfTest(consumer_perf::Args),
}

impl Tool {
    pub async fn run(self) -> anyhow::Result<()> {
        match self {
            Self::ConsoleProducer(args) => args.run().await,
            Self::ConsoleConsumer(args) => args.run().await,
            Self::ConsumerGroups(args) => args.run().await,
            Self::DumpLog(args) => args.run(),
            Self::ProducerPerfTest(args) => args.run().await,
            Self::ConsumerPerfTest(args) => args.run().await,
        }
    }
}
