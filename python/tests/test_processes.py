"""The command, the launchers, threads and signals."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from common import COMMAND, finish, launch, start

import hetr

TRAIN = """
    import os, torch, hetr
    from common import *
    torch.manual_seed(0)
    model, eager = twins()
    ours, theirs = (torch.optim.AdamW(x.parameters(), 0.01) for x in (model, eager))
    def train(**placement):
        step = hetr.train_step(model, ours, torch.nn.CrossEntropyLoss(), **placement)
        for x, y in [batch() for _ in range(3)]:
            close(step(x, y), eager_step(eager, theirs, x, y))
        return step
"""


def test_it_needs_neither_pytorch_nor_numpy_nor_mpi(tmp_path):
    source = """
        import sys
        sys.modules["torch"] = sys.modules["numpy"] = None
        import hetr
        print(hetr.rank(), hetr.ranks(), open("/proc/self/maps").read())
    """
    output = finish(start(tmp_path, source))
    assert output.startswith("0 1") and "_hetr.abi3" in output
    assert "libtorch" not in output and "libmpi" not in output


def test_the_command():
    def run(*arguments):
        return subprocess.run([COMMAND, *arguments], capture_output=True, text=True)

    assert run("--version").stdout.split() == ["hetr", hetr.__version__]
    assert "cpu" in run("devices").stdout
    assert [run(*words).returncode for words in (["run"], ["run", "absent.onnx"])] == [2, 1]


def test_nodes(tmp_path):
    variables = {**os.environ, "HETR_CACHE": str(tmp_path), "HETR_CLUSTER_KEY": ""}
    command = [COMMAND, "node", "--listen", "127.0.0.1:0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=variables, **pipes) as node:
        try:
            # GPU drivers may print lines of their own.
            key, address = (
                next(line for line in node.stdout if line.startswith(word)).split()
                for word in ("export", "listening")
            )
            source = f"""
    os.environ["HETR_CLUSTER_KEY"] = "{key[1].split("=")[1]}"
    train(nodes=["local", "{address[2]}"], split="tensor")
    close(model.state_dict(), eager.state_dict())
    """
            finish(start(tmp_path, TRAIN + source))
        finally:
            node.terminate()


def test_torchrun(tmp_path):
    source = """
    assert "cpu:1" in str(train(split="data").plan())
    close(model.state_dict(), eager.state_dict())
    """
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    finish(start(tmp_path, TRAIN + source, *torchrun, "--local-addr=127.0.0.1", "--no-python"))


def test_ranks(tmp_path):
    source = """
    train(split="data")
    # One rank alone can read what it has a copy of.
    if hetr.rank() == 1:
        close(model.state_dict(), eager.state_dict())
    for split in ("fsdp", "pipeline"):
        step = train(split=split)
        assert "cpu:1" in str(step.plan())
        state = model.state_dict()
        close(state, eager.state_dict())
        # What one rank keeps must stay up to date too.
        state = state if hetr.rank() == 0 else None
        x, y = batch()
        step(x, y), eager_step(eager, theirs, x, y)
        close(state or eager.state_dict(), eager.state_dict())
        close(model.state_dict(), eager.state_dict())
    model[0].bias.data += hetr.rank()
    try:
        train()
    except hetr.LaunchError as error:
        print("refused:", error)
    """
    assert 'setting "0.bias"' in launch(tmp_path, TRAIN + source, "-n", "2")


def test_mpi_servers_run_the_command_of_the_package_although_it_is_not_on_path(tmp_path):
    mpirun = tmp_path / "mpirun"
    mpirun.write_text('#!/bin/sh\necho "$@" >"$0.arguments"\n')
    mpirun.chmod(0o700)
    model = Path(__file__).parents[2] / "tests/it/fixtures/manual"
    run = ["run", model / "model.onnx", "--inputs", model / "batch.npz", "--launcher", "mpi"]
    for command in ([COMMAND], [sys.executable, "-m", "hetr"]):
        subprocess.run([*command, *run], env={"HETR_MPIRUN": mpirun}, timeout=60, check=False)
        noted = mpirun.with_suffix(".arguments")
        assert f"{COMMAND} server" in noted.read_text()
        noted.unlink()


def test_mpi_servers(tmp_path):
    server = os.environ.get("HETR_TEST_SERVER")
    if not server:
        pytest.skip("HETR_TEST_SERVER does not name a hetr command that has MPI")
    source = """
    import psutil
    step = train(devices=TWO, split="tensor", launcher="mpi")
    close(model.state_dict(), eager.state_dict())
    step(*batch())
    next(x for x in psutil.Process().children(True) if "server" in x.cmdline()[1:2]).kill()
    for action in (lambda: step(*batch()), model.state_dict):
        try:
            action()
        except hetr.LaunchError as error:
            print("raised:", error)
    model.load_state_dict(eager.state_dict())
    close(model.state_dict(), eager.state_dict())
    """
    output = finish(start(tmp_path, TRAIN + source, env={"HETR_SERVER": server}))
    assert output.count("raised:") == 2 and "the value of 0.weight" in output


def test_ctrl_c_gives_up_a_step_and_other_threads_run_meanwhile(tmp_path):
    # A step would take half a minute, and would change the weights.
    source = """
        import threading, time, torch, hetr
        from common import *

        def forward(self, x):
            for _ in range(len(x) // 8):
                x = (x @ x).tanh()
            return self.net(x[:, :8]).square().mean()

        def announce():
            while step._runner.latest is None or not step._runner.weights.devices.is_settled:
                time.sleep(0.01)
            time.sleep(0.3)
            print("running", flush=True)

        for placement in PLACEMENTS[:2]:
            model, eager = twins(lambda: Lambda(forward, net=mlp()))
            step = hetr.train_step(model, torch.optim.SGD(model.parameters(), 0.1), **placement)
            threading.Thread(target=announce, daemon=True).start()
            try:
                step(torch.zeros(2048, 2048))
            except KeyboardInterrupt:
                close(model.state_dict(), eager.state_dict(), 0)
                close(step(torch.ones(2, 8)), eager(torch.ones(2, 8)))
                print("interrupted", flush=True)
    """
    process = start(tmp_path, source)
    try:
        for _ in range(2):
            assert process.stdout.readline() == "running\n"
            process.send_signal(signal.SIGINT)
            assert process.stdout.readline() == "interrupted\n"
    finally:
        process.kill()
        process.communicate()
