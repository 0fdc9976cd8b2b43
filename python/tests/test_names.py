"""A setting has the name and the default in Python that it has in the command."""

import functools
import inspect
import re
import subprocess

import hetr
import pytest
from common import COMMAND
from hetr.placement import _flags

# A flag that may be repeated is a list in Python and Rust, with a plural name.
PLURALS = {"mpirun_arg": "mpirun_args", "result": "results"}


@functools.cache
def flags(command):
    """The help of each flag by its keyword: the command's own, and then those for placement."""
    text = subprocess.check_output([COMMAND, command, "--help"], text=True)
    sections = []
    for section in text.split("\nExample")[0].split("Placement:"):
        parts = re.split(r"^ {2,6}(?:-\w, )?--([\w-]+)", section, flags=re.MULTILINE)[1:]
        names = [name.replace("-", "_") for name in parts[::2]]
        sections.append({PLURALS.get(x, x): y for x, y in zip(names, parts[1::2], strict=True)})
    return sections


def keywords(function):
    parameters = inspect.signature(function).parameters.values()
    return {own.name: own.default for own in parameters if own.kind is own.KEYWORD_ONLY}


def default(text):
    return re.search(r"\[default: (.*?)\]", " ".join(text.split()))[1]


@pytest.mark.parametrize("command", ["run", "train", "serve"])
def test_the_placement_keywords_are_the_flags(command):
    assert flags(command)[1].keys() - {"shard"} == hetr.Placement.__annotations__.keys()


def test_each_placement_keyword_becomes_its_flag():
    for name, text in flags("serve")[1].items():
        (flag,) = _flags({name: "x"})
        word = flag.split("=")[0].removeprefix("--").replace("-", "_")
        assert (PLURALS.get(word, word), "=" in flag) == (name, text.startswith((" <", "[=<")))
    assert _flags(dict.fromkeys(hetr.Placement.__annotations__)) == []


def test_the_engine_has_the_settings_of_serve():
    own, settings = flags("serve")[0], keywords(hetr.language.Engine)
    assert own.keys() - {"listen", "name", "allow_origin", "json", "help"} == settings.keys()
    # `None` leaves each default to the code that the command uses.
    assert set(settings.values()) == {None}
    described = " ".join(hetr.language.Engine.__init__.__doc__.split())
    for name in ("context", "batch", "cache", "queue"):
        assert re.search(rf"{name}: [^:]* The default is {default(own[name])}\.", described), name


def test_an_onnx_model_has_the_settings_of_run():
    assert keywords(hetr.onnx.load) == {
        "results": (),
        "weights": None,
        "train_mode": False,
        "allow_outside_data": False,
    }
    assert keywords(hetr.onnx.load).keys() <= flags("run")[0].keys()


def test_a_training_step_has_the_settings_of_train():
    own, settings = flags("train")[0], keywords(hetr.train_step)
    assert settings.keys() - own.keys() == {"clip_value"}
    assert settings["accumulate"] == int(default(own["accumulate"]))
    assert settings["clip_norm"] is None and "[default" not in own["clip_norm"]
