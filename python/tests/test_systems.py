"""The collectives, the store, federation and ONNX, by the acceptance values of their models."""

import signal
import socket
import subprocess
import threading

import numpy as np
import pytest
import torch
from common import COMMAND, ROOT, batch, close, eager_step, launch, mlp, start

import hetr
from hetr import federated, kvstore

kinds = pytest.mark.parametrize("full", [np.full, torch.full], ids=["numpy", "torch"])


def test_collectives_on_arrays(tmp_path):
    source = """
        import numpy as np
        from hetr import Error, collective as c
        c.init()
        rank, equal = c.rank(), np.testing.assert_array_equal
        assert (c.size(), c.local_size(), c.local_rank()) == (3, 3, rank)
        for dtype in ("i4", "i8", "f2", "f4", "f8"):
            x = (np.arange(17 * 17).reshape(17, 17) % 100).astype(dtype).T
            equal(c.push_pull(x, f"sum {dtype}", average=False), x * 3, strict=True)
            equal(c.push_pull(x + rank, f"mean {dtype}"), x + 1, strict=True)
            for root in range(3):
                own = np.full(17, rank, dtype)
                equal(c.broadcast(own, f"from {dtype}", root), root)
                equal(own, rank)
        order = "abc"[rank:] + "abc"[:rank]
        handles = {name: c.start_push_pull(np.float32(rank), name) for name in order}
        assert [handles[name].wait() for name in "abc"] == [1, 1, 1] and handles["a"].is_done()
        equal(c.all_gather(np.full(rank, rank), "gather"), [1, 2, 2])
        equal(c.reduce_scatter(np.arange(3), "scatter", average=False), [3 * rank])
        rows, counts = c.all_to_all(np.arange(3) + 10 * rank, "swap", [1, 1, 1])
        equal(rows, np.array([0, 10, 20]) + rank)
        state = {"w": np.full(2, rank), "mask": np.array([rank == 1])}
        c.broadcast_parameters(state, root_rank=1)
        assert state["w"].tolist() == [1, 1] and state["mask"].all()
        try:
            c.push_pull(np.zeros(rank + 1), "uneven")
        except Error as error:
            print("refused", error)
        c.barrier()
    """
    assert launch(tmp_path, source, "-n", "3").count('refused collective "uneven"') == 3


def test_the_distributed_optimizer_gives_the_steps_of_one_process(tmp_path):
    source = """
        import torch
        from common import *
        from hetr import collective as c
        c.init()
        torch.manual_seed(c.rank())
        model = Lambda(lambda self, x: self.net(x) + (self.rare if len(x) == 3 else 0), net=mlp())
        model.rare, model.unused = (torch.nn.Parameter(torch.ones(3)) for _ in "ab")
        inner = torch.optim.RMSprop(model.parameters(), 0.01 + c.rank(), eps=1e-3, weight_decay=0.1)
        c.broadcast_parameters(model.state_dict())
        c.broadcast_optimizer_state(inner)
        eager = copy.deepcopy(model)
        theirs = torch.optim.RMSprop(eager.parameters(), 0.01, eps=1e-3, weight_decay=0.1)
        ours = c.DistributedOptimizer(inner, model.named_parameters(), backward_passes_per_step=2)
        rates = [torch.optim.lr_scheduler.ExponentialLR(x, 0.5) for x in (ours, theirs)]
        torch.manual_seed(7)
        for _ in range(3):
            ours.zero_grad(), theirs.zero_grad()
            for number, (x, y) in enumerate(map(batch, (3, 4, 5, 6))):
                (torch.nn.functional.cross_entropy(eager(x), y) / 2).backward()
                if number % 2 == c.rank():
                    torch.nn.functional.cross_entropy(model(x), y).backward()
            close(*(torch.nn.utils.clip_grad_norm_(x.parameters(), 0.5) for x in (model, eager)))
            for own in (ours, theirs, *rates):
                own.step()
        close(model.state_dict(), eager.state_dict())
        close(c.push_pull(torch.ones(2).bfloat16(), "bf16", False), torch.full([2], 2).bfloat16())
    """
    launch(tmp_path, source, "-n", "2")


