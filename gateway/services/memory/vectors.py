"""One workspace's embeddings in memory. It needs numpy, so it is imported only with the model."""

from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from sqlite3 import Connection

import numpy as np

from gateway.services.memory.encoder import Encoder, Vector

MIN_SIMILARITY = 0.25  # Below this, texts that share no word have nothing to do with each other.
# A small store says little about how similar texts usually are, so a prior is mixed in.
_PRIOR_SIMILARITY = 0.1
_PRIOR_WEIGHT = 20


class Vectors:
    """A matrix of embeddings, in which row n is the memory with `seq` n.

    Rows are only added, so searches need no lock.
    """

    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder
        self._rows = np.zeros((1024, encoder.dimensions), np.float32)
        self.last = 0  # All up to this `seq` are here.
        self._helper = ThreadPoolExecutor(1)  # Its thread ends when this object does.

    def append(self, seq: int, vector: bytes) -> None:
        if seq >= len(self._rows):  # Pages of zeros cost nothing until they are written.
            grown = np.zeros((2 * seq, self.encoder.dimensions), np.float32)
            grown[: self.last + 1] = self._rows[: self.last + 1]
            self._rows = grown
        self._rows[seq] = np.frombuffer(vector, np.float32)
        self.last = seq

    def load(self, db: Connection, limit: int) -> int:
        """Take in stored vectors of this model, as far as they go. Returns how many."""
        before = self.last
        query = "SELECT seq, model, vector FROM embeddings WHERE seq > ? ORDER BY seq LIMIT ?"
        for seq, model, vector in db.execute(query, (before, limit)):
            if (seq, model) != (self.last + 1, self.encoder.id):
                break
            self.append(seq, vector)
        return self.last - before

    def similarity_to(self, text: str, newest: int) -> Future[Vector]:
        """Each row's cosine, worked out on another core while the caller searches the words.

        `newest` is the last memory that the caller's transaction sees.
        """
        size = min(self.last, newest) + 1  # Before the rows are taken, since they may be grown.
        rows = self._rows[:size, None]
        # Row by row, because for a whole matrix BLAS would start threads that spin.
        return self._helper.submit(lambda: np.ravel(rows @ self.encoder.embed(text)))

    def compare(
        self, similarity: Vector, count: int, only: Collection[int] | None, hidden: Collection[int]
    ) -> tuple[list[int], Callable[[int], float]]:
        """The nearest memories, and by how much any memory is nearer than usual."""
        size = len(similarity)
        usual = (similarity.sum() + _PRIOR_SIMILARITY * _PRIOR_WEIGHT) / (size + _PRIOR_WEIGHT)
        eligible = similarity >= MIN_SIMILARITY
        eligible[[seq for seq in hidden if seq < size]] = False
        if only is not None:
            eligible &= np.isin(np.arange(size), list(only))
        nearest = np.flatnonzero(eligible)
        if len(nearest) > count:
            nearest = nearest[np.argpartition(similarity[nearest], -count)[-count:]]
        excess = np.maximum(similarity - min(usual, 0.4), 0)
        return nearest.tolist(), lambda seq: excess.item(seq) if seq < size else 0.0
