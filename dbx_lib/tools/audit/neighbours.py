"""Duplicates and outliers, from each example's nearest neighbours among the embeddings.

Distances are cosine distances, as shares of the usual distance to the tenth neighbour, so that
one limit serves every backbone and kind of picture. Compression moves a small picture's embedding
a long way, so neighbours whose sketches all but match are twins too. Memory grows in step with
the number of examples.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

NEAR = 0.2  # docs/results.md has the trials behind it
_NEIGHBOURS, _LEAST_USUAL, _BLOCK_CELLS = 10, 1e-5, 2**23
_SKETCH_FACTOR, _LEAST_USUAL_SKETCH = 10, 1e-6
_FENCE = 3  # times the spread between the quartiles, above the upper one


class Twins(NamedTuple):
    """Each example that has a twin, once: with one on another side if there is any."""

    examples: np.ndarray
    twins: np.ndarray
    distances: np.ndarray
    families: np.ndarray  # of every example: a number that twins share, and their twins too


class Neighbourhood(NamedTuple):
    twins: Twins
    remoteness: np.ndarray  # each example's mean distance to its neighbours
    outliers: np.ndarray  # the most remote first


def normalise(vectors: np.ndarray, *, centred: bool = False) -> np.ndarray:
    """In place, to a length of 1. Centring helps a linear model, but would hide the outliers."""
    if centred:
        vectors -= vectors.mean(axis=0, dtype=np.float64).astype(vectors.dtype)
    lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
    vectors /= np.maximum(lengths, 1e-12)[:, None]
    return vectors


def study_neighbours(
    vectors: np.ndarray, sides: np.ndarray, copies: np.ndarray, sketches: np.ndarray
) -> Neighbourhood:
    """`vectors` are normalised. Examples with the same pixels share a number in `copies`."""
    count = len(vectors)
    if count < 2:
        nothing = np.zeros(0, np.int64)
        twins = Twins(nothing, nothing, np.zeros(0), np.arange(count))
        return Neighbourhood(twins, np.zeros(count), nothing)
    places, distances = _search(vectors, sides)
    distances /= max(float(np.median(distances[:, -2])), _LEAST_USUAL)
    remoteness = distances[:, :-1].mean(axis=1)
    unlike = 1 - np.stack([np.einsum("ij,ij->i", sketches, sketches[own]) for own in places.T], 1)
    unlike *= _SKETCH_FACTOR / max(float(np.median(unlike[:, :-1])), _LEAST_USUAL_SKETCH)
    unlike[copies[places] == copies[:, None]] = 0
    distances = np.where(np.isfinite(distances), np.minimum(distances, unlike.clip(0)), np.inf)
    is_near, rows = distances <= NEAR, np.arange(count)
    owners = np.broadcast_to(rows[:, None], places.shape)
    links = np.ones(is_near.sum(), bool), (owners[is_near], places[is_near])
    families = connected_components(sparse.coo_matrix(links, (count, count)), directed=False)[1]
    chosen = np.where(is_near[:, -1], -1, 0)
    found = np.flatnonzero(is_near[rows, chosen])
    twins = Twins(found, places[rows, chosen][found], distances[rows, chosen][found], families)
    lower, upper = np.percentile(remoteness, [25, 75])
    outliers = np.flatnonzero(remoteness > upper + _FENCE * max(upper - lower, 0.05))
    return Neighbourhood(twins, remoteness, outliers[np.argsort(-remoteness[outliers])])


def _search(vectors: np.ndarray, sides: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The nearest in order, and last the nearest on another side, which they might crowd out."""
    count, wanted = len(vectors), min(_NEIGHBOURS, len(vectors) - 1)
    places = np.empty((count, wanted + 1), np.int64)
    distances = np.empty((count, wanted + 1), np.float32)
    for start in range(0, count, step := max(1, _BLOCK_CELLS // count)):
        rows = slice(start, start + step)
        block = vectors[rows] @ vectors.T
        np.fill_diagonal(block[:, rows], -np.inf)
        nearest = np.argpartition(block, -wanted, axis=1)[:, -wanted:]
        order = np.argsort(-np.take_along_axis(block, nearest, 1), axis=1, kind="stable")
        places[rows, :-1] = np.take_along_axis(nearest, order, 1)
        distances[rows, :-1] = 1 - np.take_along_axis(block, places[rows, :-1], 1)
        block[sides[rows, None] == sides] = -np.inf
        places[rows, -1], distances[rows, -1] = block.argmax(axis=1), 1 - block.max(axis=1)
    return places, distances.clip(0)
