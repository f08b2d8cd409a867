//! A connection under TLS that moves several records at a time.
//!
//! OpenSSL reads and writes one record, of at most 16 KB, in each call. Left to that, a broker
//! would append pipelined produces one by one, and send a packet for every record of a fetch.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_openssl::SslStream;

/// The most that one record holds.
const RECORD: usize = 16 << 10;
/// Records are sent once they amount to this. With three at a time a fetch takes a tenth more CPU.
const SEND_AT: usize = 7 * RECORD;
/// About the most that is held back for a slow reader.
pub const MAX_UNSENT_UNDER_TLS: usize = SEND_AT + RECORD;

/// What is written may be held back until a flush.
pub struct TlsStream<S> {
    tls: SslStream<BufferedSocket<S>>,
    /// What ended a read that had bytes to return. The next read returns it.
    failure: Option<io::Error>,
}

/// The socket as OpenSSL sees it.
pub struct BufferedSocket<S> {
    socket: S,
    unsent: BytesMut,
    /// Set only during a caller's write. No flush follows what OpenSSL writes of its own accord,
    /// in a handshake or as an alert.
    may_hold_back: bool,
}

impl<S> TlsStream<S> {
    /// Takes a stream that has finished its handshake.
    pub fn new(tls: SslStream<BufferedSocket<S>>) -> Self {
        Self { tls, failure: None }
    }

    pub fn socket(&self) -> &S {
        &self.tls.get_ref().socket
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncRead for TlsStream<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if let Some(failure) = self.failure.take() {
            return Poll::Ready(Err(failure));
        }
        let mut room = buffer.remaining();
        ready!(Pin::new(&mut self.tls).poll_read(context, buffer))?;
        while (1..room).contains(&buffer.remaining()) {
            room = buffer.remaining();
            if let Poll::Ready(Err(failure)) = Pin::new(&mut self.tls).poll_read(context, buffer) {
                self.failure = Some(failure);
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncWrite for TlsStream<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.tls.get_mut().may_hold_back = true;
        let written = Pin::new(&mut self.tls).poll_write(context, bytes);
        self.tls.get_mut().may_hold_back = false;
        written
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let buffered = self.tls.get_mut();
        ready!(buffered.poll_send(context))?;
        // An idle connection holds no buffer.
        buffered.unsent = BytesMut::new();
        Pin::new(&mut self.tls).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.as_mut().poll_flush(context))?;
        Pin::new(&mut self.tls).poll_shutdown(context)
    }
}

impl<S: AsyncWrite + Unpin> BufferedSocket<S> {
    pub fn new(socket: S) -> Self {
        Self { socket, unsent: BytesMut::new(), may_hold_back: false }
    }

    fn poll_send(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.unsent.is_empty() {
            match ready!(Pin::new(&mut self.socket).poll_write(context, &self.unsent))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                sent => self.unsent.advance(sent),
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for BufferedSocket<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_read(context, buffer)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for BufferedSocket<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        if !self.may_hold_back || self.unsent.len() >= SEND_AT {
            ready!(self.poll_send(context))?;
        }
        if !self.may_hold_back {
            return Pin::new(&mut self.socket).poll_write(context, bytes);
        }
        self.unsent.extend_from_slice(bytes);
        Poll::Ready(Ok(bytes.len()))
    }

    /// Leaves what is held back to [`TlsStream`], because OpenSSL may fail if a flush has to wait.
    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use openssl::asn1::Asn1Time;
    use openssl::hash::MessageDigest;
    use openssl::pkey::PKey;
    use openssl::ssl::{Ssl, SslContext, SslMethod, SslMode};
    use openssl::x509::X509;
    use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};

    use super::*;

    /// A client and a server, between which `room` bytes fit.
    async fn pair(room: usize) -> anyhow::Result<[TlsStream<DuplexStream>; 2]> {
        let (key, mut certificate) = (PKey::ec_gen("P-256")?, X509::builder()?);
        certificate.set_pubkey(&key)?;
        certificate.set_not_before(&*Asn1Time::days_from_now(0)?)?;
        certificate.set_not_after(&*Asn1Time::days_from_now(1)?)?;
        certificate.sign(&key, MessageDigest::sha256())?;
        let mut context = SslContext::builder(SslMethod::tls())?;
        context.set_certificate(&certificate.build())?;
        context.set_private_key(&key)?;
        context.set_mode(SslMode::ACCEPT_MOVING_WRITE_BUFFER | SslMode::ENABLE_PARTIAL_WRITE);
        let (context, (near, far)) = (context.build(), duplex(room));
        let mut client = SslStream::new(Ssl::new(&context)?, BufferedSocket::new(near))?;
        let mut server = SslStream::new(Ssl::new(&context)?, BufferedSocket::new(far))?;
        tokio::try_join!(Pin::new(&mut client).connect(), Pin::new(&mut server).accept())?;
        Ok([client, server].map(TlsStream::new))
    }

    #[tokio::test]
    async fn one_read_gives_all_records_that_have_arrived_and_the_next_the_failure_after_them() {
        let [mut client, mut server] = pair(1 << 20).await.unwrap();
        client.write_all(&[7; 5 * RECORD]).await.unwrap();
        client.flush().await.unwrap();
        client.tls.get_mut().socket.write_all(b"this is not a record").await.unwrap();

        let mut buffer = vec![0; 1 << 20];
        assert_eq!(server.read(&mut buffer).await.unwrap(), 5 * RECORD);
        assert!(server.read(&mut buffer).await.is_err());
    }

    #[tokio::test]
    async fn a_slow_reader_holds_little_and_gets_every_byte_in_order() {
        let [mut client, mut server] = pair(5000).await.unwrap();
        let sent: Vec<u8> = (0..1_000_000).map(|nth| (nth % 251) as u8).collect();
        let mut rest = &sent[..];
        while let Some(written) = server.write(rest).now_or_never() {
            rest = &rest[written.unwrap()..];
        }
        assert!(sent.len() - rest.len() <= SEND_AT + 2 * RECORD);

        let mut received = Vec::new();
        let send_the_rest = async { server.write_all(rest).await.and(server.shutdown().await) };
        tokio::try_join!(send_the_rest, client.read_to_end(&mut received)).unwrap();
        assert!(received == sent);
    }
}
