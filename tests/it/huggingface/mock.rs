//! A server on loopback that answers as Hugging Face does, and fails when it is told to.

use std::collections::{BTreeMap, VecDeque};
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use percent_encoding::percent_decode_str;
use ring::digest::{SHA256, digest};

pub type Files = BTreeMap<String, Vec<u8>>;

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    pub path: String,
    pub token: Option<String>,
    pub start: usize,
}

/// What goes wrong with a request for a file's content.
#[derive(Clone, Copy)]
pub enum Fault {
    Status(u16),
    /// The connection ends after this many bytes.
    Cut(usize),
    /// A complete answer that lacks the last byte.
    Short,
    IgnoreRange,
}

#[derive(Default)]
pub struct State {
    pub commits: BTreeMap<String, Files>,
    pub refs: BTreeMap<String, String>,
    pub requests: Vec<Request>,
    /// Those that went to the other origin, where the content is stored.
    pub downloads: Vec<Request>,
    pub faults: VecDeque<Fault>,
    /// The endpoint answers this many requests with this status.
    pub outage: (usize, u16),
    is_closed: bool,
}

/// It has the repository `a/b`, which was once called `old`.
pub struct Mock {
    state: Arc<Mutex<State>>,
    /// The endpoint and the storage.
    addresses: [SocketAddr; 2],
    threads: Vec<JoinHandle<()>>,
}

pub fn etag(content: &[u8]) -> String {
    let digits =
        Vec::from_iter(digest(&SHA256, content).as_ref().iter().map(|byte| format!("{byte:02x}")));
    digits.concat()
}

impl Mock {
    pub fn start() -> Self {
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let addresses = [0, 1].map(|at| listeners[at].local_addr().unwrap());
        let state = Arc::<Mutex<State>>::default();
        let serve = |(listener, is_storage): (TcpListener, bool)| {
            let state = state.clone();
            thread::spawn(move || {
                for mut stream in listener.incoming().flatten() {
                    let (request, mut state) = (read(&stream), state.lock().unwrap());
                    let answer = match request {
                        _ if state.is_closed => return,
                        Some(request) if is_storage => state.download(request),
                        Some(request) => state.resolve(request, addresses[1]),
                        None => continue,
                    };
                    _ = stream.write_all(&answer);
                }
            })
        };
        let threads = listeners.into_iter().zip([false, true]).map(serve).collect();
        Self { state, addresses, threads }
    }

    pub fn endpoint(&self) -> String {
        format!("http://{}", self.addresses[0])
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Points `revision` at a new commit, and returns that.
    pub fn push(&self, revision: &str, files: Files) -> String {
        let mut state = self.state();
        let commit = format!("{:040x}", 1 + state.commits.len());
        state.commits.insert(commit.clone(), files);
        state.refs.insert(revision.into(), commit.clone());
        commit
    }

    /// The requests to the endpoint and to the storage since the last call.
    pub fn take_requests(&self) -> [Vec<Request>; 2] {
        let mut state = self.state();
        [std::mem::take(&mut state.requests), std::mem::take(&mut state.downloads)]
    }

    pub fn stop(&mut self) {
        self.state.lock().unwrap_or_else(|poisoned| poisoned.into_inner()).is_closed = true;
        for (thread, address) in self.threads.drain(..).zip(self.addresses) {
            _ = TcpStream::connect(address);
            _ = thread.join();
        }
    }
}

impl Drop for Mock {
    fn drop(&mut self) {
        self.stop();
    }
}

fn read(stream: &TcpStream) -> Option<Request> {
    stream.set_read_timeout(Some(Duration::from_secs(10))).ok()?;
    let lines = BufReader::new(stream).lines().map_while(Result::ok);
    let lines = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
    let header = |start: &str| lines.iter().find_map(|line| line.strip_prefix(start));
    let mut words = lines.first()?.split(' ');
    Some(Request {
        method: words.next()?.into(),
        path: words.next()?.into(),
        token: header("authorization: Bearer ").map(String::from),
        start: header("range: bytes=")
            .map_or(0, |range| range.trim_end_matches('-').parse().unwrap()),
    })
}

fn head(status: u16, len: usize, headers: &[String]) -> Vec<u8> {
    let headers = headers.iter().fold(String::new(), |all, header| all + header + "\r\n");
    format!("HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {len}\r\n{headers}\r\n")
        .into()
}

impl State {
    fn resolve(&mut self, request: Request, storage: SocketAddr) -> Vec<u8> {
        self.requests.push(request.clone());
        if let (1.., status) = self.outage {
            self.outage.0 -= 1;
            return head(status, 0, &["retry-after: 0".into()]);
        }
        if let Some(rest) = request.path.strip_prefix("/old/") {
            return head(307, 0, &[format!("location: /a/b/{rest}")]);
        }
        let Some(rest) = request.path.strip_prefix("/a/b/resolve/") else {
            return head(401, 0, &["x-error-code: RepoNotFound".into()]);
        };
        let (revision, file) = rest.split_once('/').unwrap();
        let [revision, file] =
            [revision, file].map(|part| percent_decode_str(part).decode_utf8().unwrap());
        let commit = self.refs.get(&*revision).map_or(&*revision, |commit| commit);
        let Some(files) = self.commits.get(commit) else {
            return head(404, 0, &["x-error-code: RevisionNotFound".into()]);
        };
        let commit = format!("x-repo-commit: {commit}");
        let Some(content) = files.get(&*file) else {
            return head(404, 0, &[commit, "x-error-code: EntryNotFound".into()]);
        };
        let headers = [
            commit,
            format!("x-linked-etag: \"{}\"", etag(content)),
            format!("x-linked-size: {}", content.len()),
            format!("location: http://{storage}/{}", etag(content)),
        ];
        head(302, 0, &headers)
    }

    fn download(&mut self, request: Request) -> Vec<u8> {
        self.downloads.push(request.clone());
        let mut all = self.commits.values().flat_map(Files::values);
        let content = all.find(|content| etag(content) == request.path[1..]).unwrap();
        let (start, end, sent) = match self.faults.pop_front() {
            Some(Fault::Status(status)) => return head(status, 0, &["retry-after: 0".into()]),
            Some(Fault::Cut(len)) => (request.start, content.len(), len),
            Some(Fault::Short) => (request.start, content.len() - 1, usize::MAX),
            Some(Fault::IgnoreRange) => (0, content.len(), usize::MAX),
            None => (request.start, content.len(), usize::MAX),
        };
        let range = format!("content-range: bytes {start}-{}/{end}", end - 1);
        let mut answer =
            if start > 0 { head(206, end - start, &[range]) } else { head(200, end, &[]) };
        answer.extend(content[start..end].iter().take(sent));
        answer
    }
}
