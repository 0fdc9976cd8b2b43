use hetr::nn::{BatchNorm, Linear};
use hetr::optim::Sgd;
use hetr::{Devices, Graph, Init, Launcher, Transformer, bf16};

use super::*;

#[test]
fn fedavg_and_fedprox_follow_their_definitions() {
    let targets = [1f32, 2.0, 6.0, -4.0];
    let (data, parts) = (Arrays::new().with("y", &targets), [vec![0, 1, 2], vec![3]]);
    for mu in [0.0, 0.7] {
        let g = Graph::new();
        let (batch, w) = (g.open_axis("batch"), g.variable::<f32>("w", [], Init::Constant(0.5)));
        let error = g.input::<f32>("y", batch) - w;
        let training = Training::new((error * error).mean(batch), Sgd::new(0.1).momentum(0.5));
        let (training, hetr) = (training.epochs(3).proximal(mu), Transformer::new());
        let trainer = training.trainer(&hetr, &data, |client| parts[client].clone()).unwrap();
        let server = Server::new(training.model(&hetr).unwrap(), 2).rounds(2);
        let model = server.simulate(Clients::new(0..2, [trainer])).unwrap();

        let local = |global: f64, mean: f64| {
            let step = |(w, v): (f64, f64), _| {
                let v = 0.5 * v + 2.0 * (w - mean) + mu * (w - global);
                (w - 0.1 * v, v)
            };
            (0..3).fold((global, 0.0), step).0
        };
        let expected = (0..2).fold(0.5, |w, _| (3.0 * local(w, 3.0) + local(w, -4.0)) / 4.0);
        assert_eq!(Vec::from_iter(model.names()), ["w"]);
        assert_close(&[elements(&model)[0].into()], &[expected]);
    }
}

#[test]
fn rounds_add_up_steps_that_are_too_small_for_bf16() {
    let (g, hetr) = (Graph::new(), Transformer::new());
    let (batch, w) = (g.open_axis("batch"), g.variable::<bf16>("w", [], Init::Constant(1.0)));
    let loss = (g.input::<f32>("x", batch) * w.cast(hetr::DType::F32)).mean(batch);
    let (training, data) = (Training::new(loss, Sgd::new(0.001)), Arrays::new().with("x", &[1f32]));
    let clients = || Clients::new(0..2, training.trainer(&hetr, &data, |_| vec![0]));

    // The checkpoint starts out with a model in bf16.
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("server.safetensors");
    let narrow = Arrays::new().with("w", &hetr::ndarray::arr0(bf16::ONE));
    let idle = Clients::new(0..2, [Trainer::new(|_, _, model| Ok((model.clone(), 1)))]);
    Server::new(narrow, 2).rounds(1).checkpoint(&path).simulate(idle).unwrap();

    let server = Server::new(training.model(&hetr).unwrap(), 2).rounds(101).checkpoint(&path);
    let model = server.simulate(clients()).unwrap();
    assert!((elements(&model)[0] - 0.9).abs() < 1e-5, "{:?}", elements(&model));
    training.set_model(&hetr, &model).unwrap();
    assert_eq!(hetr.get::<bf16>(w).unwrap()[[]], bf16::from_f32(0.9));
}

/// A network with batch norm and dropout, trained by a process for each of `groups`. With one group
/// it is a simulation.
fn trained(groups: &[(Range<usize>, Transformer)]) -> Arrays {
    let g = Graph::with_seed(5);
    let (batch, feature) = (g.open_axis("batch"), g.axis("feature", 3));
    let (hidden, class) = (g.axis("hidden", 4), g.axis("class", 2));
    let h = Linear::new("first", feature, hidden).apply(g.input::<f32>("x", [batch, feature]));
    let h = BatchNorm::new("norm", hidden).apply(h).relu().dropout(0.2);
    let logits = Linear::new("out", hidden, class).apply(h);
    let loss = logits.cross_entropy(g.input::<i64>("y", batch), class).mean(batch);
    let training = Training::new(loss, Sgd::new(0.1).momentum(0.9)).batch(6).proximal(0.1);

    let x = noise(&[40, 3], 0).mapv(|value| value as f32);
    let labels = Vec::from_iter(x.outer_iter().map(|row| i64::from(row[0] > 0.0)));
    let data = Arrays::new().with("x", &x).with("y", &labels[..]);
    let parts = Partition::Iid.split(labels, 4, 0).unwrap();
    let server = Server::new(training.model(&groups[0].1).unwrap(), 4).rounds(3);
    let mut all = Vec::from_iter(groups.iter().map(|(numbers, hetr)| {
        Clients::new(numbers.clone(), training.trainer(hetr, &data, |client| parts[client].clone()))
    }));
    if groups.len() == 1 {
        return server.simulate(all.remove(0)).unwrap();
    }
    let (network, others) = star(groups.len() + 1);
    let model = thread::scope(|scope| {
        for (clients, own) in all.into_iter().zip(&others) {
            scope.spawn(|| clients.join(own).unwrap());
        }
        server.serve(&network).unwrap()
    });
    training.set_model(&groups[0].1, &model).unwrap();
    assert_eq!(training.model(&groups[0].1).unwrap(), model);
    model
}

#[test]
fn networked_training_has_the_bits_of_the_simulation() {
    let model = trained(&[(0..4, Transformer::new())]);
    assert_eq!(trained(&[(0..1, Transformer::new()), (1..4, Transformer::new())]), model);
    assert!(model.get::<f32>("norm.running_mean").unwrap().iter().all(|&value| value != 0.0));
    assert_eq!(model.names().count(), 8, "{model:?}");
}

on_both_launchers!(a_client_trains_on_any_placement);
fn a_client_trains_on_any_placement(launcher: Launcher) {
    let flat = |model: Arrays| {
        let arrays = model.names().flat_map(|name| model.get::<f32>(name).unwrap());
        Vec::from_iter(arrays.map(|&value| f64::from(value)))
    };
    let expected = flat(trained(&[(0..4, Transformer::new())]));
    for split in ["data", "fsdp"] {
        let hetr = builder(launcher).devices(Devices::cpu(0..2)).split(split.parse().unwrap());
        assert_close(&flat(trained(&[(0..4, hetr.build().unwrap())])), &expected);
    }
}
