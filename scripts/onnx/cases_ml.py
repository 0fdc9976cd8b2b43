"""The ops of ai.onnx.ml."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from case import Attribute, Operand, RNG, Case, floats, ints, node, stored

MODES = ["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"]
TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"]


def op(name: str, *operands: Operand, **attributes: Attribute) -> Case:
    return node(f"ai.onnx.ml.{name}", *operands, **attributes)


def numbers(count: int) -> list[float]:
    return list(map(float, floats(count)))


def trees(kind: str, targets: list[list[int]], *, positive: bool = False) -> dict[str, list[Any]]:
    """A random tree for each list of the targets that its leaves are for."""
    lists = defaultdict(list)
    for tree, own in enumerate(targets):
        count, at = 1, 0
        while at < count:
            is_leaf = count > 20 or (at > 0 and RNG.random() < 0.3)
            row = {
                "treeids": tree,
                "nodeids": at,
                "featureids": int(RNG.integers(4)),
                "values": float(RNG.integers(-1, 2)),
                "modes": "LEAF" if is_leaf else f"BRANCH_{RNG.choice(MODES)}",
                "missing_value_tracks_true": int(RNG.integers(2)),
                "truenodeids": 0 if is_leaf else count,
                "falsenodeids": 0 if is_leaf else count + 1,
            }
            for name, value in row.items():
                lists[f"nodes_{name}"].append(value)
            for target in own * is_leaf:
                weight = RNG.random() / len(targets) if positive else RNG.normal()
                leaf = {"treeids": tree, "nodeids": at, "ids": target, "weights": weight}
                for name, value in leaf.items():
                    lists[f"{kind}_{name}"].append(value)
            count, at = count + 2 * (not is_leaf), at + 1
    return lists


def ensembles() -> Iterator[Case]:
    x = ints(3, 43, 4, low=-2, dtype=np.float32)
    x[RNG.random(x.shape) < 0.1] = np.nan
    for aggregate in ("SUM", "AVERAGE", "MIN", "MAX"):
        for targets in ([[0]] * 11, [[0], [1], [1], [2], [0]], [[0, 1, 2], [1, 2]]):
            count = max(map(max, targets)) + 1
            settings = {"n_targets": count, "aggregate_function": aggregate}
            forest = trees("target", targets)
            yield op("TreeEnsembleRegressor", x, **forest, **settings, base_values=numbers(count))
    results = "label scores"
    for transform in TRANSFORMS:
        settings = {"post_transform": transform, "results": results}
        many = trees("class", [[0], [1], [2]] * 3) | {"base_values": numbers(3)}
        yield op("TreeEnsembleClassifier", x, **many, classlabels_int64s=[7, 5, 6], **settings)
    for transform, positive, base in [("NONE", 1, 0), ("NONE", 0, 0), ("LOGISTIC", 0, 0)] + [
        ("LOGISTIC", 0, 1)
    ]:
        two = trees("class", [[0]] * 5, positive=bool(positive))
        two |= {"classlabels_int64s": [3, 4]} | ({"base_values": [0.3]} if base else {})
        yield op("TreeEnsembleClassifier", x, **two, post_transform=transform, results=results)


def linear() -> Iterator[Case]:
    x, results = floats(23, 4), "label scores"
    yield op("LinearRegressor", x, coefficients=numbers(8), intercepts=numbers(2), targets=2)
    shares = RNG.uniform(0.05, 0.95, (9, 1)).astype(np.float32)
    yield op("LinearRegressor", shares, coefficients=[1.0], post_transform="PROBIT", tolerance=1e-3)
    for transform in TRANSFORMS:
        for rows in (2, 3):
            layer = {"coefficients": numbers(4 * rows), "intercepts": numbers(rows)}
            settings = {"classlabels_ints": [4, 2, 9][:rows], "post_transform": transform}
            yield op("LinearClassifier", x, **layer, **settings, results=results)
    for kernel in ("LINEAR", "POLY", "RBF", "SIGMOID"):
        machine = {
            "kernel_type": kernel,
            "kernel_params": [0.3, 0.5, 3.0],
            "support_vectors": numbers(4 * 9),
        }
        one = {"coefficients": numbers(9), "rho": [0.2], "n_supports": 9}
        yield op("SVMRegressor", x, **machine, **one, one_class=int(kernel == "SIGMOID"))
        for counts in ([4, 5], [2, 3, 1, 3]):
            pairs = len(counts) * (len(counts) - 1) // 2
            classes = {
                "vectors_per_class": counts,
                "classlabels_ints": [4, 2, 9, 1][: len(counts)],
                "coefficients": numbers(9 * (len(counts) - 1)),
                "rho": numbers(pairs),
            }
            for odds in ({}, {"prob_a": numbers(pairs), "prob_b": numbers(pairs)}):
                yield op("SVMClassifier", x, **machine, **classes, **odds, results=results)


def features() -> Iterator[Case]:
    x, whole = floats(7, 4), ints(5, 7, 2, dtype=np.int64)
    yield op("Scaler", x, offset=numbers(4), scale=numbers(4))
    yield op("Scaler", whole, offset=[1.5], scale=[2.0])
    for norm in ("MAX", "L1", "L2"):
        yield op("Normalizer", x * (np.arange(7)[:, None] > 0), norm=norm)
    missing = np.where(x > 0.5, np.nan, x)
    yield op("Imputer", missing, imputed_value_floats=numbers(4), replaced_value_float=np.nan)
    yield op("Imputer", whole, imputed_value_int64s=[9], replaced_value_int64=2)
    yield op("Binarizer", x, threshold=0.2)
    yield op("ArrayFeatureExtractor", x, stored([3, 0]))
    yield op("ArrayFeatureExtractor", stored([5, 6, 7, 8, 9]), whole)
    yield op("FeatureVectorizer", x, x[:, :2], inputdimensions=[3, 3])
    yield op("OneHotEncoder", whole, cats_int64s=[3, 0, 1])
    yield op("LabelEncoder", whole, keys_int64s=[3, 0], values_floats=[0.5, 2.5], default_float=7.0)
    yield op("LabelEncoder", missing, keys_floats=[0.0, float(x.min())], values_int64s=[1, 2])


def cases() -> Iterator[Case]:
    for family in (ensembles, linear, features):
        yield from family()
