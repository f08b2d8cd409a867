//! Carries markers, verifications or other questions to other brokers, in batches, over one
//! connection to each.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::future::OptionFuture;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use zurau_client::{ClientError, Connection, ConnectionOptions};
use zurau_wire::ids::BrokerId;

use crate::replication::MetadataCache;

/// The most transactions in one request.
const MAX_BATCH: usize = 500;

/// One transaction's part of a request.
pub trait Batched: Sized + Send + Sync + 'static {
    type Answer: Send + 'static;

    /// Sends the parts in one request, and gives their answers in the same order.
    fn exchange(
        connection: &mut Connection,
        batch: Vec<Self>,
    ) -> impl Future<Output = Result<Vec<Option<Self::Answer>>, ClientError>> + Send;
}

/// How other brokers are found and reached.
pub struct Transport {
    pub metadata: Arc<MetadataCache>,
    pub listener: String,
    pub options: ConnectionOptions,
}

pub struct Channels<P: Batched> {
    transport: Arc<Transport>,
    /// Each sender waits for its answer before it sends more, which bounds the queues.
    queues: Mutex<HashMap<BrokerId, mpsc::UnboundedSender<Queued<P>>>>,
}

/// Dropping it fails the part.
type Queued<P> = (P, oneshot::Sender<<P as Batched>::Answer>);

impl<P: Batched> Channels<P> {
    pub fn new(transport: Transport) -> Self {
        Self { transport: Arc::new(transport), queues: Mutex::default() }
    }

    /// Tries once. Gives `None` if the broker does not answer.
    pub async fn send(&self, broker: BrokerId, part: P) -> Option<P::Answer> {
        let (reply, answer) = oneshot::channel();
        let start = || {
            let (queue, queued) = mpsc::unbounded_channel();
            tokio::spawn(self.transport.clone().serve(broker, queued));
            queue
        };
        self.queues.lock().entry(broker).or_insert_with(start).send((part, reply)).ok()?;
        answer.await.ok()
    }
}

impl Transport {
    /// Whatever has queued up during one request goes into the next.
    async fn serve<P: Batched>(
        self: Arc<Self>,
        broker: BrokerId,
        mut queue: mpsc::UnboundedReceiver<Queued<P>>,
    ) {
        let mut idle: Option<Connection> = None;
        loop {
            let mut batch = Vec::new();
            tokio::select! {
                biased;
                Some(_) = OptionFuture::from(idle.as_mut().map(Connection::closed)) => idle = None,
                count = queue.recv_many(&mut batch, MAX_BATCH) => if count == 0 { return },
            }
            // What nobody waits for is not sent, such as the markers of a resigned coordinator.
            let (parts, replies): (Vec<_>, Vec<_>) =
                batch.into_iter().filter(|(_, reply)| !reply.is_closed()).unzip();
            if parts.is_empty() {
                continue;
            }
            let answers = self.deliver(broker, &mut idle, parts).await.unwrap_or_default();
            for (reply, answer) in replies.into_iter().zip(answers) {
                let _ = answer.map(|answer| reply.send(answer));
            }
        }
    }

    async fn deliver<P: Batched>(
        &self,
        broker: BrokerId,
        idle: &mut Option<Connection>,
        parts: Vec<P>,
    ) -> Option<Vec<Option<P::Answer>>> {
        let address = self.metadata.view().address(broker, &self.listener)?.clone();
        let open = idle.take().filter(|connection| *connection.address() == address);
        let call = async {
            let mut connection = match open {
                Some(connection) => connection,
                None => Connection::open(&address, &self.options).await.ok()?,
            };
            let answers = P::exchange(&mut connection, parts).await.ok()?;
            *idle = Some(connection);
            Some(answers)
        };
        let is_gone =
            self.metadata.until(|now| now.address(broker, &self.listener) != Some(&address));
        tokio::select! {
            answers = call => answers,
            // A frozen broker would cost a whole timeout, though its partitions have new leaders.
            () = is_gone => None,
        }
    }
}
