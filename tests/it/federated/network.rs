use std::io::Write;

use hetr::f16;

use super::*;

pub fn of_every_dtype() -> Arrays {
    Arrays::new()
        .with("i8", &[i8::MIN, 1])
        .with("i16", &[i16::MIN])
        .with("i32", &array(&[2, 0, 3], [0i32; 0]))
        .with("i64", &[9_007_199_254_740_993i64])
        .with("f16", &[f16::MAX; 3])
        .with("f32", &array(&[2, 2], [1234.5f32, f32::NAN, -0.0, 4.0]))
        .with("f64", &array(&[], [0.1f64]))
}

fn with_tls(server: NetworkBuilder) -> NetworkBuilder {
    server.tls_identity(fixture("tls/server.pem"), fixture("tls/server.key"))
}

#[test]
fn packages_keep_their_code_dtypes_and_sender() {
    let (server, others) = star(3);
    let (full, empty) = (Package::new(2, of_every_dtype()), Package::new(4, Arrays::new()));
    others[0].send(0, &full).unwrap();
    others[0].send(0, &empty).unwrap();
    others[1].send(0, &empty).unwrap();
    assert_eq!(server.receive(Some(2), LONG).unwrap(), Some((2, empty.clone())));
    assert_eq!(server.receive(None, LONG).unwrap(), Some((1, full.clone())));
    assert_eq!(server.receive(None, LONG).unwrap(), Some((1, empty)));
    assert_eq!(server.receive(None, Duration::from_millis(1)).unwrap(), None);
    server.send(2, &full).unwrap();
    assert_eq!(others[1].receive(Some(0), Duration::MAX).unwrap(), Some((0, full)));
}

#[test]
fn a_package_holds_65536_arrays() {
    let (server, others) = star(2);
    let package = |count: usize| {
        let add = |arrays: Arrays, at: usize| arrays.with(&at.to_string(), &[at as u8]);
        Package::new(0, (0..count).fold(Arrays::new(), add))
    };
    assert_fails_with(others[0].send(0, &package(65_537)), &["65536 arrays, not 65537"]);
    others[0].send(0, &package(65_536)).unwrap();
    assert!(next(&server) == package(65_536));
}

#[test]
fn both_ends_count_alike_unless_told_not_to() {
    let (server, others) = star(2);
    let package = Package::new(0, vector(&[1.0; 5]).with("id", &[7i64]));
    others[0].send_uncounted(0, &package).unwrap();
    others[0].send(0, &package).unwrap();
    server.receive_uncounted(None, LONG).unwrap().unwrap();
    assert_eq!([server.received(), server.sent(), others[0].received()], [Volume::default(); 3]);
    next(&server);
    let Volume { payload, wire, .. } = server.received();
    // The prefix, code and count, and for each array its name's length, name, dtype, axes and length.
    assert_eq!((payload, wire), (28, 17 + 2 + (1 + 1 + 3) + (1 + 2 + 3) + 28));
    assert_eq!(others[0].sent(), server.received());
}

