//! A client of brokers' HTTP listeners, with the TLS settings and the login of `--command-config`.
//!
//! An address does not say whether its listener has TLS. One that has answers plain HTTP with 426,
//! and is called with TLS from then on. The password is sent only when it is asked for, and never
//! where it could be read more easily than on the way to a Kafka listener.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, bail};
use axum::body::{Body, to_bytes};
use axum::http::{Request, Response, StatusCode, header};
use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::net::{TcpStream, lookup_host};
use zurau_wire::config::{Properties, properties};
use zurau_wire::ids::{Address, SecurityProtocol};
use zurau_wire::security::sasl::Mechanism;
use zurau_wire::security::{Dialer, Stream};

const LONGEST_REFUSAL: usize = 64 << 10;

/// Cheap to clone.
#[derive(Clone)]
pub struct HttpClient(Arc<Shared>);

struct Shared {
    settings: Properties,
    /// How the Kafka listeners are reached.
    dialer: Dialer,
    /// Made when the first listener turns out to have TLS, with the addresses of all that do.
    tls: Mutex<Option<(Dialer, HashSet<Address>)>>,
}

impl HttpClient {
    pub fn new(command_config: Option<&Path>) -> anyhow::Result<Self> {
        let settings = command_config.map(properties::read_resolved).transpose()?;
        let settings = settings.unwrap_or_default();
        let dialer = Dialer::for_client(&settings)?;
        Ok(Self(Arc::new(Shared { settings, dialer, tls: Mutex::default() })))
    }

    /// The body of a page. A refusal is an error, in the broker's words. `broker` is where the same
    /// broker is reached by Kafka's protocol.
    pub async fn open(
        &self,
        address: &Address,
        broker: &Address,
        path: &str,
    ) -> anyhow::Result<Body> {
        let known = self.0.tls.lock().clone().filter(|(_, with_tls)| with_tls.contains(address));
        let mut tls = known.map(|(dialer, _)| dialer);
        let mut response = self.get(address, path, tls.as_ref(), None).await?;
        if response.status() == StatusCode::UPGRADE_REQUIRED && tls.is_none() {
            tls = Some(self.use_tls_at(address)?);
            response = self.get(address, path, tls.as_ref(), None).await?;
        }
        if response.status() == StatusCode::UNAUTHORIZED && self.0.dialer.login.is_some() {
            response = self.get(address, path, tls.as_ref(), Some(broker)).await?;
        }
        let (head, body) = response.into_parts();
        if !head.status.is_success() {
            let reason = to_bytes(body, LONGEST_REFUSAL).await?;
            let advice = match head.status {
                StatusCode::UNAUTHORIZED => {
                    "; the login is that of --command-config, and is sent to another machine only \
                     if zurau.http.listener begins with https://"
                }
                _ => "",
            };
            bail!("{}{advice}", String::from_utf8_lossy(&reason).trim());
        }
        Ok(body)
    }

    fn use_tls_at(&self, address: &Address) -> anyhow::Result<Dialer> {
        let mut tls = self.0.tls.lock();
        let (dialer, with_tls) = match &mut *tls {
            Some(made) => made,
            None => {
                let mut settings = self.0.settings.clone();
                settings.insert("security.protocol".into(), SecurityProtocol::Ssl.name().into());
                tls.insert((Dialer::for_client(&settings)?, HashSet::new()))
            }
        };
        with_tls.insert(address.clone());
        Ok(dialer.clone())
    }

    /// Logs in if it is given the broker's Kafka address, and the way is safe enough.
    async fn get(
        &self,
        address: &Address,
        path: &str,
        tls: Option<&Dialer>,
        log_in_at: Option<&Address>,
    ) -> anyhow::Result<Response<Body>> {
        let socket = TcpStream::connect((address.host.as_str(), address.port)).await?;
        let sends_login = match log_in_at {
            None => false,
            Some(_) if tls.is_some() => true,
            // The loopback that a broker on another machine names leads to a stranger on this one.
            Some(broker) if is_loopback(socket.peer_addr()?) => {
                lookup_host((broker.host.as_str(), broker.port)).await?.all(is_loopback)
            }
            Some(_) => self.sends_password_in_clear_anyway(),
        };
        let stream = match tls {
            Some(tls) => tls.secure(socket, &address.host).await.with_context(|| {
                // The broker may have been started again without TLS.
                self.0.tls.lock().iter_mut().for_each(|(_, with_tls)| _ = with_tls.remove(address));
                format!("the TLS handshake with {address} failed")
            })?,
            None => Stream::Left(socket),
        };
        let mut request = Request::get(path).header(header::HOST, address.to_string());
        if let Some(login) = self.0.dialer.login.as_ref().filter(|_| sends_login) {
            let pair = BASE64_STANDARD.encode(format!("{}:{}", login.user(), login.password()));
            request = request.header(header::AUTHORIZATION, format!("Basic {pair}"));
        }
        let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
        // It ends when the response's body has been read or dropped.
        tokio::spawn(connection);
        Ok(sender.send_request(request.body(Body::empty())?).await?.map(Body::new))
    }

    fn sends_password_in_clear_anyway(&self) -> bool {
        let dialer = &self.0.dialer;
        !dialer.protocol().has_tls()
            && dialer.login.as_ref().is_some_and(|login| login.mechanism == Mechanism::Plain)
    }
}

fn is_loopback(address: SocketAddr) -> bool {
    address.ip().to_canonical().is_loopback()
}
