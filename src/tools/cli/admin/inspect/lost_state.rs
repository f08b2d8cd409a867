//! What `zurau status` says when ZooKeeper lacks something that the brokers have.

use futures_util::future::join_all;
use zurau_client::cluster::Topics;
use zurau_wire::config::keys;
use zurau_wire::ids::BrokerId;
use zurau_wire::security::zookeeper::tool_options;
use zurau_zk::{MismatchReport, Zookeeper};

use super::{Inspection, detail};
use crate::cli::admin::target::Target;

impl Inspection {
    /// What each broker said on refusing to use ZooKeeper.
    pub async fn zookeeper_refusals(&self, target: &Target) -> Vec<String> {
        let reports = match target {
            Target::Zookeeper(zookeeper) => detail(zookeeper.mismatch_reports()).await,
            Target::Brokers(_) => self.reports_by_way_of_brokers().await,
        };
        reports.into_iter().flatten().map(|(_, report)| report.message).collect()
    }

    /// The brokers' `zookeeper.connect` may lead to another cluster from here, so only the reports
    /// of this cluster's brokers count. ZooKeeper's own cluster id is just what may be wrong.
    async fn reports_by_way_of_brokers(&self) -> Option<Vec<(BrokerId, MismatchReport)>> {
        let cluster_id =
            detail(self.admin.as_ref()?.metadata(Topics::Named(&[]))).await?.cluster_id;
        let connect = self.settings.get(keys::ZOOKEEPER_CONNECT.name)?;
        let zookeeper = detail(Zookeeper::connect(tool_options(connect).ok()?)).await?;
        let reports = detail(zookeeper.mismatch_reports()).await;
        zookeeper.close().await;
        let is_ours = |(_, it): &(_, MismatchReport)| cluster_id.as_ref() == Some(&it.cluster_id);
        Some(reports?.into_iter().filter(is_ours).collect())
    }

    /// A note for each log that a broker has set aside.
    pub async fn strays(&self) -> Vec<String> {
        let Some(admin) = &self.admin else { return Vec::new() };
        let notes = self.survey.brokers.keys().map(|&id| async move {
            let directories = detail(admin.log_dirs(id)).await.into_iter().flatten();
            directories.flat_map(move |directory| {
                directory.strays.into_iter().map(move |(folder, bytes)| {
                    format!(
                        "Broker {id} has set aside {}/{folder} ({bytes} bytes), a log that \
                         ZooKeeper does not know; read it with `zurau dump-log`, or remove it.",
                        directory.path
                    )
                })
            })
        });
        join_all(notes).await.into_iter().flatten().collect()
    }
}
