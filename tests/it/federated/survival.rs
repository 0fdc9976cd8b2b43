//! Rounds go on whatever some clients do.

use std::io::Write;
use std::sync::mpsc::channel;

use super::*;

fn ones<'a>(numbers: Range<usize>) -> Clients<'a> {
    scripted(numbers, |_, _| (vector(&[1.0]), 1))
}

#[test]
fn bad_updates_are_rejected_and_logged() {
    let updates = [
        vector(&[1.0]),
        vector(&[1.0, 2.0]),
        vector(&[f32::NAN]),
        Arrays::new().with("w", &[1f64]),
        Arrays::new(),
        vector(&[9.0]).with("more", &[0u8]),
    ];
    let ((network, others), mut history) = (star(2), Vec::new());
    let log = thread::scope(|scope| {
        scope.spawn(|| {
            scripted(0..6, |client, _| (updates[client].clone(), 1)).join(&others[0]).unwrap()
        });
        logged(|| history = served(Server::new(vector(&[0.0]), 6), &network))
    });
    let (round, model) = &history[0];
    assert_eq!((&round.accepted, round.rejected, model), (&vec![0], 5, &updates[0]));
    for line in [
        r#"clients [1] for round 1: "w" is f32[2], not f32[1]"#,
        r#"clients [2] for round 1: "w" has a NaN"#,
        r#"clients [3] for round 1: "w" is f64[1], not f32[1]"#,
        r#"clients [4] for round 1: it lacks "w""#,
        r#"clients [5] for round 1: the model has no "more""#,
    ] {
        assert!(log.contains(line), "{line} is not in {log}");
    }
}

#[test]
fn a_nan_spoils_no_later_compressed_upload() {
    let model = |w: f32| Arrays::new().with("w", &array(&[1, 1], [w]));
    let clients = scripted(0..1, |_, round| (model(if round == 1 { f32::NAN } else { 2.0 }), 1));
    let history = simulated(Server::new(model(0.0), 1).rounds(2).compress(Codec::OneBit), clients);
    assert_eq!([&history[0].1, &history[1].1], [&model(0.0), &model(2.0)]);
}

#[test]
fn an_upload_that_is_far_larger_than_the_model_is_not_read() {
    let ((network, others), mut history) = (star(3), Vec::new());
    let log = thread::scope(|scope| {
        scope.spawn(|| ones(0..1).join(&others[0]).unwrap());
        scope.spawn(|| {
            others[1].send(0, &offer(1..2)).unwrap();
            next(&others[1]);
            others[1].send(0, &upload(1, 1, &[5.0; 10_000])).unwrap();
        });
        logged(|| history = served(Server::new(vector(&[0.0]), 2), &network))
    });
    assert_eq!((&history[0].0.lost, &history[0].1), (&vec![1], &vector(&[1.0])));
    assert!(log.contains("rank 2 is gone") && log.contains("over the limit"), "{log}");
}

#[test]
fn late_repeated_and_foreign_uploads_are_never_counted() {
    let (network, others) = star(3);
    let server = Server::new(vector(&[0.0]), 3).rounds(2);
    let history = thread::scope(|scope| {
        scope.spawn(|| ones(2..3).join(&others[1]).unwrap());
        scope.spawn(|| {
            let send = |package: &Package| others[0].send(0, package).unwrap();
            send(&offer(0..2));
            next(&others[0]);
            // Twice, for a round to come, for another's client, and with no meaning.
            [upload(1, 0, &[2.0]), upload(1, 0, &[99.0]), upload(2, 1, &[99.0])]
                .iter()
                .for_each(send);
            [upload(1, 2, &[99.0]), Package::new(3, Arrays::new()), upload(1, 1, &[3.0])]
                .iter()
                .for_each(send);
            next(&others[0]);
            [upload(1, 0, &[99.0]), upload(2, 0, &[4.0]), upload(2, 1, &[7.0])]
                .iter()
                .for_each(send);
        });
        served(server, &network)
    });
    let outcomes = history.iter().map(|(round, model)| (round.rejected, elements(model)[0]));
    assert_eq!(Vec::from_iter(outcomes), [(4, 2.0), (1, 4.0)]);
}

#[test]
fn the_deadline_ends_a_round_and_the_quorum_judges_it() {
    for (quorum, expected) in [(2, 1.0), (3, 0.0)] {
        let (network, others) = star(3);
        others[1].send(0, &offer(2..3)).unwrap();
        let server = Server::new(vector(&[0.0]), 3).deadline(Duration::from_secs(2)).quorum(quorum);
        let history = thread::scope(|scope| {
            scope.spawn(|| ones(0..2).join(&others[0]).unwrap());
            served(server, &network)
        });
        let (round, model) = &history[0];
        assert_eq!((&round.accepted, &round.lost), (&vec![0, 1], &vec![2]));
        assert_eq!((round.failure.is_some(), elements(model)[0]), (quorum == 3, expected));
    }
}

