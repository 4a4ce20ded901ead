//! An upload to the specimen, of a length that is not known when it begins.

use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpStream};

use crate::secs;

pub struct Upload {
    socket: TcpStream,
    pub bytes: u64,
}

impl Upload {
    /// The specimen keeps it as the file `name`.
    pub fn start(to: SocketAddr, name: &str) -> Self {
        let mut socket = TcpStream::connect(to).unwrap();
        socket.set_write_timeout(Some(secs(60))).unwrap();
        socket.set_read_timeout(Some(secs(60))).unwrap();
        write!(
            socket,
            "PUT /upload/{name} HTTP/1.1\r\nHost: app\r\nTransfer-Encoding: chunked\r\n\r\n"
        )
        .unwrap();
        Self { socket, bytes: 0 }
    }

    pub fn send(&mut self, piece: &[u8]) {
        let length = format!("{:x}\r\n", piece.len());
        self.socket.write_all(&[length.as_bytes(), piece, b"\r\n"].concat()).unwrap();
        self.bytes += piece.len() as u64;
    }

    /// Returns once the app has confirmed it.
    pub fn finish(mut self) {
        self.send(b"");
        let status = BufReader::new(self.socket).lines().next().unwrap().unwrap();
        assert_eq!(status, "HTTP/1.1 200 OK");
    }
}
