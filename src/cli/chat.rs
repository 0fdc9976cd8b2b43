//! `hetr chat`

use std::io;
use std::time::{Duration, Instant};

use hetr_launcher::signal::{Catcher, SIGINT};
use hetr_runtime::internal::{Task, errors};
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};
use serde_json::json;

use super::language::{ModelFlags, SamplingFlags, end_name, write};
use super::{Format, remark};
use crate::language::{End, Engine, LanguageModel, Message, Reply, Request, Sampling, Stream};
use crate::{Error, Flags, Result};

const HELP: &str = "Ctrl-C stops a reply, /reset starts anew, and /exit or Ctrl-D leaves.";
/// How often a reply looks for Ctrl-C.
const TICK: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
pub struct Chat {
    #[command(flatten)]
    model: ModelFlags,
    /// Instructions for the whole conversation
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// The most tokens of a conversation; beyond them it forgets the oldest turns [default: 8192, or the model's if less]
    #[arg(long, value_name = "N")]
    context: Option<usize>,
    #[command(flatten)]
    sampling: SamplingFlags,
    #[command(flatten)]
    placement: Flags,
}

struct Conversation {
    engine: Engine,
    format: Format,
    sampling: Sampling,
    system: Option<Message>,
    /// What the user said and what the model answered.
    turns: Vec<[Message; 2]>,
}

impl Chat {
    pub fn carry_out(self, format: Format) -> Result<()> {
        let model =
            self.context.into_iter().fold(self.model.open()?.batch(1), LanguageModel::context);
        if !model.is_chat() {
            let problem = "it has no chat template; `hetr generate` continues a text with it";
            return Err(errors::file(self.model.model, problem.into()));
        }
        let mut conversation = Conversation {
            engine: model.engine(self.placement.builder())?,
            format,
            sampling: self.sampling.sampling(),
            system: self.system.as_deref().map(Message::system),
            turns: Vec::new(),
        };
        let unreadable = |error: ReadlineError| errors::file("stdin".into(), error.to_string());
        let is_interactive = io::IsTerminal::is_terminal(&io::stdin());
        // The prompt must not go to a stdout that is redirected.
        let behavior = if is_interactive { Behavior::PreferTerm } else { Behavior::Stdio };
        let config = Config::builder().behavior(behavior).build();
        let mut editor = DefaultEditor::with_config(config).map_err(unreadable)?;
        if is_interactive {
            remark(HELP);
        }
        loop {
            let line = match editor.readline(if is_interactive { "> " } else { "" }) {
                Ok(line) => line,
                Err(ReadlineError::Interrupted) => continue,
                Err(ReadlineError::Eof) => return Ok(()),
                Err(error) => return Err(unreadable(error)),
            };
            editor.add_history_entry(&line).map_err(unreadable)?;
            match line.trim_start_matches('\u{feff}').trim() {
                "" => {}
                "/exit" | "/quit" => return Ok(()),
                "/help" => remark(HELP),
                "/reset" => conversation.turns.clear(),
                text => match conversation.say(text, is_interactive) {
                    Err(error @ (Error::PromptTooLong { .. } | Error::Launch(_)))
                        if is_interactive =>
                    {
                        remark(format!("error: {error}"))
                    }
                    Ok(false) => return Ok(()),
                    said => _ = said?,
                },
            }
        }
    }
}

impl Conversation {
    /// Forgets the oldest turns, as far as that is needed for the message to fit.
    fn ask(&mut self, message: &Message) -> Result<Stream> {
        let mut forgotten = 0;
        let stream = loop {
            let turns = self.turns[forgotten..].iter().flatten();
            let messages =
                Vec::from_iter(self.system.iter().chain(turns).chain([message]).cloned());
            match self.engine.stream(&Request::chat(&messages).sampling(self.sampling.clone())) {
                // Half at a time, since all that stays must be read again.
                Err(Error::PromptTooLong { .. }) if forgotten < self.turns.len() => {
                    forgotten += (self.turns.len() - forgotten).div_ceil(2)
                }
                stream => break stream?,
            }
        };
        if forgotten > 0 {
            remark(format!(
                "the context is full, so it forgets {forgotten} of {} turns",
                self.turns.len()
            ));
            self.turns.drain(..forgotten);
        }
        Ok(stream)
    }

    /// Returns whether anyone still reads the replies.
    fn say(&mut self, text: &str, is_interactive: bool) -> Result<bool> {
        let (message, since, catcher) = (Message::user(text), Instant::now(), Catcher::start());
        let (mut stream, mut reply, mut first) = (self.ask(&message)?, Reply::default(), None);
        let (mut shown, mut task) = (Ok(()), Some(Task::start("reading")));
        let write = |text: &str| if self.format == Format::Text { write(text) } else { Ok(()) };
        while catcher.received().is_none() && reply.end.is_none() && shown.is_ok() {
            if stream.wait(TICK)
                && let Some(piece) = stream.next().transpose()?
            {
                first.get_or_insert(since.elapsed());
                task = None;
                shown = write(&piece.text);
                reply.push(piece);
            }
        }
        drop(task);
        match shown.and_then(|()| write("\n")) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(false),
            shown => shown.map_err(|error| errors::file("stdout".into(), error.to_string()))?,
        }
        if let Some(signal) =
            catcher.received().filter(|&signal| signal != SIGINT || !is_interactive)
        {
            return Err(errors::interrupted(signal, 0, None));
        }
        let Some(first) = first else { return Ok(true) };
        let (prompt, cached, new) =
            (stream.prompt_tokens(), reply.cached_tokens, reply.tokens.len());
        let rate = new.saturating_sub(1) as f64 / (since.elapsed() - first).as_secs_f64();
        let is_cut = reply.end == Some(End::Context);
        remark(format!(
            "[{prompt} prompt tokens, {cached} cached, in {first:.0?}; {new} new tokens at {rate:.1} tokens/s{}]",
            if is_cut { "; the context is full" } else { "" }
        ));
        self.format.json(json!({
            "text": reply.text,
            "tokens": reply.tokens,
            "end": end_name(reply.end),
            "prompt_tokens": prompt,
            "cached_tokens": cached,
            "prompt_ms": 1e3 * first.as_secs_f64(),
            "token_ms": 1e3 / rate,
        }))?;
        self.turns.push([message, Message::from(&reply)]);
        Ok(true)
    }
}
