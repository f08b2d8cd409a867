//! A TLS listener for the broker, and the client's side of it.

use std::fs::File;
use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use openssl::ssl::{SslAcceptor, SslConnector, SslFiletype, SslMethod, SslStream};
use zurau_wire::ids::Address;

use crate::lab::{Lab, run};

const OPENSSL: [&str; 2] = [
    "req -x509 -newkey rsa:2048 -nodes -subj /CN=broker -keyout key.pem -out broker.pem \
     -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
    "pkcs12 -export -inkey key.pem -in broker.pem -passout pass:secret -out broker.p12",
];

/// Trust in the broker's certificate.
#[derive(Clone)]
pub struct Trust(SslConnector);

impl Trust {
    pub fn secure(&self, socket: TcpStream) -> Result<SslStream<TcpStream>> {
        Ok(self.0.connect("127.0.0.1", socket)?)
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
         listener.security.protocol.map=PLAINTEXT:PLAINTEXT,SSL:SSL\n\
         ssl.keystore.type=PKCS12\n\
         ssl.keystore.location={}\n\
         ssl.keystore.password=secret",
        lab.address(),
        lab.directory().join("broker.p12").display(),
    )?;
    let partitions = lab.new_topic(1).await?;
    lab.process().stop().await;
    lab.time_start(&partitions).await?;

    let mut connector = SslConnector::builder(SslMethod::tls_client())?;
    connector.set_ca_file(lab.directory().join("broker.pem"))?;
    connector.set_read_ahead(true);
    Ok((address, Trust(connector.build())))
}

/// A server's side with the certificate that [`add_listener`] left in the lab's directory.
pub fn acceptor(directory: &Path) -> Result<SslAcceptor> {
    let mut acceptor = SslAcceptor::mozilla_intermediate_v5(SslMethod::tls_server())?;
    acceptor.set_private_key_file(directory.join("key.pem"), SslFiletype::PEM)?;
    acceptor.set_certificate_chain_file(directory.join("broker.pem"))?;
    Ok(acceptor.build())
}
