"""The requests that are timed and scored. Two engines get the same ones."""

import importlib
import itertools
import random
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pydoc_data.topics import topics
from typing import Any

from . import PREFILL, REPEATS, Scores, Timing

LEAST_MODEL_LENGTH = 1024
MOST_PROMPT_TOKENS, MOST_PREFILL_TOKENS = 1024, 4096
TOKENS_A_REPEAT = 32  # for each request
SCORED_TOKENS, SAMPLED_TOKENS = 256, 128
# While there is room, a waiting request starts within a few steps.
MOST_STEPS_BETWEEN_STARTS = 64


class DoesNotFitError(Exception):
    """The engine, as it is configured, does not run so many requests at once."""


def _text(engine: Any) -> list[int]:
    """Python's manual in tokens, since a trained model routes and drafts noise differently. Else random tokens."""
    model = engine.vllm_config.model_config
    if model.skip_tokenizer_init:
        return random.Random(0).choices(range(model.get_vocab_size()), k=1 << 17)
    encode = engine.get_tokenizer().encode
    return [token for topic in topics.values() for token in encode(topic, add_special_tokens=False)]


class Workloads:
    def __init__(self, engine: Any, times_layers: bool) -> None:
        model = engine.vllm_config.model_config
        self.engine, self.times_layers, self.length = engine, times_layers, model.max_model_len
        self.layers: int = model.hf_text_config.num_hidden_layers
        self.prompt_tokens: int = min(MOST_PROMPT_TOKENS, self.length // 4)
        self.prefill_tokens: int = min(MOST_PREFILL_TOKENS, self.length - 1)
        self._text, self._names = _text(engine), map(str, itertools.count())

    def _passages(self, case: str, length: int, count: int) -> list[list[int]]:
        starts = random.Random(case).sample(range(len(self._text) - length), count)
        return [self._text[start : start + length] for start in starts]

    def _add(self, tokens: Sequence[int], **sampling: object) -> str:
        """Greedy sampling would have random weights repeat a token, whose experts then stay in L2."""
        name = next(self._names)
        options = importlib.import_module("vllm").SamplingParams(ignore_eos=True, detokenize=False, **sampling)
        # The salt keeps each request out of the prefix cache of the others.
        prompt = importlib.import_module("vllm.inputs").tokens_input(list(tokens), cache_salt=name)
        self.engine.add_request(name, prompt, options)
        return name

    def _finished(self, name: str) -> Any:
        while True:
            for output in self.engine.step():
                if output.request_id == name and output.finished:
                    return output

    @contextmanager
    def _gpu_steps(self) -> Iterator[list[tuple[float, float]]]:
        """Afterwards the list has each step's microseconds a layer on the GPU: in all, and in CUDA graphs."""
        steps: list[tuple[float, float]] = []
        self.engine.collective_rpc("sm12x_start_timing")
        try:
            yield steps
        finally:
            timed = self.engine.collective_rpc("sm12x_stop_timing")[0]
        steps += [(whole / self.layers, graphs / self.layers) for whole, graphs in timed]

    def _prefill(self, tokens: list[int]) -> float:
        if self.times_layers:
            with self._gpu_steps() as steps:
                self._finished(self._add(tokens, max_tokens=1))
            return sum(whole for whole, _ in steps)
        began = time.perf_counter()
        self._finished(self._add(tokens, max_tokens=1))
        return len(tokens) / (time.perf_counter() - began)

    def _step(self, made: dict[str, int]) -> None:
        """`made` counts the tokens of each request of a batch."""
        for output in self.engine.step():
            if output.request_id in made:
                if output.finished:
                    raise DoesNotFitError("a request ended early: raise --max-model-len")
                made[output.request_id] = len(output.outputs[0].token_ids)

    def _wait_for_all(self, made: dict[str, int]) -> None:
        while waiting := list(made.values()).count(0):
            for _ in range(MOST_STEPS_BETWEEN_STARTS):
                self._step(made)
                if list(made.values()).count(0) < waiting:
                    break
            else:
                raise DoesNotFitError(f"the cache holds only {len(made) - waiting} such requests")

    def _layer_us(self, made: dict[str, int]) -> tuple[float, float]:
        """The median time of a layer on the GPU: in all, and in CUDA graphs."""
        with self._gpu_steps() as steps:
            for _ in range(TOKENS_A_REPEAT // 2):
                self._step(made)
        return statistics.median(whole for whole, _ in steps), statistics.median(graphs for _, graphs in steps)

    def _decode_repeat(self, made: dict[str, int]) -> tuple[float, float]:
        """Tokens a second, and microseconds a step."""
        before, began, steps = dict(made), time.perf_counter(), 0
        while (tokens := sum(made.values()) - sum(before.values())) < TOKENS_A_REPEAT * len(made):
            self._step(made)
            steps += 1
        seconds = time.perf_counter() - began
        if any(made[name] == before[name] for name in made):
            raise DoesNotFitError("the cache is full, so vLLM put a request aside")
        return tokens / seconds, 1e6 * seconds / steps

    def _decode_timing(self, made: dict[str, int]) -> Timing:
        if self.times_layers:
            repeats = [self._layer_us(made) for _ in range(1 + REPEATS)]
            return Timing([graphs or whole for whole, graphs in repeats[1:]])
        speeds, steps = zip(*[self._decode_repeat(made) for _ in range(1 + REPEATS)][1:], strict=True)
        # The first rank of a pipeline has only some of the layers.
        is_whole = self.engine.vllm_config.parallel_config.pipeline_parallel_size == 1
        layers_us = self._layer_us(made)[1] * self.layers if is_whole else 0
        return Timing(list(speeds), statistics.median(steps), layers_us or None)

    def _decode(self, case: str, batch: int) -> Timing:
        """Only steps in which every request decodes are timed."""
        if batch > (most := self.engine.vllm_config.scheduler_config.max_num_seqs):
            raise DoesNotFitError(f"--max-num-seqs is {most}")
        prompts = self._passages(case, self.prompt_tokens, batch)
        made = {self._add(prompt, max_tokens=self.length - len(prompt)): 0 for prompt in prompts}
        try:
            self._wait_for_all(made)
            return self._decode_timing(made)
        finally:
            self.engine.abort_request(list(made))

    def time(self, case: str) -> Timing:
        """The first repeat is dropped, as kernels may be compiled in it."""
        if case == PREFILL:
            return Timing([*map(self._prefill, self._passages(case, self.prefill_tokens, 1 + REPEATS))][1:])
        return self._decode(case, int(case.split()[1]))

    def scores(self, continuation: Sequence[int] | None) -> Scores:
        """With no continuation, one is sampled, and has the log-probabilities of its decode steps."""
        (prompt,) = self._passages("scores", SCORED_TOKENS, 1)
        tokens = [*prompt, *(continuation or ())]
        sampling = {"max_tokens": 1 if continuation else SAMPLED_TOKENS, "prompt_logprobs": 0, "logprobs": 0}
        output = self._finished(self._add(tokens, **sampling))
        tables = [*output.prompt_logprobs]
        if not continuation:
            tokens += output.outputs[0].token_ids
            tables += output.outputs[0].logprobs
        values = [table[token].logprob for token, table in zip(tokens[1:], tables[1:], strict=True)]
        return Scores(values[: len(prompt) - 1], values[len(prompt) - 1 :], tokens[len(prompt) :])
