//! A stand-in for the Hub on the loopback interface.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use serde_json::json;

pub(super) const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

#[derive(Clone)]
pub(super) struct Request {
    pub(super) method: String,
    pub(super) path: String,
    headers: Vec<String>,
}

impl Request {
    pub(super) fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }

    pub(super) fn downloads(&self, file: &str) -> bool {
        self.method == "GET" && self.path.ends_with(file)
    }
}

pub(super) struct Reply {
    status: u16,
    headers: Vec<(&'static str, String)>,
    body: Vec<u8>,
    /// How much of the body is sent.
    sent: usize,
    stalls: bool,
}

impl Reply {
    pub(super) fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        let body = body.into();
        let headers = vec![("content-length", body.len().to_string())];
        Self { status, headers, body, sent: usize::MAX, stalls: false }
    }

    pub(super) fn with(self, name: &'static str, value: impl ToString) -> Self {
        let mut reply = self.without(name);
        reply.headers.push((name, value.to_string()));
        reply
    }

    pub(super) fn without(mut self, name: &str) -> Self {
        self.headers.retain(|(other, _)| *other != name);
        self
    }

    /// Closes the connection after this much of the body.
    pub(super) fn cut_after(self, sent: usize) -> Self {
        Self { sent: sent.min(self.body.len()), ..self }
    }

    /// Goes silent after this much of the body.
    pub(super) fn stall_after(self, sent: usize) -> Self {
        Self { stalls: true, ..self.cut_after(sent) }
    }
}

pub(super) struct Server {
    pub(super) url: String,
    log: Arc<Mutex<Vec<Request>>>,
}

impl Server {
    /// Serves until the test process ends.
    pub(super) fn start(answer: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let server = Self { url, log: Arc::default() };
        let shared = Arc::new((answer, server.log.clone()));
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let shared = shared.clone();
                std::thread::spawn(move || {
                    let request = receive(&stream)?;
                    shared.1.lock().unwrap().push(request.clone());
                    send(&stream, &request, shared.0(&request))
                });
            }
        });
        server
    }

    pub(super) fn requests(&self) -> Vec<Request> {
        self.log.lock().unwrap().clone()
    }
}

/// What a healthy Hub answers for a model or a data set with these files, under any name.
pub(super) fn hub_reply(files: &[(&str, &str)], request: &Request) -> Reply {
    if request.path.starts_with("/api/") {
        let siblings: Vec<_> = files.iter().map(|(name, _)| json!({"rfilename": name})).collect();
        return Reply::new(200, json!({"sha": COMMIT, "siblings": siblings}).to_string());
    }
    let is_asked = |name: &str| {
        [COMMIT, "main"].iter().any(|at| request.path.ends_with(&format!("/{at}/{name}")))
    };
    let Some((_, content)) = files.iter().find(|(name, _)| is_asked(name)) else {
        return Reply::new(404, "");
    };
    let range = request.header("range").map(|range| range["bytes=".len()..].trim_end_matches('-'));
    let reply = match range.map(|start| start.parse::<usize>().unwrap()) {
        None => Reply::new(200, *content),
        Some(start) => Reply::new(206, &content[start..]).with(
            "content-range",
            format!("bytes {start}-{}/{}", content.len() - 1, content.len()),
        ),
    };
    reply.with("etag", format!("W/\"{}\"", etag(content))).with("x-repo-commit", COMMIT)
}

/// The name that git gives the content.
pub(super) fn etag(content: &str) -> String {
    let object = format!("blob {}\0{content}", content.len());
    let hash = digest(&SHA1_FOR_LEGACY_USE_ONLY, object.as_bytes());
    hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn receive(stream: &TcpStream) -> io::Result<Request> {
    let mut lines = BufReader::new(stream).lines();
    let first = lines.next().ok_or(io::ErrorKind::UnexpectedEof)??;
    let words: Vec<_> = first.split(' ').collect();
    let headers = lines.map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    Ok(Request { method: words[0].into(), path: words[1].into(), headers })
}

fn send(mut stream: &TcpStream, request: &Request, reply: Reply) -> io::Result<()> {
    let mut head = format!("HTTP/1.1 {} Mock\r\nconnection: close\r\n", reply.status);
    for (name, value) in &reply.headers {
        head += &format!("{name}: {value}\r\n");
    }
    head += "\r\n";
    let sent = if request.method == "HEAD" { 0 } else { reply.sent.min(reply.body.len()) };
    stream.write_all(&[head.as_bytes(), &reply.body[..sent]].concat())?;
    if reply.stalls {
        // Returns when the client hangs up.
        io::copy(&mut stream, &mut io::sink())?;
    }
    Ok(())
}