#[test]
fn logs_describe_packages_without_their_values() {
    let (server, others) = star(2);
    let log = logged(|| {
        others[0].send(0, &Package::new(2, of_every_dtype())).unwrap();
        next(&server);
    });
    assert_eq!(log.matches(r#""f32": f32[2, 2]"#).count(), 2, "{log}");
    assert!(!log.contains("1234"), "{log}");
    assert_eq!(log.matches("DEBUG hetr::federated:").count(), 2, "the manual's filter: {log}");
    assert!(!format!("{:?}", listener(2)).contains(SECRET));
}

#[test]
fn large_packages_cross_both_ways_at_once_with_and_without_tls() {
    let packages = [1, 2, 3]
        .map(|code| Package::new(code, Arrays::new().with("w", &vec![code as u8; 3 << 20])));
    for has_tls in [false, true] {
        let server = if has_tls { with_tls(listener(4)) } else { listener(4) }.connect().unwrap();
        thread::scope(|scope| {
            for rank in 1..4 {
                let (own, package) = (caller(&server, 4, rank), &packages[rank - 1]);
                let own = if has_tls { own.tls_trust(fixture("tls/server.pem")) } else { own };
                scope.spawn(move || {
                    let own = own.connect().unwrap();
                    (0..2).for_each(|_| own.send(0, package).unwrap());
                    assert!(next(&own) == *package);
                });
            }
            (1..4).for_each(|rank| server.send(rank, &packages[rank - 1]).unwrap());
            for rank in [3, 3, 1, 2, 1, 2] {
                let package = server.receive(Some(rank), LONG).unwrap().unwrap().1;
                assert!(package == packages[rank - 1]);
            }
        });
    }
}

#[test]
fn a_sender_that_stalls_in_a_frame_holds_up_no_one() {
    let (server, package) = (listener(3).connect().unwrap(), Package::new(0, vector(&[1.0; 999])));
    let mut stalled = bare(&server, 3, 1);
    let prefix = Prefix { header: 2, bodies: 1 << 26 }.to_bytes();
    stalled.write_all(&[&prefix[..], &vec![0; 1 << 23]].concat()).unwrap();
    caller(&server, 3, 2).connect().unwrap().send(0, &package).unwrap();
    assert_eq!(next(&server), package);
}

#[test]
fn waiting_ends() {
    let short = Duration::from_millis(200);
    let server = listener(3).timeout(short).connect().unwrap();
    let empty = Package::new(0, Arrays::new());
    let error = server.send(1, &empty).unwrap_err();
    assert!(
        matches!(error, hetr::Error::Federation(FederationError::Timeout { rank: 1, .. })),
        "{error}"
    );
    let _silent = bare(&server, 3, 2);
    assert_fails_with(server.receive(Some(2), LONG), &["rank 2 is gone", "no answer in time"]);

    let (server, others) = star(2);
    server.send(1, &empty).unwrap();
    drop(server);
    assert_eq!(next(&others[0]), empty);
    (0..2).for_each(|_| assert_fails_with(others[0].receive(None, LONG), &["rank 0 is gone"]));
    assert_fails_with(others[0].send(0, &empty), &["rank 0 is gone"]);

    let mute = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = mute.local_addr().unwrap().to_string();
    let call = Network::builder(&address, 2, 1, SECRET).timeout(short).connect();
    assert_fails_with(call, &[&address, "no answer in time"]);
}

#[test]
fn an_idle_rank_outlives_the_timeout_with_and_without_tls() {
    let timed = || listener(2).timeout(Duration::from_secs(2));
    let [plain, encrypted] = [timed(), with_tls(timed())].map(|server| server.connect().unwrap());
    let _idle =
        [caller(&plain, 2, 1), caller(&encrypted, 2, 1).tls_trust(fixture("tls/server.pem"))]
            .map(|caller| caller.connect().unwrap());
    assert_eq!(plain.receive(Some(1), Duration::from_secs(3)), Ok(None));
    assert_eq!(encrypted.receive(Some(1), Duration::ZERO), Ok(None));
}

#[test]
fn an_interface_is_listened_on_and_called_from() {
    let loopback = if cfg!(target_os = "linux") { "lo" } else { "lo0" };
    let server = Network::builder("0.0.0.0:0", 2, 0, SECRET).interface(loopback).connect().unwrap();
    assert!(server.address().ip().is_loopback());
    let other = caller(&server, 2, 1).interface(loopback).connect().unwrap();
    other.send(0, &Package::new(6, Arrays::new())).unwrap();
    assert_eq!(next(&server).code, 6);
    assert_fails_with(listener(2).interface("absent0").connect(), &["\"absent0\"", loopback]);
}

#[test]
fn only_members_get_in() {
    let (server, others) = star(3);
    let address = server.address().to_string();
    let call = |size, rank, secret| Network::builder(&address, size, rank, secret).connect();
    assert_fails_with(call(3, 1, "another secret altogether"), &["different secrets"]);
    assert_fails_with(call(3, 1, "short"), &["at least 16 characters"]);
    assert_fails_with(call(4, 1, SECRET), &["rank 0 of 3", "has 4"]);
    assert_fails_with(call(3, 3, SECRET), &["no rank 3 of 3"]);
    let empty = Package::new(0, Arrays::new());
    assert_fails_with(others[0].send(2, &empty), &["no connection to rank 2"]);
    others[0].send(0, &empty).unwrap();
    assert_eq!(server.receive(Some(1), LONG).unwrap(), Some((1, empty)));
}

#[test]
fn tls_needs_the_right_certificate_and_still_the_secret() {
    let server = with_tls(listener(2)).connect().unwrap();
    let (right, wrong) = (fixture("tls/server.pem"), fixture("tls/other.pem"));
    assert_fails_with(caller(&server, 2, 1).tls_trust(&wrong).connect(), &["TLS", "certificate"]);
    let by_name = Network::builder(&format!("localhost:{}", server.address().port()), 2, 1, SECRET);
    assert_fails_with(by_name.tls_trust(&right).connect(), &["TLS", "localhost"]);
    let stranger =
        Network::builder(&server.address().to_string(), 2, 1, "another secret altogether");
    assert_fails_with(stranger.tls_trust(&right).connect(), &["different secrets"]);

    let key = fixture("tls/server.key");
    assert_fails_with(listener(2).tls_identity(&wrong, &key).connect(), &["does not fit"]);
    assert_fails_with(listener(2).tls_identity(&key, &key).connect(), &["no certificate"]);
    assert_fails_with(listener(2).tls_identity(&right, &right).connect(), &["private key"]);
    assert_fails_with(listener(2).tls_trust(&right).connect(), &["tls_identity"]);

    let folder = tempdir().unwrap();
    let text = std::fs::read_to_string(right).unwrap().replace('\n', "\r\n");
    std::fs::write(folder.path().join("saved.pem"), format!("\u{feff}{text}")).unwrap();
    caller(&server, 2, 1).tls_trust(folder.path().join("saved.pem")).connect().unwrap();
}

#[test]
fn an_oversize_frame_ends_its_connection() {
    let server = listener(2).limit(100).connect().unwrap();
    let other = caller(&server, 2, 1).connect().unwrap();
    other.send(0, &Package::new(0, vector(&[0.0; 100]))).unwrap();
    assert_fails_with(server.receive(Some(1), LONG), &["407 bytes is over the limit of 100"]);
}
