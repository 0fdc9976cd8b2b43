//! What a caller asks of an [`Engine`](crate::Engine).

use serde_json::{Map, Value, json};

use super::{Reply, Sampling, ToolCall};

/// One turn of a conversation. Special tokens that are typed in it stay text.
///
/// ```
/// use hetr::language::{Message, Reply, ToolCall};
///
/// let mut messages = vec![
///     Message::system("Be brief."),
///     Message::user("Hello"),
///     Message::assistant("Hello."),
///     Message::user("What time is it?"),
/// ];
/// # let reply = Reply::default();
/// // The model's reply joins the conversation, and then the result of each call that it made.
/// messages.push(Message::from(&reply));
/// messages.extend(reply.tool_calls.iter().map(|call: &ToolCall| Message::tool(call, "12:00")));
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Message(pub(crate) Value);

impl Message {
    /// Instructions for the whole conversation.
    pub fn system(text: &str) -> Self {
        Self(json!({ "role": "system", "content": text }))
    }

    /// What the user says.
    pub fn user(text: &str) -> Self {
        Self(json!({ "role": "user", "content": text }))
    }

    /// What the model has said.
    pub fn assistant(text: &str) -> Self {
        Self(json!({ "role": "assistant", "content": text }))
    }

    /// The result of a call.
    pub fn tool(call: &ToolCall, result: &str) -> Self {
        Self(json!({ "role": "tool", "tool_call_id": call.id, "content": result }))
    }
}

impl From<&Reply> for Message {
    /// The model's turn, with its calls.
    fn from(reply: &Reply) -> Self {
        let Self(mut message) = Self::assistant(&reply.text);
        let call = |ToolCall { id, name, arguments }: &ToolCall| json!({ "id": id, "type": "function", "function": { "name": name, "arguments": arguments } });
        if !reply.tool_calls.is_empty() {
            message["tool_calls"] = reply.tool_calls.iter().map(call).collect();
        }
        Self(message)
    }
}

/// Whether the model calls a tool.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolChoice {
    /// It decides.
    #[default]
    Auto,
    /// It is not shown the tools.
    None,
    /// It must call one.
    Required,
    /// It must call the one of this name, once.
    Named(String),
}

#[derive(Clone, Debug)]
pub(crate) enum Prompt {
    Chat(Vec<Message>),
    Text(String),
    Tokens(Vec<u32>),
}

/// A prompt, and how to answer it.
///
/// ```
/// use hetr::language::{LanguageModel, Message, Request, Sampling, ToolChoice, json};
///
/// let name = "Qwen/Qwen3-0.6B";
/// # let name = &tempfile::tempdir()?;
/// # for file in std::fs::read_dir("../tests/it/fixtures/language/llama")?.flatten() {
/// #     std::fs::copy(file.path(), name.path().join(file.file_name()))?;
/// # }
/// # let template = "{# tools <tool_call> #}{{ messages[0].content }}";
/// # std::fs::write(name.path().join("chat_template.jinja"), template)?;
/// let engine = LanguageModel::open(name)?.engine(hetr::Transformer::builder())?;
///
/// let request = Request::text("The sky is blue: ").schema(json!({ "type": "boolean" }));
/// let replies = engine.complete(&request.sampling(Sampling::new(16)).replies(2).logprobs(3))?;
/// assert!(["true", "false"].contains(&&*replies[1].text));
///
/// let nothing = json!({ "type": "object", "properties": {}, "additionalProperties": false });
/// let request = Request::chat(&[Message::user("What time is it?")])
///     .template_variable("enable_thinking", false)
///     .tool(json!({ "name": "clock", "parameters": nothing, "strict": true }))
///     .tool_choice(ToolChoice::Required)
///     .parallel_tool_calls(false);
/// assert_eq!(engine.complete(&request)?[0].tool_calls[0].name, "clock");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Request {
    pub(crate) prompts: Vec<Prompt>,
    pub(crate) sampling: Sampling,
    pub(crate) replies: usize,
    pub(crate) logprobs: Option<usize>,
    pub(crate) schema: Option<Value>,
    pub(crate) tools: Vec<Value>,
    pub(crate) tool_choice: ToolChoice,
    pub(crate) parallel_tool_calls: bool,
    pub(crate) variables: Map<String, Value>,
}

impl Request {
    pub(crate) fn new(prompts: Vec<Prompt>) -> Self {
        Self {
            prompts,
            sampling: Sampling::default(),
            replies: 1,
            logprobs: None,
            schema: None,
            tools: Vec::new(),
            tool_choice: ToolChoice::Auto,
            parallel_tool_calls: true,
            variables: Map::new(),
        }
    }

    /// Asks for the next turn of a conversation, in the model's chat template.
    pub fn chat(messages: &[Message]) -> Self {
        Self::new(vec![Prompt::Chat(messages.into())])
    }

    /// Asks to continue a text as it is written, with any special tokens in it.
    pub fn text(prompt: &str) -> Self {
        Self::new(vec![Prompt::Text(prompt.into())])
    }

    /// Unless `sampling` has a number of tokens, a reply may fill the context.
    pub fn sampling(self, sampling: Sampling) -> Self {
        Self { sampling, ..self }
    }

    /// Asks for this many replies, which share the prompt's cache.
    pub fn replies(self, replies: usize) -> Self {
        Self { replies, ..self }
    }

    /// Asks for the log-probability of each token, and of the `top` likeliest in its place.
    pub fn logprobs(self, top: usize) -> Self {
        Self { logprobs: Some(top), ..self }
    }

    /// Lets the model write only JSON that fits this JSON schema.
    pub fn schema(self, schema: Value) -> Self {
        Self { schema: Some(schema), ..self }
    }

    /// Offers a function, as an object with its `name` and any of `description`, `parameters` and
    /// `strict`. There may be several.
    pub fn tool(mut self, function: Value) -> Self {
        self.tools.push(json!({ "type": "function", "function": function }));
        self
    }

    /// Whether the model calls a tool. By default it decides.
    pub fn tool_choice(self, tool_choice: ToolChoice) -> Self {
        Self { tool_choice, ..self }
    }

    /// Whether a reply may have several calls, as it may by default.
    pub fn parallel_tool_calls(self, parallel_tool_calls: bool) -> Self {
        Self { parallel_tool_calls, ..self }
    }

    /// Sets a variable of the chat template, such as `enable_thinking`.
    pub fn template_variable(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.variables.insert(name.into(), value.into());
        self
    }
}
