//! An HTTP server that records requests, and answers as a test tells it.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use openssl::ssl::SslAcceptor;
use parking_lot::{Mutex, RwLock};

use super::{Ledger, Received};

#[derive(Debug, Clone)]
pub struct Request {
    /// Such as `POST /in`.
    pub line: String,
    /// By lower-case name.
    pub headers: HashMap<String, String>,
    pub body: Vec<u8>,
}

impl Request {
    /// The body without the compression that its header names.
    pub fn unpacked(&self) -> Vec<u8> {
        match self.headers.get("content-encoding").map(String::as_str) {
            Some("gzip") => io::read_to_string(flate2::read::GzDecoder::new(&*self.body)).unwrap().into(),
            Some("zstd") => zstd::decode_all(&*self.body).unwrap(),
            _ => self.body.clone(),
        }
    }

    pub fn has(&self, text: &str) -> bool {
        String::from_utf8_lossy(&self.body).contains(text)
    }
}

/// Gives a status code, and after it any header lines and, after an empty line, a body.
type Answer = Arc<dyn Fn(&Request) -> &'static str + Send + Sync>;

/// An HTTP server whose answers a test scripts.
#[derive(Clone)]
pub struct Receiver {
    pub port: u16,
    pub accepted: Received,
    pub requests: Arc<Mutex<Vec<Request>>>,
    pub connections: Arc<AtomicUsize>,
    answer: Arc<RwLock<Answer>>,
    records: bool,
}

impl Receiver {
    pub fn start() -> Self {
        Self::listen(None, true)
    }

    pub fn with_tls(acceptor: SslAcceptor) -> Self {
        Self::listen(Some(acceptor), true)
    }

    /// For loads that are too large to keep.
    pub fn unrecorded() -> Self {
        Self::listen(None, false)
    }

    pub fn with_ledger() -> (Self, Ledger) {
        let (receiver, ledger) = (Self::unrecorded(), Ledger::default());
        let shared = ledger.clone();
        receiver.answer(move |request| {
            shared.enter(&request.body);
            "200"
        });
        (receiver, ledger)
    }

    /// Keeps the objects of messages that are not in the fixed template.
    pub fn of_any_json() -> (Self, Arc<Mutex<Vec<serde_json::Value>>>) {
        let (receiver, objects) = (Self::unrecorded(), Arc::new(Mutex::new(Vec::new())));
        let shared = objects.clone();
        receiver.answer(move |request| {
            shared.lock().extend(serde_json::from_slice::<Vec<serde_json::Value>>(&request.body).unwrap());
            "200"
        });
        (receiver, objects)
    }

    pub fn answering(status: &'static str) -> Self {
        let receiver = Self::start();
        receiver.answer(move |_| status);
        receiver
    }

    pub fn answer(&self, answer: impl Fn(&Request) -> &'static str + Send + Sync + 'static) {
        *self.answer.write() = Arc::new(answer);
    }

    /// The body of a sink's table.
    pub fn sink(&self) -> String {
        Self::sink_at(self.port)
    }

    pub fn sink_at(port: u16) -> String {
        format!("type = 'http'\nendpoint = 'http://127.0.0.1:{port}/in'\n")
    }

    fn listen(tls: Option<SslAcceptor>, records: bool) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let receiver = Self {
            port: listener.local_addr().unwrap().port(),
            accepted: Received::default(),
            requests: Arc::default(),
            connections: Arc::default(),
            answer: Arc::new(RwLock::new(Arc::new(|_| "200"))),
            records,
        };
        let shared = receiver.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                shared.connections.fetch_add(1, Relaxed);
                let (shared, tls) = (shared.clone(), tls.clone());
                std::thread::spawn(move || match tls {
                    Some(tls) => shared.serve(tls.accept(stream).map_err(io::Error::other)?),
                    None => shared.serve(stream),
                });
            }
        });
        receiver
    }

    fn serve(&self, stream: impl Read + Write) -> io::Result<()> {
        let mut stream = BufReader::new(stream);
        loop {
            let request = read_request(&mut stream)?;
            if self.records {
                self.requests.lock().push(request.clone());
            }
            let answer = self.answer.read().clone();
            let answer = answer(&request);
            let (status, headers) = answer.split_at(3);
            if self.records && status.starts_with('2') && !request.body.is_empty() {
                self.accepted.push(&request.body);
            }
            let body = if status.starts_with('2') || request.body.is_empty() { "" } else { "no, thanks" };
            let (headers, body) = headers.split_once("\r\n\r\n").unwrap_or((headers, body));
            let reply =
                format!("HTTP/1.1 {status} X{headers}\r\nContent-Length: {}\r\n\r\n{body}", body.len());
            stream.get_mut().write_all(reply.as_bytes())?;
        }
    }
}

fn read_request(stream: &mut impl BufRead) -> io::Result<Request> {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        if stream.read_until(b'\n', &mut head)? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    let mut fields = [httparse::EMPTY_HEADER; 32];
    let mut parsed = httparse::Request::new(&mut fields);
    parsed.parse(&head).unwrap();
    let headers = parsed
        .headers
        .iter()
        .map(|field| (field.name.to_lowercase(), String::from_utf8_lossy(field.value).into()));
    let headers: HashMap<_, String> = headers.collect();
    let mut body = vec![0; headers.get("content-length").map_or(0, |len| len.parse().unwrap())];
    stream.read_exact(&mut body)?;
    Ok(Request { line: format!("{} {}", parsed.method.unwrap(), parsed.path.unwrap()), headers, body })
}
