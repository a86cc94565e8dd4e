"""One answer as it grows: a replica's token ids in, deltas out."""

from serve_app.text.answer.decoder import IncrementalDecoder
from serve_app.text.answer.reader import Reader
from serve_app.text.answer.stops import StopFilter
from serve_app.text.vocabulary import Vocabulary
from serve_app.types import (
    Chat,
    Delta,
    FinishReason,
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
    """The tokens of one answer, and their way through the decoder, the reader and the stop filter.

    Stop strings come last, so they apply to text, and never to reasoning or to a call.
    """

    def __init__(self, request: Request, job: Job, vocabulary: Vocabulary, markup: Markup) -> None:
        self._request = request
        self._job = job
        self._vocabulary = vocabulary
        # A completion continues its prompt, first space included. A chat answer is a new text.
        prompt = request.prompt
        is_new = job.encoder_decoder or (isinstance(prompt, Chat) and not prompt.continue_final)
        self._decoder = IncrementalDecoder(
            vocabulary, [] if is_new else job.prompt, request.skip_special_tokens, markup.tokens
        )
        self._reader = Reader(markup)
        self._stops = StopFilter(job.sampling.stop)
        # Then no text can end the answer or change its meaning, so a report is decoded whole.
        self._is_plain = not (job.sampling.stop or markup.tool_format or markup.reasoning_format)
        self._unsent = Delta()
        self._prompt_scores: list[Score] = []
        self._echo_due = request.echo
        self._num_characters = 0
        self._num_reasoning_tokens = 0
        self._num_cached_tokens = 0
        self.tokens: list[int] = []

    @property
    def usage(self) -> Usage:
        return Usage(
            prompt_tokens=len(self._job.prompt),
            completion_tokens=len(self.tokens),
            cached_tokens=self._num_cached_tokens,
            reasoning_tokens=self._num_reasoning_tokens,
        )

    def resume(self) -> list[int]:
        """The tokens that a new job starts from. With none, it scores the prompt anew."""
        self._prompt_scores.clear()
        return list(self.tokens)

    def advance(self, progress: Progress) -> Delta:
        delta = Delta()
        self._prompt_scores += progress.prompt_scores
        if self._echo_due and (progress.tokens or progress.finish_reason):
            self._echo(delta)
        if not self.tokens:  # a later job would count its own cache
            self._num_cached_tokens = progress.cached_tokens
        if self._is_plain and not progress.scores:
            self._add_plain_tokens(progress.tokens)
            reason = progress.finish_reason
        else:
            reason = self._add_tokens(progress, delta)
        if reason:
            self._finish(reason)
        if reason or self._job.sampling.logprobs is None:
            delta.extend(self._take_unsent())
        return delta

    def _add_tokens(self, progress: Progress, delta: Delta) -> FinishReason | None:
        for index, token in enumerate(progress.tokens):
            self._add_token(token, progress.scores[index] if progress.scores else None)
            if self._stops.matched or self._reader.is_done:
                return "stop"  # later tokens of this report are dropped, uncounted
            # Scored tokens leave together with the text that they spell.
            if progress.scores and not self._is_holding:
                delta.extend(self._take_unsent())
        return progress.finish_reason

    def _add_plain_tokens(self, tokens: list[int]) -> None:
        self.tokens += tokens
        ends = self._job.sampling.stop_token_ids
        text = self._decoder.push_all([token for token in tokens if token not in ends])
        self._num_characters += len(text)
        self._unsent.text += text

    @property
    def _is_holding(self) -> bool:
        return self._decoder.is_holding or self._reader.is_holding or self._stops.is_holding

    def _take_unsent(self) -> Delta:
        unsent = self._unsent
        self._unsent = Delta()
        return unsent

    def _add_token(self, token: int, score: Score | None) -> None:
        self.tokens.append(token)
        if score:
            self._unsent.tokens.append(self._scored(token, self._num_characters, score))
        text = "" if token in self._job.sampling.stop_token_ids else self._decoder.push(token)
        self._num_characters += len(text)
        self._num_reasoning_tokens += self._reader.is_thinking
        self._add_parsed(self._reader.push(text))

    def _add_parsed(self, parsed: Delta) -> None:
        may_stop = len(self.tokens) > self._request.sampling.min_tokens
        parsed.text = self._stops.push(parsed.text, may_stop)
        if self._stops.matched:
            parsed.calls = [call for call in parsed.calls if call.name is None]
        elif parsed.calls or parsed.finish_reason:
            parsed.text += self._stops.flush()
        self._unsent.extend(parsed)

    def _finish(self, reason: FinishReason) -> None:
        if not self._stops.matched:
            self._add_parsed(self._reader.push(self._decoder.flush()))
        if not self._stops.matched:
            self._add_parsed(self._reader.finish(reason))
        if stop := self._stops.matched:
            self._unsent.finish_reason = "stop"
            self._unsent.stop_string = stop if stop in self._request.sampling.stop else None

    def _echo(self, delta: Delta) -> None:
        decoder = IncrementalDecoder(self._vocabulary, [], self._request.skip_special_tokens)
        scores = dict(enumerate(self._prompt_scores, 1))  # an encoder's input has none
        for index, token in enumerate(self._job.prompt):
            if self._job.sampling.logprobs is not None:
                delta.tokens.append(self._scored(token, len(delta.text), scores.get(index)))
            delta.text += decoder.push(token)
        if isinstance(prompt := self._request.prompt, Text) and prompt.keep_last is None:
            delta.text = prompt.text
        self._echo_due = False
        self._num_characters = len(delta.text)

    def _scored(self, token: int, offset: int, score: Score | None) -> ScoredToken:
        piece = self._vocabulary.piece
        if score is None:
            return ScoredToken(piece(token), offset, None, [])
        likeliest = [(piece(other), logprob) for other, logprob in score.likeliest]
        return ScoredToken(piece(token), offset, score.logprob, likeliest)
