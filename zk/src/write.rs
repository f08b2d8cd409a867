//! Writing znodes. Every write is a multi, so that the checks of its handle's fence come first.

use std::collections::BTreeSet;

use serde::Serialize;
use zookeeper_client::{
    Acl, Acls, Client, CreateMode, Error as ClientError, MultiWriteError, MultiWriteResult, Stat,
};

use crate::fence::Check;
use crate::protection::{AccessEntry, access_list};
use crate::trace::{self, Change, SentWrite};
use crate::{Error, Login, Result, ZkVersion, Zookeeper, paths};

/// A server drops the connection at a request of about 1 MiB (`jute.maxbuffer`).
pub(crate) const MAX_REQUEST_BYTES: usize = 1_000_000;
/// Hundreds of znodes: more in one multi is no faster, and costs more when one is refused.
const BATCH_BYTES: usize = 100_000;
/// The header, the access list and the flags of one operation, rounded up.
const OPERATION_OVERHEAD: usize = 80;

#[derive(Debug)]
pub(crate) struct Operation {
    path: String,
    data: Vec<u8>,
    action: Action,
    /// The access list of a new znode. If this is empty, the session's login decides.
    access: Vec<Acl>,
}

#[derive(Clone, Copy, Debug)]
enum Action {
    Create(CreateMode),
    Set(Option<ZkVersion>),
    Delete(Option<ZkVersion>),
}

impl Operation {
    fn new(path: impl Into<String>, data: Vec<u8>, action: Action) -> Self {
        Self { path: path.into(), data, action, access: Vec::new() }
    }

    pub fn create_as(mode: CreateMode, path: impl Into<String>, data: Vec<u8>) -> Self {
        Self::new(path, data, Action::Create(mode))
    }

    pub fn create(path: impl Into<String>, data: Vec<u8>) -> Self {
        Self::create_as(CreateMode::Persistent, path, data)
    }

    pub fn set(path: impl Into<String>, data: Vec<u8>, version: Option<ZkVersion>) -> Self {
        Self::new(path, data, Action::Set(version))
    }

    /// Replaces the znode that was read at `version`, or creates the one that was found missing.
    pub fn replace(path: impl Into<String>, data: Vec<u8>, version: Option<ZkVersion>) -> Self {
        match version {
            Some(_) => Self::set(path, data, version),
            None => Self::create(path, data),
        }
    }

    pub fn delete(path: impl Into<String>, version: Option<ZkVersion>) -> Self {
        Self::new(path, Vec::new(), Action::Delete(version))
    }

    pub fn fits_a_request(&self) -> bool {
        size([self]) <= MAX_REQUEST_BYTES
    }

    pub fn with_access(self, access: &[AccessEntry]) -> Self {
        Self { access: access.iter().map(AccessEntry::to_acl).collect(), ..self }
    }
}

/// The metadata of the last znode that a transaction set, or the conflict that made it fail.
pub(crate) type TransactionResult = Result<Option<Stat>, Conflict>;

/// A znode was not as the transaction expected: present, absent, or at another version.
#[derive(Clone, Debug)]
pub(crate) struct Conflict {
    pub path: String,
    pub cause: ClientError,
    /// An earlier attempt went unanswered, so the conflict may be with that very attempt.
    pub after_retry: bool,
}

impl Conflict {
    /// Lets a caller try again after losing a race, but not when a parent znode is missing.
    pub fn fail_if_parent_missing(self) -> Result<()> {
        if self.cause == ClientError::NoNode { Err(self.into()) } else { Ok(()) }
    }
}

impl From<Conflict> for Error {
    fn from(Conflict { path, cause, .. }: Conflict) -> Self {
        Self::Refused { path, cause }
    }
}

impl Zookeeper {
    /// Applies all of the operations or none.
    pub(crate) async fn transact(&self, operations: &[Operation]) -> Result<TransactionResult> {
        let transaction = [operations.iter().collect()];
        match self.send_pipelined(&transaction).await?.remove(0) {
            Err(conflict) if self.recreate_folder(&conflict).await? => {
                Ok(self.send_pipelined(&transaction).await?.remove(0))
            }
            result => Ok(result),
        }
    }

    /// Recreates a missing folder of notifications, and returns whether its absence may have caused
    /// the conflict.
    pub(crate) async fn recreate_folder(&self, conflict: &Conflict) -> Result<bool> {
        let folder = paths::parent(&conflict.path);
        let may_lack =
            conflict.cause == ClientError::NoNode && paths::NOTIFICATION_FOLDERS.contains(&folder);
        if may_lack {
            self.ensure(&[folder]).await?;
        }
        Ok(may_lack)
    }

