"""One answer as it grows: a replica's token ids in, deltas of text out."""

from serve_app.text.decoder import IncrementalDecoder
from serve_app.text.reader import Reader
from serve_app.text.stops import StopFilter
from serve_app.text.vocabulary import Vocabulary
from serve_app.types import (
    Chat,
    Delta,
    Job,
    Markup,
    Progress,
    Request,
    Score,
    ScoredToken,
    Text,
    Usage,
)


class Answer:
    def __init__(self, request: Request, job: Job, vocabulary: Vocabulary, markup: Markup) -> None:
        self._request, self._job, self._vocabulary = request, job, vocabulary
        # A completion continues its prompt, first space included. A chat answer is a new text.
        prompt = request.prompt
        is_new = job.encoder_decoder or (isinstance(prompt, Chat) and not prompt.continue_final)
        self._reader = Reader(markup)
        before, skip = [] if is_new else job.prompt, request.skip_special_tokens
        self._decoder = IncrementalDecoder(vocabulary, before, skip, self._reader.markers)
        self._stops = StopFilter(job.sampling.stop)
        self._prompt_scores: list[Score] = []
        self._echo_due = request.echo
        self._length = 0  # characters decoded
        self._reasoning_tokens = self._cached_tokens = 0
        self.tokens: list[int] = []

    @property
    def usage(self) -> Usage:
        return Usage(
            len(self._job.prompt), len(self.tokens), self._cached_tokens, self._reasoning_tokens
        )

    def resume(self) -> list[int]:
        """The tokens that a new job starts from. With none, it scores the prompt anew."""
        self._prompt_scores.clear()
        return list(self.tokens)

    def advance(self, progress: Progress) -> Delta:
        delta, sampling = Delta(finish_reason=progress.finish_reason), self._job.sampling
        self._prompt_scores += progress.prompt_scores
        if self._echo_due and (progress.tokens or progress.finish_reason):
            self._echo(delta)
        if not self.tokens:  # a later job would count its own cache
            self._cached_tokens = progress.cached_tokens
        for index, token in enumerate(progress.tokens):
            self.tokens.append(token)
            if progress.scores:
                delta.tokens.append(self._scored(token, self._length, progress.scores[index]))
            text = "" if token in sampling.stop_token_ids else self._decoder.push(token)
            self._length += len(text)
            self._reasoning_tokens += self._reader.thinking
            may_stop = len(self.tokens) > self._request.sampling.min_tokens
            self._reader.push(self._stops.push(text, may_stop), delta)
            if self._stops.matched or self._reader.done:
                delta.finish_reason = "stop"  # later tokens of this report are dropped, uncounted
                break
        if delta.finish_reason:
            if not self._stops.matched:
                self._reader.push(self._stops.flush() + self._decoder.flush(), delta)
            if self._stops.matched in self._request.sampling.stop:
                delta.stop_string = self._stops.matched
            self._reader.finish(delta)
        return delta

    def _echo(self, delta: Delta) -> None:
        decoder = IncrementalDecoder(self._vocabulary, [], self._request.skip_special_tokens)
        scores = dict(enumerate(self._prompt_scores, 1))  # an encoder's input has none
        for index, token in enumerate(self._job.prompt):
            if self._job.sampling.logprobs is not None:
                delta.tokens.append(self._scored(token, len(delta.text), scores.get(index)))
            delta.text += decoder.push(token)
        if isinstance(prompt := self._request.prompt, Text) and prompt.keep_last is None:
            delta.text = prompt.text
        self._echo_due, self._length = False, len(delta.text)

    def _scored(self, token: int, offset: int, score: Score | None) -> ScoredToken:
        piece = self._vocabulary.piece
        if score is None:
            return ScoredToken(piece(token), offset, None, [])
        likeliest = [(piece(other), logprob) for other, logprob in score.likeliest]
        return ScoredToken(piece(token), offset, score.logprob, likeliest)
