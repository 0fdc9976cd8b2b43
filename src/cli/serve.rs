//! `hetr serve`

use hetr_comm::channel::Secret;
use hetr_language::internal::name_of;
use hetr_launcher::signal::Catcher;
use serde_json::json;

use super::language::ModelFlags;
use super::node::address;
use super::{Format, remark};
use crate::language::{LanguageModel, Server};
use crate::{Error, Flags, Result};

const KEY: &str = "HETR_API_KEY";

#[derive(clap::Args)]
pub struct Serve {
    #[command(flatten)]
    model: ModelFlags,
    /// Where to listen. Anywhere but on loopback, clients need a key. The address is printed, so port
    /// 0 may choose a free one
    #[arg(long, value_name = "HOST:PORT", value_parser = address, default_value = "127.0.0.1:8000")]
    listen: String,
    /// The model's name in the API [default: its id on Hugging Face, or its file's name without .gguf]
    #[arg(long)]
    name: Option<String>,
    /// Let web pages of this origin call the server; may be repeated
    #[arg(long, value_name = "http://localhost:3000")]
    allow_origin: Vec<String>,
    /// The most tokens of a prompt and its reply [default: 8192, or the model's if less]
    #[arg(long, value_name = "N")]
    context: Option<usize>,
    /// How many replies are made at once [default: 16]
    #[arg(long, value_name = "N")]
    batch: Option<usize>,
    /// How many tokens the cache holds for all of them [default: two contexts]
    #[arg(long, value_name = "N")]
    cache: Option<usize>,
    /// How many more replies may wait; beyond them a request gets a 429 [default: 128]
    #[arg(long, value_name = "N")]
    queue: Option<usize>,
    #[command(flatten)]
    placement: Flags,
}

impl Serve {
    pub fn carry_out(self, format: Format) -> Result<()> {
        let given =
            Secret::from_variable(KEY).map_err(|error| Error::Setting(error.to_string()))?;
        let server = given
            .iter()
            .map(Secret::expose)
            .try_fold(Server::bind(&self.listen)?, Server::with_key)?;
        let server =
            self.allow_origin.iter().map(String::as_str).try_fold(server, Server::allow_origin)?;
        let model = self.context.into_iter().fold(self.model.open()?, LanguageModel::context);
        let model = self.batch.into_iter().fold(model, LanguageModel::batch);
        let model = self.cache.into_iter().fold(model, LanguageModel::cache);
        let model = self.queue.into_iter().fold(model, LanguageModel::queue);
        let (engine, catcher) = (model.engine(self.placement.builder())?, Catcher::start());

        let made = server.key().filter(|_| given.is_none());
        if let Some(key) = made {
            remark("made an API key for clients; to keep it, set it before the next start:");
            format.text(format!("export {KEY}={key}"))?;
        }
        if !server.address().ip().to_canonical().is_loopback() {
            remark(
                "warning: HTTP is not encrypted; beyond a trusted network, use a proxy with TLS",
            );
        }
        let name = self.name.unwrap_or_else(|| name_of(&self.model.model));
        remark(format!("serving {name} at http://{}/v1", server.address()));
        format.json(json!({ "listen": server.address(), "name": name, "key": made }))?;
        server.run(engine.into(), &name, || catcher.received().is_some())
    }
}
