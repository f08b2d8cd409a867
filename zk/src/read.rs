//! Reading znodes, one at a time or pipelined.

use std::str::FromStr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::StreamExt;
use futures_util::future::OptionFuture;
use futures_util::stream::FuturesOrdered;
use serde::de::DeserializeOwned;
use zookeeper_client::{Client, Error as ClientError, MultiReadResult, Stat};

use crate::error::skip_malformed;
use crate::write::MAX_REQUEST_BYTES;
use crate::{Error, Result, ZkVersion, Zookeeper};

/// How many reads are in flight at once. A server throttles its clients beyond about this many.
pub(crate) const PIPELINE: usize = 1000;
/// With more than one, the server reads while the client decodes.
const CHUNKS_IN_FLIGHT: usize = 4;

/// What a znode holds, and the version under which it can be replaced.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Versioned<T> {
    pub value: T,
    pub version: ZkVersion,
}

impl<T> Versioned<T> {
    pub(crate) fn at(stat: &Stat, value: T) -> Self {
        Self { value, version: ZkVersion(stat.version) }
    }
}

impl Zookeeper {
    /// Makes later reads see every write made so far, also through other servers of the ensemble.
    pub async fn catch_up(&self) -> Result<()> {
        self.request(|client| async move { client.sync("/").await }).await
    }

    /// Any znode's data and metadata, or `None` if there is no such znode.
    pub async fn get(&self, path: &str) -> Result<Option<(Vec<u8>, Stat)>> {
        self.request(|client| async move { if_present(client.get_data(path).await) }).await
    }

    /// The sorted names of any znode's children, or `None` if there is no such znode.
    pub async fn list(&self, path: &str) -> Result<Option<Vec<String>>> {
        let list = |client: Client| async move { if_present(client.list_children(path).await) };
        let mut names = self.request(list).await?;
        names.iter_mut().for_each(|names| names.sort_unstable());
        Ok(names)
    }

    /// The children whose names are a `T`.
    pub(crate) async fn list_as<T: FromStr<Err: ToString>>(&self, path: &str) -> Result<Vec<T>> {
        let names = self.list(path).await?.unwrap_or_default();
        let parse = |name: &String| parse_text(&format!("{path}/{name}"), name.as_bytes());
        Ok(names.iter().map(parse).filter_map(skip_malformed).collect())
    }

    pub(crate) async fn get_json<T: DeserializeOwned>(
        &self,
        path: &str,
    ) -> Result<Option<Versioned<T>>> {
        let Some((data, stat)) = self.get(path).await? else { return Ok(None) };
        Ok(Some(Versioned::at(&stat, parse_json(path, &data)?)))
    }

    /// Reads and decodes the znode of each key, leaving out those that are missing or malformed.
    pub(crate) async fn get_each<K: Clone, T, Found: Default + Extend<(K, T)>>(
        &self,
        keys: &[K],
        path_of: impl Fn(&K) -> String,
        decode: impl Fn(&str, &[u8], &Stat) -> Result<T>,
    ) -> Result<Found> {
        let (mut found, mut chunks) = (Found::default(), keys.chunks(PIPELINE));
        let mut reads = FuturesOrdered::new();
        loop {
            for keys in chunks.by_ref().take(CHUNKS_IN_FLIGHT - reads.len()) {
                let paths: Vec<String> = keys.iter().map(&path_of).collect();
                reads.push_back(async move { (keys, self.get_many(&paths).await, paths) });
            }
            let Some((keys, znodes, paths)) = reads.next().await else { return Ok(found) };
            for (znode, (key, path)) in znodes?.into_iter().zip(keys.iter().zip(&paths)) {
                let value =
                    znode.and_then(|(data, stat)| skip_malformed(decode(path, &data, &stat)));
                found.extend(value.map(|value| (key.clone(), value)));
            }
        }
    }

    /// Makes a request that came with ZooKeeper 3.6. An older server drops the connection at it,
    /// so one failure sets `is_lacking`. Then no such request is made, and the answer is `None`.
    pub(crate) async fn request_since_3_6<T, F>(
        &self,
        is_lacking: &AtomicBool,
        send: impl Fn(Client) -> F,
    ) -> Result<Option<T>>
    where
        F: Future<Output = Result<T, ClientError>>,
    {
        if is_lacking.load(Relaxed) {
            return Ok(None);
        }
        let mut send = Some(send);
        let once = self.request(|client| {
            let sent = OptionFuture::from(send.take().map(|send| send(client)));
            async move { Ok(sent.await.and_then(Result::ok)) }
        });
        let answer = once.await?;
        if answer.is_none() && !is_lacking.swap(true, Relaxed) {
            tracing::info!("a request of ZooKeeper 3.6 failed, so a slower one of 3.5 replaces it");
        }
        Ok(answer)
    }

    /// Many reads are several times faster as one multi-read.
    pub(crate) async fn get_many(&self, paths: &[String]) -> Result<Vec<Option<(Vec<u8>, Stat)>>> {
        // The other half is left for the chroot and the header of each read.
        let fits = || paths.iter().map(String::len).sum::<usize>() < MAX_REQUEST_BYTES / 2;
        let at_once = |client| async move { multi_read(&client, paths).await };
        if paths.len() == PIPELINE
            && fits()
            && let Some(znodes) =
                self.request_since_3_6(&self.shared.lacks_multi_reads, at_once).await?
        {
            return Ok(znodes);
        }
        self.request(|client| async move {
            gather(paths.iter().map(|path| client.get_data(path)).collect()).await
        })
        .await
    }

    /// The children of each path, in the order of the paths.
    pub(crate) async fn list_each(&self, paths: &[String]) -> Result<Vec<Option<Vec<String>>>> {
        let mut children = Vec::with_capacity(paths.len());
        for paths in paths.chunks(PIPELINE) {
            let listed = self.request(|client| async move {
                gather(paths.iter().map(|path| client.list_children(path)).collect()).await
            });
            children.extend(listed.await?);
        }
        Ok(children)
    }
}

async fn multi_read(
    client: &Client,
    paths: &[String],
) -> Result<Vec<Option<(Vec<u8>, Stat)>>, ClientError> {
    let mut reader = client.new_multi_reader();
    paths.iter().try_for_each(|path| reader.add_get_data(path))?;
    let znodes = reader.commit().await?.into_iter().map(|result| match result {
        MultiReadResult::Data { data, stat } => Ok(Some((data, stat))),
        MultiReadResult::Error { err } => if_present(Err(err)),
        _ => Err(ClientError::Unimplemented),
    });
    znodes.collect()
}

/// Awaits requests that the library queued when they were made, and so are all in flight already.
pub(crate) async fn gather<T>(
    requests: Vec<impl Future<Output = Result<T, ClientError>>>,
) -> Result<Vec<Option<T>>, ClientError> {
    let mut answers = Vec::with_capacity(requests.len());
    for request in requests {
        answers.push(if_present(request.await)?);
    }
    Ok(answers)
}

pub(crate) fn if_present<T>(answer: Result<T, ClientError>) -> Result<Option<T>, ClientError> {
    match answer {
        Err(ClientError::NoNode) => Ok(None),
        answer => answer.map(Some),
    }
}

pub(crate) fn parse_json<T: DeserializeOwned>(path: &str, data: &[u8]) -> Result<T> {
    serde_json::from_slice(data).map_err(|error| Error::malformed(path, error))
}

pub(crate) fn parse_text<T: FromStr<Err: ToString>>(path: &str, data: &[u8]) -> Result<T> {
    String::from_utf8_lossy(data).parse().map_err(|error| Error::malformed(path, error))
}
