use std::io::Write;
use std::net::TcpListener;
use std::sync::mpsc::{Receiver, channel};
use std::thread;

use super::*;

/// For what is sure to come.
const LONG: Duration = Duration::from_secs(20);
const SHORT: Duration = Duration::from_millis(200);
/// More than the sockets hold.
const LARGE: usize = 32 << 20;

type Arrivals = Receiver<Result<(Channel, String), Error>>;

fn listen(credentials: &Credentials) -> (Listener, Arrivals) {
    let (socket, (sender, arrivals)) = (TcpListener::bind("127.0.0.1:0").unwrap(), channel());
    let accept = move |_, arrival| _ = sender.send(arrival);
    (Listener::open(socket, credentials.clone(), accept).unwrap(), arrivals)
}

fn call(listener: &Listener, arrivals: &Arrivals, credentials: &Credentials) -> [Channel; 2] {
    let caller = retry(LONG, |left| connect(listener.address(), credentials, left)).unwrap();
    caller.send(&"hello", &[]).unwrap();
    let mut arrivals = std::iter::from_fn(|| arrivals.recv_timeout(LONG).ok());
    let (accepted, hello) = arrivals.find_map(Result::ok).unwrap();
    assert_eq!(hello, "hello");
    [caller, accepted]
}

fn pair() -> [Channel; 2] {
    let credentials = Credentials::new(&Secret::random(), "test 1");
    let (listener, arrivals) = listen(&credentials);
    call(&listener, &arrivals, &credentials)
}

#[test]
fn headers_and_bodies_cross_both_ways_at_once_between_heartbeats() {
    let large = &Vec::from_iter((0..LARGE).map(|at| (at / 7) as u8));
    let small = &Vec::from_iter((0..200).map(|at| [at as u8; 3]));
    let [caller, accepted] = pair();
    thread::scope(|scope| {
        for mut end in [caller.buffered(), accepted] {
            end.keep_alive(Duration::ZERO).unwrap();
            end.set_limit(u64::MAX);
            let sender = end.sender().clone();
            scope.spawn(move || {
                sender.send(&("large", 1u8), &[&[], large]).unwrap();
                thread::sleep(SHORT);
                sender.send(&(), &Vec::from_iter(small.iter().map(|body| &body[..]))).unwrap();
                sender.finish();
            });
            scope.spawn(move || {
                // Meanwhile the sender is held up, and heartbeats fall due.
                thread::sleep(SHORT);
                assert_eq!(end.receive(), Ok(("large".to_owned(), 1u8)));
                assert!(end.read_vec(end.unread()).unwrap() == *large);
                assert_eq!(end.receive(), Ok(()));
                assert_eq!(end.read_vec(600), Ok(small.concat()));
                assert_eq!(end.receive::<()>(), Err(Error::Closed));
            });
        }
    });
}

#[test]
fn a_dead_peer_ends_a_wait_even_within_a_message() {
    let [caller, mut accepted] = pair();
    assert_eq!(caller.sender().try_send([&encode(&7u8, 9).unwrap()[..], &[1]], &mut 0), Ok(true));
    drop(caller);
    assert_eq!(accepted.receive(), Ok(7u8));
    assert_eq!(accepted.read_vec(9), Err(Error::Closed));
    assert_eq!(accepted.send(&(), &[&vec![0; LARGE]]), Err(Error::Closed));
}

#[test]
fn a_silent_peer_times_out_but_one_that_is_only_slow_does_not() {
    let [_silent, mut accepted] = pair();
    accepted.set_timeout(Some(SHORT));
    assert_eq!(accepted.receive::<()>(), Err(Error::TimedOut));

    let ([slow, mut accepted], timeout) = (pair(), Duration::from_secs(1));
    accepted.set_timeout(Some(timeout));
    slow.keep_alive(timeout).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| (thread::sleep(2 * timeout), slow.send(&7u8, &[])));
        assert_eq!(accepted.receive(), Ok(7u8));
    });
}

#[test]
fn sending_and_calling_end_at_their_deadlines() {
    let [_never_reads, mut accepted] = pair();
    accepted.set_timeout(Some(SHORT));
    assert_eq!(accepted.send(&(), &[&vec![0; LARGE]]), Err(Error::TimedOut));
    assert_eq!(accepted.send(&(), &[]), Err(Error::Closed));

    let mute = TcpListener::bind("127.0.0.1:0").unwrap();
    let credentials = Credentials::new(&Secret::random(), "test 1");
    let called = retry(SHORT, |left| connect(mute.local_addr().unwrap(), &credentials, left));
    assert_eq!(called.err(), Some(Error::TimedOut));
}

#[test]
fn a_message_that_is_too_large_or_of_another_shape_is_refused() {
    let received = |receive: fn(&mut Channel) -> Result<(), Error>| {
        let [caller, mut accepted] = pair();
        (0..2).for_each(|_| _ = caller.send(&7u8, &[&[0; 100]]).unwrap());
        receive(&mut accepted).unwrap_err().to_string()
    };
    let too_large = received(|end| {
        end.set_limit(100);
        end.receive()
    });
    assert_eq!(too_large, "a message of 101 bytes is over the limit of 100");
    assert!(received(|end| end.receive::<bool>().map(drop)).contains("malformed"));
    let unread = received(|end| end.receive::<u8>().and_then(|_| end.receive()));
    assert!(unread.contains("100 bytes too many"), "{unread}");
    let short = received(|end| end.receive::<u8>().and_then(|_| end.read_into(&mut [0; 103])));
    assert!(short.contains("3 bytes too few"), "{short}");
}