@kinds
def test_a_local_store(full):
    def ones(value):
        return full((4, 4), float(value))

    store, keys, out = kvstore.create("local_allreduce_cpu"), [5, 7, 11], ones(0)
    assert (store.kind, store.rank, store.num_workers) == ("local_allreduce_cpu", 0, 1)
    store.init(3, ones(4))
    store.init(keys, [ones(0)] * 3)
    close(store.pull(3), ones(4))
    store.push(keys, [[ones(2)] * 4] * 3)
    close(store.pull(keys), [ones(8)] * 3)

    def add(key, pushed, stored):
        stored += pushed * (key == 3)

    store.set_updater(add)
    store.pushpull(3, [ones(1)] * 4, out=out)
    close(out, ones(8))
    for key, problem in ((9, "not initialised"), ("w", "not initialised")):
        with pytest.raises(hetr.Error, match=problem):
            store.pull(key)
    store.set_updater(lambda *arguments: 1 / 0)
    with pytest.raises(hetr.Error, match="ZeroDivisionError"):
        store.pushpull(3, ones(1))


@pytest.mark.parametrize(
    ("name", "kind", "options"),
    [("sgd", torch.optim.SGD, dict(momentum=0.9, nesterov=True)), ("adamw", torch.optim.AdamW, {})],
)
def test_a_stores_optimizer_is_pytorchs(name, kind, options):
    weight, store = torch.nn.Parameter(torch.randn(5)), kvstore.create()
    optimizer = kind([weight], 0.1, **options)
    store.init("w", weight)
    store.set_optimizer(name, 0.1, **options)
    for _ in range(3):
        weight.grad = torch.randn(5)
        optimizer.step()
        close(store.pushpull("w", weight.grad), weight)


@pytest.mark.parametrize("flags", [["--own-servers"], []], ids=["updater", "optimizer"])
def test_parameter_servers(tmp_path, flags):
    source = f"""
        import numpy as np
        from hetr import kvstore

        def update(key, pushed, stored):
            stored += 2 * pushed

        if not kvstore.serve(update):
            store = kvstore.create("dist_sync")
            n, sign = store.num_workers, {1 if flags else -1}
            store.init(["small", "large"], [np.ones((2, 3)), np.ones((1200, 1200))])
            if sign < 0:
                store.set_optimizer("sgd", 2.0)
            for i in (1, 2):
                for key, shape in (("small", (2, 3)), ("large", (1200, 1200))):
                    value = store.pushpull(key, np.full(shape, sign * (store.rank + 1.0)))
                    np.testing.assert_array_equal(value, 1 + i * n * (n + 1))
            store.finish()
            print("checked")
    """
    assert launch(tmp_path, source, "-n", "2", "--servers", "2", *flags).count("checked") == 2


def test_ctrl_c_leaves_a_call_that_waits_for_others(tmp_path):
    source = """
        import numpy, hetr.federated as f
        print("waiting", flush=True)
        try:
            f.Server({"w": numpy.ones(1)}, 1).serve(f.Network("127.0.0.1:0", 2, 0, "s" * 16, 600))
        except KeyboardInterrupt:
            print("left")
    """
    process = start(tmp_path, source)
    try:
        assert process.stdout.readline() == "waiting\n"
        threading.Timer(0.3, process.send_signal, [signal.SIGINT]).start()
        assert process.communicate(timeout=60)[0] == "left\n"
    finally:
        process.kill()


@kinds
def test_fedavg_weighs_by_samples(full):
    def train(client, number, model):
        return {"w": model["w"] + full((2,), [1.0, 3.0][client])}, [1, 3][client]

    rounds = []
    server = federated.Server({"w": full((2,), 0.0)}, 2, 2, on_round=lambda *x: rounds.append(x))
    close(server.simulate(train), {"w": full((2,), 5.0)})
    assert [(report.number, report.samples, model["w"][0]) for report, model in rounds] == [
        (1, 4, 2.5),
        (2, 4, 5),
    ]
    with pytest.raises(ZeroDivisionError):
        server.simulate(lambda *arguments: 1 / 0)


