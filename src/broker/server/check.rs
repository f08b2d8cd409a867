//! Finds out whether zurau can take over a broker's file and data. It takes the steps of a start
//! that only read, so it binds no port, takes no lock and writes nothing, and the broker may run.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::Context;
use itertools::Itertools;
use tracing::warn;
use zurau_storage::Survey;
use zurau_wire::config::{ConfigError, Properties, Settings, SettingsFile, keys, properties};
use zurau_wire::ids::BrokerId;
use zurau_wire::security::acl::{Filter, Policy, store};
use zurau_wire::security::zookeeper::SecuredSession;
use zurau_zk::{Options, Zookeeper};

use super::{http, identity, level, reconfigure, start};

/// The folder of the metadata log, which a broker has once a migration to KRaft has begun.
const KRAFT_LOG: &str = "__cluster_metadata";

/// What does not prevent the swap, but should be known before it, is logged as a warning.
#[derive(Debug, Default)]
pub struct Report {
    /// What a start would find.
    pub facts: Vec<String>,
    /// Why the broker cannot be replaced. Empty if it can.
    pub obstacles: Vec<String>,
}

/// Goes on after an obstacle for as long as the later steps do not depend on it.
pub async fn run(path: &Path, overrides: &[String]) -> Result<Report, ConfigError> {
    let (file, mut report) = (SettingsFile::read(path, overrides)?, Report::default());
    let settings = match file.load() {
        Ok(settings) => settings,
        Err(first) => {
            let mut given = properties::read(path)?;
            given.extend(overrides.iter().filter_map(|text| properties::pair(text).ok()));
            let all = [first].into_iter().chain(refused_settings(&given));
            report.obstacles.extend(all.map(|error| error.to_string()).unique());
            return Ok(report);
        }
    };
    let policy = report.note(Policy::new(&settings)).flatten();
    let survey = report.check_directories(&settings);
    let Some(session) = report.note(SecuredSession::new(&settings)) else { return Ok(report) };
    let options = Options { create_chroot: false, ..session.options };
    if let Some(zookeeper) = report.note(Zookeeper::connect(options).await) {
        let outcome = report.check_cluster(&settings, survey, policy.is_some(), &zookeeper).await;
        report.note(outcome);
        zookeeper.close().await;
    }
    Ok(report)
}

/// A start names only the first setting that it refuses, so each is tried alone here.
fn refused_settings(given: &Properties) -> impl Iterator<Item = ConfigError> {
    let literal = given.iter().filter(|(_, text)| !text.contains("${"));
    literal
        .filter_map(|(name, text)| Settings::new([(name.clone(), text.clone())].into()).err())
        .filter(|error| matches!(error, ConfigError::Refused { .. }))
}

impl Report {
    /// Records an error as an obstacle.
    fn note<T>(&mut self, outcome: Result<T, impl Into<anyhow::Error>>) -> Option<T> {
        outcome.map_err(|error| self.obstacles.push(format!("{:#}", error.into()))).ok()
    }

    fn check_directories(&mut self, settings: &Settings) -> Option<Survey> {
        let paths = settings.log_dirs();
        let survey = self.note(Survey::of(&paths))?;
        for error in &survey.unusable {
            self.obstacles.push(format!("{error}; run zurau as the user that owns the data"));
        }
        if survey.identity.is_none() && survey.unusable.is_empty() {
            self.obstacles.push(format!(
                "There is no meta.properties in {}, so there is no broker to replace; run this on \
                 the broker's machine, or correct log.dirs",
                paths.iter().map(|path| path.display()).format(" or ")
            ));
        }
        if let Some((_, directory)) = survey.logs.iter().find(|(id, _)| &*id.topic == KRAFT_LOG) {
            self.obstacles.push(format!(
                "{} holds {KRAFT_LOG}, so a migration to KRaft has begun, and zurau has no KRaft",
                directory.display()
            ));
        }
        for path in survey.missing.iter().filter(|_| survey.identity.is_some()) {
            warn!("{} does not exist, and would be created empty", path.display());
        }
        let user = rustix::process::geteuid().as_raw();
        if let Some(path) = paths.iter().find(|it| it.metadata().is_ok_and(|it| it.uid() != user)) {
            warn!(
                "{} belongs to another user. Run zurau as that user, or Kafka may be unable to \
                 open the new files on the way back",
                path.display()
            );
        }
        for partition in &survey.moving {
            warn!("{partition} is moving between log directories; zurau would begin that again");
        }
        Some(survey)
    }

    async fn check_cluster(
        &mut self,
        settings: &Settings,
        survey: Option<Survey>,
        has_acls: bool,
        zookeeper: &Zookeeper,
    ) -> anyhow::Result<()> {
        let configured = BrokerId::known(settings.get(keys::BROKER_ID));
        let stored = survey.as_ref().and_then(|survey| survey.identity.as_ref());
        let cluster_id = zookeeper.cluster_id().await?;
        if let Some(stored) = stored {
            identity::check(stored, configured, cluster_id.clone(), settings)?;
        }
        let connect = settings.get(keys::ZOOKEEPER_CONNECT);
        let cluster_id = cluster_id.with_context(|| {
            format!("ZooKeeper at {connect} holds no cluster; correct zookeeper.connect")
        })?;
        // Without an id, the directories have already given an obstacle.
        let Some(id) = configured.or(stored.map(|it| it.broker_id)) else { return Ok(()) };
        let logs = survey.as_ref().map_or(0, |survey| survey.logs.len());
        self.facts.push(format!("Broker: {id}, of cluster {cluster_id}"));
        self.facts.push(format!("Logs: {logs}"));

        let mut settings = settings.clone();
        if let Some(found) = self.note(level::find(&settings, Some(id), zookeeper).await) {
            self.facts.push(format!("Level: {}, {}", found.level, found.source));
            found.warning.inspect(|warning| warn!("{warning}"));
            settings = settings.in_cluster_at(found.level)?;
        }
        if has_acls {
            let acls = store::select(zookeeper, &Filter::default()).await;
            self.note(acls.context("Cannot read the ACLs"));
        }
        let settings = reconfigure::with_stored_secrets(id, zookeeper, &settings).await?;
        let listeners = settings.listeners().into_iter().chain(http::endpoint(&settings));
        self.note(start::secure(listeners, &settings));
        Ok(reconfigure::try_stored(id, zookeeper, settings).await?)
    }
}
