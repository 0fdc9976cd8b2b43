use std::fs;

use super::*;

/// Server momentum, as an aggregator of a user's own.
#[derive(Default)]
struct Momentum {
    mean: FedAvg,
    model: Arrays,
    state: Arrays,
}

impl Aggregator for Momentum {
    fn begin(&mut self, model: &Arrays) -> hetr::Result<()> {
        self.model = model.clone();
        self.mean.begin(model)
    }

    fn add(&mut self, update: Update) -> hetr::Result<()> {
        self.mean.add(update)
    }

    fn finish(&mut self) -> hetr::Result<Option<Arrays>> {
        let Some(mean) = self.mean.finish()? else { return Ok(None) };
        let mut velocity = &mean.get::<f32>("w")? - &self.model.get::<f32>("w")?;
        if let Ok(before) = self.state.get::<f32>("velocity") {
            velocity += &(&before * 0.5);
        }
        self.state = Arrays::new().with("velocity", &velocity);
        Ok(Some(Arrays::new().with("w", &(velocity + self.model.get::<f32>("w")?))))
    }

    fn state(&mut self) -> Option<&mut Arrays> {
        Some(&mut self.state)
    }
}

#[test]
fn a_resumed_server_ends_as_an_unbroken_one() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("run/server.safetensors");
    let server = || Server::new(matrix(), 8).sample(0.5, 1).aggregator(Momentum::default());
    let unbroken = simulated(server().rounds(5), pulling(0..8));
    server().rounds(2).checkpoint(&path).simulate(pulling(0..8)).unwrap();
    fs::write(folder.path().join("run/.server.safetensors.abc123.partial"), "cut short").unwrap();
    assert_eq!(simulated(server().rounds(5).checkpoint(&path), pulling(0..8)), unbroken[2..]);
    assert_eq!(fs::read_dir(folder.path().join("run")).unwrap().count(), 1);
    assert_eq!(Arrays::read(&path).unwrap().only(["w"]), unbroken[4].1);
    assert_eq!(
        server().rounds(5).checkpoint(&path).simulate(pulling(0..8)).unwrap(),
        unbroken[4].1
    );
}

/// One client adds 2 to both elements in each round.
fn climb(path: &Path, first: &[f32], rounds: u64) -> hetr::Result<Arrays> {
    let add =
        |_, _, model: &Arrays| Ok((Arrays::new().with("w", &(&model.get::<f32>("w")? + 2.0)), 1));
    let server = Server::new(vector(first), 1).aggregator(Momentum::default()).checkpoint(path);
    server.rounds(rounds).simulate(Clients::new(0..1, [Trainer::new(add)]))
}

#[test]
fn the_first_format_still_opens() {
    // It was saved after two rounds from [0, 10], with w = [5, 15] and a velocity of 3.
    let folder = tempdir().unwrap();
    let path = folder.path().join("server.safetensors");
    fs::write(&path, fs::read(fixture("federated-v1.safetensors")).unwrap()).unwrap();
    assert_eq!(climb(&path, &[0.0; 2], 3), Ok(vector(&[8.5, 18.5])));
}

#[test]
fn a_file_that_cannot_be_resumed_is_refused_and_left_alone() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("server.safetensors");
    climb(&path, &[0.0; 2], 1).unwrap();
    let sound = fs::read(&path).unwrap();
    let changed = |from: &str, to: &str| {
        let at = sound.windows(from.len()).position(|window| window == from.as_bytes()).unwrap();
        [&sound[..at], to.as_bytes(), &sound[at + from.len()..]].concat()
    };
    let newer = "of version 2, and this hetr reads only version 1";
    vector(&[0.0; 2]).write(&path).unwrap();
    for (bytes, first, problem) in [
        (fs::read(&path).unwrap(), 2, "not the checkpoint of a federated server"),
        (changed(r#"federated.version":"1"#, r#"federated.version":"2"#), 2, newer),
        (changed(r#"federated.round":"1"#, r#"federated.round":"7"#), 2, "damaged"),
        ([&sound[..sound.len() - 1], &[1]].concat(), 2, "does not match its checksum"),
        (sound[..sound.len() - 1].to_vec(), 2, "cut short"),
        (sound.clone(), 3, r#"another model: "w" is f32[2], not f32[3]"#),
    ] {
        fs::write(&path, &bytes).unwrap();
        assert_fails_with(climb(&path, &vec![0.0; first], 9), &["server.safetensors", problem]);
        assert_eq!(fs::read(&path).unwrap(), bytes);
    }
}
