"""Prints how far outputs are from the expected ones, as a part of their root mean square.

python distance.py OUTPUTS.npz EXPECTED.npz
"""

import sys

import numpy as np

if __name__ == "__main__":
    actual, expected = (np.load(path) for path in sys.argv[1:])
    errors = (
        np.linalg.norm(actual[name] - it) / np.linalg.norm(it) for name, it in expected.items()
    )
    print(f"{max(errors):.1e}")
