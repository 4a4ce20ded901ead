use bytes::Bytes;
use tokio::net::tcp::OwnedReadHalf;

use super::Client;
use super::socket::ClientSocket;
use crate::message::{Body, BoxError, Line, Request, Stream, body_from, pump};

pub(super) async fn serve(
    client: Client,
    reader: OwnedReadHalf,
    socket: ClientSocket,
) -> Result<(), BoxError> {
    let (inbound, line) = body_from(Bytes::new(), reader);
    let reply = Box::pin(client.dispatch(Request::new(inbound))).await?;
    let outbound = Stream::Plain.end_on(&client.shared.stopping, reply.into_body());
    relay(&client, outbound, socket, line).await
}

/// Writes `outbound` to the client, and lasts for as long as the other direction does too.
pub(super) async fn relay(
    client: &Client,
    outbound: Body,
    mut socket: ClientSocket,
    mut inbound: Line,
) -> Result<(), BoxError> {
    pump(outbound, &mut socket).await?;
    client.shared.stopping.run_until_cancelled(inbound.released()).await;
    Ok(())
}
