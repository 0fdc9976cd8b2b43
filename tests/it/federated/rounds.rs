use super::*;

#[test]
fn fedavg_is_the_weighted_mean() {
    for count in 1..=10 {
        let own = |client: usize| noise(&[10_000], client as u64).mapv(|value| value as f32);
        let samples = |client: usize| 1 + 37 * client as u64;
        let clients = scripted(0..count, |client, _| {
            (Arrays::new().with("w", &own(client)), samples(client))
        });
        let mean = elements(&Server::new(vector(&[0.5; 10_000]), count).simulate(clients).unwrap());
        let total = (0..count).map(samples).sum::<u64>() as f64;
        let shares =
            (0..count).map(|client| own(client).mapv(f64::from) * (samples(client) as f64 / total));
        let expected = shares.reduce(|a, b| a + b).unwrap();
        assert!(mean.iter().zip(expected).all(|(&a, b)| (f64::from(a) - b).abs() < 1e-7));
    }
    let two =
        || scripted(0..2, |client, _| (vector(&[[1., 2.], [3., 6.]][client]), [1, 3][client]));
    let server = || Server::new(vector(&[0.0; 2]), 2);
    assert_eq!(server().simulate(two()), Ok(vector(&[2.5, 5.0])));
    assert_eq!(server().aggregator(FedAvg::unweighted()).simulate(two()), Ok(vector(&[2.0, 4.0])));
}

#[test]
fn the_mean_has_the_same_bits_in_any_order() {
    let model = |seed| Arrays::new().with("w", &noise(&[100], seed));
    let merge = |step: usize| {
        let clients = scripted(0..31, |client, _| {
            let whose = (client * step % 31) as u64;
            (model(whose), 1 + whose.pow(3))
        });
        Server::new(model(99), 31).simulate(clients).unwrap()
    };
    assert!((2..8).all(|step| merge(step) == merge(1)));
}

#[test]
fn a_round_without_samples_fails_and_leaves_the_model() {
    let samples = [[1, 3], [0, 5], [0, 0]];
    let clients = scripted(0..2, |client, round| {
        (vector(&[[2., 4.], [6., 8.]][client]), samples[round as usize - 1][client])
    });
    let history = simulated(Server::new(vector(&[0.0; 2]), 2).rounds(3), clients);
    let outcomes = history.iter().map(|(round, model)| (round.failure.as_deref(), elements(model)));
    let failed = Some("the updates have no samples");
    let expected = [(None, vec![5., 7.]), (None, vec![6., 8.]), (failed, vec![6., 8.])];
    assert_eq!(Vec::from_iter(outcomes), expected);
}

#[test]
fn buffers_are_merged_unless_they_are_kept_local() {
    let model = |mean: f32, count: i64| {
        Arrays::new().with("norm.running_mean", &[mean]).with("norm.count", &[count])
    };
    let seen = Mutex::new(Vec::new());
    let clients = || {
        let train = |client: usize, _, given: &Arrays| {
            seen.lock().unwrap().push((client, given.get::<f32>("norm.running_mean")?[0]));
            Ok((model([0., 4.][client], [5, 7][client]), [1, 3][client]))
        };
        Clients::new(0..2, [Trainer::new(train)])
    };
    let server = || Server::new(model(1.0, 0), 2);
    assert_eq!(server().simulate(clients()), Ok(model(3.0, 7)));

    seen.lock().unwrap().clear();
    let history = simulated(server().rounds(2).keep_local("*.running_*"), clients());
    assert_eq!((&history[1].1, history[1].0.uploaded), (&model(1.0, 7), 16));
    let mut second = seen.lock().unwrap().split_off(2);
    second.sort_by_key(|entry| entry.0);
    assert_eq!(second, [(0, 0.0), (1, 4.0)]);
}

#[test]
fn narrow_floats_keep_their_dtype() {
    let model = |value| Arrays::new().with("w", &[hetr::f16::from_f32(value)]);
    let clients = scripted(0..2, |client, _| (model([1.0, 2.0][client]), 1));
    assert_eq!(Server::new(model(0.0), 2).simulate(clients), Ok(model(1.5)));
}

#[test]
fn stale_updates_count_for_less() {
    // One trainer works through seven clients, so the last has a model that is six rounds old.
    for (staleness, parts) in [
        (Staleness::Constant, [0.5; 7]),
        (
            Staleness::Polynomial { a: 2.0 },
            [1., 4., 9., 16., 25., 36., 49.].map(|divisor| 0.5 / divisor),
        ),
        (Staleness::HINGE, [0.5, 0.5, 0.5, 0.5, 0.5, 1.0 / 40.0, 1.0 / 60.0]),
    ] {
        let server = Server::new(vector(&[0.0]), 7).rounds(7).asynchronous();
        let clients = scripted(0..7, |client, _| (vector(&[10.0 * (client + 1) as f32]), 1));
        let history = simulated(server.aggregator(Mixing::new(0.5, staleness)), clients);
        let mut expected = 0.0;
        for ((round, model), part) in history.iter().zip(parts) {
            let [client] = round.accepted[..] else { panic!("{round:?}") };
            expected = (1.0 - part) * expected + part * 10.0 * (client + 1) as f64;
            assert_close(&[elements(model)[0].into()], &[expected]);
        }
        assert_eq!(history.len(), 7);
    }
}

