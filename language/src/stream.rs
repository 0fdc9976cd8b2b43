//! The replies to a request, as they come.

use std::time::Duration;

use flume::{Receiver, RecvTimeoutError};
use hetr_runtime::{Error, Result};

use super::Reply;

/// The pieces of the replies to a request, one for each token. It ends after an error. Dropping it
/// ends the request, and frees its part of the cache.
///
/// ```
/// use std::time::Duration;
///
/// use hetr::language::{Request, Sampling, Stream};
///
/// # let name = "../tests/it/fixtures/language/llama";
/// # let engine = hetr::language::LanguageModel::open(name)?.engine(hetr::Transformer::builder())?;
/// let mut stream = engine.stream(&Request::text("a").sampling(Sampling::new(4)))?;
/// assert_eq!(stream.prompt_tokens(), 1);
/// while !stream.wait(Duration::from_secs(1)) {
///     println!("still waiting");
/// }
/// let first = stream.next().unwrap()?;
/// assert_eq!((first.tokens.len(), stream.finish()?[0].tokens.len()), (1, 3));
///
/// async fn print(mut stream: Stream) -> hetr::Result<()> {
///     while let Some(piece) = stream.next_async().await {
///         print!("{}", piece?.text);
///     }
///     Ok(())
/// }
/// # Ok::<(), hetr::Error>(())
/// ```
#[derive(Debug)]
pub struct Stream {
    pieces: Receiver<Result<Reply>>,
    /// One that [`wait`](Self::wait) has received.
    next: Option<Result<Reply>>,
    replies: usize,
    unfinished: usize,
    prompt_tokens: usize,
}

impl Stream {
    pub(super) fn new(
        pieces: Receiver<Result<Reply>>,
        replies: usize,
        prompt_tokens: usize,
    ) -> Self {
        Self { pieces, next: None, replies, unfinished: replies, prompt_tokens }
    }

    /// How many tokens the prompt has.
    pub fn prompt_tokens(&self) -> usize {
        self.prompt_tokens
    }

    /// Waits up to `timeout`, and returns whether `next` would then return at once.
    pub fn wait(&mut self, timeout: Duration) -> bool {
        if self.unfinished == 0 || self.next.is_some() {
            return true;
        }
        let received = self.pieces.recv_timeout(timeout);
        let is_late = matches!(received, Err(RecvTimeoutError::Timeout));
        self.next = received.ok();
        !is_late
    }

    /// `next` for async code, under any runtime.
    pub async fn next_async(&mut self) -> Option<Result<Reply>> {
        if self.unfinished > 0 && self.next.is_none() {
            self.next = self.pieces.recv_async().await.ok();
        }
        self.next()
    }

    /// Joins the remaining pieces, into one for each reply.
    pub fn finish(self) -> Result<Vec<Reply>> {
        let mut replies = vec![Reply::default(); self.replies];
        for piece in self {
            let piece = piece?;
            replies[piece.index].push(piece);
        }
        Ok(replies)
    }
}

impl Iterator for Stream {
    type Item = Result<Reply>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.unfinished == 0 {
            return None;
        }
        let piece = self.next.take().or_else(|| self.pieces.recv().ok());
        let piece = piece.unwrap_or(Err(Error::Closed));
        self.unfinished =
            piece.as_ref().map_or(0, |piece| self.unfinished - usize::from(piece.end.is_some()));
        Some(piece)
    }
}