#[test]
fn a_flood_of_heartbeats_is_refused() {
    let [caller, mut accepted] = pair();
    let flood = thread::spawn(move || {
        let beats = vec![HEARTBEAT; LARGE];
        caller.socket().set_nonblocking(false).unwrap();
        (0..16).try_for_each(|_| caller.socket().write_all(&beats))
    });
    assert!(accepted.receive::<()>().unwrap_err().to_string().contains("flood"));
    drop(accepted);
    assert!(flood.join().unwrap().is_err());
}

#[test]
fn both_ends_learn_of_a_wrong_secret_or_version() {
    let secret = Secret::random();
    let (listener, arrivals) = listen(&Credentials::new(&secret, "test 1"));
    let both = |credentials| {
        let theirs = connect(listener.address(), &credentials, LONG).err().unwrap();
        [theirs, arrivals.recv_timeout(LONG).unwrap().err().unwrap()]
    };
    let wrong = both(Credentials::new(&Secret::random(), "test 1"));
    assert_eq!(wrong, [Error::WrongSecret, Error::WrongSecret]);
    let differ =
        |theirs: &str, ours: &str| Error::Protocol { theirs: theirs.into(), ours: ours.into() };
    let old = both(Credentials::new(&secret, "test 0"));
    assert_eq!(old, [differ("test 1", "test 0"), differ("test 0", "test 1")]);
}

#[test]
fn strangers_delay_no_one_who_knows_the_secret() {
    let credentials = Credentials::new(&Secret::random(), "test 1");
    let (listener, arrivals) = listen(&credentials);
    let strangers = [&[][..], &[0xff; 1000], b"GET /"].into_iter().cycle().take(400).map(|bytes| {
        let mut stream = TcpStream::connect(listener.address()).unwrap();
        stream.write_all(bytes).map(|()| stream)
    });
    let _strangers: Vec<_> = strangers.collect();
    call(&listener, &arrivals, &credentials);
}

/// Passes one connection on to `to`, as a forwarded port does, and returns all that the caller sent.
fn forward(to: std::net::SocketAddr) -> (std::net::SocketAddr, thread::JoinHandle<Vec<u8>>) {
    let socket = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = socket.local_addr().unwrap();
    let relay = move || {
        let (near, far) = (socket.accept().unwrap().0, TcpStream::connect(to).unwrap());
        let (mut seen, mut room) = (Vec::new(), [0; 1 << 12]);
        thread::scope(|scope| {
            scope.spawn(|| std::io::copy(&mut &far, &mut &near));
            while let Ok(count @ 1..) = (&near).read(&mut room) {
                seen.extend(&room[..count]);
                (&far).write_all(&room[..count]).unwrap();
            }
            _ = far.shutdown(std::net::Shutdown::Both);
        });
        seen
    };
    (address, thread::spawn(relay))
}

#[test]
fn a_forwarded_port_is_encrypted_unless_both_ends_trust_the_network() {
    assert!(pair().iter().all(|end| !end.is_encrypted()), "one host needs no encryption");
    let body = Vec::from_iter(b"a known tensor ".iter().copied().cycle().take(1 << 20));
    for trusts in [[false, false], [true, false], [false, true], [true, true]] {
        let credentials = Credentials::new(&Secret::random(), "test 1");
        let [caller, called] = trusts.map(|trusts| credentials.clone().trusting_network(trusts));
        let (listener, arrivals) = listen(&called);
        let (address, relay) = forward(listener.address());
        let caller = connect(address, &caller, LONG).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| caller.send(&"hello", &[&body]).unwrap());
            let (mut accepted, _) = arrivals.recv_timeout(LONG).unwrap().unwrap();
            assert!(accepted.read_vec(accepted.unread()).unwrap() == body);
        });
        drop(caller);
        let is_seen = relay.join().unwrap().windows(14).any(|bytes| bytes == b"a known tensor");
        assert_eq!(is_seen, trusts == [true, true], "{trusts:?}");
    }
}

#[test]
fn a_proof_that_is_relayed_into_another_session_is_refused() {
    let credentials = Credentials::new(&Secret::random(), "test 1");
    let (listener, arrivals) = listen(&credentials);
    let middle = TcpListener::bind("127.0.0.1:0").unwrap();
    thread::scope(|scope| {
        let called =
            scope.spawn(|| connect(middle.local_addr().unwrap(), &credentials, LONG).err());
        let near = Stream::new(middle.accept().unwrap().0, tls::Tls::any_listener(), LONG).unwrap();
        let far = TcpStream::connect(listener.address()).unwrap();
        let mut ends = [near, Stream::new(far, tls::Tls::any_caller(), LONG).unwrap()];
        for _ in 0..4 {
            let mut room = [0; 1 << 10];
            let count = ends[0].read(&mut room).unwrap();
            (&ends[1]).write_all(&room[..count]).unwrap();
            ends.reverse();
        }
        assert_eq!(called.join().unwrap(), Some(Error::WrongSecret));
    });
    assert_eq!(arrivals.recv_timeout(LONG).unwrap().err(), Some(Error::WrongSecret));
}

#[test]
fn a_caller_of_the_first_release_is_named() {
    let (listener, arrivals) = listen(&Credentials::new(&Secret::random(), "test 1"));
    let mut old = TcpStream::connect(listener.address()).unwrap();
    old.write_all(&[&b"hetr\0\0\0\0"[..], &[7; 32]].concat()).unwrap();
    assert_eq!(arrivals.recv_timeout(LONG).unwrap().err(), Some(Error::Unencrypted));
}
