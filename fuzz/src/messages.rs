//! What processes send each other.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener};
use std::sync::mpsc::{self, Receiver};
use std::sync::{LazyLock, Mutex};
use std::time::Duration;

use hetr::nn::{Attention, Convolution};
use hetr::{Codec, Device, Graph, Tensor, Transformer, Window};
use hetr_comm::channel::{self, Channel, Credentials, Listener, Secret, connect};
use hetr_comm::codec::{Encoder, decode, decode_add};
use hetr_graph::program::Program;
use hetr_runtime::internal::PlanExt;

const TIMEOUT: Duration = Duration::from_secs(10);

type Header = (String, Vec<u64>);
type Arrival = Result<(Channel, Header), channel::Error>;

static CREDENTIALS: LazyLock<Credentials> =
    LazyLock::new(|| Credentials::new(&Secret::random(), "fuzz"));

static LISTENER: LazyLock<(Listener, Mutex<Receiver<Arrival>>)> = LazyLock::new(|| {
    let (socket, (sender, arrivals)) = (TcpListener::bind("127.0.0.1:0").unwrap(), mpsc::channel());
    let accept = move |_, arrival| sender.send(arrival).unwrap();
    (Listener::open(socket, CREDENTIALS.clone(), accept).unwrap(), Mutex::new(arrivals))
});

/// The bytes follow the handshake, as frames whose headers give the lengths of their bodies.
pub fn channel(bytes: &[u8]) -> bool {
    let (listener, arrivals) = &*LISTENER;
    let caller = connect(listener.address(), &CREDENTIALS, TIMEOUT).unwrap();
    let mut socket = caller.socket();
    socket.set_nonblocking(false).unwrap();
    _ = socket.write_all(bytes).and_then(|()| socket.shutdown(Shutdown::Write));
    let arrival = arrivals.lock().unwrap().recv().unwrap();
    let is_accepted = arrival.is_ok_and(|(channel, mut header)| {
        let mut channel = channel.buffered();
        while header.1.iter().all(|&len| channel.read_vec(len).is_ok()) {
            match channel.receive() {
                Ok(next) => header = next,
                Err(_) => return true,
            }
        }
        false
    });
    _ = socket.read(&mut [0]);
    is_accepted
}

pub fn channel_seeds() -> Vec<Vec<u8>> {
    let frame = |body: &[u8]| {
        let (len, name) = (body.len() as u64, "name".to_owned());
        [&channel::encode(&(name, vec![len]), len).unwrap(), body].concat()
    };
    vec![[frame(b""), frame(b"body")].concat()]
}

/// A codec and a count of elements, and then their encoding.
pub fn codec(bytes: &[u8]) -> bool {
    let Ok(((codec, count), rest)) = postcard::take_from_bytes::<(Codec, u16)>(bytes) else {
        return false;
    };
    let mut values = vec![0.0; count.into()];
    codec.check().is_ok()
        && decode(codec, rest, &mut values).is_ok() & decode_add(codec, rest, &mut values).is_ok()
}

pub fn codec_seeds() -> Vec<Vec<u8>> {
    let values = Vec::from_iter((0..37).map(|at| (at as f32).sin()));
    let seed = |name: &str| {
        let codec: Codec = name.parse().unwrap();
        let head = postcard::to_stdvec(&(codec, values.len() as u16)).unwrap();
        [head, Encoder::new(codec, 0).encode(&values)].concat()
    };
    "fp16 bf16 one-bit two-bit:0.5 topk:0.2 randomk:0.2 qsgd:4 dither:4"
        .split(' ')
        .map(seed)
        .collect()
}

/// What a node does with the program that it is sent, up to running it.
pub fn program(bytes: &[u8]) -> bool {
    let Ok(program) = postcard::from_bytes::<Program>(bytes) else { return false };
    hetr_backends::quota::set_limit(1 << 26);
    let settings = hetr_backends::Settings { threads: 1, ..Default::default() };
    let mut device = hetr_backends::open(&Device::cpu(0), settings, None).unwrap();
    device.load(0, &program).is_ok()
}

pub fn program_seeds() -> Vec<Vec<u8>> {
    let g = Graph::new();
    let [at, width, other] = ["at", "width", "other"].map(|name| g.axis(name, 4));
    let (x, window) = (g.input::<f32>("signal", [at, width]), Window::new([at], 3).padding(1));
    let losses = [
        crate::settings::mlp(&g),
        Convolution::new("conv", &window, width, other).apply(x).max_pool(&window),
        Attention::new("attention", at, width, 2).causal().apply(x),
        (x * g.variable::<f32>("w", width, hetr::Init::Zeros)).top_k(width, 2).0,
        g.variable::<f32>("table", [at, width], hetr::Init::Zeros).gather(at, g.iota(other)),
    ];
    let seed = |y: Tensor<'_>| {
        let loss = y.sum(y.axes());
        let (hetr, gradient) =
            (Transformer::new(), loss.parameters().pop().map(|w| loss.gradient(w)));
        let plan = hetr.computation([loss].into_iter().chain(gradient)).unwrap().plan().unwrap();
        postcard::to_stdvec(&plan.compiled().plan.parts[0].program).unwrap()
    };
    losses.map(seed).into()
}

pub use hetr_distributed::federated::fuzzing::{package, package_seeds};
pub use hetr_distributed::kvstore::fuzzing::{store_calls, store_calls_seeds};