    /// Applies many transactions in order, hundreds to a request, and returns the result of each.
    pub(crate) async fn transact_each(
        &self,
        transactions: &[Vec<Operation>],
    ) -> Result<Vec<Result<(), Conflict>>> {
        let batches = batches(transactions);
        let merged: Vec<Vec<&Operation>> =
            batches.iter().map(|batch| batch.iter().flatten().collect()).collect();
        let mut results = Vec::with_capacity(transactions.len());
        for (result, batch) in self.send_pipelined(&merged).await?.into_iter().zip(batches) {
            if result.is_ok() || batch.len() == 1 {
                results.extend(std::iter::repeat_n(result.map(drop), batch.len()));
                continue;
            }
            // One conflict fails a whole multi, so its transactions are sent again one by one.
            let apart: Vec<Vec<&Operation>> = batch.iter().map(Vec::from_iter).collect();
            results.extend(self.send_pipelined(&apart).await?.into_iter().map(|it| it.map(drop)));
        }
        Ok(results)
    }

    /// Creates the znodes that do not exist yet, without data. Parents must come first.
    pub(crate) async fn create_missing(&self, paths: Vec<String>) -> Result<()> {
        let creations: Vec<_> =
            paths.iter().map(|it| vec![Operation::create(it, vec![])]).collect();
        self.transact_each(&creations).await.map(drop)
    }

    /// Deletes those of the znodes that exist.
    pub(crate) async fn delete_each(&self, paths: Vec<String>) -> Result<()> {
        let deletions: Vec<_> = paths.iter().map(|it| vec![Operation::delete(it, None)]).collect();
        self.transact_each(&deletions).await.map(drop)
    }

    /// Creates these znodes and their ancestors where they are missing.
    pub(crate) async fn ensure(&self, leaves: &[&str]) -> Result<()> {
        let wanted: BTreeSet<&str> =
            leaves.iter().flat_map(|leaf| paths::with_ancestors(leaf)).collect();
        let wanted: Vec<String> = wanted.into_iter().map(str::to_owned).collect();
        let present: Vec<(String, ())> =
            self.get_each(&wanted, String::clone, |_, _, _| Ok(())).await?;
        let mut missing = wanted;
        missing.retain(|path| !present.iter().any(|(found, ())| found == path));
        self.create_missing(missing).await
    }

    /// Sends a multi for each transaction, pipelined, and repeats those that go unanswered.
    async fn send_pipelined(
        &self,
        transactions: &[Vec<&Operation>],
    ) -> Result<Vec<TransactionResult>> {
        for operations in transactions {
            let bytes = size(operations.iter().copied());
            if bytes > MAX_REQUEST_BYTES {
                let largest = operations.iter().max_by_key(|operation| operation.data.len());
                let path = largest.map(|operation| operation.path.clone()).unwrap_or_default();
                return Err(Error::TooLarge { path, bytes });
            }
        }
        let mut results: Vec<Option<TransactionResult>> = vec![None; transactions.len()];
        let (login, mut after_retry) = (self.options.login.as_ref(), false);
        loop {
            let open: Vec<usize> = (0..results.len()).filter(|&i| results[i].is_none()).collect();
            if open.is_empty() {
                return Ok(results.into_iter().flatten().collect());
            }
            let ((handle, checks), mut attempts) = (self.checks().await?, 0);
            let (open, checks) = (&open, &checks);
            let answers = handle.request(|client| {
                attempts += 1;
                async move {
                    let mut sent = Vec::with_capacity(open.len());
                    for &index in open {
                        let operations = &transactions[index];
                        let traced = trace_sending(operations);
                        let multi = send_multi(&client, checks, login, operations)?;
                        sent.push((multi, operations, traced));
                    }
                    let mut answers = Vec::with_capacity(sent.len());
                    for (multi, operations, traced) in sent {
                        let answer = match multi.await {
                            Ok(results) => Ok(results),
                            Err(MultiWriteError::OperationFailed { index, source }) => {
                                Err((index, source))
                            }
                            Err(MultiWriteError::RequestFailed { source }) => return Err(source),
                        };
                        if let Some(traced) = traced {
                            trace_answer(traced, checks, operations, answer.as_ref().err());
                        }
                        answers.push(answer);
                    }
                    Ok(answers)
                }
            });
            let answers = answers.await.map_err(|error| match error {
                // The caller did not ask for one session. The fence tied the write to the session
                // of the broker's registration, which has ended with it.
                Error::SessionEnded if self.tied_to.is_none() => Error::NotRegistered,
                error => error,
            })?;
            self.checkpoint_after_write();
            after_retry |= attempts > 1;
            for (answer, &index) in answers.into_iter().zip(open) {
                results[index] =
                    interpret_response(answer, checks, &transactions[index], after_retry)?;
            }
        }
    }
}