#[test]
fn clients_leave_and_come_back() {
    let (network, mut others) = star(3);
    let (leaving, (wake, woken)) = (others.pop().unwrap(), channel());
    let server = Server::new(vector(&[0.0]), 2).rounds(u64::MAX).on_round(move |round, _| {
        _ = wake.send(());
        let is_back = round.number > 2 && round.accepted.len() == 2;
        Ok(if is_back { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
    });
    let again = caller(&network, 3, 2);
    let history = thread::scope(|scope| {
        scope.spawn(|| ones(0..1).join(&others[0]).unwrap());
        scope.spawn(move || {
            let failing = Trainer::new(|_, _, _| Err(Error::data("the disk is gone")));
            assert_fails_with(Clients::new(1..2, [failing]).join(&leaving), &["the disk is gone"]);
            drop(leaving);
            woken.iter().nth(1);
            ones(1..2).join(&again.connect().unwrap()).unwrap();
        });
        served(server, &network)
    });
    assert_eq!((&history[0].0.accepted, &history[0].0.lost), (&vec![0], &vec![1]));
    assert_eq!((&history[1].0.accepted, &history[1].0.lost), (&vec![0], &vec![]));
    assert_eq!(history.last().unwrap().0.accepted, [0, 1]);
}

#[test]
fn asynchronous_rounds_do_not_wait_for_a_silent_client() {
    let (network, others) = star(3);
    others[1].send(0, &offer(1..2)).unwrap();
    let server = Server::new(vector(&[0.0]), 2).rounds(3).asynchronous().deadline(Duration::MAX);
    let model = thread::scope(|scope| {
        scope.spawn(|| ones(0..1).join(&others[0]).unwrap());
        server.aggregator(Mixing::new(0.5, Staleness::HINGE)).serve(&network)
    });
    assert_eq!(model, Ok(vector(&[0.875])));
}

#[test]
fn a_middle_tier_reports_whom_it_has_lost() {
    let ((top, tier), (group, mut members)) = (star(2), star(3));
    let leaving = members.pop().unwrap();
    let history = thread::scope(|scope| {
        scope.spawn(|| relay(&tier[0], &group, 0..3, FedAvg::new()).unwrap());
        scope.spawn(|| ones(0..2).join(&members[0]).unwrap());
        scope.spawn(move || leaving.send(0, &offer(2..3)).map(|()| next(&leaving)).unwrap());
        served(Server::new(vector(&[0.0]), 3).rounds(2).deadline(Duration::MAX), &top)
    });
    assert!(history.iter().all(|(round, _)| round.accepted == [0, 1] && round.lost == [2]));
    assert_eq!(history[1].1, vector(&[1.0]));
}

#[test]
fn clients_that_are_taken_or_unknown_are_refused() {
    let (network, others) = star(3);
    others[0].send(0, &offer(0..2)).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| Server::new(vector(&[0.0]), 2).sample(0.5, 0).serve(&network).unwrap());
        next(&others[0]);
        assert_fails_with(ones(1..2).join(&others[1]), &["1..2 overlap 0..2 of rank 1"]);
        assert_fails_with(ones(2..3).join(&others[1]), &["2..3 are not among 0..2"]);
        (0..2).for_each(|client| others[0].send(0, &upload(1, client, &[1.0])).unwrap());
    });
}

#[test]
fn a_server_without_clients_gives_up() {
    let network = listener(2).timeout(Duration::from_millis(100)).connect().unwrap();
    _ = bare(&network, 2, 1).write_all(b"not a frame at all");
    let outcome = Server::new(vector(&[0.0]), 2).serve(&network);
    let Err(hetr::Error::Federation(error)) = outcome else { panic!("{outcome:?}") };
    assert!(matches!(error, FederationError::TooFew { present: 0, quorum: 1, .. }), "{error}");
}

#[test]
fn a_stalled_client_holds_only_one_trainer() {
    let ((release, released), mut lost) = (channel::<()>(), Vec::new());
    let (released, mut release) = (&Mutex::new(released), Some(release));
    let train = move |client, _, _: &Arrays| {
        if client == 0 {
            _ = released.lock().unwrap().recv_timeout(LONG);
        }
        Ok((vector(&[1.0]), 1))
    };
    let server = Server::new(vector(&[0.0]), 2).rounds(3).deadline(Duration::from_secs(1));
    let server = server.on_round(|round, _| {
        lost.push(round.lost.clone());
        release.take_if(|_| round.number == 3);
        Ok(ControlFlow::Continue(()))
    });
    server.simulate(Clients::new(0..2, [train; 2].map(Trainer::new))).unwrap();
    assert_eq!(lost, [[0]; 3]);
}

#[test]
fn an_asynchronous_round_gives_work_to_those_who_join_it() {
    let network = listener(3).timeout(Duration::from_secs(2)).connect().unwrap();
    let [silent, late] = [1, 2].map(|rank| caller(&network, 3, rank).connect().unwrap());
    silent.send(0, &offer(0..1)).unwrap();
    let history = thread::scope(|scope| {
        scope.spawn(|| (next(&silent), ones(1..2).join(&late).unwrap()));
        served(Server::new(vector(&[0.0]), 2).asynchronous().deadline(LONG), &network)
    });
    assert_eq!(history[0].0.accepted, [1]);
}

#[test]
fn a_model_over_a_client_s_limit_ends_that_client() {
    let network = listener(2).timeout(Duration::from_secs(2)).connect().unwrap();
    let small = caller(&network, 2, 1).limit(1000).connect().unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            assert_fails_with(ones(0..1).join(&small), &["over the limit", "again and again"])
        });
        let served = Server::new(vector(&[0.0; 1000]), 1).rounds(100).serve(&network);
        assert_fails_with(served, &["only 0 clients"]);
    });
}