def test_a_federation_over_the_network_gives_the_simulated_model():
    x, y = batch(60)
    parts, first = federated.partition(y, 4, "dirichlet", 0.5), mlp().state_dict()
    assert sorted(sum(parts, [])) == list(range(60))

    def train(client, number, state):
        model = mlp()
        model.load_state_dict(state)
        rows = parts[client]
        eager_step(model, torch.optim.SGD(model.parameters(), 0.5), x[rows], y[rows])
        return model.state_dict(), len(rows)

    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    networks = [federated.Network(address, 3, rank, "a secret of some length") for rank in range(3)]
    jobs = [(networks[1], range(3), train), (networks[2], 3, train)]
    clients = [threading.Thread(target=federated.join, args=job, daemon=True) for job in jobs]
    for client in clients:
        client.start()
    server = federated.Server(first, 4, rounds=3, sample=0.5)
    served = server.serve(networks[0])
    close(served, server.simulate(train), 0)
    assert (served["2.bias"] - first["2.bias"]).abs().max() > 0.01
    for client in clients:
        client.join()


def test_an_onnx_file_gives_what_the_command_does(tmp_path):
    path, x = ROOT / "tests/it/fixtures/manual/model.onnx", np.random.rand(4, 5).astype("f4").T
    model = hetr.onnx.load(path, devices="cpu:0,cpu:1", split="data")
    batch = {model.inputs[0]: x}
    np.savez(tmp_path / "in.npz", **batch)
    files = ["--inputs", tmp_path / "in.npz", "--output", tmp_path / "out.npz"]
    subprocess.run([COMMAND, "run", path, *files], check=True)
    expected = dict(np.load(tmp_path / "out.npz"))
    close(model(batch), expected)
    close(
        model({model.inputs[0]: torch.tensor(x)}), {k: torch.tensor(v) for k, v in expected.items()}
    )
    with pytest.raises(hetr.UsageError, match="inputs are"):
        model(other=x)
    with pytest.raises(hetr.Error, match="absent.onnx"):
        hetr.onnx.load(tmp_path / "absent.onnx")
    with pytest.raises(hetr.UsageError, match='no tensor "absent"'):
        hetr.onnx.load(path, results="absent")


def test_an_onnx_model_takes_other_weights_and_the_mode_of_training(tmp_path):
    import onnx

    path, x = ROOT / "tests/it/fixtures/manual/model.onnx", np.ones((2, 4), "f4")
    shapes = {weight.name: tuple(weight.dims) for weight in onnx.load(path).graph.initializer}
    np.savez(tmp_path / "ones.npz", **{name: np.ones(own, "f4") for name, own in shapes.items()})
    # Each of 8 hidden units is 4 + 1.
    assert (hetr.onnx.load(path, weights=tmp_path / "ones.npz")(x=x)["logits"] == 41).all()

    path = ROOT / "tests/it/fixtures/training/dropout_old.onnx"
    for train_mode in (False, True):
        model = hetr.onnx.load(path, train_mode=train_mode)
        data = np.load(path.with_suffix(".npz"))
        first, second = (model({name: data[name] for name in model.inputs}) for _ in range(2))
        assert all((first[name] == second[name]).all() for name in first) != train_mode


def test_onnx_data_outside_the_folder_must_be_allowed(tmp_path):
    def field(number, *parts):
        content = b"".join(parts)
        return bytes([number << 3 | 2, len(content)]) + content

    # In protobuf: a graph whose output is the negative of `w`, an f32[1] in another file.
    location = field(13, field(1, b"location"), field(2, b"../w.bin"))
    w = field(5, b"\x08\x01\x10\x01", field(8, b"w"), location, b"\x70\x01")
    node = field(1, field(1, b"w"), field(2, b"y"), field(4, b"Neg"))
    path = tmp_path / "inner/model.onnx"
    path.parent.mkdir()
    path.write_bytes(field(7, node, w, field(12, field(1, b"y"))) + field(8, b"\x10\x11"))
    np.float32([7]).tofile(tmp_path / "w.bin")
    with pytest.raises(hetr.Error, match="outside the model's folder"):
        hetr.onnx.load(path)
    with hetr.onnx.load(path, allow_outside_data=True) as model:
        assert model()["y"].tolist() == [-7]
