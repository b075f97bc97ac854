"""The decoding loop behind `qops.generate`.

transformers prepares the call as ever, with its logits processors and stopping criteria, and hands it over as
to any `custom_generate`. Its own loop would prepare each step in Python and wait for each token while the GPU
idles. Here the next step is queued before the host has seen the token that it reads, and the host judges and
streams that token meanwhile, on a stream of its own.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, StoppingCriteriaList, StopStringCriteria
from transformers.generation import GenerateDecoderOnlyOutput

from qops.generation import checks
from qops.generation.cache import Declined, cache_keyword
from qops.generation.session import Session
from qops.generation.step import no_capture
from qops.generation.turns import Turns, Use, turns_of


def generate(model: Any, input_ids: Tensor | None, arguments: dict[str, Any]) -> Any:
    run = model.generate if input_ids is None else functools.partial(model.generate, input_ids)
    turns = turns_of(model)
    with turns(Use.READ):
        try:
            return run(**_for_our_loop(model, arguments, turns))
        except Declined as declined:
            warnings.warn(
                f"qops.generate leaves this call to the slower model.generate: {declined}", stacklevel=3
            )
        return run(**arguments)


def _for_our_loop(model: Any, arguments: dict[str, Any], turns: Turns) -> dict[str, Any]:
    """transformers gives a custom loop neither the streamer nor the tokenizer."""

    def setting(name: str) -> Any:
        sources = arguments.get("generation_config"), model.generation_config
        values = (getattr(source, name, None) for source in sources)
        return arguments.get(name, next((value for value in values if value is not None), None))

    checks.check_call(model, arguments, setting)
    ours = dict(arguments)
    is_users = any(arguments.get(name) is not None for name in ("cache", "past_key_values"))
    ours["custom_generate"] = _Loop(ours.pop("streamer", None), is_users, turns)
    if setting("stop_strings") and (tokenizer := arguments.get("tokenizer")) is not None:
        strings = StopStringCriteria(tokenizer, setting("stop_strings"))
        ours["stopping_criteria"] = StoppingCriteriaList([*(ours.get("stopping_criteria") or ()), strings])
        ours["stop_strings"] = None
    return ours


class _Loop:
    def __init__(self, streamer: Any, cache_is_users: bool, turns: Turns) -> None:
        self.streamer, self.cache_is_users, self.turns = streamer, cache_is_users, turns

    def __call__(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Any:
        wanted = (stopping_criteria.max_length or generation_config.max_length) - input_ids.shape[1]
        session = self._open(model, input_ids, generation_config, wanted, model_kwargs)
        with self.turns(Use.NONE):  # the caller's processors, criteria and streamer may wait for other calls
            return self._decode(
                session, input_ids, logits_processor, stopping_criteria, generation_config, wanted
            )

    def _decode(
        self,
        session: Session,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        settings: Any,
        wanted: int,
    ) -> Any:
        home = input_ids.device
        keeps_cache = self.cache_is_users or (settings.use_cache and settings.return_dict_in_generate)
        if self.streamer is not None:
            self.streamer.put(input_ids.cpu())
        logits = session.read_prompt(keeps_cache)

        ends = [criterion for criterion in stopping_criteria if hasattr(criterion, "eos_token_id")]
        pad = _pad_token(settings) if ends else None
        scores: Any = () if settings.return_dict_in_generate and settings.output_scores else None
        raw: Any = () if settings.return_dict_in_generate and settings.output_logits else None
        finished, count = torch.zeros(len(input_ids), dtype=torch.bool, device=home), 0
        may_run_ahead = home.type == "cuda" and not (keeps_cache and session.is_recurrent)
        while True:
            # A step overwrites its last logits, which only a processor or the result could still hold.
            logits = logits.to(home, copy=bool(logits_processor) or scores is not None or raw is not None)
            processed = logits_processor(input_ids, logits)
            scores, raw = (
                None if scores is None else (*scores, processed),
                None if raw is None else (*raw, logits),
            )
            tokens = _sample(processed) if settings.do_sample else processed.argmax(-1)
            if pad is not None:
                tokens.masked_fill_(finished, pad)
            count += 1

            aside, runs_ahead = _aside(home), may_run_ahead and count < wanted
            if runs_ahead:
                logits = session.advance(tokens)
            with aside:
                input_ids = torch.cat([input_ids, tokens[:, None]], dim=1)
                finished = finished | stopping_criteria(input_ids, scores)
                news = torch.stack([tokens, finished]).cpu()
            if self.streamer is not None:
                self.streamer.put(news[0])
            if news[1].all():
                break
            if not runs_ahead:
                logits = session.advance(tokens)

        input_ids = input_ids.clone()  # as memory of the caller's stream
        session.close(count - 1 if keeps_cache else 0)
        if self.streamer is not None:
            self.streamer.end()
        if not settings.return_dict_in_generate:
            return input_ids
        cache: Any = {cache_keyword(session.model): session.cache if keeps_cache else None}
        return GenerateDecoderOnlyOutput(sequences=input_ids, scores=scores, logits=raw, **cache)  # type: ignore[arg-type]

    def _open(self, model: Any, ids: Tensor, settings: Any, wanted: int, given: dict[str, Any]) -> Session:
        keyword = cache_keyword(model)
        if not self.cache_is_users and (settings.cache_implementation == "static" or not settings.use_cache):
            given |= {keyword: DynamicCache(config=model.config), "use_cache": True}
        cache, mask = given.get(keyword), given.get("attention_mask")
        if given.get("position_ids") is None:
            raise Declined("the model takes no position_ids")
        length = given["position_ids" if mask is None else "attention_mask"].shape[-1]
        checks.check_model(model, settings, cache, length + wanted)

        prepare = functools.partial(model.prepare_inputs_for_generation, ids, **given)
        checks.check_step(prepare(next_sequence_length=1), cache)
        prompt = prepare(
            next_sequence_length=length - int(given[keyword].get_seq_length()), is_first_iteration=True
        )
        starts = ids.new_zeros(len(ids)) if mask is None else checks.padding_of(mask)
        compiles = not settings.disable_compile and (
            model.device.type == "cuda" or bool(settings.compile_config)
        )
        end = length + wanted - 1
        return Session(model, self.turns, prompt, starts.to(model.device), length, end, compiles)


def _sample(scores: Tensor) -> Tensor:
    with no_capture if scores.is_cuda else contextlib.nullcontext():
        return scores.softmax(-1).multinomial(1)[:, 0]


def _pad_token(settings: Any) -> int:
    """What a row that has ended goes on with."""
    token = settings.eos_token_id if settings.pad_token_id is None else settings.pad_token_id
    return int(torch.as_tensor(token).flatten()[0])


def _aside(device: torch.device) -> contextlib.AbstractContextManager:
    """A context whose work waits for what is queued by now, and for nothing that is queued later."""
    if device.type != "cuda":
        return contextlib.nullcontext()
    stream = _side_stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    return torch.cuda.stream(stream)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)
