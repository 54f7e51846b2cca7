"""Rendered faces in the shape of the paper's Extended Yale B: 38 people under 64 lights, as 504 random projections."""

import numpy as np
from adaptive_lwf import PAPER_FACTOR, in_two_tasks
from adaptive_lwf_data import Problem
from scipy.ndimage import gaussian_filter

PEOPLE, LIGHTS, FEATURES, SIDE = 38, 64, 504, 40
TRAINING_ROWS = 1600
# Set so that adaptive LwF scores about what it does in the paper.
INDIVIDUALITY, NOISE = 0.12, 0.02
WIDTH = 1000
# The default, about a tenth of what the evidence chooses, and about all of it.
RIDGES = (None, 4e-5, 4e-4)


def faces(seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Shuffled rows of unit length, and their labels. As in real faces, light changes an image more than identity."""
    chance = np.random.default_rng(seed)

    def smooth(count: int, scale: float) -> np.ndarray:
        fields = gaussian_filter(chance.normal(size=(count, SIDE, SIDE)), (0, scale, scale))
        return fields / fields.std()

    down, across = np.mgrid[-1 : 1 : SIDE * 1j, -1 : 1 : SIDE * 1j]
    depth = -0.6 * across**2 - 0.3 * down**2 + 0.05 * (smooth(1, 3) + INDIVIDUALITY * smooth(PEOPLE, 2))
    albedo = 1 + 0.3 * (smooth(1, 2) + INDIVIDUALITY * smooth(PEOPLE, 1))
    normals = np.stack([*np.gradient(-depth, 2 / SIDE, axis=(1, 2)), np.ones_like(depth)], axis=-1)
    normals /= np.linalg.norm(normals, axis=-1, keepdims=True)
    turn, rise = chance.uniform(-1, 1, (2, LIGHTS)) * np.radians([[110], [60]])
    lights = np.stack([np.sin(rise), np.cos(rise) * np.sin(turn), np.cos(rise) * np.cos(turn)])
    # Lambert's law, with attached shadows.
    images = (albedo[..., None] * (normals @ lights).clip(0)).transpose(0, 3, 1, 2).reshape(-1, SIDE * SIDE)
    rows = (images + NOISE * chance.normal(size=images.shape)) @ chance.normal(size=(SIDE * SIDE, FEATURES))
    order = chance.permutation(len(rows))
    return (rows / np.linalg.norm(rows, axis=1, keepdims=True))[order], (order // LIGHTS).astype(str)


def main() -> None:
    x, y = faces()
    problem = Problem(x[:TRAINING_ROWS], y[:TRAINING_ROWS], x[TRAINING_ROWS:], y[TRAINING_ROWS:])
    for ridge in RIDGES:
        (run,) = in_two_tasks(problem, "Adaptive LwF", 0, WIDTH, ridge, (PAPER_FACTOR,))
        scores = (f"{name} {run[name]:.1f}" for name in ("old", "new", "both"))
        print(f"Ridge {ridge or 'by default'}:", ", ".join(scores), flush=True)


if __name__ == "__main__":
    main()
