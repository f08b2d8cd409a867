//! The tools that administer a cluster.

mod acls;
mod broker_api_versions;
mod can_stop;
mod cluster;
mod configs;
mod delete_records;
mod elections;
mod features;
mod get_offsets;
mod inspect;
mod log_dirs;
mod metadata;
mod partition_file;
mod reassign;
mod rebalance;
mod secrets;
mod target;
mod topics;
mod transactions;
mod whole_cluster;
mod zookeeper_shell;

#[derive(clap::Subcommand)]
pub enum Tool {
    /// Create, list, describe, grow or delete topics
    Topics(topics::Args),
    /// Show or change the settings of topics, brokers, users and clients
    Configs(configs::Args),
    /// List, add or remove the ACLs that say who may do what
    Acls(Box<acls::Args>),
    /// Show the cluster's id
    Cluster(cluster::Args),
    /// Show or change the levels of the cluster's features
    Features(features::Args),
    /// Show the controller, the brokers, and each troubled partition with its cause and the way out
    Status(inspect::status::Args),
    /// Show the traffic by broker, topic and client as it flows, and name a client that floods
    Top(inspect::top::Args),
    /// Show a partition's replicas and offsets, and who would lead it next
    Explain(inspect::explain::Args),
    /// Move replicas to other brokers or log directories
    ReassignPartitions(reassign::Args),
    /// Even out replicas, leaders and disks; fill or drain a broker; change a replication factor
    Rebalance(rebalance::Args),
    /// Tell whether a broker can stop now without making a partition unavailable
    CanStop(can_stop::Args),
    /// Give partitions their preferred leader, or any leader at all
    LeaderElection(elections::LeaderElection),
    /// Give partitions their preferred leader (the older form of leader-election)
    PreferredReplicaElection(elections::PreferredReplicaElection),
    /// Delete the records before an offset
    DeleteRecords(delete_records::Args),
    /// List and describe transactions and producers, and abort a transaction that hangs
    Transactions(transactions::Args),
    /// Show where a topic's partitions start, end, or reach a point in time
    GetOffsets(get_offsets::Args),
    /// Show what each log directory holds, in bytes
    LogDirs(log_dirs::Args),
    /// Show the versions of each request that each broker serves
    BrokerApiVersions(broker_api_versions::Args),
    /// Back up or rebuild the cluster's znodes, or accept that ZooKeeper was rolled back
    Metadata(metadata::Args),
    /// Read and write the znodes in ZooKeeper
    ZookeeperShell(zookeeper_shell::Args),
}

impl Tool {
    pub async fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Topics(args) => args.run().await,
            Self::Configs(args) => args.run().await,
            Self::Acls(args) => args.run().await,
            Self::Cluster(args) => args.run().await,
            Self::Features(args) => args.run().await,
            Self::Status(args) => args.run().await,
            Self::Top(args) => args.run().await,
            Self::Explain(args) => args.run().await,
            Self::ReassignPartitions(args) => args.run().await,
            Self::Rebalance(args) => args.run().await,
            Self::CanStop(args) => args.run().await,
            Self::LeaderElection(args) => args.run().await,
            Self::PreferredReplicaElection(args) => args.run().await,
            Self::DeleteRecords(args) => args.run().await,
            Self::Transactions(args) => args.run().await,
            Self::GetOffsets(args) => args.run().await,
            Self::LogDirs(args) => args.run().await,
            Self::BrokerApiVersions(args) => args.run().await,
            Self::Metadata(args) => args.run().await,
            Self::ZookeeperShell(args) => args.run().await,
        }
    }
}