#[test]
fn a_stale_compressed_update_is_relative_to_the_model_that_it_got() {
    let run = |codec| {
        let server = Server::new(matrix(), 4).rounds(12).asynchronous().compress(codec);
        let clients = Clients::new(0..4, [Trainer::new(|client, _, model| pull(client, model))]);
        let model = server.aggregator(Mixing::new(0.5, Staleness::Constant)).simulate(clients);
        Vec::from_iter(elements(&model.unwrap()).into_iter().map(f64::from))
    };
    assert_close(&run(Codec::TopK { ratio: 1.0 }), &run(Codec::None));
}

#[test]
fn sampling_takes_its_part_of_the_clients_by_the_seed() {
    let cohorts = |ratio, seed| {
        let server = Server::new(vector(&[0.0]), 100).rounds(40).sample(ratio, seed);
        let history = simulated(server, scripted(0..100, |_, _| (vector(&[0.0]), 1)));
        Vec::from_iter(history.into_iter().map(|(round, _)| round.accepted))
    };
    for (ratio, size) in [(0.29, 29), (0.119, 11), (0.001, 1)] {
        assert!(
            cohorts(ratio, 0)
                .iter()
                .all(|cohort| cohort.len() == size && cohort.is_sorted_by(|a, b| a < b))
        );
    }
    assert_eq!(cohorts(0.29, 0), cohorts(0.29, 0));
    assert_ne!(cohorts(0.29, 0), cohorts(0.29, 1));
    assert_eq!(std::collections::BTreeSet::from_iter(cohorts(0.29, 0).concat()).len(), 100);
}

#[test]
fn what_compression_leaves_out_arrives_later() {
    let model = |w: [f32; 4]| Arrays::new().with("w", &array(&[2, 2], w));
    let train = |_, round, given: &Arrays| {
        let change = array(&[2, 2], if round == 1 { [4f32, -3., 2., 1.] } else { [0.0; 4] });
        Ok((Arrays::new().with("w", &(change + given.get::<f32>("w")?)), 1))
    };
    let server = Server::new(model([0.0; 4]), 1).rounds(4).compress(Codec::TopK { ratio: 0.25 });
    let history = simulated(server, Clients::new(0..1, [Trainer::new(train)]));
    assert_eq!(history[0].1, model([4., 0., 0., 0.]));
    assert_eq!(history[3].1, model([4., -3., 2., 1.]));
    assert_eq!(history[0].0.uploaded, 5);
}

#[test]
fn the_simulation_gives_the_networked_model() {
    for codec in ["none", "topk:0.1", "qsgd:4"].map(|text| text.parse::<Codec>().unwrap()) {
        let server = || Server::new(matrix(), 12).rounds(6).sample(0.5, 3).compress(codec);
        let (network, others) = star(4);
        let history = thread::scope(|scope| {
            for (own, numbers) in others.iter().zip([0..1, 1..8, 8..12]) {
                scope.spawn(|| pulling(numbers).join(own).unwrap());
            }
            served(server(), &network)
        });
        assert_eq!(history, simulated(server(), pulling(0..12)));
        let sum =
            |of: fn(&Network) -> Volume| others.iter().map(|other| of(other).wire).sum::<u64>();
        assert_eq!(network.sent().wire, sum(Network::received));
        assert_eq!(network.received().wire, sum(Network::sent));
    }
}

#[test]
fn a_middle_tier_uploads_once_for_its_group() {
    let server = || Server::new(matrix(), 12).rounds(5);
    let ((top, tier), (group, members)) = (star(3), star(3));
    let history = thread::scope(|scope| {
        scope.spawn(|| pulling(0..1).join(&tier[0]).unwrap());
        scope.spawn(|| relay(&tier[1], &group, 1..12, FedAvg::new()).unwrap());
        scope.spawn(|| pulling(1..5).join(&members[0]).unwrap());
        scope.spawn(|| pulling(5..12).join(&members[1]).unwrap());
        served(server(), &top)
    });
    let wide = |model| Vec::from_iter(elements(model).into_iter().map(f64::from));
    let flat = simulated(server(), pulling(0..12));
    for ((round, model), (_, expected)) in history.iter().zip(&flat) {
        assert_eq!((round.accepted.len(), round.samples, round.uploaded), (12, 78, 2 * 800));
        assert_close(&wide(model), &wide(expected));
    }
    assert_eq!(history.len(), 5);
}

#[test]
fn mistakes_in_settings_are_named() {
    let server = || Server::new(matrix(), 4);
    for (server, problem) in [
        (Server::new(matrix(), 3), "0..4 are not among 0..3"),
        (server().sample(f64::NAN, 0), "not NaN"),
        (server().sample(0.5, 0).quorum(3), "1 to 2, not 3"),
        (server().deadline(Duration::ZERO), "no time"),
        (server().keep_local("*.mean"), "matches nothing"),
        (server().compress(Codec::TopK { ratio: 0.0 }), "a ratio above 0"),
        (server().aggregator(Mixing::new(2.0, Staleness::Constant)), "at most 1"),
        (Server::new(vector(&[f32::NAN]), 4), "NaN"),
        (Server::new(vector(&[0.0]).with("__metadata__", &[0u8]), 4), "reserved"),
    ] {
        assert_fails_with(server.simulate(pulling(0..4)), &[problem]);
    }
    assert_fails_with(server().simulate(Clients::new(0..4, [])), &["a trainer"]);
    assert_fails_with(server().simulate(scripted(2..3, |_, _| panic!())), &["client 2 panicked"]);
    let (network, others) = star(2);
    assert_fails_with(server().serve(&others[0]), &["rank 0 serves"]);
    assert_fails_with(pulling(0..4).join(&network), &["rank 0 is the server"]);
}
