//! A TLS listener for the broker, and the client's side of it.

use std::fs::File;
use std::io::Write;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::process::Command;
use std::sync::Arc;

use anyhow::Result;
use tokio_rustls::rustls::crypto::{CryptoProvider, ring};
use tokio_rustls::rustls::pki_types::CertificateDer;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use zurau::ids::Address;

use crate::lab::{Lab, run};

const OPENSSL: [&str; 2] = [
    "req -x509 -newkey rsa:2048 -nodes -subj /CN=broker -keyout key.pem -out broker.pem \
     -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
    "pkcs12 -export -inkey key.pem -in broker.pem -passout pass:secret -out broker.p12",
];

/// Trust in the broker's certificate.
#[derive(Clone)]
pub struct Trust(Arc<ClientConfig>);

impl Trust {
    pub fn secure(&self, socket: TcpStream) -> Result<StreamOwned<ClientConnection, TcpStream>> {
        let session = ClientConnection::new(self.0.clone(), Ipv4Addr::LOCALHOST.into())?;
        Ok(StreamOwned::new(session, socket))
    }
}

/// Restarts the first broker with a second listener, which speaks TLS.
pub async fn add_listener(lab: &mut Lab) -> Result<(Address, Trust)> {
    for arguments in OPENSSL {
        run(Command::new("openssl").args(arguments.split(' ')).current_dir(lab.directory()))?;
    }
    let address: Address = TcpListener::bind("127.0.0.1:0")?.local_addr()?.to_string().parse()?;
    writeln!(
        File::options().append(true).open(lab.cluster.brokers[0].settings_file())?,
        "listeners=PLAINTEXT://{},SSL://{address}\n\
         ssl.keystore.type=PKCS12\n\
         ssl.keystore.location={}\n\
         ssl.keystore.password=secret",
        lab.address(),
        lab.directory().join("broker.p12").display(),
    )?;
    let partitions = lab.new_topic(1).await?;
    lab.process().stop().await;
    lab.time_start(&partitions).await?;

    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(lab.directory().join("broker.pem"))?)?;
    let config = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    Ok((address, Trust(Arc::new(config))))
}

#[expect(deprecated, reason = "ring lacks post-quantum key exchange, as do both brokers")]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(ring::default_provider())
}
