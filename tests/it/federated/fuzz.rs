//! No bytes from a member make a server panic or hang. `HETR_MUTATIONS=100000` runs more.

use std::io::{Read, Write};
use std::net::Shutdown;

use fastrand::Rng;

use super::*;

const TELLING: &[u8] = &[0, 1, 2, 4, 6, 12, 13, 17, 127, 128, 255];

/// The frame of `package`, as a server sends it.
fn frame(package: &Package) -> Vec<u8> {
    let server = listener(2).connect().unwrap();
    let mut socket = bare(&server, 2, 1);
    server.send(1, package).unwrap();
    let mut bytes = vec![0; server.sent().wire as usize];
    socket.read_exact(&mut bytes).unwrap();
    bytes
}

#[test]
fn no_mutation_of_a_frame_causes_a_panic() {
    let frame = frame(&Package::new(2, network::of_every_dtype()));
    let header = u64::from_le_bytes(frame[1..9].try_into().unwrap());
    let server = listener(2).limit(1 << 20).connect().unwrap();
    let (mut random, mut outcomes) = (Rng::with_seed(0), [0; 3]);
    for _ in 0..mutations() {
        // The first frames are damaged within a true prefix, and the last anywhere.
        let mut socket = bare(&server, 2, 1);
        for _ in 0..10 {
            let rest = mutated(&frame[Prefix::BYTES..], TELLING, &mut random);
            let header = header.min(rest.len() as u64);
            let prefix = Prefix { header, bodies: rest.len() as u64 - header }.to_bytes();
            socket.write_all(&[&prefix[..], &rest].concat()).unwrap();
        }
        socket.write_all(&mutated(&frame, TELLING, &mut random)).unwrap();
        _ = socket.shutdown(Shutdown::Write);
        loop {
            match server.receive(Some(1), LONG) {
                Ok(Some(_)) => outcomes[0] += 1,
                Err(Error::Federation(FederationError::Malformed { .. })) => outcomes[1] += 1,
                Err(Error::Federation(FederationError::Gone { .. })) => break outcomes[2] += 1,
                other => panic!("{other:?}"),
            }
        }
    }
    assert!(outcomes.iter().all(|&count| count >= mutations()), "{outcomes:?}");
    assert!(outcomes[0] + outcomes[1] >= 10 * mutations(), "{outcomes:?}");
}

#[test]
fn no_mutation_of_an_upload_spoils_the_model() {
    let (codec, (network, others)) = (Codec::TopK { ratio: 0.1 }, star(2));
    let server = Server::new(matrix(), 1).compress(codec).rounds(mutations() as u64);
    let history = thread::scope(|scope| {
        scope.spawn(|| {
            let (client, mut random) = (&others[0], Rng::with_seed(0));
            let mut encoder = hetr_comm::codec::Encoder::new(codec, 0);
            client.send(0, &offer(0..1)).unwrap();
            for round in 1..=mutations() as u64 {
                next(client);
                let change = encoder.encode(&[0.5; 200]);
                let sound = upload(round, 0, &[]).content.with("w", &change[..]);
                let name = random.choice(["w", "__metadata__"]).unwrap();
                let bytes = sound.get::<u8>(name).unwrap();
                let bytes = mutated(bytes.as_slice().unwrap(), TELLING, &mut random);
                client.send(0, &Package::new(1, sound.clone().with(name, &bytes[..]))).unwrap();
                // This ends the round if the other did not.
                client.send(0, &Package::new(1, sound)).unwrap();
            }
        });
        served(server, &network)
    });
    assert!(history.iter().all(|(_, model)| elements(model).iter().all(|value| value.is_finite())));
    let failed = history.iter().filter(|(round, _)| round.failure.is_some()).count();
    assert!(0 < failed && failed < mutations(), "{failed}");
}