fn trace_sending(operations: &[&Operation]) -> Option<Box<dyn SentWrite>> {
    let tracer = trace::tracer()?;
    let changes = operations.iter().map(|Operation { path, data, action, .. }| {
        let action = match action {
            Action::Create(_) => "create",
            Action::Set(_) => "set",
            Action::Delete(_) => "delete",
        };
        Change { action, path, data }
    });
    tracer.sending(&Vec::from_iter(changes))
}

fn trace_answer(
    write: Box<dyn SentWrite>,
    checks: &[Check],
    operations: &[&Operation],
    refusal: Option<&(usize, ClientError)>,
) {
    let mut paths = checks.iter().map(|it| &it.path).chain(operations.iter().map(|it| &it.path));
    write.answered(refusal.map(|(index, cause)| {
        (paths.nth(*index).map_or("", String::as_str), trace::error_name(cause))
    }));
}

/// Interprets the response to a multi. `None` if it has to be sent again with new checks.
fn interpret_response(
    answer: Result<Vec<MultiWriteResult>, (usize, ClientError)>,
    checks: &[Check],
    operations: &[&Operation],
    after_retry: bool,
) -> Result<Option<TransactionResult>> {
    use ClientError::{BadVersion, NoNode, NodeExists, NotEmpty};
    let (index, cause) = match answer {
        Ok(results) => {
            return Ok(Some(Ok(results.into_iter().rev().find_map(|result| match result {
                MultiWriteResult::SetData { stat } => Some(stat),
                _ => None,
            }))));
        }
        Err(failure) => failure,
    };
    let is_conflict = matches!(cause, BadVersion | NoNode | NodeExists | NotEmpty);
    match checks.get(index) {
        Some(check) if is_conflict => check.failure.clone().map_or(Ok(None), Err),
        Some(check) => Err(Error::refused(&check.path, cause)),
        None => {
            let failed = operations.get(index - checks.len());
            let path = failed.map(|it| it.path.clone()).unwrap_or_default();
            if is_conflict {
                Ok(Some(Err(Conflict { path, cause, after_retry })))
            } else {
                Err(Error::refused(path, cause))
            }
        }
    }
}

fn send_multi<'a>(
    client: &'a Client,
    checks: &[Check],
    login: Option<&Login>,
    operations: &[&Operation],
) -> Result<
    impl Future<Output = Result<Vec<MultiWriteResult>, MultiWriteError>> + use<'a>,
    ClientError,
> {
    let mut multi = client.new_multi_writer();
    for Check { path, version, .. } in checks {
        multi.add_check_version(path, version.unwrap_or(ZkVersion::NONE).0)?;
    }
    for Operation { path, data, action, access } in operations {
        match *action {
            Action::Create(mode) => {
                let list =
                    if access.is_empty() { access_list(login, path) } else { Acls::new(access) };
                multi.add_create(path, data, &mode.with_acls(list))?;
            }
            Action::Set(version) => multi.add_set_data(path, data, version.map(|it| it.0))?,
            Action::Delete(version) => multi.add_delete(path, version.map(|it| it.0))?,
        }
    }
    Ok(multi.commit())
}

fn size<'a>(operations: impl IntoIterator<Item = &'a Operation>) -> usize {
    operations.into_iter().map(|it| it.path.len() + it.data.len() + OPERATION_OVERHEAD).sum()
}

/// Cuts transactions into runs that each make a multi of a good size.
fn batches(transactions: &[Vec<Operation>]) -> Vec<&[Vec<Operation>]> {
    let mut batches = Vec::new();
    let (mut start, mut bytes) = (0, 0);
    for (index, transaction) in transactions.iter().enumerate() {
        let more = size(transaction);
        if index > start && bytes + more > BATCH_BYTES {
            batches.push(&transactions[start..index]);
            (start, bytes) = (index, 0);
        }
        bytes += more;
    }
    batches.extend(Some(&transactions[start..]).filter(|rest| !rest.is_empty()));
    batches
}

pub(crate) fn to_json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("znodes hold only strings, numbers, lists and maps")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn batches_keep_every_transaction_and_stay_small() {
        let write = |bytes| vec![Operation::set("/a", vec![0; bytes], None)];
        let mut transactions: Vec<_> = (0..5000).map(|_| write(80)).collect();
        transactions.insert(7, write(900_000));

        let batches = batches(&transactions);

        assert_eq!(batches.iter().map(|batch| batch.len()).sum::<usize>(), 5001);
        assert!(batches.len() < 12);
        for batch in batches {
            assert!(batch.len() == 1 || size(batch.iter().flatten()) <= BATCH_BYTES);
        }
    }
}
