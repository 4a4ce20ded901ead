//! The least of a ZooKeeper client, so that the servers get the machine.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use understudy_e2e::jute::{int, request, sized};
use understudy_e2e::{Loopback, secs};

const VALUE: [u8; 100] = [b'x'; 100];
pub(crate) const PERSISTENT: i32 = 0;
pub(crate) const EPHEMERAL: i32 = 1;

pub(crate) fn create(path: &str, mode: i32) -> Vec<u8> {
    let open_acl = [int(1), int(31), sized("world"), sized("anyone")].concat();
    request(1, &[sized(path), sized(VALUE), open_acl, int(mode)])
}

pub(crate) fn get(path: &str, watch: bool) -> Vec<u8> {
    request(4, &[sized(path), vec![watch.into()]])
}

pub(crate) fn set(path: &str) -> Vec<u8> {
    request(5, &[sized(path), sized(VALUE), int(-1)])
}

pub(crate) fn sync() -> Vec<u8> {
    request(9, &[sized("/")])
}

pub(crate) fn ping() -> Vec<u8> {
    request(11, &[])
}

pub(crate) struct Client {
    socket: BufReader<TcpStream>,
    frame: Vec<u8>,
    /// The session's id and password, as the handshake has them.
    pub(crate) ticket: Vec<u8>,
}

impl Client {
    /// Opens a session, or resumes that of `ticket`.
    pub(crate) fn connect(
        (pod, port): (&Loopback, u16),
        timeout: Duration,
        ticket: Option<&[u8]>,
    ) -> io::Result<Self> {
        let socket = pod.connect_blocking(port)?;
        socket.set_read_timeout(Some(secs(30)))?;
        let new = [vec![0; 8], sized([0; 16])].concat();
        let hello = [&[0; 12][..], &int(timeout.as_millis() as i32), ticket.unwrap_or(&new)];
        let mut client =
            Self { socket: BufReader::new(socket), frame: Vec::new(), ticket: Vec::new() };
        client.send(&sized(hello.concat()))?;
        client.next_frame()?;
        assert_eq!(client.frame[4..8], int(timeout.as_millis() as i32), "the session has expired");
        client.ticket = client.frame[8..36].into();
        Ok(client)
    }

    pub(crate) fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.socket.get_mut().write_all(bytes)
    }

    /// Takes one reply or event, which must be no error.
    pub(crate) fn receive(&mut self) -> io::Result<()> {
        self.next_frame()?;
        assert_eq!(self.frame[12..16], [0; 4], "a request has failed");
        Ok(())
    }

    pub(crate) fn call(&mut self, request: &[u8]) -> io::Result<()> {
        self.send(request)?;
        self.receive()
    }

    /// Keeps `in_flight` of the requests on their way until all are answered, and counts them.
    pub(crate) fn pipeline(
        &mut self,
        mut requests: impl Iterator<Item = impl AsRef<[u8]>>,
        in_flight: usize,
    ) -> usize {
        let (mut sent, mut answered, mut batch) = (0, 0, Vec::new());
        loop {
            for request in requests.by_ref().take(in_flight - (sent - answered)) {
                batch.extend_from_slice(request.as_ref());
                sent += 1;
            }
            self.send(&batch).unwrap();
            batch.clear();
            if sent == answered {
                return answered;
            }
            self.socket.fill_buf().unwrap();
            while !self.socket.buffer().is_empty() {
                self.receive().unwrap();
                answered += 1;
            }
        }
    }

    fn next_frame(&mut self) -> io::Result<()> {
        let mut length = [0; 4];
        self.socket.read_exact(&mut length)?;
        self.frame.resize(u32::from_be_bytes(length) as usize, 0);
        self.socket.read_exact(&mut self.frame)
    }
}

/// The answer to a four-letter command, or nothing.
pub(crate) fn four_letters((pod, port): (&Loopback, u16), word: &str) -> String {
    let mut answer = String::new();
    if let Ok(mut socket) = pod.connect_blocking(port) {
        _ = socket.write_all(word.as_bytes()).and_then(|()| socket.read_to_string(&mut answer));
    }
    answer
}
