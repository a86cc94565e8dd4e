"""One step, from its launch until its results are in its sequences."""

from collections.abc import Iterator
from dataclasses import replace

from serve_app.engine.batch import Chunk
from serve_app.engine.sampling import NO_TOKEN, PendingSamples, SampleRows
from serve_app.engine.schedule import Schedule
from serve_app.engine.sequence import Sequence
from serve_app.engine.speculation import Drafts


class Step:
    """A schedule, and what its rows of logits stand for.

    A sequence may stop, or be cancelled or preempted, while its step is in flight. Its rows are
    then computed in vain.
    """

    def __init__(self, schedule: Schedule, drafts: Drafts, began: float) -> None:
        self.schedule = schedule
        self.drafts = drafts
        self.began = began
        self.admissions = [sequence.admission for sequence in schedule.sequences]
        self.pending: PendingSamples | None = None

    def chunks(self) -> Iterator[tuple[Sequence, Chunk, range]]:
        """With each one's rows of logits."""
        first = len(self.schedule.decoding)
        for sequence, chunk in self.schedule.chunks.items():
            yield sequence, chunk, range(first, first + chunk.num_logits)
            first += chunk.num_logits

    def gone(self) -> set[Sequence]:
        """Those that have lost the blocks with which they were launched."""
        pairs = zip(self.schedule.sequences, self.admissions, strict=True)
        return {sequence for sequence, admission in pairs if sequence.admission != admission}

    def move_ahead(self) -> None:
        """Have the next step go on from this one, though this one's tokens are not read yet."""
        for row, sequence in enumerate(self.schedule.decoding):
            sequence.next_position += 1
            sequence.sample_row = row
        for sequence, chunk, rows in self.chunks():
            sequence.next_position += len(chunk.tokens)
            sequence.sample_row = rows.stop - 1

    def sample_rows(self, gone: set[Sequence]) -> SampleRows:
        """Ask for them only once the step before is collected, since they read the sequences."""
        rows = SampleRows(self.schedule.decoding[:])
        for sequence, chunk, own in self.chunks():
            forks = self.drafts.get(sequence, [])
            rows.sequences += [sequence] * (len(own) - len(forks)) + forks
            if not forks:
                _mark_known(rows, own, sequence, chunk)
        for row, sequence in enumerate(rows.sequences):
            if sequence in gone:
                rows.known[row] = NO_TOKEN
                rows.scored.pop(row, None)
            elif sequence.sampling.logprobs is not None and row not in rows.known:
                rows.scored[row] = sequence.sampling.logprobs
        return rows


def with_drafts(schedule: Schedule, drafts: Drafts, chunks: dict[Sequence, Chunk]) -> Schedule:
    """`chunks` has the last token of each sequence with a draft, which then follows it."""
    longer = {
        sequence: replace(
            chunk,
            tokens=drafts[sequence][-1].tokens[chunk.start :],
            num_logits=1 + len(drafts[sequence]),
        )
        for sequence, chunk in chunks.items()
    }
    return Schedule([sequence for sequence in schedule.decoding if sequence not in longer], longer)


def _mark_known(rows: SampleRows, own: range, sequence: Sequence, chunk: Chunk) -> None:
    """A row before a sequence's end scores the token that follows it."""
    first_predicted = chunk.start + len(chunk.tokens) - len(own) + 1
    for predicted, row in enumerate(own, first_predicted):
        if predicted < len(sequence.tokens):
            rows.known[row] = sequence.tokens[predicted]
            rows.scored[row] = sequence.sampling.logprobs or 0
        elif predicted >= sequence.max_length:  # there is no room for a token
            rows.known[row] = NO_TOKEN
